"""A run's figures and its verdict, as JSON values: what `--json` prints, and what the page shows."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import stats

from retain_grpo.report import curves
from retain_grpo.runs.falls import SHAPES, Window
from retain_grpo.runs.forgetting import FALSE_DISCOVERY_RATE, find_falls
from retain_grpo.runs.prompt_set import TRAINING, PromptSet
from retain_grpo.runs.recorded import Recorded
from retain_grpo.runs.run import Run
from retain_grpo.util.types import Bools, Floats, Ints

FORMAT = "retain-grpo-report"
VERSION = 1
_QUOTED_CHARACTERS = 400
_QUOTED_SOURCE = 60
# Strict, since every source of every set is tested, and a steady run should be told of no fall.
_P_OF_A_MEAN_FALL = 0.001
_FEWEST_FOR_A_MEAN = 10
_NAMED_MEAN_FALLS = 3

Figures = dict[str, Any]


def summarise(runs: Sequence[Run]) -> Figures:
    figures = [_run_figures(run) for run in runs]
    return {"format": FORMAT, "version": VERSION, "false_discovery_rate": FALSE_DISCOVERY_RATE, "runs": figures}


def _run_figures(run: Run) -> Figures:
    """The first set's figures stand at the top: those of training, or else of whatever the run's files show."""
    main, *others = (_set_figures(each, run.recorded if each.name == TRAINING else None) for each in run.sets)
    files = {"history": run.files.history, **{f"{kind}_dumps": path for kind, path in run.files.dumps.items()}}
    return {
        "name": run.name,
        "verdict": _verdict(main, others),
        **main,
        "held_out": others,
        "evaluations": run.evaluations.results,
        "files": {kind: str(path) for kind, path in files.items() if path},
        "notes": run.notes,
    }


def _set_figures(prompts: PromptSet, recorded: Recorded | None) -> Figures:
    falls = prompts.falls
    seen = prompts.length > 0
    counts = _counts(prompts, np.flatnonzero(seen), prompts.prompts.trained.to_numpy())
    figures = {
        "set": prompts.name,
        "steps": int(prompts.visits.step.max()),
        "rollouts": int(prompts.visits["count"].sum()),
        **counts,
        "forgotten_by_shape": {
            shape: int((falls.forgotten & (falls.shape == number)).sum()) for number, shape in enumerate(SHAPES)
        },
        "too_few_samples_for_a_late_fall": int((falls.too_few_if_late & seen).sum()),
        "visited_once": int((prompts.length == 1).sum()),
        **_raw_falls(prompts),
        "sources": [
            {"source": source, "protected": protected, **_counts(prompts, members)}
            for source, protected, members in curves.source_groups(prompts)
        ],
        "forgotten_prompts": _forgotten_prompts(prompts),
        "curves": curves.curves_of(prompts, recorded),
    }
    if prompts.name == TRAINING:
        figures |= _training_figures(prompts)
    if recorded is not None:
        figures |= _memory_figures(recorded)
    return figures


def _counts(prompts: PromptSet, members: Ints, in_means: Bools | None = None) -> Figures:
    """Of the prompts `members`. The pass rates are over those of them that `in_means` marks."""
    falls = prompts.falls
    averaged = members if in_means is None else members[in_means[members]]
    return {
        "prompts": len(members),
        "forgotten": int(falls.forgotten[members].sum()),
        "recovered": int(falls.recovered[members].sum()),
        "too_few_samples": int(falls.too_few[members].sum()),
        "never_solved": int(prompts.never_solved[members].sum()),
        "first_pass_rate": _mean(prompts.first_rate[averaged]),
        "last_pass_rate": _mean(prompts.last_rate[averaged]),
        "pass_rate_fell": _fell_on_average(prompts, averaged),
    }


def _fell_on_average(prompts: PromptSet, members: Ints) -> bool:
    """Student's paired test of first against latest visits. It sees a broad fall that no one prompt can show."""
    revisited = members[prompts.length[members] > 1]
    change = prompts.last_rate[revisited] - prompts.first_rate[revisited]
    if len(change) < _FEWEST_FOR_A_MEAN:
        return False
    standard_error = change.std(ddof=1) / len(change) ** 0.5
    return bool(-change.mean() > stats.t.isf(_P_OF_A_MEAN_FALL, len(change) - 1) * standard_error)


def _raw_falls(prompts: PromptSet) -> Figures:
    """Last visits against the earlier ones. Many slight falls show here, though none can be told from noise alone."""
    revisited = prompts.length > 1
    if not revisited.any():
        return {"raw_fell": 0, "raw_fell_by_noise": 0.0}
    last = (prompts.length - 1).clip(min=0)
    n_before, c_before, n_after, c_after = (
        prompts.total(column, window)[revisited]
        for window in (Window(np.zeros_like(last), last), Window(last, prompts.length))
        for column in ("count", "successes")
    )
    raw = find_falls(n_before, c_before, n_after, c_after)
    return {"raw_fell": raw.raw, "raw_fell_by_noise": round(raw.raw_by_noise, 1)}


def _forgotten_prompts(prompts: PromptSet) -> list[Figures]:
    falls = prompts.falls
    before = prompts.rate(falls.high)
    after = prompts.rate(falls.low)
    return [
        _named(prompts, prompt)
        | {
            "shape": SHAPES[falls.shape[prompt]],
            "before": float(before[prompt]),
            "after": float(after[prompt]),
            "p_value": float(falls.p_value[prompt]),
        }
        for prompt in sorted(np.flatnonzero(falls.forgotten).tolist(), key=falls.p_value.__getitem__)
    ]


def _training_figures(prompts: PromptSet) -> Figures:
    visits = prompts.visits
    stage_starts = curves.stage_starts(prompts)
    unseen = 0
    if stage_starts:
        spans = visits.groupby("prompt").step.agg(["first", "last"])
        unseen = int(((spans["first"] < stage_starts[-1]) & (spans["last"] <= stage_starts[-1])).sum())
    # Step 0 is pre-init, which was never to give a gradient.
    groups = prompts.prompts.trained.to_numpy()[visits.prompt] & (visits["count"] > 1) & (visits.step > 0)
    alike = (visits.successes == 0) | (visits.successes == visits["count"])
    return {
        "stage_starts": stage_starts,
        "unseen_in_last_stage": unseen,
        "no_signal_share": float((alike & groups).sum() / groups.sum()) if groups.any() else None,
    }


def _memory_figures(recorded: Recorded) -> Figures:
    prompts = recorded.prompts
    by_prompt = recorded.bank.groupby("prompt").mastered
    mastered = by_prompt.last()
    slip = recorded.latest_slip
    protected = [
        {
            "source": source,
            "prompts": len(members),
            "never_solved": int(recorded.unanchored[members].sum()),
            "slip": _mean(slip[members]),
        }
        for source, is_protected, members in curves.source_groups(prompts)
        if is_protected
    ]
    return {
        "mastered": int(mastered.sum()),
        "lost_mastery": int((by_prompt.any() & ~mastered).sum()),
        "rollouts_saved": int(recorded.rests.rollouts.sum()),
        "slip": _mean(slip),
        "protected": protected,
        "protected_never_solved": [_named(prompts, prompt) for prompt in np.flatnonzero(recorded.unanchored).tolist()],
    }


def _named(prompts: PromptSet, prompt: int) -> Figures:
    names = {column: prompts.prompts[column].iat[prompt] for column in ("key", "source")}
    return names | {"text": prompts.text_of(prompt)[-_QUOTED_CHARACTERS:]}


def _mean(values: Floats) -> float | None:
    known = values[np.isfinite(values)]
    return float(known.mean()) if len(known) else None


def _verdict(main: Figures, others: list[Figures]) -> str:
    """What was forgotten, and then what could not be told."""
    verdict = _finding(main)
    if main["recovered"]:
        verdict += f"; {main['recovered']:,} {'more ' if main['forgotten'] else ''}fell and recovered"
    remarks = []
    if held_out := [f"{each['forgotten']:,} of {_prompts(each)}" for each in others if each["forgotten"]]:
        remarks.append(f"it {'also ' if main['forgotten'] else ''}forgot {' and '.join(held_out)}")
    remarks += [fall for each in (main, *others) for fall in _mean_falls(each)][:_NAMED_MEAN_FALLS]
    kind = main["set"]
    if not _is_mostly_untold(main):
        if main["too_few_samples"]:
            remarks.append(f"{main['too_few_samples']:,} in {kind} had too few samples to tell")
        elif late := main["too_few_samples_for_a_late_fall"]:
            remarks.append(f"{late:,} in {kind} had too few samples to show a fall at the very end")
    if unseen := main.get("unseen_in_last_stage"):
        remarks.append(f"{unseen:,} in {kind} were not sampled after step {main['stage_starts'][-1]:,}")
    second = "; ".join(remarks)
    return f"{verdict}. {second[0].upper()}{second[1:]}." if second else f"{verdict}."


def _mean_falls(figures: Figures) -> list[str]:
    """Of the whole set, or else of those sources whose fall the others hide."""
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
    """To open by saying that nothing was forgotten would then mislead."""
    return not figures["forgotten"] and 2 * figures["too_few_samples"] > figures["prompts"]


def _prompts(figures: Figures) -> str:
    kind = "training and protected" if figures.get("protected") else figures["set"]
    return f"{figures['prompts']:,} {kind} prompt{'s' * (figures['prompts'] != 1)}"
