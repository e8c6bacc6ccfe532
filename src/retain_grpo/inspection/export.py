"""Kept responses as a JSONL or parquet file, for fine-tuning."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from retain_grpo.core.kept import UNKNOWN_STEP, KeptResponses
from retain_grpo.data.keys import source_of
from retain_grpo.grading.problem import Problem
from retain_grpo.inspection.browse import Decoder
from retain_grpo.util.errors import RetainError
from retain_grpo.util.files import atomic_writer

_ROWS_AT_ONCE = 128  # as Python lists, a row of 16,000 tokens takes about 1 MB
_SCHEMA = pa.schema(
    {
        "key": pa.string(),
        "data_source": pa.string(),
        "step": pa.int64(),
        "reward": pa.float64(),
        "pass_rate": pa.float64(),
        "slip": pa.float64(),
        "prompt": pa.string(),
        "response": pa.string(),
        "input_ids": pa.list_(pa.int32()),
        "loss_mask": pa.list_(pa.int8()),
    }
)
_MESSAGES = pa.field("messages", pa.list_(pa.struct({"role": pa.string(), "content": pa.string()})))


def check_suffix(output: Path) -> None:
    """Refuse an output whose format `export` does not write."""
    if output.suffix not in (".jsonl", ".parquet"):
        raise RetainError(f"The output must end in .jsonl or .parquet, and {output.name} does not.")


def fits_messages(kept: KeptResponses, key: str, problems: Mapping[str, Problem]) -> bool:
    """Whether the response can be one assistant message after its prompt's. Tool output would be trained on there."""
    if key not in problems or kept.entry(key).shape.masked:
        return False
    return all(isinstance(message["content"], str) for message in problems[key].messages or ())


def export(decoder: Decoder, keys: Sequence[str], output: Path, problems: Mapping[str, Problem] | None) -> None:
    """Write a row for each of `keys` to `output`, atomically.

    With `problems`, each row also has `messages`, and each key must pass `fits_messages`.
    """
    rows = _rows(decoder, keys, problems)
    with atomic_writer(output) as stream:
        if output.suffix == ".jsonl":
            stream.writelines(json.dumps(row).encode() + b"\n" for row in rows)
            return
        schema = _SCHEMA if problems is None else _SCHEMA.append(_MESSAGES)
        with pq.ParquetWriter(stream, schema) as writer:
            while batch := list(islice(rows, _ROWS_AT_ONCE)):
                writer.write_table(pa.Table.from_pylist(batch, schema))


def _rows(decoder: Decoder, keys: Sequence[str], problems: Mapping[str, Problem] | None) -> Iterator[dict[str, Any]]:
    kept = decoder.opened.kept
    for key in keys:
        response = kept[key]
        numbers = {"reward": response.reward, "pass_rate": response.pass_rate, "slip": kept.entry(key).slip}
        row = {
            "key": key,
            "data_source": source_of(key),
            "step": None if response.step == UNKNOWN_STEP else response.step,
            **{name: None if math.isnan(value) else value for name, value in numbers.items()},
            "prompt": decoder.prompt(key, as_given=True),
            "response": decoder.response(key),
            "input_ids": np.concatenate([response.prompt_ids, response.response_ids]).tolist(),
            "loss_mask": [0] * len(response.prompt_ids) + response.policy_tokens.astype(int).tolist(),
        }
        if problems is not None:
            row["messages"] = [*(problems[key].messages or ()), {"role": "assistant", "content": row["response"]}]
        yield row
