"""Whole-file writes that a crash cannot tear, and JSON reads with limits."""

import json
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from retain_grpo.util.errors import RetainError
from retain_grpo.util.types import PathLike

MAX_JSON_BYTES = 1 << 30


@contextmanager
def atomic_writer(path: PathLike) -> Iterator[IO[bytes]]:
    """Yield a stream that replaces `path` only once all of it is on disk. A replaced file keeps its mode."""
    target = Path(path)
    # The leading dot keeps pandas from reading a leftover as part of a parquet folder.
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.tmp")
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        with draft.open("wb") as stream:
            with suppress(OSError):  # there may be no earlier file, or no modes on this file system
                shutil.copymode(target, draft)
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        os.replace(draft, target)
    except OSError as error:
        raise OSError(error.errno, f"{error.strerror or error} (any earlier file is unchanged)", str(target)) from error
    finally:
        draft.unlink(missing_ok=True)


def check_writable(path: PathLike, inputs: Iterable[Path | None] = ()) -> None:
    """Refuse an output `path` that cannot be written or is one of the `inputs`. Call it before the work begins."""
    target = Path(path)
    if target.resolve() in [source.resolve() for source in inputs if source]:
        raise RetainError(f"{target} is also an input, and would be overwritten. Choose another output.")
    if target.is_dir():
        raise RetainError(f"{target} is a folder. Give the path of a file.")
    check_folder(target.parent)
    target.parent.mkdir(parents=True, exist_ok=True)


def check_folder(folder: Path) -> None:
    """Try each file operation that our writers rely on, and raise RetainError naming the first that fails.

    A mount of an object store may lack some. `folder` need not exist yet, and nothing is left behind.
    """
    operation = "create a folder"
    try:
        with scratch_folder(folder) as scratch:
            operation = "write a file"
            for name in ("draft", "file"):
                with (scratch / name).open("xb") as stream:
                    stream.write(b"probe")
                    stream.flush()
                    os.fsync(stream.fileno())
            operation = "rename a file over another"
            os.replace(scratch / "draft", scratch / "file")
            operation = "append to a file"
            with (scratch / "file").open("ab") as stream:
                stream.write(b"probe")
            operation = "touch a file"
            os.utime(scratch / "file")
            operation = "delete a file"
            (scratch / "file").unlink()
    except OSError as error:
        raise RetainError(
            f"Cannot write to {folder}: we cannot {operation} there ({error.strerror}). Choose a folder on a local "
            "disk or a network file system. To use an object store, copy the results to it afterwards."
        ) from None


@contextmanager
def scratch_folder(folder: Path) -> Iterator[Path]:
    """A temporary folder on the file system that holds `folder`, or will hold it once it is created."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    with tempfile.TemporaryDirectory(prefix=".probe_", dir=nearest, ignore_cleanup_errors=True) as name:
        yield Path(name)


def copy_file(source: Path, target: Path) -> None:
    """Copy a file's bytes, atomically."""
    with source.open("rb") as original, atomic_writer(target) as copy:
        shutil.copyfileobj(original, copy)


def write_text(path: PathLike, text: str) -> None:
    """Write UTF-8 text, atomically."""
    with atomic_writer(path) as stream:
        stream.write(text.encode())


def write_json(path: PathLike, document: Any, indent: int | None = 1) -> None:
    """Write strict JSON, which has no NaN, atomically."""
    write_text(path, json.dumps(document, indent=indent, allow_nan=False) + "\n")


def read_json(path: PathLike) -> Any:
    """A JSON file's value. Raises RetainError, naming the file and the cause, if it cannot be read."""
    source = Path(path)
    try:
        if source.exists() and not source.is_file():
            raise RetainError(f"{source} is not a regular file. Give the path of a JSON file.")
        if source.stat().st_size > MAX_JSON_BYTES:
            raise RetainError(f"{source} is larger than the limit of {MAX_JSON_BYTES >> 20} MiB.")
        content = source.read_bytes()
    except OSError as error:
        raise RetainError(f"Cannot read {source}: {error.strerror}.") from None
    try:
        return json.loads(content)
    except RecursionError:
        raise RetainError(f"{source} is nested too deeply to be one of our files.") from None
    except ValueError as error:
        raise RetainError(f"{source} is cut short, damaged or not JSON: {error}.") from None


def check_format(document: Any, name: str, version: int, path: PathLike) -> None:
    """Refuse a document that is not format `name`, or is newer than this release reads."""
    if not isinstance(document, dict) or document.get("format") != name:
        raise RetainError(f"{path} is not a {name} file.")
    found = document.get("version")
    if type(found) is not int or found < 1:
        raise RetainError(f"{path} is damaged: it has no valid format version.")
    if found > version:
        raise RetainError(f"{path} has format version {found}, and this release reads {version}. Upgrade retain-grpo.")


def in_numbered_order(paths: Iterable[Path]) -> list[Path]:
    """The paths sorted with their digits read as numbers, so that step_9 comes before step_10."""
    return sorted(paths, key=lambda path: re.sub(r"\d+", lambda number: number[0].zfill(12), str(path)))
