"""Finds what there is to say of a run, and makes the worst of it the verdict."""

from collections.abc import Iterator
from statistics import fmean
from typing import NamedTuple

from retain_grpo.core.mixture import FALL
from retain_grpo.report import phrases
from retain_grpo.report.figures import (
    FEW_POINTS,
    FEW_PROMPTS,
    Figures,
    fallen_by_cuts,
    fallen_parts,
    fell_by_cuts,
    forgot_many,
    forgotten_count,
    is_in_doubt,
    judged,
    points_lost,
    source_name,
    surely_forgotten,
)
from retain_grpo.runs.prompt_set import TRAINING

_MOST_WHEN_NOTHING = 0.05  # the largest share that the interval may allow, for a set to have forgotten nothing
_MUCH_OF_A_SET = 0.1
_PARTS_OF_A_RUN = 10  # the first and the last of which are compared, where prompts cannot be
_DETAILED_FINDINGS = 6
# The ranks of a finding. Within one, it is the worse by the share of a pass rate that was lost.
_KEPT, _UNTOLD, _WITHHELD, _FELL = range(4)
_BY_CUTS = ", as responses were cut off"


class Finding(NamedTuple):
    """One thing to say of a run, and where it shows: in a set, and perhaps in one source of it."""

    kind: str  # mean_fell, prompts_fell, cut_off, no_verdict, too_few, filtered, not_revisited or kept
    set: str
    source: str | None
    severity: float  # higher is worse
    sentence: str


def verdict_of(sets: list[Figures]) -> Figures:
    """A run's `verdict`, the `finding` that it states, the `details` that follow, and whether it is `alarming`.

    `sets` are the figures of the run's sets, with the main one first.
    """
    main = sets[0]
    found = list(_falls(sets))
    if main["no_verdict"]:
        found.append(Finding("no_verdict", main["set"], None, _WITHHELD, phrases.no_verdict(main)))
    else:
        found += [*_possible_falls(sets), *_blind_spots(sets), _without_falls(sets)]
    worst, *lesser = sorted(found, key=lambda finding: -finding.severity)

    # The remarks give each set's count, and a protected source has a sentence of its own.
    lesser = [finding for finding in lesser if finding.severity > _UNTOLD and finding.kind != "prompts_fell"]
    details = [finding.sentence for finding in lesser[:_DETAILED_FINDINGS]]
    details += [phrases.no_verdict(each) for each in sets[1:] if each["no_verdict"]]
    details += [remark for each in sets for remark in phrases.remarks(each) if remark != worst.sentence]
    finding = worst._asdict()
    return {
        "verdict": finding.pop("sentence"),
        "finding": finding,
        "details": details,
        "alarming": worst.severity >= _FELL,
    }


def _falls(sets: list[Figures]) -> Iterator[Finding]:
    """Every fall that is beyond doubt."""
    failed = [source for source in sets[0].get("protected", []) if source["outcome"] == "fell"]
    for each in sets:
        by_cuts = fell_by_cuts(each)
        kind = "cut_off" if by_cuts else "mean_fell"
        for source in failed:
            if (check := source["check"])["sampled_in"] == each["set"]:
                cause = _BY_CUTS if by_cuts else ", though it was protected"
                sentence = f"{source_name(source)} fell {phrases.span(check)} in {each['set']}{cause}."
                yield Finding(kind, each["set"], source["source"], _FELL + points_lost(check) / 100, sentence)
        parts = fallen_parts(each)
        for part in parts:
            if all(part.get("source") != source["source"] for source in failed):
                sentence = f"{phrases.subject(part)} fell {phrases.span(part)} in {each['set']}{_BY_CUTS * by_cuts}."
                # The whole set stands before its sources, so that a small one does not hide it.
                points = max(map(points_lost, parts)) if part is each else points_lost(part)
                yield Finding(kind, each["set"], part.get("source"), _FELL + points / 100, sentence)

        # A prompt that fell cost at least FALL of its pass rate, so a mean that fell through them ranks first.
        share = forgotten_count(each) / judged(each)
        if forgot_many(each):
            sentence = f"{phrases.forgotten(each)}{_on_the_whole(each, sets[0])}."
            yield Finding("prompts_fell", each["set"], None, _FELL + FALL * share, sentence)
        if (cut_off := fallen_by_cuts(each)) >= FEW_PROMPTS * judged(each):
            sentence = f"{cut_off:,} of {phrases.prompts_of(each)} fell{_BY_CUTS}, and may not be forgotten."
            yield Finding("cut_off", each["set"], None, _FELL + FALL * cut_off / judged(each), sentence)


def _on_the_whole(figures: Figures, main: Figures) -> str:
    """A clause on what held or rose in a set that forgot some prompts, or nothing."""
    for source in main.get("protected", []):
        if source["outcome"] == "kept" and not is_in_doubt(source) and source["check"]["sampled_in"] == figures["set"]:
            return f", but the pass rate of the protected {source_name(source)} {phrases.change(source['check'])}"
    return f", though the pass rate {phrases.change(figures)}" if figures["pass_rate_rose"] else ""


def _possible_falls(sets: list[Figures]) -> Iterator[Finding]:
    """The means that are lower, though the test leaves it open. A protected source has a test of its own."""
    protected = {source["source"] for source in sets[0].get("protected", [])}
    for each in sets:
        if fallen_parts(each) or forgot_many(each):
            continue
        for part in (*each["sources"], *([each] if len(each["sources"]) > 1 and not protected else [])):
            if not part["revisited"] or part.get("source") in protected or part["last_pass_rate"] is None:
                continue
            # Among many small sources, some mean is always lower by chance.
            is_large = part["revisited"] >= _MUCH_OF_A_SET * each["revisited"]
            if (is_large or part["pass_rate_may_have_fallen"]) and points_lost(part) >= FEW_POINTS:
                went = f"{phrases.subject(part)} went {phrases.span(part)} in {each['set']}"
                severity = _UNTOLD + points_lost(part) / 100
                yield Finding(
                    "too_few", each["set"], part.get("source"), severity, f"{went}, which may be a fall or noise."
                )


def _blind_spots(sets: list[Figures]) -> Iterator[Finding]:
    """What the run's files cannot show. These keep it from passing for one that forgot nothing."""
    main = sets[0]
    if main["set"] != TRAINING:
        return
    for source in filter(is_in_doubt, main.get("protected", [])):
        sentence = f"Nothing shows whether protection held for {source_name(source)}."
        where = source["check"]["sampled_in"] if source["check"] else TRAINING
        yield Finding("too_few", where, source["source"], _UNTOLD, sentence)

    held_out = {source["source"] for each in sets[1:] for source in each["sources"] if source["revisited"]}
    new = {source["source"] for source in main["sources"] if source["first_step"] >= max(main["stage_starts"] or [0])}
    if main["unseen_in_last_stage"] >= _MUCH_OF_A_SET * main["prompts"] and held_out <= new:
        sentence = f"Nothing shows whether what was trained before step {main['stage_starts'][-1]:,} was kept."
        yield Finding("too_few", TRAINING, None, _UNTOLD, sentence)
    if main["filtered"]:
        sentence = "A prompt that fell to 0 would not show, since the files hold only the groups that a filter kept."
        yield Finding("filtered", TRAINING, None, _UNTOLD, sentence)

    rates = [rate for rate in main["curves"]["batch_pass_rate"] if rate is not None]
    if main["visited_once"] > main["revisited"] and len(rates) > 1:
        steps = max(1, len(rates) // _PARTS_OF_A_RUN)
        batches = {"first_pass_rate": fmean(rates[:steps]), "last_pass_rate": fmean(rates[-steps:])}
        if points_lost(batches) >= FEW_POINTS or not held_out:
            sentence = (
                f"Too few prompts were sampled twice to tell, and the batches' pass rate {phrases.change(batches)}."
            )
            yield Finding("not_revisited", TRAINING, None, _UNTOLD + max(0, points_lost(batches)) / 100, sentence)


def _without_falls(sets: list[Figures]) -> Finding:
    """The verdict if nothing worse was found. It gives a held-out pass rate where there is one."""
    main = sets[0]
    if all(each["never_solved"] == each["prompts"] for each in sets):
        return Finding("too_few", main["set"], None, _WITHHELD, "No rollout counts as right, so nothing can be told.")
    if kept := [source for source in main.get("protected", []) if source["outcome"] == "kept"]:
        check = kept[0]["check"]
        sentence = f"{source_name(kept[0])} was kept: its pass rate in {check['sampled_in']} {phrases.change(check)}."
        return Finding("kept", check["sampled_in"], kept[0]["source"], _KEPT, sentence)
    telling = [each for each in (*sets[1:], main) if each["revisited"]]
    if not telling:
        return Finding("too_few", main["set"], None, _UNTOLD, "It is too early to tell: no prompt was sampled twice.")

    shown = telling[0]
    where = f" in {shown['set']}" if len(sets) > 1 or shown["set"] != TRAINING else ""
    change = f"the pass rate{where} {phrases.change(shown)}"
    clear = list(filter(_rules_out_falls, telling))
    may_have_fallen = any(forgotten_count(each) >= max(2, _MOST_WHEN_NOTHING * judged(each)) for each in telling)
    if may_have_fallen or not clear:
        sentence = f"The samples are too few to rule out forgetting, and {change}."
        return Finding("too_few", shown["set"], None, _UNTOLD, sentence)
    amount = "Almost nothing" if any(map(surely_forgotten, telling)) else "Nothing"
    # One set cannot vouch for another.
    scope = ":" if len(clear) == len(telling) else f" in {' or '.join(each['set'] for each in clear)}, and"
    return Finding("kept", shown["set"], None, _KEPT, f"{amount} was forgotten{scope} {change}.")


def _rules_out_falls(figures: Figures) -> bool:
    """Whether a set's samples would have shown it, had more than a few of its prompts been forgotten."""
    if figures["estimated_fallen_interval"] is None or figures["never_solved"] == figures["prompts"]:
        return False
    is_mostly_revisited = figures["revisited"] >= figures["visited_once"]
    return is_mostly_revisited and figures["estimated_fallen_interval"][1] <= _MOST_WHEN_NOTHING * judged(figures)
