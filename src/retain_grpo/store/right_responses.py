"""The file beside a precomputed bank that holds one right response to each solved prompt, as tokens.

It is parquet, and is read a batch at a time: the tokens of a large set would not fit the bank's JSON.
"""

import json
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from retain_grpo.core.bank import PromptMemoryBank
from retain_grpo.core.kept import KeptResponse
from retain_grpo.store.provenance import digest
from retain_grpo.util.errors import RetainError
from retain_grpo.util.files import atomic_writer, check_format

FORMAT = "retain-grpo-right-responses"
VERSION = 1
COUNT = "right_responses"  # in a bank's `measured_with`: how many its file holds
_ROWS_AT_ONCE = 256
_COLUMNS = {
    "key": pa.string(),
    "prompt_ids": pa.list_(pa.int32()),
    "response_ids": pa.list_(pa.int32()),
    "reward": pa.float64(),
    "pass_rate": pa.float64(),
    "crc32": pa.uint32(),
}


@dataclass(frozen=True)
class Source:
    """What gives the responses their meaning: a digest of the vocabulary, and what called them right."""

    tokenizer: str
    scorer: dict[str, Any]


def path_beside(bank_path: Path) -> Path:
    return bank_path.with_name(f"{bank_path.stem}.right.parquet")


def write(bank_path: Path, bank: PromptMemoryBank, source: Source, responses: Iterable[KeptResponse]) -> None:
    """Write the responses, which have keys, beside a bank, and note their number in it. Save the bank afterwards."""
    header = {"format": FORMAT, "version": VERSION, "bank": _identity(bank), **asdict(source)}
    schema = pa.schema(_COLUMNS, metadata={"retain_grpo": json.dumps(header)})
    rows = map(_row, responses)
    count = 0
    with atomic_writer(path_beside(bank_path)) as stream, pq.ParquetWriter(stream, schema) as writer:
        while batch := list(islice(rows, _ROWS_AT_ONCE)):
            writer.write_table(pa.Table.from_pylist(batch, schema))
            count += len(batch)
    bank.measured_with[COUNT] = count


def read(bank_path: Path, bank: PromptMemoryBank) -> tuple[Source, Iterator[KeptResponse]]:
    """The responses beside a bank that has some. Raises RetainError if they are missing, damaged or another's."""
    path = path_beside(bank_path)
    if not path.is_file():
        raise RetainError(f"{path} is missing. `precompute` wrote the bank's right responses there: copy it with it.")
    try:
        file = pq.ParquetFile(path)
        header = json.loads(file.schema_arrow.metadata[b"retain_grpo"])
    except (pa.ArrowException, OSError, KeyError, TypeError, ValueError) as error:
        raise _damaged(path, error) from None
    check_format(header, FORMAT, VERSION, path)
    if (header.get("bank"), file.metadata.num_rows) != (_identity(bank), bank.measured_with[COUNT]):
        raise RetainError(f"{path} was written with another bank than {bank_path}. Copy the two files together.")
    source = Source(header["tokenizer"], header["scorer"])
    return source, _responses(file, path, source)


def _responses(file: pq.ParquetFile, path: Path, source: Source) -> Iterator[KeptResponse]:
    try:
        for batch in file.iter_batches(_ROWS_AT_ONCE):
            for row in batch.to_pylist():
                tokens = KeptResponse.of(row["prompt_ids"], row["response_ids"])
                facts = {name: row[name] for name in ("key", "reward", "pass_rate")}
                response = replace(tokens, scored_by=source.scorer, **facts)
                if _checksum(response) != row["crc32"]:
                    raise ValueError("a checksum does not match")
                yield response
    except (pa.ArrowException, OSError, TypeError, ValueError) as error:
        raise _damaged(path, error) from None


def _row(response: KeptResponse) -> dict[str, Any]:
    return {name: getattr(response, name) for name in _COLUMNS if name != "crc32"} | {"crc32": _checksum(response)}


def _checksum(response: KeptResponse) -> int:
    facts = f"{response.key} {float(response.reward)} {float(response.pass_rate)}".encode()
    return zlib.crc32(
        facts + b"".join(ids.astype("<i4").tobytes() for ids in (response.prompt_ids, response.response_ids))
    )


def _identity(bank: PromptMemoryBank) -> str:
    return digest([bank.measured_with.get("model"), bank.measured_with.get("reward_function"), sorted(map(str, bank))])


def _damaged(path: Path, error: Exception) -> RetainError:
    return RetainError(f"{path} is damaged: {error}. Run `precompute` again: it reuses its saved responses.")
