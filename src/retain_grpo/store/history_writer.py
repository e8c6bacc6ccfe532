"""Writes a run's history. `history.py` has the format, and reads it."""

import shlex
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from retain_grpo.core.bank import PromptMemoryBank
from retain_grpo.core.groups import NO_GROUP, Groups
from retain_grpo.data.keys import PromptIdentity, source_of
from retain_grpo.store import history
from retain_grpo.util.errors import RetainError
from retain_grpo.util.files import copy_file, write_json
from retain_grpo.util.log import logger
from retain_grpo.util.types import Bools, Floats, Ints, PromptKey

_DAMAGED = "_damaged"


@dataclass(frozen=True)
class PromptList:
    """The prompts of a run's files, and what it does with each. An earlier stage's may be protected too."""

    prompts: Mapping[str, PromptIdentity]
    trained: Collection[PromptKey]
    protected: Collection[PromptKey] = ()


@dataclass(frozen=True)
class Lengths:
    """How long a step's responses were. Both fields are (rollouts,)."""

    tokens: Ints
    cut_off: Bools  # wrong, and as long as a response may be


class History:
    """Writes a run's `prompt_history` folder.

    Call `begin` once. At each step call the `record` methods and then `try_flush`. Call `flush` before each checkpoint,
    which stores `segments`.
    """

    def __init__(self, run_dir: Path, check_lock: Callable[[], None] = lambda: None) -> None:
        """`check_lock` raises if the folder is no longer this run's to write to."""
        self.segments: list[str] = []
        self._check_lock = check_lock
        self._folder = run_dir / history.FOLDER
        self._buffers: dict[str, list[pa.Table]] = {history.SEGMENTS: [], history.SLIP_SEGMENTS: []}
        self._listed = 0  # how many of the segments the folder's list names
        self._failing = False  # whether the last `try_flush` failed

    def record(
        self, step: int, groups: Groups, mastered: Bools, review_intervals: Ints, lengths: Lengths | None = None
    ) -> None:
        """Add a row for each prompt that the step visited. The two arrays are (prompts,), as `groups.keys` is."""
        counts = {"successes": groups.successes, "count": groups.count, "group_mean": groups.group_mean}
        counts["tokens"] = _by_prompt(groups, lengths.tokens if lengths else 0)
        counts["cut_off"] = _by_prompt(groups, lengths.cut_off if lengths else 0)
        self._add_visits(step, groups.keys, counts, groups.after.mean, mastered, review_intervals)

    def record_start(self, step: int, bank: PromptMemoryBank, keys: Iterable[PromptKey]) -> None:
        """Add the starting bank's entries for `keys`, as visits of no rollouts."""
        if known := [key for key in keys if key in bank]:
            entries = bank.entries(known)
            means = entries.mean
            none = np.zeros(len(known), dtype=np.int64)
            counts = {"successes": none, "count": none, "group_mean": means, "tokens": none, "cut_off": none}
            self._add_visits(step, known, counts, means, bank.are_mastered(entries), none)

    def record_slip(self, step: int, slips: Mapping[PromptKey, float]) -> None:
        """Add a row for each response that the step drew as an anchor."""
        if slips:
            columns = {"step": np.full(len(slips), step), "key": list(slips), "slip": list(slips.values())}
            self._buffers[history.SLIP_SEGMENTS].append(pa.table(columns))

    def written(self) -> Iterator[pa.Table]:
        """The visits in the segments so far, in order. `begin` has already warned of any that are lost."""
        return history.read_segments(self._folder, warn=lambda _: None, names=self.segments)

    def flush(self, step: int) -> None:
        """Write the rows since the last flush as new segments. After an OSError it can be called again."""
        self._check_lock()
        for pattern, buffer in self._buffers.items():
            if buffer:
                # The count orders the segments of one step. Its letter puts them after any of an earlier release.
                name = pattern.replace("*", f"{step:09}_n{len(self.segments):07}_{uuid.uuid4().hex[:8]}")
                history.write_table(self._folder / name, pa.concat_tables(buffer))
                self.segments.append(name)
                buffer.clear()
        if self._listed != len(self.segments):
            self._write_list()

    def try_flush(self, step: int) -> None:
        """Flush, so that a kill does not cost the rows. If the disk is full, they wait, and training goes on."""
        try:
            self.flush(step)
        except OSError as error:
            if not self._failing:
                logger.warning("Step %d: the history is held in memory until it can be written: %s", step, error)
            self._failing = True
        else:
            self._failing = False

    def begin(
        self, prompts: PromptList, segments: list[str], earlier_run: Path | None = None, continues: bool = False
    ) -> None:
        """Start the history from the `segments` that a checkpoint lists, and write the table of its prompts.

        `earlier_run` is the folder that the memory came from. With `continues`, this history is that run's, resumed.
        """
        self._check_lock()
        origin = self._folder if earlier_run is None else earlier_run / history.FOLDER
        earlier = history.prompt_rows(origin / history.PROMPTS_FILE) if earlier_run else []
        self.segments = list(segments)
        self._set_others_aside()
        self._write_list()
        self._fetch_segments(origin)
        history.write_table(self._folder / history.PROMPTS_FILE, _prompt_table(prompts, earlier, continues))

    def _set_others_aside(self) -> None:
        """Move the segments that are not this history's to a folder that reads as the history they were part of."""
        others = sorted({path.name for path in history.segments_in(self._folder)} - set(self.segments))
        if not others:
            return
        # The folder is named after the segment that moves last, so a launch that follows a kill here finds it again.
        last = history.last_step(others[-1:])
        unique = Path(others[-1]).stem.rpartition("_")[2]
        aside = self._folder / history.SUPERSEDED / f"{history.ASIDE_PREFIX}{last}_{unique}"
        _write_list(aside, history.segment_names(self._folder, logger.warning))
        if (self._folder / history.PROMPTS_FILE).exists():
            copy_file(self._folder / history.PROMPTS_FILE, aside / history.PROMPTS_FILE)
        for name in others:
            (self._folder / name).replace(aside / name)
        resumed = max(history.last_step(self.segments), 0)
        if last > 0:  # pre-init alone comes back from its journal
            logger.warning(
                "An earlier launch in this folder got to step %d, and this one takes over %s. That launch's history "
                "is set aside, whole. To see it, run: retain-grpo report %s",
                last,
                f"its history up to step {resumed}" if self.segments else "none of its history",
                shlex.quote(str(aside)),
            )

    def _fetch_segments(self, origin: Path) -> None:
        """Put a whole copy of each segment in the folder, from `origin` or from where it was set aside if need be."""
        copies = history.copies_by_name([self._folder, origin])
        problems = {}
        for name in self.segments:
            own = self._folder / name
            whole = next(filter(_is_whole, copies.get(name, [])), None)
            if whole is not None and whole != own:
                copy_file(whole, own)
            elif whole is None and name in copies:
                problems[name] = f"{copies[name][0]} is damaged"
                if own.exists():  # where pandas would read it without a word
                    (self._folder / _DAMAGED).mkdir(exist_ok=True)
                    own.replace(self._folder / _DAMAGED / name)
        missing = set(self.segments) - copies.keys()
        for pattern in self._buffers:
            for gap in history.describe_gaps(origin, pattern, self.segments, missing, problems):
                logger.warning("%s The bank is not affected.", gap)

    def _write_list(self) -> None:
        _write_list(self._folder, self.segments)
        self._listed = len(self.segments)

    def _add_visits(
        self,
        step: int,
        keys: list[PromptKey],
        counts: Mapping[str, object],
        means: Floats,
        mastered: Bools,
        review_intervals: Ints,
    ) -> None:
        columns = {
            "step": np.full(len(keys), step, dtype=np.int64),
            "key": pa.array(keys, pa.string()),
            **counts,
            "mu": means,
            "mastered": mastered,
            "review_interval": review_intervals,
        }
        self._buffers[history.SEGMENTS].append(pa.table(columns))


def _by_prompt(groups: Groups, values: Ints | Bools | int) -> Ints:
    """Each prompt's sum over its valid rollouts: from (rollouts,), or one value for all, to (prompts,)."""
    valid = groups.of_rollout != NO_GROUP
    weights = np.broadcast_to(values, valid.shape)[valid]
    return np.bincount(groups.of_rollout[valid], weights, len(groups.keys)).astype(np.int64)


def _write_list(folder: Path, segments: list[str]) -> None:
    """List a history's segments, so that a reader of its folder alone notices a missing one."""
    write_json(folder / history.LIST_FILE, {"format": history.FORMAT, "version": history.VERSION, "segments": segments})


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
        history.read_table(path)
    except RetainError:
        return False
    return True
