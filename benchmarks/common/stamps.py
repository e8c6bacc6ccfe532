"""What a result records of the code that measured it.

A fingerprint is one number, made of all that the code computes in a small fixed run. A comment or a refactoring leaves
it as it is, and a changed rule does not. The commit is there for people, to see what has changed since.
"""

import math
import subprocess
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from benchmarks.common.results import Record

# CPUs differ in the last bits of a sum. That would flip a digest of rounded values now and then, so there is none.
_TOLERANCE = 1e-6
CHECKOUT = Path(__file__).resolve().parents[2]


def fingerprint_of(*outputs: ArrayLike) -> float:
    """A sum of all these values, each with a weight of its own. Large ones are damped, so that they drown no other."""
    values = np.concatenate([np.ravel(each) for each in outputs])
    return float(np.arcsinh(values) @ np.random.default_rng(0).uniform(1, 2, len(values)))


def stamp(fingerprint: float) -> Record:
    """The keys that a record gains as it is measured."""
    return {"commit": _commit(), "fingerprint": round(fingerprint, 9)}


def bears(record: Record, fingerprint: float) -> bool:
    """Whether code with this fingerprint measured the record. False for one that has no stamp."""
    return abs(record.get("fingerprint", math.inf) - fingerprint) <= _TOLERANCE


@cache
def _commit() -> str | None:
    """With `-dirty` if the code had changes that were not committed. None where git cannot tell."""

    def git(*arguments: str) -> str:
        return subprocess.check_output(["git", "-C", CHECKOUT, *arguments], text=True, stderr=subprocess.DEVNULL)

    try:
        commit = git("rev-parse", "--short", "HEAD").strip()
        changes = git("status", "--porcelain", "src", "benchmarks/*.py")
    except (OSError, subprocess.CalledProcessError):
        return None
    return f"{commit}-dirty" if changes else commit
