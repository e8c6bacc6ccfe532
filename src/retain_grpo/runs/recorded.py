"""Reads what a run with a memory recorded: its history, the slip of its anchors, and whom it protects."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from retain_grpo.data.keys import source_of
from retain_grpo.runs.data_files import DataFiles
from retain_grpo.runs.prompt_set import TRAINING, UNKNOWN_SOURCE, PromptSet, by_prompt
from retain_grpo.store import checkpoint, history
from retain_grpo.util.errors import RetainError
from retain_grpo.util.types import Bools, Floats

_VISIT_TYPES = {
    "step": np.int32,
    "count": np.int32,
    "successes": np.int32,
    "mu": np.float32,
    "mastered": np.bool_,
    "review_interval": np.int32,
}
_SLIP_TYPES = {"step": np.int32, "slip": np.float32}
_KEYS_AT_ONCE = 100_000


@dataclass(frozen=True)
class Recorded:
    """The frames are ordered as `PromptSet.visits` is."""

    prompts: PromptSet
    bank: pd.DataFrame  # prompt, step, mu and mastered: after each visit, and as a starting bank gave them
    slips: pd.DataFrame  # prompt, step and slip
    rests: pd.DataFrame  # the step at which a prompt came back, and the rollouts that it had sat out
    unanchored: Bools  # (prompts,): protected, but never solved, so that no response is kept

    @cached_property
    def latest_slip(self) -> Floats:
        """(prompts,), NaN where a prompt was never anchored."""
        latest = self.slips.groupby("prompt").slip.last()
        return latest.reindex(self.prompts.prompts.index).to_numpy(dtype=np.float64)


def history_folder(run_dir: Path) -> Path | None:
    """`run_dir` is verl's `trainer.default_local_dir`, or holds that as `checkpoints`."""
    places = (run_dir / history.FOLDER, run_dir / "checkpoints" / history.FOLDER)
    return next((place for place in places if any(place.glob(history.SEGMENTS))), None)


def read_recorded(folder: Path, data: DataFiles, notes: list[str]) -> Recorded:
    """`folder` is the history's own. Whatever is amiss with it is added to `notes`."""
    known = _listed_prompts(folder, notes)
    numbers = {key: number for number, key in enumerate(known.key)}
    rows = _read_rows(history.read_segments(folder, history.SEGMENTS, notes.append), _VISIT_TYPES, numbers)
    slips = _read_rows(history.read_segments(folder, history.SLIP_SEGMENTS, notes.append), _SLIP_TYPES, numbers)
    if not rows["count"].any():
        raise RetainError(" ".join([f"The history in {folder} holds no visit with a valid reward.", *notes]))

    gone = list(numbers)[len(known) :]  # a version 1 history lists only the prompts of its latest data
    sources = [source or UNKNOWN_SOURCE for source in (*known.data_source, *map(source_of, gone))]
    prompts = pd.DataFrame(
        {
            "key": list(numbers),
            "source": sources,
            "trained": np.pad(known.trained.to_numpy(bool), (0, len(gone)), constant_values=True),
            "protected": np.pad(known.protected.to_numpy(bool), (0, len(gone))),
        }
    )
    keys = list(numbers)
    previews = [*known.text, *[""] * len(gone)]

    def text_of(prompt: int) -> str:
        position = data.position.get(keys[prompt])
        return previews[prompt] if position is None else data.texts[position]

    visits = rows.loc[rows["count"] > 0, ["prompt", "step", "count", "successes"]].reset_index(drop=True)
    prompt_set = PromptSet(TRAINING, prompts, visits, text_of)
    bank = rows[["prompt", "step", "mu", "mastered"]]
    return Recorded(prompt_set, bank, slips, _rests(rows), _unanchored(prompt_set, folder.parent, notes))


def _listed_prompts(folder: Path, notes: list[str]) -> pd.DataFrame:
    try:
        return history.read_prompts(folder / history.PROMPTS_FILE).to_pandas()
    except RetainError as error:
        notes.append(f"Prompts have no recorded text, and none shows as protected. {error}")
        return pd.DataFrame(columns=["key", "data_source", "text", "trained", "protected"])


def _read_rows(segments: Iterator[pa.Table], types: Mapping[str, type], numbers: dict[str, int]) -> pd.DataFrame:
    """Narrow columns, with each key replaced by its number. New keys are added to `numbers`."""
    parts: dict[str, list[np.ndarray]] = {name: [np.empty(0, kind)] for name, kind in types.items()}
    parts["prompt"] = [np.empty(0, np.int32)]
    for segment in segments:
        for batch in segment.to_batches(_KEYS_AT_ONCE):
            prompts = [numbers.setdefault(key, len(numbers)) for key in batch["key"].to_numpy(zero_copy_only=False)]
            parts["prompt"].append(np.array(prompts, dtype=np.int32))
            for name, kind in types.items():
                parts[name].append(batch[name].to_numpy(zero_copy_only=False).astype(kind))
    return by_prompt(pd.DataFrame({name: np.concatenate(parts.pop(name)) for name in list(parts)}, copy=False))


def _rests(rows: pd.DataFrame) -> pd.DataFrame:
    """A rest counts once the prompt has come back from it."""
    prompt, step, interval, count = (rows[name].to_numpy() for name in ("prompt", "step", "review_interval", "count"))
    rested = np.flatnonzero((interval[:-1] > 1) & (prompt[:-1] == prompt[1:]))
    return pd.DataFrame({"step": step[rested + 1], "rollouts": (interval[rested] - 1) * count[rested]})


def _unanchored(prompts: PromptSet, run_dir: Path, notes: list[str]) -> Bools:
    """The latest checkpoint also knows of prompts whose only successes hit the length limit."""
    protected = prompts.prompts.protected.to_numpy()
    # A later checkpoint is from before the run was resumed at an earlier one, and an earlier one may be out of date.
    current = run_dir / f"global_step_{prompts.visits.step.max()}"
    if protected.any() and (current / checkpoint.STATE_FILE).exists():
        try:
            return protected & ~prompts.prompts.key.isin(checkpoint.kept_keys(current)).to_numpy()
        except RetainError as error:
            notes.append(f"Protected prompts are judged by the history alone: {error}")
    return protected & prompts.never_solved
