"""A run's figures and its verdict, as JSON values: what `--json` prints, and what the page shows."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from retain_grpo.report import curves
from retain_grpo.runs.findings import Findings
from retain_grpo.runs.forgetting import find_falls
from retain_grpo.runs.prompt_set import TRAINING, PromptSet
from retain_grpo.runs.recorded import Recorded
from retain_grpo.runs.run import Run

_PASS_RATES = ["first_pass_rate", "last_pass_rate"]
_QUOTED_CHARACTERS = 400
_QUOTED_SOURCE = 60
# Strict, since every source of every set is tested, and a steady run should be told of no fall.
_P_OF_A_MEAN_FALL = 0.001
_FEWEST_FOR_A_MEAN = 10
_NAMED_MEAN_FALLS = 3

Figures = dict[str, Any]


def summarise(run: Run, findings: list[Findings]) -> Figures:
    """A run's figures. Those of its first set stand at the top: of training, or else of whatever its files show."""
    main, *others = map(_set_figures, findings)
    files = {"history": run.files.history, **{f"{kind}_dumps": path for kind, path in run.files.dumps.items()}}
    return {
        "name": run.name,
        "verdict": " ".join(_verdict(main, others)),
        **main,
        "held_out": others,
        "evaluations": run.evaluations,
        "files": {kind: str(path) for kind, path in files.items() if path},
        "notes": run.notes,
    }


def _set_figures(findings: Findings) -> Figures:
    prompts = findings.prompts
    table = findings.table
    seen = table[table.visits > 0].assign(set=prompts.name)
    # A protected prompt that is never trained on counts, but stays out of the set's pass rates.
    seen.loc[~seen.trained, [*_PASS_RATES, "change"]] = np.nan
    (counts,) = _records(_counts(seen, ["set"]))
    forgotten = table[table.forgotten].sort_values("p_value", kind="stable")
    figures = {
        **counts,
        "no_verdict": prompts.doubt,
        "steps": int(prompts.visits.step.max()),
        "rollouts": int(prompts.visits["count"].sum()),
        "forgotten_by_shape": table["shape"].value_counts(sort=False).to_dict(),
        "too_few_samples_for_a_late_fall": int(seen.too_few_if_late.sum()),
        "visited_once": int((table.visits == 1).sum()),
        **_raw_falls(prompts),
        "sources": _records(_counts(table, ["source", "protected"]).loc[list(curves.source_groups(prompts))]),
        "forgotten_prompts": _quoted(prompts, forgotten[["key", "source", "shape", "before", "after", "p_value"]]),
        "curves": curves.curves_of(prompts, findings.recorded),
    }
    if prompts.name == TRAINING:
        figures |= _training_figures(findings)
    if findings.recorded is not None:
        figures |= _memory_figures(findings.recorded)
    return figures


def _counts(table: pd.DataFrame, by: list[str]) -> pd.DataFrame:
    """The numbers of prompts and the mean pass rates of a table of findings, with a row for each value of `by`."""
    groups = table.groupby(by)
    counts = groups[["forgotten", "recovered", "too_few_samples", "never_solved"]].sum()
    # Student's paired test of first against latest visits. It sees a broad fall that no one prompt can show.
    revisited = groups.change.count()
    is_significant = -groups.change.mean() > stats.t.isf(_P_OF_A_MEAN_FALL, revisited - 1) * groups.change.sem()
    fell = is_significant & (revisited >= _FEWEST_FOR_A_MEAN)
    return counts.assign(prompts=groups.size(), **groups[_PASS_RATES].mean(), pass_rate_fell=fell)


def _raw_falls(prompts: PromptSet) -> Figures:
    """How many last visits were below the earlier ones. Many slight falls show here, though none does alone."""
    last = (prompts.length - 1).clip(min=0)
    n_before, c_before, n_after, c_after = (
        prompts.total(column, start, stop)[prompts.length > 1]
        for start, stop in ((0, last), (last, prompts.length))
        for column in ("count", "successes")
    )
    raw = find_falls(n_before, c_before, n_after, c_after)
    return {"raw_fell": raw.raw, "raw_fell_by_noise": round(raw.raw_by_noise, 1)}


def _training_figures(findings: Findings) -> Figures:
    prompts = findings.prompts
    visits = prompts.visits
    stage_starts = curves.stage_starts(prompts)
    unseen = 0
    if stage_starts:
        spans = visits.groupby("prompt").step.agg(["first", "last"])
        unseen = int(((spans["first"] < stage_starts[-1]) & (spans["last"] <= stage_starts[-1])).sum())
    # Step 0 is pre-init, which was never to give a gradient.
    groups = prompts.prompts.trained.to_numpy()[visits.prompt] & curves.groups_of(visits) & (visits.step > 0)
    return {
        "pooled": int(findings.table.pooled.sum()),
        "pooled_and_forgotten": int((findings.table.pooled & findings.table.forgotten).sum()),
        "stage_starts": stage_starts,
        "unseen_in_last_stage": unseen,
        "no_signal_share": float(visits.equal_rewards[groups].mean()) if groups.any() else None,
    }


def _memory_figures(recorded: Recorded) -> Figures:
    table = recorded.prompts.prompts
    by_prompt = recorded.bank.groupby("prompt").mastered
    mastered = by_prompt.last()
    by_source = table[table.protected].groupby("source")
    protected = by_source.agg(prompts=("key", "size"), never_solved=("unanchored", "sum"), slip=("slip", "mean"))
    return {
        "mastered": int(mastered.sum()),
        "lost_mastery": int((by_prompt.any() & ~mastered).sum()),
        "rollouts_saved": int(recorded.rests.rollouts.sum()),
        "slip": float(table.slip.mean()) if table.slip.notna().any() else None,
        "protected": _records(protected.sort_values("prompts", ascending=False, kind="stable")),
        "protected_never_solved": _quoted(recorded.prompts, table.loc[table.unanchored, ["key", "source"]]),
    }


def _quoted(prompts: PromptSet, rows: pd.DataFrame) -> list[Figures]:
    """Some rows of a table of prompts, each with the end of its `text`."""
    by_prompt = rows.to_dict("index")
    return [row | {"text": prompts.text_of(prompt)[-_QUOTED_CHARACTERS:]} for prompt, row in by_prompt.items()]


def _records(groups: pd.DataFrame) -> list[Figures]:
    """The rows of a grouped table as JSON values, each with its group's name. NaN becomes None."""
    return groups.astype(object).where(groups.notna(), None).reset_index().to_dict("records")


def _verdict(main: Figures, others: list[Figures]) -> list[str]:
    """Sentences on a run: what was forgotten, and then what could not be told."""
    verdict = _finding(main)
    if main["recovered"]:
        verdict += f"; {main['recovered']:,} {'more ' if main['forgotten'] else ''}fell and recovered"
    remarks = []
    if held_out := [f"{each['forgotten']:,} of {_prompts(each)}" for each in others if each["forgotten"]]:
        remarks.append(f"it {'also ' if main['forgotten'] else ''}forgot {' and '.join(held_out)}")
    remarks += [fall for each in (main, *others) for fall in _mean_falls(each)][:_NAMED_MEAN_FALLS]
    kind = main["set"]
    if not (main["no_verdict"] or _is_mostly_untold(main)):
        if main["too_few_samples"]:
            remarks.append(f"{main['too_few_samples']:,} in {kind} had too few samples to tell")
        elif late := main["too_few_samples_for_a_late_fall"]:
            remarks.append(f"{late:,} in {kind} had too few samples to show a fall at the very end")
    if unseen := main.get("unseen_in_last_stage"):
        remarks.append(f"{unseen:,} in {kind} were not sampled after step {main['stage_starts'][-1]:,}")
    sentences = [f"{verdict}."]
    if second := "; ".join(remarks):
        sentences.append(f"{second[0].upper()}{second[1:]}.")
    if main.get("pooled") and not main["no_verdict"]:
        sentences.append(
            f"{main['pooled']:,} in training, and {main['pooled_and_forgotten']:,} of the forgotten, may be several "
            "prompts that were pooled, such as images with one text. Train with +preset=watch to tell them apart."
        )
    return sentences + [f"{_finding(each)}." for each in others if each["no_verdict"]]


def _mean_falls(figures: Figures) -> list[str]:
    """Remarks on a fall of the mean pass rate: of the whole set, or else of sources whose fall the others hide."""
    parts = {f"in {figures['set']}": figures}
    if not figures["pass_rate_fell"]:
        parts = {
            f"of {source['source'][:_QUOTED_SOURCE]!r} in {figures['set']}": source for source in figures["sources"]
        }
    return [
        f"the pass rate {where} fell from {part['first_pass_rate']:.0%} to {part['last_pass_rate']:.0%}"
        for where, part in parts.items()
        if part["pass_rate_fell"]
    ]


def _finding(figures: Figures) -> str:
    if figures["no_verdict"]:
        return f"No verdict on {figures['set']}: {figures['no_verdict']}"
    if figures["forgotten"]:
        share = figures["forgotten"] / figures["prompts"]
        return f"Forgot {figures['forgotten']:,} of {_prompts(figures)} ({share:.{1 if share >= 0.001 else 3}%})"
    if figures["never_solved"] == figures["prompts"]:
        return f"No {figures['set']} rollout counts as right, so there is nothing to tell about forgetting"
    if not _is_mostly_untold(figures):
        return f"None of the {_prompts(figures)} ended significantly below an earlier level"
    untold = f"There are too few samples to tell for {figures['too_few_samples']:,} of {_prompts(figures)}"
    if figures["visited_once"] == figures["prompts"]:
        return f"{untold}: none was visited twice"
    return untold if figures["too_few_samples"] == figures["prompts"] else f"{untold}, and no other shows as forgotten"


def _is_mostly_untold(figures: Figures) -> bool:
    """Whether most prompts had too few samples. To open by saying that nothing was forgotten would then mislead."""
    return not figures["forgotten"] and 2 * figures["too_few_samples"] > figures["prompts"]


def _prompts(figures: Figures) -> str:
    kind = "training and protected" if figures.get("protected") else figures["set"]
    return f"{figures['prompts']:,} {kind} prompt{'s' * (figures['prompts'] != 1)}"
