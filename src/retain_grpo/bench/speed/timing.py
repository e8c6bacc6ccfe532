"""How a cost is measured beside its peer."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from retain_grpo.util.intervals import margin_of_error


@dataclass(frozen=True)
class Measurement:
    what: str
    ours: float
    peer_name: str
    peer: float
    target: float  # the highest ratio of ours to the peer's that we aim for
    unit: str = "ms"
    noise: float = 0.0  # the half-width of the ratio's 95% interval, where it is measured

    @classmethod
    def paired(
        cls, what: str, ours: Sequence[float], peer_name: str, peer: Sequence[float], target: float
    ) -> "Measurement":
        """From seconds that were measured in pairs."""
        noise = margin_of_error(np.divide(ours, peer)) or 0.0
        return cls(what, 1000 * float(np.mean(ours)), peer_name, 1000 * float(np.mean(peer)), target, noise=noise)


def median_ms(rounds: int, *contenders: Callable[[], object]) -> list[float]:
    """CPU time. They take turns, so that a busy machine slows all alike. A first round warms up, and is not counted."""
    times = np.zeros((rounds + 1, len(contenders)))
    for round_, contender in np.ndindex(times.shape):
        started = time.process_time()
        contenders[contender]()
        times[round_, contender] = time.process_time() - started
    return (1000 * np.median(times[1:], axis=0)).tolist()
