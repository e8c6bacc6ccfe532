"""The results file of every benchmark, and the work that fills one."""

import multiprocessing
import platform
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from retain_grpo.util.errors import RetainError
from retain_grpo.util.files import check_format, read_json, write_json

FORMAT = "retain-grpo-benchmark"
VERSION = 1
Record = dict[str, Any]
Job = TypeVar("Job")
Outcome = TypeVar("Outcome")


def write_results(path: Path, benchmark: str, contents: Record) -> None:
    """Write `contents`, which are JSON values, under a header that names the benchmark and the machine."""
    machine = {"architecture": platform.machine(), "python": platform.python_version()}
    header = {"format": FORMAT, "version": VERSION, "benchmark": benchmark, "machine": machine}
    write_json(path, header | contents, indent=None)


def read_results(path: Path, benchmark: str) -> Record:
    """All that `write_results` wrote. Raises RetainError for any other file, or one of another benchmark."""
    results = read_json(path)
    check_format(results, FORMAT, VERSION, path)
    if results.get("benchmark") != benchmark:
        raise RetainError(f"{path} holds results of the benchmark {results.get('benchmark')}, not of {benchmark}.")
    return results


def in_processes(measure: Callable[[Job], Outcome], jobs: Sequence[Job], processes: int) -> Iterator[Outcome]:
    """The outcome of each job, in order. With one process, that is this one."""
    if processes == 1:
        yield from map(measure, jobs)
        return
    with ProcessPoolExecutor(processes, mp_context=multiprocessing.get_context("spawn")) as pool:
        yield from pool.map(measure, jobs)
