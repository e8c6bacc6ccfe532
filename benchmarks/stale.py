"""Finds the records of a results file that today's code would not measure alike."""

from collections.abc import Callable

from benchmarks import baseline, gradients, measure_transcripts, record
from benchmarks.common.results import Record
from benchmarks.common.stamps import bears
from benchmarks.report import run as report
from benchmarks.retention import run as retention
from benchmarks.speed import run as speed
from benchmarks.stages import run as stages
from benchmarks.training import one_stage as training

# For each benchmark, whether a record bears the fingerprint that today's code would give it.
_IS_CURRENT: dict[str, Callable[[Record], bool]] = {
    "retention": retention.is_current,
    "stages": stages.is_current,
    "transcripts": measure_transcripts.is_current,
    "training": training.is_current,
    "speed": speed.is_current,
    "report": lambda row: bears(row, report.fingerprint()),
    "gradients": lambda pool: bears(pool, gradients.fingerprint()),
    "record": lambda whole: bears(whole, record.fingerprint()),
    "baseline": lambda whole: bears(whole, baseline.fingerprint()),
}
_LISTS_OF_RECORDS = ("runs", "first_stages", "measurements", "falls", "estimates", "costs", "pools")


def records_of(results: Record) -> list[Record]:
    """The parts that have a stamp each. A file with no list of them is one record."""
    return [each for name in _LISTS_OF_RECORDS for each in results.get(name, [])] or [results]


def stale_records(results: Record) -> list[Record]:
    """Those that other code measured, or that do not say which code did."""
    is_current = _IS_CURRENT[results["benchmark"]]
    return [each for each in records_of(results) if not is_current(each)]
