"""The bank's JSON file. Columns keep it quick at a million prompts; a checksum catches a changed digit."""

import hashlib
import json
from dataclasses import asdict
from typing import Any, TypeVar

import numpy as np

from retain_grpo.core.bank import Entries, PromptMemoryBank
from retain_grpo.util.errors import RetainError
from retain_grpo.util.files import MAX_JSON_BYTES, atomic_writer, check_format, read_json
from retain_grpo.util.types import PathLike

FORMAT = "retain-grpo-bank"
VERSION = 1
MAX_NESTING = 8
_FIELDS = {"format", "version", "settings", "measured_with", "step", "sha256", "keys", "mean", "initial_mean", "visits"}

Bank = TypeVar("Bank", bound=PromptMemoryBank)


def write(path: PathLike, bank: PromptMemoryBank) -> None:
    _check_nesting(bank.measured_with)
    entries = bank.all_entries()
    document = {
        "format": FORMAT,
        "version": VERSION,
        **_header(bank),
        "sha256": _checksum(bank),
        "keys": list(bank),
        "mean": entries.mean.tolist(),
        "initial_mean": entries.initial_mean.tolist(),
        "visits": entries.visits.tolist(),
    }
    encoded = json.dumps(document, separators=(",", ":"), allow_nan=False).encode()
    if len(encoded) > MAX_JSON_BYTES:
        raise RetainError(f"{path} would exceed the limit of {MAX_JSON_BYTES >> 20} MiB, and could not be read back.")
    with atomic_writer(path) as stream:
        stream.write(encoded)


def read(path: PathLike) -> PromptMemoryBank:
    return read_as(PromptMemoryBank, path)


def read_as(kind: type[Bank], path: PathLike) -> Bank:
    return parse(kind, read_json(path), path)


def parse(kind: type[Bank], document: Any, path: PathLike) -> Bank:
    check_format(document, FORMAT, VERSION, path)
    try:
        bank = _bank(kind, document)
        if document["sha256"] not in (None, _checksum(bank)):
            raise RetainError('its checksum does not match (if you edited it on purpose, set "sha256" to null)')
    except (ValueError, TypeError, OverflowError) as error:
        raise RetainError(f"{path} is damaged: {str(error).rstrip('.')}.") from None
    return bank


def _bank(kind: type[Bank], document: dict[str, Any]) -> Bank:
    if odd := set(document) ^ _FIELDS:
        raise RetainError(f"missing or unknown fields {sorted(odd)[:5]}")
    keys = document["keys"]
    step = document["step"]
    measured_with = document["measured_with"]
    if not isinstance(keys, list) or not set(map(type, keys)) <= {str, int} or len(set(keys)) != len(keys):
        raise RetainError("keys must be distinct strings or integers")
    if not isinstance(measured_with, dict) or not (step is None or type(step) is int):
        raise RetainError("measured_with must be an object, and step a whole number or null")
    _check_nesting([measured_with, document["settings"]], depth=0)
    bank = kind(**document["settings"])
    bank.measured_with = measured_with
    bank.step = step
    entries = Entries(
        _column(document, "mean", np.float64, 0, 1),
        _column(document, "initial_mean", np.float64, 0, 1),
        _column(document, "visits", np.int64, 1, 2**53),
    )
    bank.put(keys, entries)
    return bank


def _column(document: dict[str, Any], name: str, dtype: type, low: int, high: int) -> Any:
    values = document[name]
    allowed = {int, float} if dtype is np.float64 else {int}
    if not isinstance(values, list) or len(values) != len(document["keys"]) or not set(map(type, values)) <= allowed:
        raise RetainError(f"{name} must hold one number per key")
    column: Any = np.array(values, dtype=dtype)
    if not ((column >= low) & (column <= high)).all():
        raise RetainError(f"{name} has a value outside [{low}, {high}]")
    return column


def _check_nesting(value: Any, depth: int = 1) -> None:
    if isinstance(value, dict | list | tuple):
        if depth > MAX_NESTING:
            raise RetainError(f"values are nested deeper than the limit of {MAX_NESTING}")
        for item in value.values() if isinstance(value, dict) else value:
            _check_nesting(item, depth + 1)


def _header(bank: PromptMemoryBank) -> dict[str, Any]:
    return {"settings": asdict(bank.settings), "measured_with": bank.measured_with, "step": bank.step}


def _checksum(bank: PromptMemoryBank) -> str:
    """Over values, not bytes, so that a pretty-printed copy still opens."""
    # Tools such as jq respell 1.0 as 1.
    header = json.loads(json.dumps(_header(bank)), parse_int=float)
    digest = hashlib.sha256(json.dumps([header, list(bank)], sort_keys=True).encode())
    entries = bank.all_entries()
    for column in (entries.mean, entries.initial_mean, entries.visits):
        digest.update(column.astype("<f8").tobytes())
    return digest.hexdigest()
