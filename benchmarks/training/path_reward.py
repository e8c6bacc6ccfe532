"""The task `path` as text, with its reward in the form that verl calls. A node is one character."""

from collections.abc import Iterable
from functools import cache
from typing import Any

import numpy as np

from benchmarks.tasks.path import END, LONGEST_WALK, NODES, Graph

CHARACTERS = "".join(chr(0x4E00 + node) for node in range(NODES))
_graph_of = cache(Graph.of)


def as_text(tokens: Iterable[int]) -> str:
    """A prompt or a walk, without its END."""
    return "".join(CHARACTERS[token] for token in tokens if token != END)


def compute_score(solution_str: str, ground_truth: str, **_: Any) -> float:
    """1 for a right walk. The ground truth is the graph's seed, the target and the source, such as `3 17 120`."""
    seed, *prompt = map(int, ground_truth.split())
    if len(solution_str) > LONGEST_WALK or not set(solution_str) <= set(CHARACTERS):
        return 0.0
    walk = np.full((1, LONGEST_WALK + 1), END)
    walk[0, : len(solution_str)] = list(map(CHARACTERS.index, solution_str))
    return float(_graph_of(seed).are_right(np.array([prompt]), walk)[0])
