"""Chooses the prompts of the page's table, the most telling first, until the page is full."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from retain_grpo.runs.evaluations import encodable
from retain_grpo.runs.findings import Findings
from retain_grpo.runs.prompt_set import PromptSet

MAX_PROMPTS = 20_000
MAX_PROMPT_CHARACTERS = 20_000
MAX_RESPONSE_CHARACTERS = 8_000
MAX_SLIPS = 100
# A share of the room. Responses are long, and must not crowd out the prompts themselves.
_RESPONSES_SHARE = 0.3
_TAGS = ("recovered", "protected", "unanchored", "pooled", "never_solved", "too_few_samples")  # beside a fall's


@dataclass
class Listing:
    """One run's part of the table, and what had no room in it."""

    rows: list[dict[str, Any]] = field(default_factory=list)
    without_responses: int = 0


def script_json(value: Any) -> str:
    """JSON that can stand in a script element, whatever its strings hold."""
    text = json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    return encodable(text.replace("<", "\\u003c"))


def list_prompts(runs: Sequence[list[Findings]], size: int) -> list[Listing]:
    """A listing for each run's findings, of `size` bytes in all.

    Nothing follows the first row or response that does not fit, so that what is left out is always the least telling.
    """
    listings = [Listing() for _ in runs]
    sets = [(findings, listing) for run, listing in zip(runs, listings, strict=True) for findings in run]
    ranked = pd.concat(_ranked(findings.table).assign(set_number=number) for number, (findings, _) in enumerate(sets))
    in_turn = ranked.sort_values(["tier", "place"]).head(MAX_PROMPTS)  # the sets take turns within a tier
    room_for_prompts = size * (1 - _RESPONSES_SHARE)
    room_for_responses = size * _RESPONSES_SHARE
    for prompt in in_turn.itertuples():
        findings, listing = sets[prompt.set_number]
        row = _row(findings, prompt)
        room_for_prompts -= _size(row)
        if room_for_prompts < 0:
            break
        listing.rows.append(row)
        if room_for_responses >= 0 and (responses := _responses(findings.prompts, prompt.Index, row)):
            room_for_responses -= _size(responses)
            if room_for_responses >= 0:
                row |= responses
        if findings.prompts.find_response and "responses" not in row:
            listing.without_responses += 1
    return listings


def listable(table: pd.DataFrame) -> pd.DataFrame:
    """The rows of a table of findings that have something to show."""
    return table[(table.visits > 0) | table.protected]


def _ranked(table: pd.DataFrame) -> pd.DataFrame:
    """A set's most telling prompts, each with its `tier` and its `place` in that tier."""
    tier = np.select([table.forgotten | table.unanchored, table.recovered], [0, 1], 2)
    order = np.lexsort(((table.after - table.before).fillna(0), -table.slip.fillna(0), table.p_value, tier))
    ranked = listable(table.assign(tier=tier).iloc[order]).head(MAX_PROMPTS)
    return ranked.assign(place=ranked.groupby("tier").cumcount())


def _row(findings: Findings, prompt: Any) -> dict[str, Any]:
    """What the page knows of one prompt, which is given as a named tuple of its findings."""
    prompts = findings.prompts
    fall = ["forgotten", prompt.shape] if prompt.forgotten else []
    row = {
        "set": prompts.name,
        "key": prompt.key,
        "source": prompt.source,
        "text": _shortened(prompts.text_of(prompt.Index), MAX_PROMPT_CHARACTERS),
        "tags": fall + [tag.replace("_", " ") for tag in _TAGS if getattr(prompt, tag)],
        "before": _number(prompt.before),
        "after": _number(prompt.after),
        "p": _number(prompt.p_value),
        "high": [prompt.high_start, prompt.high_stop],
        "low": [prompt.low_start, prompt.low_stop],
        **{name: prompts.of_prompt(prompt.Index, name).tolist() for name in ("step", "count", "successes")},
    }
    if findings.recorded and math.isfinite(prompt.slip):
        start, stop = findings.recorded.slips.prompt.searchsorted(np.array([prompt.Index, prompt.Index + 1], np.int32))
        latest = findings.recorded.slips.iloc[max(start, stop - MAX_SLIPS) : stop]
        row |= {"slip_step": latest.step.tolist(), "slip": list(map(_number, latest.slip))}
    return row


def _responses(prompts: PromptSet, prompt: int, row: dict[str, Any]) -> dict[str, Any]:
    """A row's `responses`: a right one from the high window and a wrong one from the low, where there are such."""
    if prompts.find_response is None:
        return {}
    found = {}
    for name, window, right in (("Before", row["high"], True), ("After", row["low"], False)):
        steps = row["step"][slice(*window)]
        if steps and (response := prompts.find_response(prompt, steps[0], steps[-1], right)):
            found[name] = response._asdict() | {"text": _shortened(response.text, MAX_RESPONSE_CHARACTERS)}
    return {"responses": found}


def _size(value: Any) -> int:
    return len(script_json(value).encode()) + 1


def _shortened(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]}\n[… {len(text) - limit:,} characters left out …]\n{text[-limit // 2 :]}"


def _number(value: float) -> float | None:
    return float(f"{value:.4g}") if math.isfinite(value) else None
