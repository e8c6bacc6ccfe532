"""Chooses the prompts of the page's table, the most telling first, until the page is full."""

import heapq
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from retain_grpo.runs.falls import SHAPES
from retain_grpo.runs.prompt_set import TRAINING, PromptSet
from retain_grpo.runs.run import Run

MAX_PROMPTS = 20_000
MAX_PROMPT_CHARACTERS = 20_000
MAX_RESPONSE_CHARACTERS = 8_000
MAX_SLIPS = 100
# A share of the room. Responses are long, and must not crowd out the prompts themselves.
_RESPONSES_SHARE = 0.3


@dataclass
class Listing:
    """One run's part of the table, and what had no room in it."""

    rows: list[dict[str, Any]] = field(default_factory=list)
    without_responses: int = 0


def script_json(value: Any) -> str:
    """JSON that can stand in a script element, whatever its strings hold."""
    text = json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    return text.replace("<", "\\u003c").encode(errors="backslashreplace").decode()


class _Room:
    def __init__(self, size: float) -> None:
        self.left = size
        self.is_full = False

    def take(self, value: Any) -> bool:
        """Nothing fits after the first value that did not, so that what is left out is always the least telling."""
        size = len(script_json(value).encode()) + 1
        self.is_full = self.is_full or size > self.left
        if not self.is_full:
            self.left -= size
        return not self.is_full


def list_prompts(runs: Sequence[Run], size: int) -> list[Listing]:
    """One for each run, of `size` bytes in all."""
    listings = [Listing() for _ in runs]
    tables = [
        _Table(run, prompts, listing) for run, listing in zip(runs, listings, strict=True) for prompts in run.sets
    ]
    prompts_room = _Room(size * (1 - _RESPONSES_SHARE))
    responses_room = _Room(size * _RESPONSES_SHARE)
    in_turn = heapq.merge(*(table.ranked() for table in tables), key=lambda entry: entry[0])
    for _, (_, table, prompt) in zip(range(MAX_PROMPTS), in_turn, strict=False):
        row = table.row(prompt)
        if not prompts_room.take(row):
            break
        table.listing.rows.append(row)
        if table.prompts.find_response is not None:
            if not responses_room.is_full and responses_room.take(responses := table.responses(prompt, row)):
                row |= responses
            else:
                table.listing.without_responses += 1
    return listings


class _Table:
    """The rows of one set of prompts."""

    def __init__(self, run: Run, prompts: PromptSet, listing: Listing) -> None:
        self.prompts = prompts
        self.listing = listing
        falls = prompts.falls
        recorded = run.recorded if prompts.name == TRAINING else None
        protected = prompts.prompts.protected.to_numpy()
        self._unanchored = np.zeros_like(protected) if recorded is None else recorded.unanchored
        self._tags = {
            "forgotten": falls.forgotten,
            **{shape: falls.forgotten & (falls.shape == number) for number, shape in enumerate(SHAPES)},
            "recovered": falls.recovered,
            "protected": protected,
            "unanchored": self._unanchored,
            "never solved": prompts.never_solved,
            "too few samples": falls.too_few,
        }
        self._before = prompts.rate(falls.high)
        self._after = prompts.rate(falls.low)
        self._names = {name: prompts.prompts[name].array for name in ("key", "source")}
        self._slips = {} if recorded is None else {name: column.to_numpy() for name, column in recorded.slips.items()}
        self._latest_slip = np.zeros(len(protected)) if recorded is None else np.nan_to_num(recorded.latest_slip)

    def ranked(self) -> Iterator[tuple[tuple[int, int], "_Table", int]]:
        """((tier, place in it), this table, prompt), so that tables take turns within a tier."""
        falls = self.prompts.falls
        tier = np.select([falls.forgotten | self._unanchored, falls.recovered], [0, 1], 2)
        order = np.lexsort((np.nan_to_num(self._after - self._before), -self._latest_slip, falls.p_value, tier))
        order = order[(self.prompts.length > 0)[order] | self._tags["protected"][order]]
        for each in range(3):
            for place, prompt in enumerate(order[tier[order] == each][:MAX_PROMPTS].tolist()):
                yield (each, place), self, prompt

    def row(self, prompt: int) -> dict[str, Any]:
        prompts = self.prompts
        falls = prompts.falls
        row = {
            "set": prompts.name,
            **{name: column[prompt] for name, column in self._names.items()},
            "text": _shortened(prompts.text_of(prompt), MAX_PROMPT_CHARACTERS),
            "tags": [tag for tag, marks in self._tags.items() if marks[prompt]],
            "before": _number(self._before[prompt]),
            "after": _number(self._after[prompt]),
            "p": _number(falls.p_value[prompt]),
            "high": [int(edge[prompt]) for edge in falls.high],
            "low": [int(edge[prompt]) for edge in falls.low],
            **{name: prompts.of_prompt(prompt, name).tolist() for name in ("step", "count", "successes")},
        }
        if self._slips:
            start, stop = np.searchsorted(self._slips["prompt"], np.array([prompt, prompt + 1], dtype=np.int32))
            latest = slice(max(start, stop - MAX_SLIPS), stop)
            if stop > start:
                row["slip_step"] = self._slips["step"][latest].tolist()
                row["slip"] = list(map(_number, self._slips["slip"][latest]))
        return row

    def responses(self, prompt: int, row: dict[str, Any]) -> dict[str, Any]:
        """A right one from the high window and a wrong one from the low, where there are such."""
        assert self.prompts.find_response is not None
        found = {}
        for name, window, right in (("Before", row["high"], True), ("After", row["low"], False)):
            steps = row["step"][slice(*window)]
            if steps and (response := self.prompts.find_response(prompt, steps[0], steps[-1], right)):
                found[name] = asdict(response) | {"text": _shortened(response.text, MAX_RESPONSE_CHARACTERS)}
        return {"responses": found}


def _shortened(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]}\n[… {len(text) - limit:,} characters left out …]\n{text[-limit // 2 :]}"


def _number(value: float) -> float | None:
    return float(f"{value:.4g}") if math.isfinite(value) else None
