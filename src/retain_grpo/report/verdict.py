"""Puts a run's figures, as `summary.py` makes them, into sentences: one for the verdict, and the rest for below."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from retain_grpo.core.mixture import FALL, FEWEST_PROMPTS
from retain_grpo.runs.prompt_set import TRAINING, UNKNOWN_SOURCE

FEW_PROMPTS = 0.01  # the share of a set below which its forgotten prompts are next to nothing
_MOST_WHEN_NOTHING = 0.05  # the largest share that the interval may allow, for a set to have forgotten nothing
FEW_POINTS = 5  # of a mean pass rate
_MUCH_OF_A_SET = 0.1
_QUOTED_SOURCE = 60
_DETAILED_FINDINGS = 6
# A fall ranks above these, by the share of a pass rate that it cost.
_KEPT, _UNTOLD, _WITHHELD, _FELL = range(4)

Figures = dict[str, Any]


class Finding(NamedTuple):
    """One thing to say of a run, and where it shows: in a set, and perhaps in one source of it."""

    kind: str  # mean_fell, prompts_fell, cut_off, no_verdict, too_few or kept
    set: str
    source: str | None
    severity: float  # higher is worse
    sentence: str


def verdict_of(sets: list[Figures]) -> Figures:
    """A run's `verdict`, the `finding` that it states, the `details` that follow, and whether it is `alarming`.

    `sets` are the figures of the run's sets, with the main one first.
    """
    found = [*_falls(sets), *_unknowns(sets)]
    if sets[0]["no_verdict"] is None:
        found.append(_without_falls(sets))
    worst, *lesser = sorted(found, key=lambda finding: -finding.severity)
    # The remarks give each set's count, and a protected source has a sentence of its own.
    lesser = [finding for finding in lesser if finding.severity >= _WITHHELD and finding.kind != "prompts_fell"]
    details = [finding.sentence for finding in lesser[:_DETAILED_FINDINGS]]
    details += [_no_verdict(each) for each in sets[1:] if each["no_verdict"]]
    details += [remark for each in sets for remark in _remarks(each)]
    details = [sentence for sentence in details if sentence != worst.sentence]
    finding = worst._asdict()
    return {
        "verdict": finding.pop("sentence"),
        "finding": finding,
        "details": details,
        "alarming": worst.severity >= _FELL,
    }


def printed_lines(run: Figures) -> list[str]:
    """What a command prints of a run's summary."""
    lines = [f"{run['name']}: {run['verdict']}"]
    for advice in run["advice"]:
        lines.append(f"  - {advice['text']}")
        lines.append(f"      {advice['flags']}")
    protection = [source["verdict"] for source in run.get("protected", [])]
    return lines + [f"  {sentence}" for sentence in (*protection, *run["details"], *run["notes"])]


def forgotten_count(figures: Figures) -> int:
    """The one count of a set's or a source's forgotten prompts: the estimate, or else the fewest that there can be."""
    return max(figures["estimated_fallen"] or 0, _surely_forgotten(figures))


def fallen_by_cuts(figures: Figures) -> int:
    """How many more prompts of a set would count as forgotten, were a response that was cut off taken as wrong."""
    return max(figures["cut_off"], figures["estimated_cut_off"] or 0)


def source_name(source: Figures) -> str:
    """A source as a sentence names it: in quotes, and cut short if it is long."""
    return repr(source["source"][:_QUOTED_SOURCE])


def points_lost(rates: Figures) -> float:
    """How far a mean pass rate fell to the latest visits, from its peak or else the first, in percentage points."""
    return 100 * ((rates.get("peak_pass_rate") or rates["first_pass_rate"]) - rates["last_pass_rate"])


def _falls(sets: list[Figures]) -> Iterator[Finding]:
    """Every fall that is beyond doubt."""
    failed = [source for source in sets[0].get("protected", []) if source["outcome"] == "fell"]
    for source in failed:
        check = source["check"]
        sentence = f"{source_name(source)} fell {_span(check)} in {check['sampled_in']}, though it was protected."
        yield Finding("mean_fell", check["sampled_in"], source["source"], _FELL + points_lost(check) / 100, sentence)
    for each in sets:
        yield from _mean_falls(each, apart_from={source["source"] for source in failed})
        # A prompt that fell cost at least FALL of its pass rate, so a mean that fell through them ranks first.
        share = forgotten_count(each) / _judged(each)
        if _surely_forgotten(each) and share >= FEW_PROMPTS:
            count = f"{_count(each).capitalize()} of {_prompts(each)}"
            sentence = f"{count} {_were(each)} forgotten{_on_the_whole(each, sets[0])}."
            yield Finding("prompts_fell", each["set"], None, _FELL + FALL * share, sentence)
        if (cut_off := fallen_by_cuts(each)) >= FEW_PROMPTS * _judged(each):
            sentence = f"{cut_off:,} of {_prompts(each)} fell as responses were cut off, and may not be forgotten."
            yield Finding("cut_off", each["set"], None, _FELL + FALL * cut_off / _judged(each), sentence)


def _on_the_whole(figures: Figures, main: Figures) -> str:
    """A clause on what held or rose in a set that forgot some prompts, or nothing."""
    for source in main.get("protected", []):
        if source["outcome"] == "kept" and not is_in_doubt(source) and source["check"]["sampled_in"] == figures["set"]:
            return f", but {source_name(source)} was kept on the whole: it went {_span(source['check'])}"
    return f", though the pass rate rose {_span(figures)}" if figures["pass_rate_rose"] else ""


def _mean_falls(figures: Figures, apart_from: set[str]) -> Iterator[Finding]:
    """The sources of a set whose mean pass rate fell, or else the whole set if its mean did."""
    fallen = [each for each in figures["sources"] if each["pass_rate_fell"] and each["last_pass_rate"] is not None]
    by_cuts = fallen_by_cuts(figures) > max(forgotten_count(figures), FEW_PROMPTS * _judged(figures))
    for part in fallen or [figures] * figures["pass_rate_fell"]:
        source = part.get("source")
        if source in apart_from:
            continue
        sentence = f"{_subject(part)} fell {_span(part)} in {figures['set']}{', as responses were cut off' * by_cuts}."
        kind = "cut_off" if by_cuts else "mean_fell"
        yield Finding(kind, figures["set"], source, _FELL + points_lost(part) / 100, sentence)


def _unknowns(sets: list[Figures]) -> Iterator[Finding]:
    """What keeps a run without falls from passing for one that forgot nothing."""
    main = sets[0]
    if main["no_verdict"]:
        yield Finding("no_verdict", main["set"], None, _WITHHELD, _no_verdict(main))
    for source in main.get("protected", []):
        if is_in_doubt(source):
            sentence = f"Nothing shows whether protection held for {source_name(source)}."
            where = source["check"]["sampled_in"] if source["check"] else main["set"]
            yield Finding("too_few", where, source["source"], _UNTOLD, sentence)
    protected = {source["source"] for source in main.get("protected", [])}
    for each in sets:
        for source in each["sources"]:
            # Among many small sources, some mean is always lower by chance.
            is_large = source["revisited"] >= max(FEWEST_PROMPTS, _MUCH_OF_A_SET * each["revisited"])
            is_open = not source["pass_rate_fell"] and source["source"] not in protected
            if is_large and is_open and points_lost(source) >= FEW_POINTS:
                sentence = f"{_subject(source)} went {_span(source)} in {each['set']}, which may be a fall or noise."
                yield Finding("too_few", each["set"], source["source"], _UNTOLD + points_lost(source) / 100, sentence)
    unseen = main.get("unseen_in_last_stage", 0)
    if unseen >= _MUCH_OF_A_SET * main["prompts"] and not any(each["revisited"] for each in sets[1:]):
        sentence = f"Nothing shows whether what was trained before step {main['stage_starts'][-1]:,} was kept."
        yield Finding("too_few", main["set"], None, _UNTOLD, sentence)


def is_in_doubt(source: Figures) -> bool:
    """Whether a protected source is neither shown to have fallen, nor to have held on prompts that have no anchor."""
    if source["outcome"] == "kept":
        return source["check"]["same_prompts"]
    return source["outcome"] != "fell"


def _without_falls(sets: list[Figures]) -> Finding:
    """The verdict if nothing worse was found. It gives a held-out pass rate where there is one."""
    main = sets[0]
    if all(each["never_solved"] == each["prompts"] for each in sets):
        return Finding("too_few", main["set"], None, _UNTOLD, "No rollout counts as right, so nothing can be told.")
    if kept := [source for source in main.get("protected", []) if source["outcome"] == "kept"]:
        check = kept[0]["check"]
        sentence = f"{source_name(kept[0])} was kept: its pass rate in {check['sampled_in']} went {_span(check)}."
        return Finding("kept", check["sampled_in"], kept[0]["source"], _KEPT, sentence)
    telling = [each for each in (*sets[1:], main) if each["revisited"]]
    if not telling:
        return Finding("too_few", main["set"], None, _UNTOLD, "It is too early to tell: no prompt was sampled twice.")

    shown = telling[0]
    where = f" in {shown['set']}" if len(sets) > 1 or shown["set"] != TRAINING else ""
    change = f"the pass rate{where} {'rose' if shown['pass_rate_rose'] else 'went'} {_span(shown)}"
    may_have_fallen = any(forgotten_count(each) >= max(2, _MOST_WHEN_NOTHING * _judged(each)) for each in telling)
    if may_have_fallen or not any(map(_rules_out_falls, telling)):
        sentence = f"The samples are too few to rule out forgetting, and {change}."
        return Finding("too_few", shown["set"], None, _UNTOLD, sentence)
    amount = "Almost nothing" if any(map(_surely_forgotten, telling)) else "Nothing"
    return Finding("kept", shown["set"], None, _KEPT, f"{amount} was forgotten: {change}.")


def _rules_out_falls(figures: Figures) -> bool:
    """Whether a set's samples would have shown it, had more than a few of its prompts been forgotten."""
    if figures["estimated_fallen_interval"] is None or figures["never_solved"] == figures["prompts"]:
        return False
    return figures["estimated_fallen_interval"][1] <= _MOST_WHEN_NOTHING * _judged(figures)


def _remarks(figures: Figures) -> Iterator[str]:
    """The statistics of a set, and what it could not show."""
    kind = figures["set"]
    count = f"{_count(figures).capitalize()} of {_prompts(figures)} {_were(figures)} forgotten"
    if figures["estimated_fallen_interval"] and figures["never_solved"] < figures["prompts"]:
        low, high = figures["estimated_fallen_interval"]
        interval = f"(95% interval: {low:,} to {high:,})"
        if low:
            yield f"{count} {interval}."
        elif figures["estimated_fallen"] is not None:
            estimate = f"The estimate is {figures['estimated_fallen']:,} of {_judged(figures):,}"
            yield f"In {kind}, no prompt is shown to have been forgotten. {estimate} {interval}."
        else:
            yield f"In {kind}, a visit has too few rollouts to count the forgotten prompts."
    elif figures["forgotten"]:
        yield f"{count}."
    if figures["recovered"]:
        yield f"In {kind}, at least {figures['recovered']:,} fell and recovered."
    if 0 < figures["cut_off"] <= fallen_by_cuts(figures) < FEW_PROMPTS * _judged(figures):
        yield f"In {kind}, {fallen_by_cuts(figures):,} fell as responses were cut off, and are counted apart."
    if unseen := figures.get("unseen_in_last_stage"):
        yield f"In {kind}, {unseen:,} prompts were not sampled after step {figures['stage_starts'][-1]:,}."
    elif figures["revisited"] and figures["visited_once"]:
        yield f"In {kind}, the figures leave out the {figures['visited_once']:,} that had only one visit."


def _subject(part: Figures) -> str:
    return "The pass rate" if part.get("source", UNKNOWN_SOURCE) == UNKNOWN_SOURCE else source_name(part)


def _no_verdict(figures: Figures) -> str:
    return f"No verdict on {figures['set']}: {figures['no_verdict']}."


def _surely_forgotten(figures: Figures) -> int:
    """The fewest prompts that were forgotten: the low end of the interval, or those that can be named."""
    return max((figures["estimated_fallen_interval"] or [0])[0], figures["forgotten"])


def _judged(figures: Figures) -> int:
    """How many prompts could have shown a fall. It is at least 1, since shares are taken of it."""
    return max(1, figures["revisited"], figures["forgotten"])


def _count(figures: Figures) -> str:
    if figures["estimated_fallen"] is None:
        hedge = "at least " if figures["forgotten"] < _judged(figures) else ""
    else:
        low, high = figures["estimated_fallen_interval"]
        hedge = "about " if low < high else ""
    return f"{hedge}{forgotten_count(figures):,}"


def _were(figures: Figures) -> str:
    return "was" if forgotten_count(figures) == 1 else "were"


def _prompts(figures: Figures) -> str:
    return f"{_judged(figures):,} {figures['set']} prompt{'s' * (_judged(figures) != 1)}"


def _span(rates: Figures) -> str:
    """From a first pass rate, or a peak, to a last. A change that rounding would hide gets a decimal."""
    first, last = rates["first_pass_rate"], rates["last_pass_rate"]
    if rates.get("peak_pass_rate"):
        return f"from a peak of {rates['peak_pass_rate']:.0%} to {last:.0%}"
    is_beyond_doubt = rates.get("pass_rate_fell") or rates.get("pass_rate_rose")
    digits = 1 if is_beyond_doubt and f"{first:.0%}" == f"{last:.0%}" else 0
    return f"from {first:.{digits}%} to {last:.{digits}%}"
