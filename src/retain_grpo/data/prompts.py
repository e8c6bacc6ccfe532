"""The training data as prompts. Keys are computed once, and then travel with each row."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any, Protocol

from retain_grpo.data.keys import Columns, PromptIdentity, identify, told_apart
from retain_grpo.util.errors import RetainError

KEY_COLUMN = "retain_prompt_key"


class Dataset(Protocol):
    """verl's `RLHFDataset`, or the user's own."""

    def __len__(self) -> int: ...

    def __getitem__(self, row: int) -> Mapping[str, Any]: ...


class PromptTable:
    """The distinct prompts of some rows, in order of first appearance.

    `prompts` and `first_row` are looked up by key. `keys` lists each prompt once, and `row_keys` has one for each row.
    """

    def __init__(self, rows: Iterable[PromptIdentity], beside: "PromptTable | None" = None) -> None:
        """`beside` holds other prompts of the same run, whose keys these must not take."""
        rows = list(rows)
        self._as_identified = [row for row in rows if row.index is not None]
        rows = told_apart(rows, beside._as_identified if beside else ())
        self.prompts: dict[str, PromptIdentity] = {}
        self.first_row: dict[str, int] = {}
        self.row_keys: list[str] = []
        for position, prompt in enumerate(rows):
            self.row_keys.append(self.prompts.setdefault(prompt.key, prompt).key)
            self.first_row.setdefault(prompt.key, position)
        self.keys = list(self.prompts)

    @classmethod
    def of_dataset(
        cls, dataset: Dataset, data_config: Mapping[str, Any], beside: "PromptTable | None" = None
    ) -> "PromptTable":
        """The table of a verl dataset. Row positions are the dataset's own, after verl has filtered it."""
        columns = columns_of(data_config)
        frame = getattr(dataset, "dataframe", None)
        if columns.prompt in getattr(frame, "column_names", ()) and len(frame or ()) == len(dataset):
            return cls(_identities(stored_rows(frame, columns), columns), beside)
        rows = (dataset[row] for row in range(len(dataset)))
        return cls(_identities(rows, Columns("raw_prompt", columns.media)), beside)

    @property
    def missing_indices(self) -> int:
        """How many rows have no `extra_info.index`."""
        return sum(self.prompts[key].index is None for key in self.row_keys)

    @property
    def colliding_indices(self) -> int:
        """How many values of `extra_info.index` belong to more than one prompt."""
        uses = Counter(prompt.index for prompt in self.prompts.values())
        del uses[None]
        return sum(count > 1 for count in uses.values())

    def oddities(self) -> Iterator[str]:
        """One message for each way in which the rows' indices do not match their prompts. Training handles all."""
        if repeats := len(self.row_keys) - len(self.keys):
            yield f"{repeats} rows repeat another row's prompt. They share one bank entry."
        if missing := self.missing_indices:
            yield f"{missing} rows have no extra_info.index. They are told apart by their content."
        if colliding := self.colliding_indices:
            yield f"{colliding} indices belong to more than one prompt. They are told apart by source and content."

    def check_chats(self) -> None:
        """Raise RetainError unless every prompt is a list of messages, as verl's own dataset needs."""
        rows = [self.first_row[key] for key, prompt in self.prompts.items() if not prompt.is_chat]
        if rows:
            raise RetainError(
                f"Training needs chat messages, each with a role and content. {len(rows)} prompts are something else, "
                f"such as that of row {rows[0]}, counted from 0. `retain-grpo convert` makes them."
            )


def columns_of(data_config: Mapping[str, Any]) -> Columns:
    """The columns that identify a prompt, as verl's `data` config names them."""
    media = tuple(data_config.get(f"{kind}_key", f"{kind}s") for kind in ("image", "video", "audio"))
    return Columns(data_config.get("prompt_key", "prompt"), media)


def _identities(rows: Iterable[Mapping[str, Any]], columns: Columns) -> Iterator[PromptIdentity]:
    for position, row in enumerate(rows):
        try:
            yield identify(row, columns)
        except RetainError as error:
            raise RetainError(f"Row {position} of the data: {error}") from None


def stored_rows(frame: Any, columns: Columns) -> Iterator[dict[str, Any]]:
    """The identifying columns of each row of a `datasets.Dataset`.

    They are read straight from Arrow, which is quick and decodes no image. Only columns that hold JSON are decoded.
    """
    wanted = frame.select_columns([name for name in columns.names if name in frame.column_names])
    for table in wanted.with_format("arrow").iter(batch_size=1024):
        batch = table.to_pydict()
        for name in json_columns(table.schema):
            batch[name] = wanted.features.decode_column(batch[name], name)
        for values in zip(*batch.values(), strict=True):
            yield dict(zip(batch, values, strict=True))


def json_columns(schema: Any) -> list[str]:
    """The columns of an Arrow schema that hold JSON text at any depth.

    `datasets` 5 stores a field in that way when its rows differ in their keys or types.
    """
    return [column.name for column in schema if "extension<arrow.json>" in str(column.type)]


class KeyedDataset:
    """A verl dataset whose rows also carry their prompt key."""

    def __init__(self, dataset: Dataset, table: PromptTable) -> None:
        self.table = table
        self._dataset = dataset

    def __len__(self) -> int:
        return len(self.table.row_keys)

    def __getitem__(self, row: int) -> dict[str, Any]:
        if len(self._dataset) != len(self):
            raise RetainError("The training data changed its length during the run. The memory needs a fixed dataset.")
        return {**self._dataset[row], KEY_COLUMN: self.table.row_keys[row]}

    def row_of(self, key: str) -> dict[str, Any]:
        """The first row that holds the prompt."""
        return self[self.table.first_row[key]]

    @property
    def columns(self) -> set[str]:
        """The columns of the dataset's files. Empty for a dataset class that does not keep them as verl's does."""
        return set(getattr(getattr(self._dataset, "dataframe", None), "column_names", ()))

    @cached_property
    def row_fields(self) -> list[str]:
        """The names in a row as the loader gets it, which include some that verl adds."""
        return list(self[0])
