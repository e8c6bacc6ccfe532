"""Reads the `<step>.jsonl` files of verl's `rollout_data_dir` and `validation_data_dir`, a line at a time.

Only counts and byte offsets stay in memory. Texts are fetched again for the prompts that the page shows.
"""

import hashlib
import json
import math
import re
from array import array
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import pandas as pd
from tqdm import tqdm

from retain_grpo.core.rewards import REWARD_TOLERANCE, UNIT_RANGE
from retain_grpo.core.success import SuccessRule
from retain_grpo.runs.prompt_set import (
    TRAINING,
    UNKNOWN_SOURCE,
    VALIDATION,
    PromptSet,
    Response,
    by_prompt,
    plain_prompts,
)
from retain_grpo.tables.cells import Row
from retain_grpo.util.errors import RetainError

MAX_LINE_BYTES = 64 << 20
# What verl adds to a row itself. The other fields are the reward function's.
VERL_FIELDS = frozenset(("input", "output", "gts", "score", "step", "reward", "uid", "request_id"))
_LATER_OUTPUT = re.compile(r"_\d+_[1-9]\d*$")  # a uid is <group>_<rollout>_<output>
_NO_ROW = -1
_GROUPS_THAT_SHOW_FILTERING = 200


@dataclass(frozen=True)
class Judging:
    """How a dumped rollout is told right from wrong."""

    rule: SuccessRule = field(default_factory=SuccessRule)
    reward_range: tuple[float, float] | None = None

    @property
    def full_reward(self) -> float:
        return (self.reward_range or UNIT_RANGE)[1]


@dataclass(slots=True)
class _Group:
    """A prompt's rollouts in one file, with the byte offsets of a right and of a wrong one."""

    count: int = 0
    successes: int = 0
    right_at: int = _NO_ROW
    wrong_at: int = _NO_ROW


def dump_files(folder: Path) -> dict[int, Path]:
    """By step, in order."""
    found = {int(path.stem): path for path in folder.glob("*.jsonl") if re.fullmatch(r"[0-9]{1,9}", path.stem)}
    return dict(sorted(found.items()))


def kind_of(folder: Path) -> str:
    """TRAINING or VALIDATION: by the folder's name, or else by the `reward` field that verl adds in validation."""
    name = folder.resolve().name.lower()
    if re.search(r"(?<![a-z])e?val(s|id|idations?)?(?![a-z])", name):
        return VALIDATION
    if "rollout" in name:
        return TRAINING
    _, line = next(_lines(next(iter(dump_files(folder).values()))), (0, b""))
    return VALIDATION if "reward" in (_parse(line) or ()) else TRAINING


class Dumps:
    """One folder of dumps. A prompt is an `input` with its `gts`, and its rows in one file are one visit."""

    def __init__(self, folder: Path, judging: Judging) -> None:
        self.folder = folder
        self._judging = judging
        self._files = dump_files(folder)
        self._numbers: dict[str, int] = {}
        self._sources: list[str] = []
        self._first_rows: list[tuple[int, int]] = []  # the step and offset of each prompt's first row
        self._left_out: Counter[str] = Counter()
        self._first_left_out: dict[str, str] = {}
        self._least_score = math.inf
        self._best_score = -math.inf
        self._has_verdicts = False
        # Rows repeat a few outcomes millions of times.
        self._is_success = lru_cache(maxsize=4096, typed=True)(self._judge)

    def read(self, name: str) -> PromptSet:
        if not self._files:
            raise RetainError(f"{self.folder} holds none of verl's dumps, which are named <step>.jsonl.")
        columns = {name: array("i") for name in ("prompt", "step", "count", "successes")}
        columns |= {name: array("q") for name in ("right_at", "wrong_at")}
        for step in tqdm(self._files, desc=f"Reading {name} dumps", unit="step", delay=2, leave=False, disable=None):
            groups = self._read_step(step)
            columns["prompt"].extend(groups)
            columns["step"].extend([step] * len(groups))
            for column in _Group.__slots__:
                columns[column].extend([getattr(group, column) for group in groups.values()])
        if not self._numbers:
            raise RetainError(" ".join([f"{self.folder} holds no rollout with a score.", *self._omissions()]))
        visits = by_prompt(pd.DataFrame({name: np.asarray(values) for name, values in columns.items()}, copy=False))
        prompts = PromptSet(name, plain_prompts(list(self._numbers), self._sources), visits, self._text_of)
        prompts.find_response = partial(self._find_response, prompts)
        return prompts

    def first_row(self, prompt: int) -> Row:
        return self._row_at(*self._first_rows[prompt])

    def notes(self, prompts: PromptSet) -> list[str]:
        """What a reader should know about the counts that `read` returned."""
        notes = self._omissions()
        rule = self._judging.rule
        visits = prompts.visits
        remedy = "Set --success_key, --success_threshold or --reward_range."
        if rule.success_key not in (None, SuccessRule().success_key) and not self._has_verdicts:
            notes.append(f"No row in {self.folder} has a number under {rule.success_key!r}, so scores decide success.")
        by_default_threshold = rule.success_threshold is None and self._judging.reward_range is None
        if not visits.successes.any() and self._best_score > self._least_score:
            notes.append(f"Nothing in {self.folder} counts as right: the best score is {self._best_score:g}. {remedy}")
        elif by_default_threshold and not self._has_verdicts and self._best_score > 1 + REWARD_TOLERANCE:
            notes.append(f"Scores in {self.folder} reach {self._best_score:g}, and 1 or more counts as right. {remedy}")
        mixed = (visits.successes > 0) & (visits.successes < visits["count"])
        if prompts.name == TRAINING and len(visits) >= _GROUPS_THAT_SHOW_FILTERING and mixed.all():
            notes.append(
                f"Every group in {self.folder} has both right and wrong rollouts, as under filter_groups. verl dumps "
                "no group that it drops, so a prompt that falls to 0 vanishes unseen. +preset=watch sees those."
            )
        return notes

    def _omissions(self) -> list[str]:
        return [
            f"Lines left out because they {reason}: {count:,}. The first is {self._first_left_out[reason]}."
            for reason, count in self._left_out.items()
        ]

    def _read_step(self, step: int) -> dict[int, _Group]:
        groups: dict[int, _Group] = {}
        latest = None
        for offset, row in self._rollouts(self._files[step]):
            if (identity := (row["input"], row.get("gts"))) != latest:  # a group's rows mostly stand together
                latest = identity
                group = groups.setdefault(self._number_of(row, step, offset), _Group())
            verdict = row.get(self._judging.rule.success_key)
            group.count += 1
            if self._is_success(row["score"], None if isinstance(verdict, list | dict) else verdict, tuple(row)):
                group.successes += 1
                group.right_at = offset
            else:
                group.wrong_at = offset
        return groups

    def _rollouts(self, path: Path) -> Iterator[tuple[int, Any]]:
        """One row for each real rollout, with its byte offset."""
        for number, (offset, line) in enumerate(_lines(path), start=1):
            row = _parse(line)
            if row is None:
                if line.strip():
                    self._leave_out("are cut short, damaged or not verl's", path, number)
                continue
            uid = row.get("uid")
            # Every output of an agent's rollout carries its final reward, and the first has the prompt as its input.
            if isinstance(uid, str) and (uid.startswith("pad") or (uid[-2:] != "_0" and _LATER_OUTPUT.search(uid))):
                continue
            score = row.get("score")
            if isinstance(score, (float, int)) and abs(score) < 1e300:
                yield offset, row
            else:
                self._leave_out("have no finite score", path, number)

    def _leave_out(self, reason: str, path: Path, number: int) -> None:
        self._left_out[reason] += 1
        self._first_left_out.setdefault(reason, f"{path}, line {number}")

    def _number_of(self, row: Row, step: int, offset: int) -> int:
        identity = f"{row['input']}\0{row.get('gts')}".encode(errors="surrogatepass")
        number = self._numbers.setdefault(hashlib.blake2b(identity, digest_size=8).hexdigest(), len(self._numbers))
        if number == len(self._sources):
            self._sources.append(encodable(str(row.get("data_source") or UNKNOWN_SOURCE)))
            self._first_rows.append((step, offset))
        return number

    def _judge(self, score: float, verdict: Any, fields: tuple[str, ...]) -> bool:
        """`verdict` is the row's value under the success key, and `fields` are the names of all its values."""
        rule = self._judging.rule
        returned = {name: verdict if name == rule.success_key else None for name in fields if name not in VERL_FIELDS}
        # verl repeats a bare score as `acc`, so one that differs came in a dict, with a `score` of its own.
        repeats_score = type(verdict) in (int, float) and abs(verdict - score) <= REWARD_TOLERANCE * max(1, abs(score))
        if not repeats_score and "overlong" not in returned:
            returned["score"] = score
        self._has_verdicts |= rule.verdict(returned) is not None
        self._least_score = min(self._least_score, score)
        self._best_score = max(self._best_score, score)
        return rule.is_success(score, returned, self._judging.full_reward)

    def _text_of(self, prompt: int) -> str:
        return self.first_row(prompt)["input"]

    def _find_response(self, prompts: PromptSet, prompt: int, start: int, end: int, right: bool) -> Response | None:
        steps = prompts.of_prompt(prompt, "step")
        for wanted in (right, not right):
            offsets = prompts.of_prompt(prompt, "right_at" if wanted else "wrong_at")
            if len(found := np.flatnonzero((start <= steps) & (steps <= end) & (offsets != _NO_ROW))):
                step = int(steps[found[-1]])
                return Response(step, wanted, str(self._row_at(step, int(offsets[found[-1]])).get("output", "")))
        return None

    def _row_at(self, step: int, offset: int) -> Row:
        with self._files[step].open("rb") as stream:
            stream.seek(offset)
            row = _parse(stream.readline(MAX_LINE_BYTES))
        if row is None:
            raise RetainError(f"{self._files[step]} was rewritten while the report read it. Run the report again.")
        return row


def encodable(text: str) -> str:
    """With lone surrogates, which JSON can spell and UTF-8 cannot, written out."""
    return text.encode(errors="backslashreplace").decode()


def _lines(path: Path) -> Iterator[tuple[int, bytes]]:
    offset = 0
    with path.open("rb") as stream:
        for line in iter(partial(stream.readline, MAX_LINE_BYTES), b""):
            if len(line) == MAX_LINE_BYTES:
                raise RetainError(f"{path} has a line longer than the limit of {MAX_LINE_BYTES >> 20} MiB.")
            yield offset, line
            offset += len(line)


def _parse(line: bytes) -> Row | None:
    """None for a line that is no rollout."""
    try:
        row = orjson.loads(line)
    except ValueError:
        try:
            row = json.loads(line)  # four times slower, but it reads the NaN that verl may write
        except (ValueError, RecursionError):
            return None
    return row if isinstance(row, dict) and isinstance(row.get("input"), str) else None
