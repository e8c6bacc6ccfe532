"""Writes a run's history. `history.py` has the format, and reads it."""

import uuid
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from retain_grpo.core.bank import PromptMemoryBank, is_mastered
from retain_grpo.core.groups import Groups
from retain_grpo.data.keys import PromptIdentity, source_of
from retain_grpo.store.history import (
    FOLDER,
    FORMAT,
    LIST_FILE,
    PROMPTS_FILE,
    SEGMENTS,
    SLIP_SEGMENTS,
    SUPERSEDED,
    VERSION,
    describe_gap,
    prompt_rows,
    read_table,
    segments_in,
    write_table,
)
from retain_grpo.util.errors import RetainError
from retain_grpo.util.files import copy_file, write_json
from retain_grpo.util.log import logger
from retain_grpo.util.types import Floats, Ints, PromptKey

_DAMAGED = "_damaged"


@dataclass(frozen=True)
class PromptList:
    """The prompts of a run's files, and what it does with each. An earlier stage's may be protected too."""

    prompts: Mapping[str, PromptIdentity]
    trained: Collection[PromptKey]
    protected: Collection[PromptKey] = ()


class History:
    """Writes a run's `prompt_history` folder.

    Call `begin` once, the `record` methods at each step, and `flush` before each checkpoint, which stores `segments`.
    """

    def __init__(self, run_dir: Path) -> None:
        self.segments: list[str] = []
        self._folder = run_dir / FOLDER
        self._buffers: dict[str, list[pa.Table]] = {SEGMENTS: [], SLIP_SEGMENTS: []}

    def record(self, step: int, groups: Groups, rollout_n: int, review_intervals: Ints) -> None:
        """Add a row for each prompt that the step visited. `review_intervals` is (prompts,), as `groups.keys` is."""
        counts = {"successes": groups.successes, "count": groups.count, "group_mean": groups.group_mean}
        self._add_visits(step, groups.keys, counts, groups.after.mean, rollout_n, review_intervals)

    def record_start(self, step: int, bank: PromptMemoryBank, keys: Iterable[PromptKey]) -> None:
        """Add the starting bank's entries for `keys`, as visits of no rollouts."""
        if known := [key for key in keys if key in bank]:
            means = bank.entries(known).mean
            none = np.zeros(len(known), dtype=np.int64)
            counts = {"successes": none, "count": none, "group_mean": means}
            self._add_visits(step, known, counts, means, bank.settings.rollout_n, none)

    def record_slip(self, step: int, slips: Mapping[PromptKey, float]) -> None:
        """Add a row for each response that the step drew as an anchor."""
        if slips:
            columns = {"step": np.full(len(slips), step), "key": list(slips), "slip": list(slips.values())}
            self._buffers[SLIP_SEGMENTS].append(pa.table(columns))

    def flush(self, step: int) -> None:
        """Write the rows since the last flush as new segments."""
        for pattern, buffer in self._buffers.items():
            if buffer:
                name = pattern.replace("*", f"{step:09}_{uuid.uuid4().hex[:8]}")
                write_table(self._folder / name, pa.concat_tables(buffer))
                self.segments.append(name)
                buffer.clear()
                self._write_list()

    def begin(
        self, prompts: PromptList, segments: list[str], earlier_run: Path | None = None, continues: bool = False
    ) -> None:
        """Start the history from the `segments` that a checkpoint lists, and write the table of its prompts.

        `earlier_run` is the folder that the memory came from. With `continues`, this history is that run's, resumed.
        """
        origin = self._folder if earlier_run is None else earlier_run / FOLDER
        earlier = prompt_rows(origin / PROMPTS_FILE) if earlier_run else []
        self.segments = list(segments)
        self._write_list()
        self._keep_only(segments, origin)
        write_table(self._folder / PROMPTS_FILE, _prompt_table(prompts, earlier, continues))

    def _keep_only(self, segments: list[str], origin: Path) -> None:
        """Make the folder hold just `segments`, fetching whole copies from `origin` where it must.

        Others are set aside, in case their checkpoint is resumed later.
        """
        aside = self._folder / SUPERSEDED
        for path in segments_in(self._folder):
            if path.name not in segments:
                aside.mkdir(exist_ok=True)
                path.replace(aside / path.name)
        for name in segments:
            places = dict.fromkeys(folder / name for folder in (self._folder, aside, origin, origin / SUPERSEDED))
            copies = [path for path in places if path.exists()]
            whole = next(filter(_is_whole, copies), None)
            own = self._folder / name
            if whole is None:
                problem = f"{copies[0]} is damaged" if copies else f"{origin / name} is missing"
                logger.warning("%s The bank is not affected.", describe_gap(problem, name, segments))
                if own.exists():  # where pandas would read it without a word
                    (self._folder / _DAMAGED).mkdir(exist_ok=True)
                    own.replace(self._folder / _DAMAGED / name)
            elif whole != own:
                copy_file(whole, own)

    def _write_list(self) -> None:
        """List the segments, so that a reader of this folder alone notices a missing one."""
        write_json(self._folder / LIST_FILE, {"format": FORMAT, "version": VERSION, "segments": self.segments})

    def _add_visits(
        self,
        step: int,
        keys: list[PromptKey],
        counts: Mapping[str, object],
        means: Floats,
        rollout_n: int,
        review_intervals: Ints,
    ) -> None:
        columns = {
            "step": np.full(len(keys), step, dtype=np.int64),
            "key": pa.array(keys, pa.string()),
            **counts,
            "mu": means,
            "mastered": is_mastered(means, rollout_n),
            "review_interval": review_intervals,
        }
        self._buffers[SEGMENTS].append(pa.table(columns))


def _prompt_table(prompts: PromptList, earlier: list[dict[str, Any]], continues: bool) -> pa.Table:
    """A row for each of a run's prompts. Of the `earlier` rows, a new stage takes over only the protected prompts'."""
    texts = {row["key"]: row["text"] for row in earlier if continues or row["key"] in prompts.protected}
    sources = {row["key"]: row["data_source"] for row in earlier}
    trained_before = {row["key"] for row in earlier if continues and row["trained"]}
    rows = []
    for key in dict.fromkeys([*texts, *prompts.protected, *prompts.prompts]):
        prompt = prompts.prompts.get(str(key))
        rows.append(
            {
                "key": key,
                "data_source": prompt.data_source if prompt else sources.get(key, source_of(str(key))),
                "text": prompt.preview if prompt else texts.get(key, ""),
                "trained": key in prompts.trained or key in trained_before,
                "protected": key in prompts.protected,
            }
        )
    return pa.Table.from_pylist(rows)


def _is_whole(path: Path) -> bool:
    try:
        read_table(path)
    except RetainError:
        return False
    return True
