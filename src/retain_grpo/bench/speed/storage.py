"""What kept responses cost on disk, in memory and in time, at the size of a real run."""

import shutil
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from retain_grpo.bank import PromptMemoryBank
from retain_grpo.bench.speed.timing import Measurement, median_ms
from retain_grpo.core.bank import Entries
from retain_grpo.core.kept import KeptResponse, KeptResponses
from retain_grpo.core.presets import ANCHOR_PRESET
from retain_grpo.store import checkpoint
from retain_grpo.store.run_folder import CheckpointWriter
from retain_grpo.store.state_file import State

_PROMPT_TOKENS = 200
_RESPONSE_TOKENS = 1800
_VOCABULARY = 151_000
_REPLACED = 0.02
_RETAINED = 10
# Long enough for rotation to begin, and for the files of the first save to be rewritten.
_SAVES = 60
_DRAWN = 1024


class _Run:
    """Stands in for training: it replaces responses at random, and saves and rotates weights as verl does."""

    def __init__(self, folder: Path, responses: int) -> None:
        self.folder = folder
        self.step = 0
        self._rng = rng = np.random.default_rng(0)
        self._keys = _keys(responses)
        self._bank = PromptMemoryBank()
        entries = Entries(rng.random(responses), rng.random(responses), rng.integers(1, 40, responses))
        self._bank.put(self._keys, entries)
        self._writer = CheckpointWriter(folder, rotates=True)
        self.kept = KeptResponses()
        self.replace(share=1)

    def replace(self, share: float) -> None:
        for position in self._rng.choice(len(self._keys), round(share * len(self._keys)), replace=False):
            prompt, response = (self._rng.integers(0, _VOCABULARY, size) for size in (_PROMPT_TOKENS, _RESPONSE_TOKENS))
            self.kept.keep(self._keys[position], KeptResponse.of(prompt, response))

    def save(self) -> None:
        self.step += 1
        self._writer.save(self.step, self._bank, State(), self.kept, self._save_as_verl)

    def save_whole(self) -> None:
        """The peer: every token in one numpy archive, as a checkpoint with no pool would hold them."""
        responses = (self.kept[key] for key in self.kept)
        tokens = np.concatenate([ids for each in responses for ids in (each.prompt_ids, each.response_ids)])
        np.savez(self.folder / "whole.npz", tokens=tokens)
        self._bank.save(self.folder / "whole.json")

    def load_whole(self) -> object:
        with np.load(self.folder / "whole.npz") as arrays:
            tokens = arrays["tokens"].reshape(len(self._keys), -1)
        kept = KeptResponses()
        for key, ids in zip(self._keys, tokens, strict=True):
            kept.keep(key, KeptResponse.of(ids[:_PROMPT_TOKENS], ids[_PROMPT_TOKENS:]))
        return PromptMemoryBank.load(self.folder / "whole.json"), kept

    def load(self) -> object:
        kept = KeptResponses()
        return checkpoint.load(checkpoint.folder_of(self.folder, self.step), kept), kept

    def files(self) -> dict[Path, int]:
        """The sizes of the pool's files and of the retained checkpoints', banks included."""
        folders = [self.folder / checkpoint.POOL_FOLDER, *checkpoint.with_state(self.folder)]
        return {path: path.stat().st_size for folder in folders for path in folder.glob("*.*")}

    def _save_as_verl(self) -> None:
        (checkpoint.folder_of(self.folder, self.step) / "actor").mkdir()
        shutil.rmtree(checkpoint.folder_of(self.folder, self.step - _RETAINED) / "actor", ignore_errors=True)
        (self.folder / checkpoint.MARKER_FILE).write_text(str(self.step))


def measure_storage(responses: int = 100_000) -> Iterator[Measurement]:
    """At the default size this needs 3 GB of memory and 3 GB of temporary disk."""
    with tempfile.TemporaryDirectory() as folder:
        yield from _saving(_Run(Path(folder), responses))
    yield _drawing(responses // 10, responses * 10)


def _saving(run: _Run) -> Iterator[Measurement]:
    """Each size is the worst over a long run. The first save must write everything, and counts only for memory."""
    store = run.kept.nbytes / 1e6
    added_by_saves = [_added_megabytes(run.save)]
    written = []
    on_disk = []
    seconds = []
    for number in range(_SAVES):
        run.replace(_REPLACED)
        before = run.files()
        if number == _SAVES - 1:
            added_by_saves.append(_added_megabytes(run.save))
        else:
            seconds.append(_seconds(run.save))
        after = run.files()
        written.append(sum(size for path, size in after.items() if path not in before) / 1e6)
        on_disk.append(sum(after.values()) / 1e6)
    size = f"{len(run.kept):,} kept responses"
    yield Measurement(f"Written by a save of {size}, 2% replaced", max(written), "the store", store, 0.1, "MB")
    yield Measurement("Ten retained checkpoints on disk", max(on_disk), "the store", store, 1.5, "MB")
    yield Measurement("Peak memory that a save adds", max(added_by_saves), "the store", store, 0.25, "MB")
    yield Measurement("Peak memory that a load adds", _added_megabytes(run.load), "the store", store, 0.25, "MB")
    peer = "one numpy archive"
    saving = float(np.median(seconds[_RETAINED:]))
    yield Measurement("Processor time of that save", 1000 * saving, peer, median_ms(1, run.save_whole)[0], 1)
    loading, loading_whole = median_ms(1, run.load, run.load_whole)
    yield Measurement("Processor time of a load", loading, peer, loading_whole, 2)


def _drawing(few: int, many: int) -> Measurement:
    draws = []
    for size in (few, many):
        kept = KeptResponses()
        for key in _keys(size):
            kept.keep(key, KeptResponse.of([1], [2]))
        draws.append(partial(kept.draws.draw, _DRAWN, np.random.default_rng(0), ANCHOR_PRESET.anchor_fall_gamma))
    small, large = median_ms(200, *draws)
    return Measurement(f"Drawing {_DRAWN:,} of {many:,} kept responses", large, f"of {few:,}", small, 1)


def _keys(count: int) -> list[str]:
    return [f"openai/gsm8k|{index}|{index * 0x9E3779B97F4A7C15 % 2**64:016x}" for index in range(count)]


def _seconds(work: Callable[[], object]) -> float:
    started = time.process_time()
    work()
    return time.process_time() - started


def _added_megabytes(work: Callable[[], object]) -> float:
    """The peak of what Python and numpy allocate during `work`, less what it returns."""
    tracemalloc.start()
    returned = work()
    held, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return (peak - (0 if returned is None else held)) / 1e6
