"""The run's own data files, which know what dumps and histories do not: sources, whole texts and whole rows."""

from collections.abc import Collection, Sequence
from functools import cached_property
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from retain_grpo.data.keys import text_of
from retain_grpo.runs.matching import TextIndex
from retain_grpo.tables.cells import Row
from retain_grpo.tables.training_data import training_rows
from retain_grpo.util.errors import RetainError
from retain_grpo.util.files import atomic_writer


class DataFiles:
    """The distinct prompts of some verl files. `keys`, `sources` and `texts` are parallel."""

    def __init__(self, paths: Sequence[Path], prompt_key: str = "prompt") -> None:
        self._paths = paths
        self._prompt_key = prompt_key
        self._truths: list[int] = []  # hashes, since a ground truth may be megabytes of unit tests
        self.position: dict[str, int] = {}
        self.sources: list[str] = []
        self.texts: list[str] = []
        for _, row, prompt in training_rows(paths, prompt_key):
            if prompt.key not in self.position:
                self.position[prompt.key] = len(self.position)
                self.sources.append(prompt.data_source)
                self.texts.append(text_of(row[prompt_key]))
                self._truths.append(_digest((row.get("reward_model") or {}).get("ground_truth")))
        self.keys = list(self.position)

    def __bool__(self) -> bool:
        return bool(self.keys)

    def match(self, dumped: Row) -> int | None:
        """The position of a dumped rollout's prompt. Of rows with the same text and ground truth, the first."""
        truth = _digest(dumped.get("gts"))
        found = self._index.find(dumped["input"], lambda each: truth in (self._truths[each], _digest(None)))
        return found[0] if found else None

    def rows(self, keys: Collection[str]) -> dict[str, Row]:
        """Read again, so that only these are ever held whole."""
        rows = training_rows(self._paths, self._prompt_key) if keys else ()
        return {prompt.key: row for _, row, prompt in rows if prompt.key in keys}

    @cached_property
    def _index(self) -> TextIndex:
        return TextIndex(self.texts)


def write_rows(path: Path, rows: Collection[Row]) -> None:
    """As verl parquet."""
    names = dict.fromkeys(name for row in rows for name in row)
    try:
        table = pa.table({name: [row.get(name) for row in rows] for name in names})
    except pa.ArrowException as error:
        raise RetainError(f"The forgotten rows mix types, which one parquet file cannot hold: {error}") from None
    with atomic_writer(path) as stream:
        pq.write_table(table, stream)


def _digest(truth: object) -> int:
    """Texts and numbers only. Lists and structs are spelt in several ways in dumps, so they count as unknown."""
    return hash(str(truth) if isinstance(truth, str | int | float) else None)
