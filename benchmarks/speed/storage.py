"""What kept responses cost on disk, at the size of a real run."""

import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.common.stamps import fingerprint_of
from benchmarks.speed.measurement import Measurement
from retain_grpo.bank import PromptMemoryBank
from retain_grpo.core.bank import Entries
from retain_grpo.core.kept import KeptResponse, KeptResponses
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


class _Run:
    """Stands in for training: it replaces responses at random, and saves and rotates weights as verl does."""

    def __init__(self, folder: Path, responses: int) -> None:
        self.folder = folder
        self.step = 0
        self._rng = rng = np.random.default_rng(0)
        self._keys = _keys(responses)
        self._bank = PromptMemoryBank()
        entries = Entries.of_means(rng.random(responses), rng.random(responses), rng.integers(1, 40, responses), 8)
        self._bank.put(self._keys, entries)
        self.kept = KeptResponses()
        self._writer = CheckpointWriter(folder, self.kept, rotates=True)
        self.replace(share=1)

    def replace(self, share: float) -> None:
        for position in self._rng.choice(len(self._keys), round(share * len(self._keys)), replace=False):
            prompt, response = (self._rng.integers(0, _VOCABULARY, size) for size in (_PROMPT_TOKENS, _RESPONSE_TOKENS))
            self.kept.keep(self._keys[position], KeptResponse.of(prompt, response))

    def save(self) -> None:
        self.step += 1
        self._writer.save(self.step, self._bank, State(), self._save_as_verl)

    def files(self) -> dict[tuple[int, int], int]:
        """The sizes of the pool's files and of the retained checkpoints', banks included. Hard links count once."""
        folders = [self.folder / checkpoint.POOL_FOLDER, *checkpoint.with_state(self.folder)]
        stats = [path.stat() for folder in folders for path in folder.rglob("*.*")]
        return {(stat.st_ino, stat.st_mtime_ns): stat.st_size for stat in stats}

    def _save_as_verl(self) -> None:
        (checkpoint.folder_of(self.folder, self.step) / "actor").mkdir()
        shutil.rmtree(checkpoint.folder_of(self.folder, self.step - _RETAINED) / "actor", ignore_errors=True)
        (self.folder / checkpoint.MARKER_FILE).write_text(str(self.step))


def measure_storage(prompts: int = 40_000) -> Iterator[Measurement]:
    """What a save writes, and what the retained checkpoints take, with a kept response for each prompt."""
    with tempfile.TemporaryDirectory() as folder:
        yield from _saving(_Run(Path(folder), prompts))


def fingerprint() -> float:
    """Of the ratios in a small store. They are rounded, so that a few more bytes in a file's header change nothing."""
    return fingerprint_of([round(found.ours / found.peer, 2) for found in measure_storage(prompts=400)])


def _saving(run: _Run) -> Iterator[Measurement]:
    """Each size is the worst over a long run, but for the first save, which must write everything."""
    store = run.kept.nbytes / 1e6
    run.save()
    written = []
    on_disk = []
    for _ in range(_SAVES):
        run.replace(_REPLACED)
        before = run.files()
        run.save()
        after = run.files()
        written.append(sum(size for file, size in after.items() if file not in before) / 1e6)
        on_disk.append(sum(after.values()) / 1e6)
    size = f"{len(run.kept):,} kept responses of {_PROMPT_TOKENS + _RESPONSE_TOKENS:,} tokens"
    yield Measurement(f"Written by a save of {size}, 2% replaced", max(written), "the store", store, "MB")
    yield Measurement("Ten retained checkpoints of those on disk", max(on_disk), "the store", store, "MB")


def _keys(count: int) -> list[str]:
    return [f"openai/gsm8k|{index}|{index * 0x9E3779B97F4A7C15 % 2**64:016x}" for index in range(count)]
