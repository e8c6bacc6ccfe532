"""A run's figures, verdict and advice, as JSON values: what `--json` prints, and what the page shows."""

from dataclasses import replace

import numpy as np
import pandas as pd

from retain_grpo.data.keys import is_transcript
from retain_grpo.report import curves
from retain_grpo.report.advice import advice_for
from retain_grpo.report.estimate import Estimates
from retain_grpo.report.figures import FEW_POINTS, Figures
from retain_grpo.report.means import mean_rates
from retain_grpo.report.protection import protection_of
from retain_grpo.report.verdict import verdict_of
from retain_grpo.runs.findings import Findings
from retain_grpo.runs.forgetting import find_falls
from retain_grpo.runs.prompt_set import TRAINING, PromptSet
from retain_grpo.runs.recorded import Recorded
from retain_grpo.runs.run import Run

LISTED_SOURCES = 30  # of a set: those that the page's tables show, and that get an estimate
_PASS_RATES = ["first_pass_rate", "last_pass_rate"]
_QUOTED_CHARACTERS = 400


def summarise(run: Run, findings: list[Findings]) -> Figures:
    """A run's figures. Those of its first set stand at the top: of training, or else of whatever its files show."""
    sets = list(map(_set_figures, findings))
    main = sets[0]
    files = {"history": run.files.history, **{f"{kind}_dumps": path for kind, path in run.files.dumps.items()}}
    settings = run.recorded.settings if run.recorded else {}
    # In pairs most groups are tied by chance, and `retain_grpo` learns from them. Only a checkpoint names it.
    estimator = settings.get("adv_estimator")
    main["trains_on_ties"] = estimator == "retain_grpo" if estimator else main.get("group_size") == 2
    if main["trains_on_ties"]:
        main |= {"waste": None, "no_signal_share": None}
    else:
        main["waste"] = waste_of(run)
    if run.recorded:
        main["protected"] = protection_of(findings)
    verdict = verdict_of(sets)
    advice = advice_for(sets, verdict["finding"], settings)
    if run.files.table:
        advice = [each.for_any_trainer() for each in advice]
    return {
        "name": run.name,
        **verdict,
        "advice": [each._asdict() for each in advice],
        **main,
        "held_out": sets[1:],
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
    (counts,) = _records(_counts(findings, seen, ["set"]))
    forgotten = table[table.forgotten].sort_values("p_value", kind="stable")
    # After a fall within the prompts' last stretches, those would say that none was forgotten.
    of_stretches = table.last_pass_rate[table.change.notna() & table.trained].mean()
    is_blurred = counts["pass_rate_fell"] and 100 * (of_stretches - counts["last_pass_rate"]) >= FEW_POINTS
    estimates = Estimates(replace(findings, stretches=prompts) if is_blurred else findings)
    figures = {
        **counts,
        **estimates.of_set,
        "no_verdict": prompts.doubt,
        "steps": int(prompts.visits.step.max()),
        "rollouts": int(prompts.visits["count"].sum()),
        "points_cut_off": _points_cut_off(prompts),
        "rollouts_a_visit": float(prompts.visits["count"].median()),
        "forgotten_by_shape": table["shape"].value_counts(sort=False).to_dict(),
        "too_few_samples_for_a_late_fall": int(seen.too_few_if_late.sum()),
        "visited_once": int(((table.visits == 1) & table.trained).sum()),
        **_raw_falls(findings.stretches),
        "sources": _sources(findings, estimates),
        "forgotten_prompts": _quoted(prompts, forgotten[["key", "source", "shape", "before", "after", "p_value"]]),
        "curves": curves.curves_of(prompts, findings.recorded),
    }
    if prompts.name == TRAINING:
        figures |= _training_figures(findings)
    if findings.recorded is not None:
        figures |= _memory_figures(findings.recorded)
    return figures


def _sources(findings: Findings, estimates: Estimates) -> list[Figures]:
    """The figures of each source, with the protected first and then the largest."""
    members = curves.source_groups(findings.prompts)
    by = ["source", "protected"]
    counts = _counts(findings, findings.table, by)
    # A latest rate of only some of a source's prompts would not compare with the first rate of all.
    counts.loc[findings.table.groupby(by).not_sampled_again.any(), "last_pass_rate"] = np.nan
    sources = _records(counts.loc[list(members)])
    steps = findings.prompts.visits.step.to_numpy()
    length = findings.prompts.length
    for place, (source, prompts) in enumerate(zip(sources, members.values(), strict=True)):
        visited = prompts[length[prompts] > 0]
        first = findings.prompts.first[visited]
        first_step = steps[first].min() if len(visited) else 0
        source |= {"first_step": int(first_step), "last_step": int(steps[first + length[visited] - 1].max(initial=0))}
        source |= estimates.of(prompts) if place < LISTED_SOURCES else estimates.NONE
    return sources


def waste_of(run: Run) -> Figures | None:
    """What training spent on groups with equal rewards, in the finest unit that the files show. None if they do not."""
    shown = [
        each for each in (run.sets[0], run.dumped) if each and each.name == TRAINING and "equal_rewards" in each.visits
    ]
    for unit in ("tokens", "characters", "count"):
        for prompts in shown:
            visits = prompts.visits
            if unit not in visits:
                continue
            spent = visits[unit].where(_is_trained_group(prompts), 0)
            if total := int(spent.sum()):
                always = int(spent[visits.equal_rewards & (visits.successes == visits["count"])].sum())
                never = int(spent[visits.equal_rewards & (visits.successes == 0)].sum())
                name = "rollouts" if unit == "count" else unit
                return {"unit": name, "total": total, "always_right": always, "never_right": never}
    return None


def _is_trained_group(prompts: PromptSet) -> pd.Series:
    """Which visits were to give a gradient, and show whether they could. Step 0 is pre-init."""
    visits = prompts.visits
    return prompts.prompts.trained.to_numpy()[visits.prompt] & curves.groups_of(visits) & (visits.step > 0)


def _counts(findings: Findings, rows: pd.DataFrame, by: list[str]) -> pd.DataFrame:
    """The numbers of prompts and the mean pass rates of some `rows` of `findings.table`, for each value of `by`."""
    groups = rows.groupby(by)
    counts = groups[["forgotten", "recovered", "cut_off", "too_few_samples", "never_solved"]].sum()
    return counts.assign(prompts=groups.size()).join(mean_rates(findings, rows, by))


def _points_cut_off(prompts: PromptSet) -> float:
    """How much more of the rollouts was cut off at the prompts' latest visits than at their first, in points."""
    revisited = prompts.length > 1
    if "cut_off" not in prompts.visits or not revisited.any():
        return 0.0
    shares = (prompts.visits.cut_off / prompts.visits["count"]).to_numpy()
    first = prompts.first[revisited]
    return float(100 * (shares[first + prompts.length[revisited] - 1] - shares[first]).mean())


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
        spans = spans[findings.table.trained[spans.index]]
        unseen = int(((spans["first"] < stage_starts[-1]) & (spans["last"] <= stage_starts[-1])).sum())
    groups = _is_trained_group(prompts)
    return {
        "pooled": int(findings.table.pooled.sum()),
        "filtered": findings.recorded is None and prompts.seems_filtered(),
        "stage_starts": stage_starts,
        "unseen_in_last_stage": unseen,
        "group_size": float(visits["count"][groups].median()) if groups.any() else None,
        "no_signal_share": float(visits.equal_rewards[groups].mean()) if groups.any() else None,
    }


def _memory_figures(recorded: Recorded) -> Figures:
    table = recorded.prompts.prompts
    # The page is made to be shared, and a transcript may be private.
    unanchored = table[table.unanchored & ~table.key.map(is_transcript)]
    return {
        "mastered": int(recorded.bank.groupby("prompt").mastered.last().sum()),
        "rollouts_saved": int(recorded.rests.rollouts.sum()),
        "slip": float(table.slip.mean()) if table.slip.notna().any() else None,
        "protected_never_solved": _quoted(recorded.prompts, unanchored[["key", "source"]]),
    }


def _quoted(prompts: PromptSet, rows: pd.DataFrame) -> list[Figures]:
    """Some rows of a table of prompts, each with the end of its `text`."""
    by_prompt = rows.to_dict("index")
    return [row | {"text": prompts.text_of(prompt)[-_QUOTED_CHARACTERS:]} for prompt, row in by_prompt.items()]


def _records(groups: pd.DataFrame) -> list[Figures]:
    """The rows of a grouped table as JSON values, each with its group's name. NaN becomes None."""
    return groups.astype(object).where(groups.notna(), None).reset_index().to_dict("records")
