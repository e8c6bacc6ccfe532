"""Puts a run's figures, as `summary.py` makes them, into a few sentences."""

from typing import Any

from retain_grpo.core.mixture import FALL

_QUOTED_SOURCE = 60
_NAMED_MEAN_FALLS = 3

Figures = dict[str, Any]


def verdict_of(main: Figures, others: list[Figures]) -> str:
    """How many prompts fell, how many can be named, and then what could not be told. `others` are the held-out sets."""
    lead = _estimate(main)
    named = _named(main) if lead else _finding(main)
    if main["recovered"]:
        named += f"; {main['recovered']:,} {'more ' if main['forgotten'] else ''}fell and recovered"
    sentences = [*lead, f"{named}."]
    if remarks := "; ".join(_remarks(main, others)):
        sentences.append(f"{remarks[0].upper()}{remarks[1:]}.")
    if main.get("pooled") and not main["no_verdict"]:
        sentences.append(
            f"{main['pooled']:,} in training, and {main['pooled_and_forgotten']:,} of the forgotten, may be several "
            "prompts that were pooled, such as images with one text. Train with +preset=watch to tell them apart."
        )
    return " ".join([*sentences, *(f"{_finding(each)}." for each in others if each["no_verdict"])])


def printed_lines(run: Figures) -> list[str]:
    """What a command prints of a run's summary."""
    protection = [source["verdict"] for source in run.get("protected", [])]
    lines = [f"{run['name']}: {line}" for line in (*run["notes"], run["verdict"], *protection)]
    for advice in run["advice"]:
        lines.append(f"  - {advice['text']}")
        if advice["flags"]:
            lines.append(f"      {advice['flags']}")
    return lines


def surely_fallen(figures: Figures) -> int:
    """The fewest prompts that fell in a set or a source: the low end of the interval, or those that can be named."""
    return max((figures["estimated_fallen_interval"] or [0])[0], figures["forgotten"])


def is_alarming(figures: Figures) -> bool:
    """Whether a set shows any fall beyond doubt, as a whole or in a source."""
    return bool(surely_fallen(figures)) or any(part["pass_rate_fell"] for part in (figures, *figures["sources"]))


def source_name(source: Figures) -> str:
    """A source as a sentence names it: in quotes, and cut short if it is long."""
    return repr(source["source"][:_QUOTED_SOURCE])


def _estimate(figures: Figures) -> list[str]:
    """Sentences on the whole set. There are none if it has too few prompts, or its few rollouts show no fall."""
    if figures["estimated_fallen_interval"] is None or figures["never_solved"] == figures["prompts"]:
        return []
    low, high = figures["estimated_fallen_interval"]
    among = figures["estimated_among"]
    prompts = f"{among:,} {figures['set']} prompts"
    fell = f"fell by {100 * FALL:.0f} points or more since their {figures['estimated_since']} visit"
    estimate = figures["estimated_fallen"]
    if estimate is None:
        return [f"Between {low:,} and {high:,} of {prompts} {fell}."] if low else []
    return [
        f"About {estimate:,} of {prompts} ({estimate / among:.1%}) {fell} (95% interval: {low:,} to {high:,}).",
        f"The pass rate lost {figures['points_lost']:.1f} points and gained {figures['points_gained']:.1f}.",
    ]


def _named(figures: Figures) -> str:
    """What follows the estimate."""
    if figures["forgotten"]:
        return f"At least {figures['forgotten']:,} can be named as forgotten"
    if _is_mostly_untold(figures):
        return "They had too few samples each to name any"
    return "None can be named as forgotten"


def _finding(figures: Figures) -> str:
    """What stands first where there is no estimate."""
    if figures["no_verdict"]:
        return f"No verdict on {figures['set']}: {figures['no_verdict']}"
    if figures["forgotten"]:
        share = figures["forgotten"] / figures["prompts"]
        shown = f"{share:.{1 if share >= 0.001 else 3}%}"
        return f"Forgot at least {figures['forgotten']:,} of {_prompts(figures)} ({shown})"
    if figures["never_solved"] == figures["prompts"]:
        return f"No {figures['set']} rollout counts as right, so there is nothing to tell about forgetting"
    if figures["cut_off"]:
        return f"None of the {_prompts(figures)} shows as forgotten"
    if not _is_mostly_untold(figures):
        return f"None of the {_prompts(figures)} ended significantly below an earlier level"
    untold = f"There are too few samples to tell for {figures['too_few_samples']:,} of {_prompts(figures)}"
    if figures["visited_once"] == figures["prompts"]:
        return f"{untold}: none was visited twice"
    return untold if figures["too_few_samples"] == figures["prompts"] else f"{untold}, and no other shows as forgotten"


def _remarks(main: Figures, others: list[Figures]) -> list[str]:
    remarks = []
    if held_out := [f"{surely_fallen(each):,} of {_prompts(each)}" for each in others if surely_fallen(each)]:
        remarks.append(f"it {'also ' if surely_fallen(main) else ''}forgot at least {' and '.join(held_out)}")
    remarks += [fall for each in (main, *others) for fall in _mean_falls(each)][:_NAMED_MEAN_FALLS]
    for each in (main, *others):
        if cut_off := fallen_by_cuts(each):
            remarks.append(f"{cut_off:,} in {each['set']} may have fallen only by being cut off, and are counted apart")
    kind = main["set"]
    if not (main["no_verdict"] or _is_mostly_untold(main)):
        if main["too_few_samples"]:
            remarks.append(f"{main['too_few_samples']:,} in {kind} had too few samples to tell")
        elif late := main["too_few_samples_for_a_late_fall"]:
            remarks.append(f"{late:,} in {kind} had too few samples to show a fall at the very end")
    if unseen := main.get("unseen_in_last_stage"):
        remarks.append(f"{unseen:,} in {kind} were not sampled after step {main['stage_starts'][-1]:,}")
    return remarks


def fallen_by_cuts(figures: Figures) -> int:
    """How many prompts of a set would count as fallen, were a response that was cut off taken for a wrong one."""
    return max(figures["cut_off"], figures["estimated_cut_off"] or 0)


def _mean_falls(figures: Figures) -> list[str]:
    """Remarks on a fall of the mean pass rate: of the sources that fell, or of the whole set if all or none did."""
    fallen = [
        source for source in figures["sources"] if source["pass_rate_fell"] and source["last_pass_rate"] is not None
    ]
    parts = {f"of {source_name(source)} in {figures['set']}": source for source in fallen}
    if figures["pass_rate_fell"] and len(fallen) in (0, len(figures["sources"])):
        parts = {f"in {figures['set']}": figures}
    return [
        f"the pass rate {where} fell from {part['first_pass_rate']:.0%} to {part['last_pass_rate']:.0%}"
        for where, part in parts.items()
    ]


def _is_mostly_untold(figures: Figures) -> bool:
    """Whether most prompts had too few samples. To open by saying that nothing was forgotten would then mislead."""
    return not figures["forgotten"] and 2 * figures["too_few_samples"] > figures["prompts"]


def _prompts(figures: Figures) -> str:
    kind = "training and protected" if figures.get("protected") else figures["set"]
    return f"{figures['prompts']:,} {kind} prompt{'s' * (figures['prompts'] != 1)}"
