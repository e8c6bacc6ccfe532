"""A folder of verl's dumps as a `PromptSet`.

Only counts and byte offsets stay in memory. Texts are fetched again for the prompts that a caller asks about.
"""

import math
import weakref
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd

from retain_grpo.core.rewards import REWARD_TOLERANCE, UNIT_RANGE
from retain_grpo.core.success import SuccessRule
from retain_grpo.runs.dump_file import dump_files, group_in, read_dump, row_at, unpacked
from retain_grpo.runs.prompt_set import (
    TRAINING,
    UNKNOWN_SOURCE,
    PromptSet,
    Response,
    by_prompt,
    gold_text,
    prompt_table,
)
from retain_grpo.runs.tally import NO_ROW, Omissions, key_of, latest_response
from retain_grpo.tables.cells import Row
from retain_grpo.util.errors import RetainError
from retain_grpo.util.progress import progress

# What verl adds to a row itself. The other fields are the reward function's.
_VERL_FIELDS = frozenset(("input", "output", "gts", "score", "step", "reward", "uid", "request_id"))
_VISIT_TYPE = np.dtype(
    [
        *((name, np.int32) for name in ("prompt", "step", "count", "successes", "cut_off", "characters")),
        ("reward", np.float32),
        ("right_at", np.int64),  # the byte offset of a right rollout, not an overlong one if it can be, or NO_ROW
        ("wrong_at", np.int64),
        ("equal_rewards", np.bool_),
        ("pooled", np.bool_),  # whether its uids name several groups
    ]
)
_LISTED_SCORES = 8
MOSTLY_POOLED = (
    "several groups share a text and a ground truth in most steps, as prompts that differ only in an image "
    "do. Dumps cannot tell them apart, so they were pooled. Train with +preset=watch, which can"
)


@dataclass(frozen=True)
class Judging:
    """How a logged rollout is told right from wrong."""

    rule: SuccessRule = field(default_factory=SuccessRule)
    reward_range: tuple[float, float] | None = None

    @property
    def has_default_threshold(self) -> bool:
        """Whether a score of 1 or more counts as right only because the user has said nothing."""
        return self.rule.success_threshold is None and self.reward_range is None

    def doubt_about(self, scores: Collection[float]) -> str | None:
        """Why a log's distinct `scores` do not show which rollouts are right. None if they do, or the user has said."""
        return _doubt_about(sorted(scores)) if self.has_default_threshold else None

    def notes_on(self, scores: Collection[float], any_right: bool, log: Path) -> list[str]:
        """A sentence on a log whose distinct `scores` hardly suit the threshold, or else none."""
        if not any_right and len(scores) > 1:
            return [
                f"Nothing in {log} counts as right: the best score is {max(scores):g}. "
                "Set --success_key, --success_threshold or --reward_range."
            ]
        if self.has_default_threshold and max(scores, default=1) > 1:
            return [f"Scores in {log} reach {max(scores):g}, and 1 or more counts as right."]
        return []


@dataclass(slots=True)
class _Visit:
    """A prompt's rollouts in one file, tallied as they are read."""

    first_score: float
    first_uid: object
    last_uid: object = None
    count: int = 0
    successes: int = 0
    cut_off: int = 0
    characters: int = 0
    reward: float = 0.0
    right_at: int = NO_ROW
    wrong_at: int = NO_ROW
    equal_rewards: bool = True

    def record(self, prompt: int, step: int) -> tuple:
        """The fields of _VISIT_TYPE."""
        pooled = group_in(self.first_uid) != group_in(self.last_uid)  # verl sorts a dump by uid
        counts = (self.count, self.successes, self.cut_off, self.characters, self.reward)
        return prompt, step, *counts, self.right_at, self.wrong_at, self.equal_rewards, pooled


class Dumps:
    """One folder of dumps, read into `prompts`, a set called `name`. Raises RetainError if it holds no rollout.

    A prompt is an `input` with its `gts`, and its rows in one file are one visit.
    """

    def __init__(self, folder: Path, name: str, judging: Judging) -> None:
        self._folder = folder
        self._judging = judging
        self._files = dump_files(folder)
        if not self._files:
            raise RetainError(f"{folder} holds none of verl's dumps, which are named <step>.jsonl.")
        self._scratch = TemporaryDirectory()  # since a compressed dump cannot be read from its middle
        weakref.finalize(self, self._scratch.cleanup)
        self._numbers: dict[str, int] = {}
        self._sources: list[str] = []
        self._left_out = Omissions()
        self._scores: set[float] = set()  # of the rows that have no verdict, rounded so that they stay few
        self._has_verdicts = False
        self._names_groups = False
        # Rows repeat a few outcomes millions of times.
        self._is_success = lru_cache(maxsize=4096, typed=True)(self._judge)

        steps = progress(self._files, f"Reading {name} dumps", "step")
        visits = by_prompt(pd.DataFrame(np.concatenate([self._read_step(step) for step in steps]), copy=False))
        if visits.empty:
            raise RetainError(" ".join([f"{folder} holds no rollout with a score.", *self._left_out.sentences()]))
        table = prompt_table(list(self._numbers), self._sources)
        self.prompts = PromptSet(name, table, visits, lambda prompt: self.row_of(prompt)["input"])
        self.prompts.find_response = partial(latest_response, self.prompts, self._response_at)
        self.prompts.gold_of = lambda prompt: gold_text(self.row_of(prompt).get("gts"))
        self.prompts.doubt = judging.doubt_about(self._scores)
        if name == TRAINING:  # validation pools the same rows at every step, so its visits stay comparable
            self._mark_pooled()

    def row_of(self, prompt: int) -> Row:
        """One of a prompt's rollouts, as verl dumped it."""
        step, *offsets = (self.prompts.of_prompt(prompt, name)[0] for name in ("step", "right_at", "wrong_at"))
        return self._row_at(step, max(offsets))

    def notes(self) -> list[str]:
        """Sentences on what a reader should know about the counts in `prompts`."""
        notes = self._left_out.sentences()
        rule = self._judging.rule
        folder = self._folder
        visits = self.prompts.visits
        if rule.success_key not in (None, SuccessRule().success_key) and not self._has_verdicts:
            notes.append(f"No row in {folder} has a number under {rule.success_key!r}, so scores decide success.")
        notes += self._judging.notes_on(self._scores, visits.successes.any(), folder)
        if self.prompts.seems_filtered():
            notes.append(
                f"Every group in {folder} has both right and wrong rollouts, as under filter_groups. verl dumps "
                "no group that it drops, so a prompt that falls to 0 vanishes unseen. +preset=watch sees those."
            )
        return notes

    def _mark_pooled(self) -> None:
        """Mark the prompts that had several groups in one step. Those may be other prompts at each step."""
        visits = self.prompts.visits
        pooled = visits.pooled if self._names_groups else visits["count"] >= 2 * visits["count"].mode()[0]
        self.prompts.prompts.loc[visits.prompt[pooled].unique(), "pooled"] = True
        if pooled.mean() > 0.5 and not self.prompts.doubt:  # --data may lift this doubt, and must lift no other
            self.prompts.doubt = MOSTLY_POOLED

    def _read_step(self, step: int) -> np.ndarray:
        """One dump's visits, as records of _VISIT_TYPE. A dump that gives none is named in the notes."""
        try:
            visits = self._visits_in(step)
        except OSError as error:
            raise RetainError(f"Cannot read {self._files[step]}: {error}. Mend it, or move it away.") from None
        if not visits:
            self._left_out.add("Dumps left out because they hold no rollout that can be read", self._files[step])
        self._names_groups = self._names_groups or any(group_in(visit.first_uid) for visit in visits.values())
        return np.array([visit.record(prompt, step) for prompt, visit in visits.items()], dtype=_VISIT_TYPE)

    def _visits_in(self, step: int) -> dict[int, _Visit]:
        path = self._files[step]

        def leave_out(reason: str, line: int) -> None:
            self._left_out.add(f"Lines left out because they {reason}", f"{path}, line {line}")

        visits: dict[int, _Visit] = {}
        success_key = self._judging.rule.success_key or ""
        low, high = self._judging.reward_range or UNIT_RANGE
        latest = None
        for offset, row in read_dump(path, leave_out):
            score = row["score"]
            if (identity := (row["input"], row.get("gts"))) != latest:  # a group's rows mostly stand together
                latest = identity
                visit = visits.setdefault(self._number_of(row), _Visit(score, row.get("uid")))
            verdict = row.get(success_key)
            has_verdict = verdict is not None and not isinstance(verdict, (list, dict))
            if self._is_success(score, verdict, tuple(row)) if has_verdict else self._is_success(score):
                visit.successes += 1
                if visit.right_at == NO_ROW or not row.get("overlong"):
                    visit.right_at = offset
            else:
                visit.wrong_at = offset
                if row.get("overlong"):  # the one sign in a dump that a response ran out of room, and only under DAPO
                    visit.cut_off += 1
            visit.count += 1
            if score > low:
                visit.reward += 1 if score >= high else (score - low) / (high - low)
            if type(output := row.get("output")) is str:
                visit.characters += len(output)
            visit.last_uid = row.get("uid")
            if score != visit.first_score and abs(score - visit.first_score) > REWARD_TOLERANCE:
                visit.equal_rewards = False
        return visits

    def _row_at(self, step: int, offset: int) -> Row:
        return row_at(unpacked(self._files[step], self._scratch.name), offset)

    def _number_of(self, row: Row) -> int:
        key = key_of(row["input"], row.get("gts"))
        if key not in self._numbers:
            self._numbers[key] = len(self._numbers)
            self._sources.append(str(row.get("data_source") or UNKNOWN_SOURCE))
        return self._numbers[key]

    def _judge(self, score: float, verdict: Any = None, fields: tuple[str, ...] = ()) -> bool:
        """Whether a row is right. `verdict` is its value under the success key, and `fields` names all its values."""
        rule = self._judging.rule
        returned = {name: verdict if name == rule.success_key else None for name in fields if name not in _VERL_FIELDS}
        # verl repeats a bare score as `acc`, so one that differs came in a dict, with a `score` of its own.
        repeats_score = type(verdict) in (int, float) and abs(verdict - score) <= REWARD_TOLERANCE * max(1, abs(score))
        if not repeats_score and "overlong" not in returned:
            returned["score"] = score
        if rule.verdict(returned) is not None:
            self._has_verdicts = True
        else:
            # Beside `overlong`, `acc` is the function's own score, from before verl's length penalty.
            has_own_score = "overlong" in returned and type(verdict) in (int, float) and math.isfinite(verdict)
            self._scores.add(float(f"{verdict if has_own_score else score:.6g}"))
        return rule.is_success(score, returned, (self._judging.reward_range or UNIT_RANGE)[1])

    def _response_at(self, step: int, offset: int, right: bool) -> Response:
        row = self._row_at(step, offset)
        return Response(step, right, float(row["score"]), str(row.get("output", "")), bool(row.get("overlong")))


def _doubt_about(scores: list[float]) -> str | None:
    """Why some distinct scores, in order, do not show which rollouts are right. None if they do.

    They do if each is either the full score, or both below 1 and nearer to the worst score than to the full one.
    One in between may be a right answer with a penalty, or a wrong answer with a bonus.
    """
    full = max([1, *scores])
    halfway = (min([0, *scores]) + full) / 2
    if not any(min(halfway, 1) <= score < full for score in scores):
        return None
    if len(scores) <= _LISTED_SCORES:
        seen = ", ".join(f"{score:g}" for score in scores)
    else:
        seen = f"{len(scores):,} values from {scores[0]:g} to {scores[-1]:g}"
    return (
        f"the scores ({seen}) do not show which rollouts are right. Give the least score of a right answer as "
        "--success_threshold. Until then, the pass rates count 1 or more as right"
    )
