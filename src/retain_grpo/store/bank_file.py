"""The bank's JSON file. Columns keep it quick at a million prompts; a checksum catches a changed digit."""

import hashlib
import json
from dataclasses import asdict
from typing import Annotated, Any, TypeVar

import numpy as np
from pydantic import BaseModel, FailFast, Field, JsonValue, ValidationError

from retain_grpo.core.bank import Entries, PromptMemoryBank
from retain_grpo.util.errors import RetainError
from retain_grpo.util.files import MAX_JSON_BYTES, atomic_writer, check_format, read_json
from retain_grpo.util.types import PathLike, PromptKey

FORMAT = "retain-grpo-bank"
VERSION = 1
Bank = TypeVar("Bank", bound=PromptMemoryBank)
_Means = Annotated[list[Annotated[float, Field(ge=0, le=1)]], FailFast()]


class _Document(BaseModel, strict=True, extra="forbid"):
    """What a bank file holds. The last four fields are columns, with one value for each prompt."""

    format: str
    version: int
    settings: dict[str, JsonValue]  # the bank's constructor checks these
    measured_with: dict[str, JsonValue]
    step: int | None
    sha256: str | None
    keys: Annotated[list[PromptKey], FailFast()]
    mean: _Means
    initial_mean: _Means
    visits: Annotated[list[Annotated[int, Field(ge=1, le=2**53)]], FailFast()]


def write(path: PathLike, bank: PromptMemoryBank) -> None:
    """Write a bank, atomically."""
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
    """Read a whole bank, or raise RetainError naming the file."""
    return parse(PromptMemoryBank, read_json(path), path)


def parse(kind: type[Bank], document: Any, path: PathLike) -> Bank:
    """A bank of the class `kind` from the JSON `document`, which was read from `path`."""
    check_format(document, FORMAT, VERSION, path)
    try:
        return _bank_of(kind, _Document.model_validate(document))
    except ValidationError as error:
        fault = error.errors()[0]
        place = ".".join(map(str, fault["loc"][:2]))
        raise RetainError(f"{path} is damaged at {place[:80]!r}: {fault['msg']}.") from None
    except (RetainError, TypeError) as error:  # a TypeError names an unknown setting
        raise RetainError(f"{path} is damaged: {str(error).rstrip('.')}.") from None


def _bank_of(kind: type[Bank], stored: _Document) -> Bank:
    if not len(stored.keys) == len(stored.mean) == len(stored.initial_mean) == len(stored.visits):
        raise RetainError("mean, initial_mean and visits must each hold one number per key")
    settings: dict[str, Any] = stored.settings
    bank = kind(**settings)
    bank.measured_with = stored.measured_with
    bank.step = stored.step
    bank.put(stored.keys, Entries(np.array(stored.mean), np.array(stored.initial_mean), np.array(stored.visits)))
    if len(bank) != len(stored.keys):
        raise RetainError("its keys are not distinct")
    if stored.sha256 not in (None, _checksum(bank)):
        raise RetainError('its checksum does not match (if you edited it on purpose, set "sha256" to null)')
    return bank


def _header(bank: PromptMemoryBank) -> dict[str, Any]:
    return {"settings": asdict(bank.settings), "measured_with": bank.measured_with, "step": bank.step}


def _checksum(bank: PromptMemoryBank) -> str:
    """The SHA-256 of a bank. It is taken over values and not bytes, so a pretty-printed copy still opens."""
    # Tools such as jq respell 1.0 as 1.
    header = json.loads(json.dumps(_header(bank)), parse_int=float)
    digest = hashlib.sha256(json.dumps([header, list(bank)], sort_keys=True).encode())
    entries = bank.all_entries()
    for column in (entries.mean, entries.initial_mean, entries.visits):
        digest.update(column.astype("<f8").tobytes())
    return digest.hexdigest()
