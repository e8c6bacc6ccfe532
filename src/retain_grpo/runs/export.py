"""Chooses prompts of finished runs, and copies their rows out of the user's own data files.

Only training prompts are ever chosen: to protect or train on a held-out prompt would spoil it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from retain_grpo.runs.data_files import DataFiles, write_rows
from retain_grpo.runs.findings import Findings
from retain_grpo.runs.prompt_set import TRAINING
from retain_grpo.tables.rows import read_rows
from retain_grpo.util.errors import RetainError

_NONE_NAMED = (
    "no training prompt can be named as forgotten, which takes more rollouts than to count them. "
    "--pass_rate chooses by the recent visits, with no test"
)


@dataclass(frozen=True)
class Choice:
    """Which prompts to export. A prompt must meet all that is set."""

    forgotten: bool = False
    keys: frozenset[str] | None = None
    pass_rate: tuple[float, float] | None = None  # the least and the most, over the recent visits


def selected_keys(path: Path) -> frozenset[str]:
    """The keys in a CSV file that the page saved, or in any table with a `key` column.

    A row that was sampled outside training has that place before its key, so that no training prompt answers to it.
    """
    keys = set()
    for place, row in read_rows(path, lambda names: "key" in names):
        if not row.get("key"):
            raise RetainError(f"{place} has no `key`. Give the file that the page's export button saved.")
        # The page puts an apostrophe before a cell that a spreadsheet would take for a formula.
        key = str(row["key"]).removeprefix("'")
        sampled_in = row.get("sampled_in") or TRAINING
        keys.add(key if sampled_in == TRAINING else f"{sampled_in}: {key}")
    return frozenset(keys)


def export(runs: Sequence[list[Findings]], choice: Choice, data: DataFiles, path: Path) -> list[str]:
    """Write the chosen prompts' rows as a parquet file. Returns sentences on what was written and what was left out.

    `runs` has each run's findings. Raises RetainError if there is no row to write.
    """
    training = [each for run in runs for each in run if each.prompts.name == TRAINING]
    if not training:
        raise RetainError(f"{path} was not written: these files hold no training prompts, and no others are exported.")
    if (choice.forgotten or choice.pass_rate) and all(each.prompts.doubt for each in training):
        raise RetainError(f"{path} was not written: there is no verdict.")
    table = pd.concat(each.table for each in training)
    left_out = []
    if choice.keys is not None:
        if strangers := len(choice.keys - {*table.key, *table.own_key}):
            left_out.append(f"Left out {strangers:,} selected prompts that are held out, or are not of these runs.")
        table = table[table.key.isin(choice.keys) | table.own_key.isin(choice.keys)]
    if choice.pass_rate:
        candidates = data.texts.keys() if choice.keys is None else set(table.key)
        if unknown := len(candidates - _row_keys(table[table.recent_pass_rate.notna()])):
            left_out.append(f"Left out {unknown:,} prompts of --data that have no pass rate in training.")
        table = table[table.recent_pass_rate.between(*choice.pass_rate)]
    if choice.forgotten:
        table = table[table.forgotten]

    keys = _row_keys(table)
    rows = data.rows(keys)
    if not rows:
        none = _NONE_NAMED if choice.forgotten else "no training prompt was chosen"
        cause = "no chosen prompt is in the --data files" if keys else none
        raise RetainError(" ".join([f"{path} was not written: {cause}.", *left_out]))
    write_rows(path, rows.values())
    return [f"Wrote {len(rows):,} of {len(keys):,} chosen prompts to {path}", *left_out]


def _row_keys(table: pd.DataFrame) -> set[str]:
    """The keys of all the rows that some prompts stand for."""
    return set(table.key).union(*table.copies)
