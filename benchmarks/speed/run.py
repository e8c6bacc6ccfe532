"""Runs the parts of the benchmark `speed`, and shows them as a table."""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from functools import partial

import torch

from benchmarks.common.results import Record
from benchmarks.speed import steps, storage
from benchmarks.speed.measurement import Measurement
from retain_grpo.util.errors import RetainError
from retain_grpo.util.table import Table

BENCHMARK = "speed"
_PARTS: dict[str, Callable[[], Iterator[Measurement]]] = {
    "storage": storage.measure_storage,
    "skipping": partial(steps.skipping, kl_loss=False),
    "skipping_kl": partial(steps.skipping, kl_loss=True),
}


def run_speed(only: Sequence[str]) -> Record:
    """Measure these parts, or else all."""
    if not set(only) <= set(_PARTS):
        raise RetainError(f"--only takes some of: {', '.join(_PARTS)}.")
    torch.set_num_threads(1)
    measurements = []
    for name in only or _PARTS:
        print(f"Measuring: {name}", file=sys.stderr)
        measurements += [asdict(found) | {"ratio": found.ours / found.peer} for found in _PARTS[name]()]
    return {"measurements": measurements}


def speed_table(results: Record) -> Table:
    def amount(value: float, unit: str) -> str:
        return f"{value:,.0f} {unit}" if value >= 10 else f"{value:.1f} {unit}"

    rows = []
    for row in results["measurements"]:
        ratio = f"{row['ratio']:.3f}" + (f" ± {row['noise']:.3f}" if row["noise"] else "")
        peer = f"{row['peer_name']}: {amount(row['peer'], row['unit'])}"
        rows.append([row["what"], amount(row["ours"], row["unit"]), peer, ratio])
    return Table(["Measurement", "Ours", "Peer", "Ratio"], rows)
