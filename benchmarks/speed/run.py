"""Runs the parts of the benchmark `speed`, and shows them as a table."""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from functools import cache, partial
from typing import NamedTuple

import torch

from benchmarks.common.results import Record
from benchmarks.common.stamps import bears, stamp
from benchmarks.speed import steps, storage
from benchmarks.speed.measurement import Measurement
from retain_grpo.util.errors import RetainError
from retain_grpo.util.table import Table

BENCHMARK = "speed"


class _Part(NamedTuple):
    measure: Callable[[], Iterator[Measurement]]
    fingerprint: Callable[[], float]


_PARTS = {
    "storage": _Part(storage.measure_storage, storage.fingerprint),
    "skipping": _Part(partial(steps.skipping, kl_loss=False), partial(steps.fingerprint, kl_loss=False)),
    "skipping_kl": _Part(partial(steps.skipping, kl_loss=True), partial(steps.fingerprint, kl_loss=True)),
}


def run_speed(only: Sequence[str]) -> Record:
    """Measure these parts, or else all."""
    if not set(only) <= set(_PARTS):
        raise RetainError(f"--only takes some of: {', '.join(_PARTS)}.")
    torch.set_num_threads(1)
    measurements = []
    for name in only or _PARTS:
        print(f"Measuring: {name}", file=sys.stderr)
        for found in _PARTS[name].measure():
            measurements.append({"part": name, **asdict(found), "ratio": found.ours / found.peer})
            measurements[-1] |= stamp(fingerprint(name))
    return {"measurements": measurements}


@cache
def fingerprint(part: str) -> float:
    return _PARTS[part].fingerprint()


def is_current(measurement: Record) -> bool:
    """Whether today's code does the work that was measured."""
    return measurement.get("part") in _PARTS and bears(measurement, fingerprint(measurement["part"]))


def speed_table(results: Record) -> Table:
    def amount(value: float, unit: str) -> str:
        return f"{value:,.0f} {unit}" if value >= 10 else f"{value:.1f} {unit}"

    rows = []
    for row in results["measurements"]:
        ratio = f"{row['ratio']:.3f}" + (f" ± {row['noise']:.3f}" if row["noise"] else "")
        peer = f"{row['peer_name']}: {amount(row['peer'], row['unit'])}"
        rows.append([row["what"], amount(row["ours"], row["unit"]), peer, ratio])
    return Table(["Measurement", "Ours", "Peer", "Ratio"], rows)
