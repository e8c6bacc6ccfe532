"""The one reader of verl's dumps: the `<step>.jsonl` files in `rollout_data_dir` and `validation_data_dir`.

A line holds a rollout's `input`, `output`, `gts` (the ground truth) and `score`, and what the reward function returned.
"""

import re
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from io import BufferedReader
from pathlib import Path

import pyarrow as pa
from pydantic_core import from_json

from retain_grpo.tables.cells import Row
from retain_grpo.util.errors import RetainError

MAX_LINE_BYTES = 64 << 20
_PADDING = "pad"
_LATER_OUTPUT = re.compile(r"_\d+_[1-9]\d*$")  # a uid is <group>_<rollout>_<output>


def dump_files(folder: Path) -> dict[int, Path]:
    """A folder's dumps, by step and in order. A compressed one counts where there is no plain one."""
    found: dict[int, Path] = {}
    for path in sorted(folder.glob("*.jsonl*")):
        if name := re.fullmatch(r"([0-9]{1,9})\.jsonl(\.(gz|bz2|zst|lz4|xz|zip))?", path.name):
            found.setdefault(int(name[1]), path)
    return dict(sorted(found.items()))


def is_padding(row: Row) -> bool:
    """Whether verl added this row only to fill a batch."""
    return str(row.get("uid")).startswith(_PADDING)


def group_in(uid: object) -> str | None:
    """The group that a row's `uid` names. None if it names none, as under RayPPOTrainer."""
    parts = str(uid).rsplit("_", 2)
    return parts[0] if len(parts) == 3 else None


def read_dump(path: Path, leave_out: Callable[[str, int], object] = lambda *_: None) -> Iterator[tuple[int, Row]]:
    """Yield (byte offset, row) for each rollout in one dump, a line at a time.

    `leave_out` is called with the reason and the line number of each line that is damaged or has no score.
    Raises OSError if the file cannot be read or decompressed.
    """
    end = 0
    with BufferedReader(pa.input_stream(path), 1 << 20) as stream:  # which knows a compression by its suffix
        for number, line in enumerate(iter(partial(stream.readline, MAX_LINE_BYTES), b""), start=1):
            if len(line) == MAX_LINE_BYTES:
                raise RetainError(f"{path} has a line longer than the limit of {MAX_LINE_BYTES >> 20} MiB.")
            end += len(line)
            if (row := _parse(line)) is None:
                if line.strip():
                    leave_out("are cut short, damaged, nested too deeply or not verl's", number)
                continue
            # Every output of an agent's rollout carries its final reward, and the first has the prompt as its input.
            uid = row.get("uid")
            if isinstance(uid, str) and (uid.startswith(_PADDING) or (uid[-2:] != "_0" and _LATER_OUTPUT.search(uid))):
                continue
            if isinstance(score := row.get("score"), (float, int)) and abs(score) < 1e300:
                yield end - len(line), row
            else:
                leave_out("have no finite score", number)


def unpacked(path: Path, scratch: str) -> Path:
    """A plain copy of a compressed dump, made once in the folder `scratch`. A plain dump is returned as it is."""
    if path.suffix == ".jsonl":
        return path
    copy = Path(scratch, path.stem)
    if not copy.exists():
        with pa.input_stream(path) as source, copy.open("wb") as target:
            shutil.copyfileobj(source, target)
    return copy


def row_at(path: Path, offset: int) -> Row:
    """The row that `read_dump` gave with this offset. `path` is a plain file, or else the `unpacked` copy."""
    with open(path, "rb") as stream:
        stream.seek(offset)
        row = _parse(stream.readline(MAX_LINE_BYTES))
    if row is None:
        raise RetainError(f"{path} was rewritten while the report read it. Run the report again.")
    return row


def _parse(line: bytes) -> Row | None:
    """The row in a line, or None if it is no rollout. This parser is quick, and reads the NaN that verl may write."""
    try:
        row = from_json(line, cache_strings="keys")
    except ValueError:
        return None
    return row if isinstance(row, dict) and isinstance(row.get("input"), str) else None
