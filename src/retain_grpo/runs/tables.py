"""The public `retain_grpo.load_run`: a run as pandas tables, read and judged as the report does."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from retain_grpo.core.settings import parse_reward_range
from retain_grpo.core.success import SuccessRule
from retain_grpo.runs.data_files import DataFiles
from retain_grpo.runs.dumps import Judging
from retain_grpo.runs.findings import Findings, judge
from retain_grpo.runs.run import read_runs
from retain_grpo.runs.run_files import RunFiles
from retain_grpo.runs.table_columns import TableColumns
from retain_grpo.util.types import PathLike

_OF_PROMPTS = [
    *("key", "source", "protected", "visits", "first_pass_rate", "last_pass_rate", "recent_pass_rate"),
    *("forgotten", "recovered", "cut_off", "too_few_samples", "never_solved", "p_value", "slip"),
]
_OF_VISITS = ["step", "count", "successes", "cut_off", "tokens", "characters"]


@dataclass(frozen=True)
class RunTables:
    """A run's `prompts` and their `visits`. Both tables have `set` and `key`, on which they join.

    `notes` are what the report would say about the run's files, such as lines that were left out.
    """

    prompts: pd.DataFrame
    visits: pd.DataFrame
    notes: list[str]


def load_run(
    path: PathLike | pd.DataFrame,
    data: PathLike | Sequence[PathLike] = (),
    *,
    prompt_key: str = "prompt",
    success_key: str | None = "acc",
    success_threshold: float | None = None,
    reward_range: tuple[float, float] | None = None,
    prompt_column: str | None = None,
    step_column: str | None = None,
    successes_column: str | None = None,
    count_column: str | None = None,
    response_column: str | None = None,
    source_column: str | None = None,
    answer_column: str | None = None,
) -> RunTables:
    """Read a run into tables of its prompts and their visits.

    `path` is a folder with verl's dumps or a history in it, or a plain table: a file, a folder of them or a DataFrame.
    `data` names the run's verl files, whose columns are then joined to `prompts`. One whose name is taken gets the
    suffix `_data`. The other arguments are the flags of `retain-grpo report`. Raises RetainError for bad input.
    """
    files = DataFiles([Path(data)] if isinstance(data, str | os.PathLike) else list(map(Path, data)), prompt_key)
    judging = Judging(SuccessRule(success_key, success_threshold), parse_reward_range(reward_range))
    named = TableColumns(
        prompt_column, step_column, successes_column, count_column, response_column, source_column, answer_column
    )
    found = (
        RunFiles.of_frame(path, named) if isinstance(path, pd.DataFrame) else RunFiles.find(Path(path), columns=named)
    )
    (run,) = read_runs([found], judging, files)
    findings = judge(run)
    prompts = pd.concat(map(_prompts, findings), ignore_index=True)
    if rows := files.rows(set(prompts.key)):
        columns = pd.DataFrame([rows.get(key, {}) for key in prompts.key])
        prompts = prompts.merge(columns, left_index=True, right_index=True, suffixes=("", "_data"))
    doubts = [f"No verdict on {each.name}: {each.doubt}." for each in run.sets if each.doubt]
    return RunTables(
        prompts,
        pd.concat(map(_visits, findings), ignore_index=True),
        [*run.notes, *doubts],
    )


def _prompts(findings: Findings) -> pd.DataFrame:
    table = findings.table[_OF_PROMPTS].copy()
    table.insert(0, "set", findings.prompts.name)
    table.insert(3, "text", list(map(findings.prompts.text_of, table.index)))
    return table


def _visits(findings: Findings) -> pd.DataFrame:
    visits = findings.prompts.visits
    table = visits.filter(_OF_VISITS).copy()
    table.insert(0, "set", findings.prompts.name)
    table.insert(1, "key", findings.table.key.to_numpy()[visits.prompt])
    return table
