"""One cost of ours beside its peer."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from retain_grpo.util.intervals import margin_of_error


@dataclass(frozen=True)
class Measurement:
    what: str
    ours: float
    peer_name: str
    peer: float
    unit: str = "ms"
    noise: float = 0.0  # the half-width of the ratio's 95% interval, where it is measured

    @classmethod
    def paired(cls, what: str, ours: Sequence[float], peer_name: str, peer: Sequence[float]) -> "Measurement":
        """From seconds that were measured in pairs."""
        noise = margin_of_error(np.divide(ours, peer)) or 0.0
        return cls(what, 1000 * float(np.mean(ours)), peer_name, 1000 * float(np.mean(peer)), noise=noise)
