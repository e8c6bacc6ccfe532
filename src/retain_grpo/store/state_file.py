"""`retain_state.npz`: all of a checkpoint's memory but the bank and, since version 2, the tokens of its responses.

It is a compressed numpy archive with no pickled data. `header` is JSON: the fields of `State`, the `step` (since
version 4), `kept_keys` and `kept_scorers`. The other arrays have a row for each of `kept_keys`:

    kept_digest                     the name of its record among the tokens
    kept_step, _reward, _pass_rate  when it was kept, its reward and its group's pass rate; -1 or NaN if unknown
    kept_slip                       its latest slip, or NaN
    kept_scorer                     its position in `kept_scorers`
    kept_place, _means              its position in the draw of anchors, and its prompt's best and latest mean
    kept_rescues                    how many groups it has rescued; 0 for an earlier version
    kept_shape                      its prompt's and response's tokens, and whether it has log-probabilities and a mask
    kept_temperature                at which it got those, or NaN; since version 6

Version 5 adds `streak` to the schedule in `sampler`. Version 1 holds the prompt and response ids itself, end to end,
in `kept_lengths` and `kept_tokens`.
"""

import io
import json
import re
import zipfile
import zlib
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from retain_grpo.core.kept import KeptEntry, KeptResponse, KeptResponses, Scorer, Shape
from retain_grpo.store.segment import DIGEST_BYTES, Digest, digests_of
from retain_grpo.util.errors import RetainError
from retain_grpo.util.files import atomic_writer, check_format
from retain_grpo.util.types import PromptKey

FORMAT = "retain-grpo-state"
VERSION = 6
_COLUMNS = {1: ("lengths", "tokens"), 2: ("digest", "step", "reward", "pass_rate", "scorer", "slip", "place")}
_COLUMNS[3] = (*_COLUMNS[2], "means")
_COLUMNS[4] = _COLUMNS[5] = (*_COLUMNS[3], "rescues", "shape")
_COLUMNS[6] = (*_COLUMNS[5], "temperature")
_DIGEST = f"V{DIGEST_BYTES}"


@dataclass(frozen=True)
class State:
    """What a run needs to go on, besides its bank and its kept responses. Version 1 has the first two fields only.

    The header holds each field under its name, so to rename one would change the stored format.
    """

    history_segments: list[str] = field(default_factory=list)  # the files of the history up to this step
    sampler: dict[str, Any] | None = None  # the review schedule; None if verl's own sampler chooses the prompts
    tokenizer: str | None = None  # a digest of its vocabulary
    anchor_rng: dict[str, Any] | None = None  # the state of the generator that draws anchors
    sampled: list[str] = field(default_factory=list)  # protected prompts that have had their one group
    tokenizer_path: str | None = None
    scorer: Scorer | None = None  # that of the run which saved it
    settings: dict[str, Any] | None = None  # its keys under `algorithm.`; None before version 4

    def without_samples_of(self, keys: Container[PromptKey]) -> "State":
        """The same, but those of the `keys` that are protected will be sampled again, as their response has gone."""
        return replace(self, sampled=[key for key in self.sampled if key not in keys])


@dataclass(frozen=True)
class StateFile:
    """A state file's contents. `columns` are its `kept_*` arrays, with a row for each of `keys`."""

    version: int
    step: int | None  # at which it was saved. Before version 4, that of its history's last segment
    state: State
    keys: list[PromptKey]
    scorers: list[Scorer | None]
    columns: dict[str, NDArray[Any]]

    @property
    def digests(self) -> list[Digest]:
        """The names of the records that it needs from a pool."""
        return [] if self.version == 1 else self.columns["digest"].tolist()

    @property
    def shapes(self) -> dict[Digest, Shape] | None:
        """The shape of each of those records. None before version 4, when only the records themselves told."""
        if self.version < 4:
            return None
        shapes = {}
        for digest, (prompt, response, scored, masked) in zip(
            self.digests, self.columns["shape"].tolist(), strict=True
        ):
            shapes[digest] = Shape(prompt, response, bool(scored), bool(masked))
        return shapes

    def fill(self, kept: KeptResponses, shapes: Mapping[Digest, Shape]) -> None:
        """Put its responses into the empty store `kept`. Those whose record `shapes` lacks are left out."""
        if self.version == 1:
            tokens = np.split(self.columns["tokens"], np.cumsum(self.columns["lengths"]))[:-1]
            for key, prompt_ids, response_ids in zip(self.keys, tokens[::2], tokens[1::2], strict=True):
                kept.keep(key, replace(KeptResponse.of(prompt_ids, response_ids), scored_by=self.state.scorer))
            return
        names = ("digest", "step", "reward", "pass_rate", "scorer", "slip")
        rows = zip(self.keys, *(self.columns[name].tolist() for name in names), strict=True)
        for key, digest, step, reward, pass_rate, scorer, slip in rows:
            if digest in shapes:
                kept.add(key, KeptEntry(shapes[digest], step, reward, pass_rate, self.scorers[scorer], slip, 0, digest))
        places = zip(self.keys, self.columns["place"].tolist(), strict=True)
        kept.draws.set_places({key: place for key, place in places if key in kept})
        if self.version > 2:
            for key, (best, latest) in zip(self.keys, self.columns["means"].tolist(), strict=True):
                kept.draws.record_mean(key, best)
                kept.draws.record_mean(key, latest)
        if self.version > 3:
            for key, rescues in zip(self.keys, self.columns["rescues"].tolist(), strict=True):
                if key in kept:
                    kept.entry(key).rescues = rescues
        if self.version > 5:
            for key, temperature in zip(self.keys, self.columns["temperature"].tolist(), strict=True):
                if key in kept:
                    kept.entry(key).temperature = temperature


def write(path: Path, step: int | None, state: State, kept: KeptResponses) -> None:
    """Write the state file of the checkpoint of `step`, atomically. A pool must already hold the responses' records."""
    entries = kept.entries()
    scorers, numbers = _number_scorers([entry.scored_by or state.scorer for entry in entries])
    shapes = np.fromiter(chain.from_iterable(entry.shape for entry in entries), dtype=np.int32)
    places = np.fromiter(map(kept.draws.place, kept), dtype=np.int32)
    header = {
        "format": FORMAT,
        "version": VERSION,
        "step": step,
        **vars(state),
        "kept_keys": list(kept),
        "kept_scorers": scorers,
    }
    arrays = {
        "header": np.frombuffer(json.dumps(header).encode(), dtype=np.uint8),
        "kept_digest": np.array(digests_of(kept), dtype=_DIGEST),
        "kept_step": np.array([entry.step for entry in entries], dtype=np.int64),
        "kept_reward": np.array([entry.reward for entry in entries], dtype=np.float64),
        "kept_pass_rate": np.array([entry.pass_rate for entry in entries], dtype=np.float64),
        "kept_scorer": np.array(numbers, dtype=np.int32),
        "kept_slip": np.array([entry.slip for entry in entries], dtype=np.float64),
        "kept_rescues": np.array([entry.rescues for entry in entries], dtype=np.int64),
        "kept_temperature": np.array([entry.temperature for entry in entries], dtype=np.float64),
        "kept_shape": shapes.reshape(-1, len(Shape._fields)),
        "kept_place": places,
        "kept_means": kept.draws.means()[places],
    }
    # As `np.savez_compressed` does, but at the fastest level: most of the bytes are digests, which do not compress.
    with atomic_writer(path) as stream, zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


def read(path: Path) -> StateFile:
    """A whole state file. Like each reader here, it raises RetainError if the file is missing or damaged."""
    with _opened(path) as archive:
        header = _header(archive, path)
        version = header["version"]
        state = State(**{each.name: header[each.name] for each in fields(State) if each.name in header})
        columns = {name: _array(archive, f"kept_{name}") for name in _COLUMNS[version]}
        step = header["step"] if version > 3 else _last_step_of(state.history_segments)
        return StateFile(version, step, state, header["kept_keys"], header.get("kept_scorers", []), columns)


def read_digests(path: Path) -> list[Digest]:
    """The names of the records that a state file needs from a pool, at a fraction of the cost of `read`."""
    with _opened(path) as archive:
        return [] if "kept_tokens.npy" in archive.namelist() else _array(archive, "kept_digest").tolist()


def read_header(path: Path) -> dict[str, Any]:
    """A state file's JSON header, with fields such as `version`, `kept_keys` and `history_segments`."""
    with _opened(path) as archive:
        return _header(archive, path)


@contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except RetainError:
        raise
    except MemoryError:
        raise RetainError(f"{path} is too large for this machine's free memory.") from None
    except (OSError, EOFError, ValueError, KeyError, TypeError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise RetainError(f"{path} is missing or damaged ({error}). Use an earlier checkpoint.") from None


def _header(archive: zipfile.ZipFile, path: Path) -> dict[str, Any]:
    header = json.loads(_array(archive, "header").tobytes())
    check_format(header, FORMAT, VERSION, path)
    return header


def _array(archive: zipfile.ZipFile, name: str) -> NDArray[Any]:
    """One array of the archive, checked by its CRC. `np.load` stops where a damaged shape says, and checks nothing."""
    return np.lib.format.read_array(io.BytesIO(archive.read(f"{name}.npy")), allow_pickle=False)


def _last_step_of(history_segments: list[str]) -> int | None:
    return max(map(int, re.findall(r"through_step_(\d+)", " ".join(history_segments))), default=None)


def _number_scorers(scorers: list[Scorer | None]) -> tuple[list[Scorer | None], list[int]]:
    """The distinct scorers, and the position among them of each that was given."""
    distinct: list[Scorer | None] = []
    for scorer in scorers:
        if scorer not in distinct:
            distinct.append(scorer)
    return distinct, [distinct.index(scorer) for scorer in scorers]
