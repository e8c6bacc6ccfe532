"""The words for a set's figures, and the remarks that stand below a verdict."""

from collections.abc import Iterator

from retain_grpo.report.figures import (
    FEW_PROMPTS,
    Figures,
    fallen_by_cuts,
    forgotten_count,
    is_named,
    judged,
    source_name,
)


def subject(part: Figures) -> str:
    """What begins a sentence on the mean pass rate of a source or a set."""
    return source_name(part) if is_named(part) else "The pass rate"


def span(rates: Figures) -> str:
    """From a first pass rate, or a peak, to a last."""
    last = rates["last_pass_rate"]
    if rates.get("peak_pass_rate"):
        return f"from a peak of {rates['peak_pass_rate']:.0%} to {last:.0%}"
    return f"from {rates['first_pass_rate']:.0%} to {last:.0%}"


def change(rates: Figures) -> str:
    """What a mean pass rate did, where it is not known to have fallen. It begins with a verb."""
    last = f"{rates['last_pass_rate']:.0%}"
    if f"{rates['first_pass_rate']:.0%}" == last and not rates.get("peak_pass_rate"):
        return f"stayed at {last}"
    return f"{'rose' if rates.get('pass_rate_rose') else 'went'} {span(rates)}"


def prompts_of(figures: Figures) -> str:
    """The prompts of a set that could have shown a fall, with their number."""
    return f"{judged(figures):,} {figures['set']} prompt{'s' * (judged(figures) != 1)}"


def forgotten(figures: Figures) -> str:
    """A sentence, without its full stop, that gives a set's count of forgotten prompts."""
    count = forgotten_count(figures)
    hedge = ""
    if count < judged(figures):
        hedge = "At least " if figures["estimated_fallen"] is None else "About "
    return f"{hedge}{count:,} of {prompts_of(figures)} {'was' if count == 1 else 'were'} forgotten"


def no_verdict(figures: Figures) -> str:
    """Why a set's files support no verdict."""
    return f"No verdict on {figures['set']}: {figures['no_verdict']}."


def remarks(figures: Figures) -> Iterator[str]:
    """The statistics of a set, and what it could not show."""
    kind = figures["set"]
    if figures["estimated_fallen_interval"] and figures["never_solved"] < figures["prompts"]:
        low, high = figures["estimated_fallen_interval"]
        if low:
            yield f"{forgotten(figures)} (95% interval: {low:,} to {high:,})."
        elif figures["estimated_fallen"] is not None:
            bounds = f"Up to {high:,} of {prompts_of(figures)} may have been forgotten, or none (95% interval)."
            yield f"{bounds} The estimate is {figures['estimated_fallen']:,}."
        else:
            yield f"In {kind}, a visit has too few rollouts to count the forgotten prompts."
    elif figures["forgotten"]:
        yield f"{forgotten(figures)}."
    if figures["recovered"]:
        yield f"In {kind}, at least {figures['recovered']:,} fell and recovered."
    if 0 < figures["cut_off"] <= fallen_by_cuts(figures) < FEW_PROMPTS * judged(figures):
        yield f"In {kind}, {fallen_by_cuts(figures):,} fell as responses were cut off, and are counted apart."
    if unseen := figures.get("unseen_in_last_stage"):
        yield f"In {kind}, {unseen:,} prompts were not sampled after step {figures['stage_starts'][-1]:,}."
    elif figures["revisited"] and figures["visited_once"]:
        yield f"In {kind}, the figures leave out the {figures['visited_once']:,} that had only one visit."


def printed_lines(run: Figures) -> list[str]:
    """What a command prints of a run's summary."""
    lines = [f"{run['name']}: {run['verdict']}"]
    for advice in run["advice"]:
        lines.append(f"  - {advice['text']}")
        lines.append(f"      {advice['flags']}")
    protection = [source["verdict"] for source in run.get("protected", [])]
    return lines + [f"  {sentence}" for sentence in (*protection, *run["details"], *run["notes"])]
