"""Chooses the prompts of the page's table, the most telling first, until the page is full."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from retain_grpo.core.mixture import FALL
from retain_grpo.data.keys import is_transcript
from retain_grpo.runs.evaluations import encodable
from retain_grpo.runs.findings import Findings
from retain_grpo.runs.prompt_set import PromptSet

MAX_PROMPTS = 20_000
MAX_PROMPT_CHARACTERS = 20_000
MAX_RESPONSE_CHARACTERS = 8_000
MAX_SLIPS = 100
# Where the responses of the forgotten prompts do not all fit, they are cut shorter before any is left out.
_SHORTER_RESPONSES = (4_000, 2_000, 1_000, 500, 250)
# Each part of the table leaves this share of the room that it finds to the parts that follow.
_RESERVED = 0.3
_P_OF_KEPT = 0.05
# The columns of the findings that become tags, beside those of a fall.
_TAGS = ("recovered", "cut_off", "protected", "unanchored", "pooled", "never_solved", "too_few_samples")

Row = dict[str, Any]


@dataclass
class Listing:
    """One run's part of the table, and the length to which its forgotten prompts' responses were cut."""

    rows: list[Row] = field(default_factory=list)
    response_characters: int = MAX_RESPONSE_CHARACTERS


@dataclass(frozen=True)
class _Entry:
    """A row of the table, with where it came from."""

    prompts: PromptSet
    prompt: int
    row: Row


def script_json(value: Any) -> str:
    """JSON that can stand in a script element, whatever its strings hold."""
    text = json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    return encodable(text.replace("<", "\\u003c"))


def list_prompts(runs: Sequence[list[Findings]], size: int) -> list[Listing]:
    """A listing for each run's findings, of `size` bytes in all.

    The prompts that any run forgot come first, each with its rows in all runs, and then their responses. The other
    prompts and their responses take what is left. A row whose responses had no room has `responses` of None.
    """
    table = _Table(runs, size)
    in_turn = _in_turn([findings for findings, _ in table.sets])
    leading = in_turn[in_turn.tier == 0].groupby("together", sort=False).indices
    prompts = list(in_turn.itertuples())
    first = table.add_prompts([prompts[place] for place in places] for places in leading.values())
    limit = table.add_responses(first, (MAX_RESPONSE_CHARACTERS, *_SHORTER_RESPONSES), _RESERVED)
    for listing in table.listings:  # a run's own come before those that other runs forgot
        listing.rows.sort(key=lambda row: ("forgotten" not in row["tags"], row["p"]))
    listed = sum(len(listing.rows) for listing in table.listings)
    if listed == (in_turn.tier == 0).sum():
        others = table.add_prompts([prompt] for prompt in prompts[listed:])
        table.add_responses(others, [MAX_RESPONSE_CHARACTERS], 0)
    for listing in table.listings:
        listing.response_characters = limit
    return table.listings


def listable(table: pd.DataFrame) -> pd.DataFrame:
    """The rows of a table of findings that have something to show.

    The page is made to be shared, and a protected transcript may be anyone's chat. So those are only ever counted.
    """
    is_prompt = ~table.key.map(is_transcript).astype(bool)
    return table[((table.visits > 0) | table.protected) & is_prompt]


class _Table:
    """The listings as they fill. Nothing follows what does not fit, so what is left out is always the least telling."""

    def __init__(self, runs: Sequence[list[Findings]], size: int) -> None:
        self.listings = [Listing() for _ in runs]
        self.sets = [(findings, listing) for run, listing in zip(runs, self.listings, strict=True) for findings in run]
        self._run_of_set = [number for number, run in enumerate(runs) for _ in run]
        self._room = size
        self._rows_left = MAX_PROMPTS

    def add_prompts(self, groups: Iterable[list[Any]]) -> list[_Entry]:
        """Add groups of prompts from `_in_turn`, each whole. Returns the rows that have responses to fetch."""
        has_responses = any(findings.prompts.find_response for findings, _ in self.sets)
        reserved = self._room * _RESERVED if has_responses else 0
        entries = []
        for group in groups:
            rows = [_row(self.sets[prompt.set_number][0], prompt) for prompt in group]
            if len(rows) > 1:
                self._compare(group, rows)
            size = sum(map(_size, rows))
            if len(rows) > self._rows_left or self._room - size < reserved:
                break
            self._room -= size
            self._rows_left -= len(rows)
            for prompt, row in zip(group, rows, strict=True):
                findings, listing = self.sets[prompt.set_number]
                listing.rows.append(row)
                if findings.prompts.find_response:
                    entries.append(_Entry(findings.prompts, prompt.Index, row))
        return entries

    def _compare(self, group: list[Any], rows: list[Row]) -> None:
        """Give each forgotten row of one prompt `kept_in`: the numbers of the runs that are shown to have kept it."""
        for row in rows:
            if "forgotten" not in row["tags"]:
                continue
            row["kept_in"] = []
            for prompt, twin in zip(group, rows, strict=True):
                findings, _ = self.sets[prompt.set_number]
                if findings.prompts.doubt is None and _is_kept(twin, row):
                    row["kept_in"].append(self._run_of_set[prompt.set_number])

    def add_responses(self, entries: list[_Entry], limits: Sequence[int], reserved_share: float) -> int:
        """Add the rows' responses, cut to the first of `limits` at which all fit, or else the last. Returns that."""
        reserved = self._room * reserved_share
        for limit in limits:
            fitting = []
            room = self._room
            for entry in entries:
                responses = _responses(entry, limit)
                if (size := _size(responses)) > room - reserved:
                    break
                room -= size
                fitting.append(responses)
            if len(fitting) == len(entries):
                break
        self._room = room
        for entry, responses in zip(entries, fitting, strict=False):
            entry.row["responses"] = responses
        return limit


def _in_turn(sets: list[Findings]) -> pd.DataFrame:
    """The most telling prompts of all sets, in order. The sets take turns within a `tier`.

    Tier 0 is the forgotten and the unanchored, with the same prompts in other runs. Those share a number in `together`.
    """
    leading: dict[str, set[str]] = defaultdict(set)
    for each in sets:
        leading[each.prompts.name].update(each.table.key[each.table.forgotten | each.table.unanchored])
    ranked = []
    for number, each in enumerate(sets):
        table = listable(each.table)
        tier = np.select([table.key.isin(leading[each.prompts.name]), table.recovered | table.cut_off], [0, 1], 2)
        change = (table.after - table.before).fillna(0)
        order = np.lexsort((change, -table.slip.fillna(0), table.p_value, ~table.forgotten, tier))
        best = table.assign(tier=tier, set_number=number, set_name=each.prompts.name).iloc[order]
        best = best.head(max(MAX_PROMPTS, (tier == 0).sum()))
        ranked.append(best.assign(place=best.groupby("tier").cumcount()))
    in_turn = pd.concat(ranked).sort_values(["tier", "forgotten", "place"], ascending=[True, False, True])
    return in_turn.assign(together=in_turn.groupby(["set_name", "key"], sort=False).ngroup().to_numpy())


def _row(findings: Findings, prompt: Any) -> Row:
    """What the page knows of one prompt, which is given as a named tuple of its findings.

    `windows` has the visits `before` and `after`, and between them the `dip` of a prompt that recovered. The row has
    the pass rate of each under the same name.
    """
    prompts = findings.prompts
    fall = ["forgotten", prompt.shape] if prompt.forgotten else []
    windows = {"before": (prompt.high_start, prompt.high_stop)}
    if prompt.recovered:
        windows |= {"dip": (prompt.low_start, prompt.low_stop), "after": (prompt.low_stop, prompt.visits)}
    else:
        windows["after"] = (prompt.low_start, prompt.low_stop)
    row = {
        "set": prompts.name,
        "key": prompt.key,
        "source": prompt.source,
        "text": _shortened(prompts.text_of(prompt.Index), MAX_PROMPT_CHARACTERS),
        "tags": fall + [tag.replace("_", " ") for tag in _TAGS if getattr(prompt, tag)],
        "p": _number(prompt.p_value),
        "windows": windows,
        **{name: prompts.of_prompt(prompt.Index, name).tolist() for name in ("step", "count", "successes")},
    }
    for name in windows:
        right, rollouts = _sample(row, name)
        row[name] = _number(right / rollouts) if rollouts else None
    if (gold := prompts.gold_of(prompt.Index)) is not None:
        row["gold"] = gold
    if prompts.find_response:
        row["responses"] = None
    if findings.recorded and math.isfinite(prompt.slip):
        start, stop = findings.recorded.slips.prompt.searchsorted(np.array([prompt.Index, prompt.Index + 1], np.int32))
        latest = findings.recorded.slips.iloc[max(start, stop - MAX_SLIPS) : stop]
        row |= {"slip_step": latest.step.tolist(), "slip": list(map(_number, latest.slip))}
    return row


def _sample(row: Row, window: str) -> tuple[int, int]:
    """How many rollouts were right in one of a row's windows, and how many there were."""
    visits = slice(*row["windows"][window])
    return sum(row["successes"][visits]), sum(row["count"][visits])


def _is_kept(row: Row, forgotten: Row) -> bool:
    """Whether a run is shown to have kept a prompt that another forgot. To have escaped being named is not enough.

    It must have ended near its own earlier level, and its latest rollouts must be significantly above those with which
    the other run ended. At least as many are taken, where it has them.
    """
    if _ends_low(row) or row["before"] is None or row["after"] is None or row["before"] - row["after"] >= FALL:
        return False
    low_right, low_rollouts = _sample(forgotten, "after")
    start = row["windows"]["after"][0]
    while start > 0 and "dip" not in row and sum(row["count"][start:]) < low_rollouts:
        start -= 1
    return _is_above(sum(row["successes"][start:]), sum(row["count"][start:]), low_right, low_rollouts)


@lru_cache(maxsize=4096)
def _is_above(right: int, rollouts: int, low_right: int, low_rollouts: int) -> bool:
    """Fisher's exact test, one-sided. The same counts come again and again, and scipy takes a while for each."""
    return bool(stats.hypergeom.sf(right - 1, rollouts + low_rollouts, right + low_right, rollouts) <= _P_OF_KEPT)


def _responses(entry: _Entry, limit: int) -> dict[str, Any]:
    """A row's `responses`, one from each of its windows: a right one before a fall, and a wrong one in it.

    Without a fall, the last is of the kind that most were, so that a stray wrong one does not suggest one.
    """
    assert entry.prompts.find_response is not None
    row = entry.row
    ends_right = "recovered" in row["tags"] or (not _ends_low(row) and (row["after"] or 0) >= 0.5)
    found = {}
    for name, window in row["windows"].items():
        right = {"before": True, "dip": False, "after": ends_right}[name]
        steps = row["step"][slice(*window)]
        if steps and (response := entry.prompts.find_response(entry.prompt, steps[0], steps[-1], right)):
            found[name] = response._asdict() | {
                "score": _number(response.score),
                "text": _shortened(response.text, limit),
            }
    return found


def _ends_low(row: Row) -> bool:
    return "forgotten" in row["tags"] or "cut off" in row["tags"]


def _size(value: Any) -> int:
    return len(script_json(value).encode()) + 1


def _shortened(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]}\n[… {len(text) - limit:,} characters left out …]\n{text[-limit // 2 :]}"


def _number(value: float) -> float | None:
    return float(f"{value:.4g}") if math.isfinite(value) else None
