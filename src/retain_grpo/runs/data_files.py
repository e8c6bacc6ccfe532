"""The run's own data files, which know what dumps and histories do not: sources, whole texts and whole rows."""

from collections.abc import Collection, Sequence
from functools import cached_property
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from retain_grpo.data.keys import Columns, text_of
from retain_grpo.runs.matching import TextIndex
from retain_grpo.runs.prompt_set import UNKNOWN_SOURCE, gold_text
from retain_grpo.tables.cells import Row
from retain_grpo.tables.training_data import training_rows
from retain_grpo.util.errors import RetainError
from retain_grpo.util.files import atomic_writer


class DataFiles:
    """The distinct prompts of some verl files. `sources`, `texts` and `golds` are by prompt key."""

    def __init__(self, paths: Sequence[Path], prompt_key: str = "prompt", like_verl: bool = False) -> None:
        """`like_verl` makes sure of the keys that training would use, and is slower."""
        self._paths = paths
        self._prompt_key = prompt_key
        self._like_verl = like_verl
        self.sources: dict[str, str] = {}
        self.texts: dict[str, str] = {}
        self.golds: dict[str, str | None] = {}
        self._keys: dict[tuple[str, int], str] = {}  # by text and digest of the ground truth
        self.pooled: set[str] = set()  # the keys that `match` gives for rows that differ in their media
        self.first_copies: dict[str, str] = {}  # for each other row with such a text and truth, the key that it gives
        contents: dict[str, str] = {}
        for _, row, prompt in training_rows(paths, prompt_key, like_verl=like_verl):
            self.sources[prompt.key] = prompt.data_source or UNKNOWN_SOURCE
            text = self.texts.setdefault(prompt.key, text_of(row[prompt_key]))
            truth = (row.get("reward_model") or {}).get("ground_truth")
            self.golds[prompt.key] = gold_text(truth)
            first = self._keys.setdefault((text, _digest(truth)), prompt.key)
            if first != prompt.key and first.rpartition("|")[2] == prompt.key.rpartition("|")[2]:
                self.first_copies[prompt.key] = first
            if any(map(row.get, Columns.media)):
                content = (prompt.key_with_media or prompt.key).rpartition("|")[2]  # the digest, which covers media
                if contents.setdefault(first, content) != content:
                    self.pooled.add(first)

    def match(self, dumped: Row) -> str | None:
        """The key of a dumped rollout's prompt. Of rows with the same text and ground truth, the first's."""
        for text in self._index.find(dumped["input"]):
            for truth in (_digest(dumped.get("gts")), _digest(None)):
                if (text, truth) in self._keys:
                    return self._keys[text, truth]
        return None

    def rows(self, keys: Collection[str]) -> dict[str, Row]:
        """The whole rows of some prompts, by key. The files are read again, so that no others are ever held."""
        rows = training_rows(self._paths, self._prompt_key, like_verl=self._like_verl) if keys else ()
        return {prompt.key: row for _, row, prompt in rows if prompt.key in keys}

    @cached_property
    def _index(self) -> TextIndex:
        return TextIndex(self.texts.values())


def write_rows(path: Path, rows: Collection[Row]) -> None:
    """Write rows of the training data as a parquet file that verl reads."""
    names = dict.fromkeys(name for row in rows for name in row)
    try:
        table = pa.table({name: [row.get(name) for row in rows] for name in names})
    except pa.ArrowException as error:
        raise RetainError(f"The chosen rows mix types, which one parquet file cannot hold: {error}") from None
    with atomic_writer(path) as stream:
        pq.write_table(table, stream)


def _digest(truth: object) -> int:
    """A hash of a ground truth, which may be megabytes of unit tests.

    Lists and structs are spelt in several ways in dumps, so they count as unknown.
    """
    return hash(str(truth) if isinstance(truth, str | int | float) else None)
