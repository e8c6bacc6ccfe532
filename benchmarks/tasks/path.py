"""Walks on a graph, where many small facts each help a little. So two runs differ far less than on a chain.

The graph has 200 nodes, each with an edge to the next and two at random. A prompt is a target and a source, 2 to 6
edges apart. A response is a walk of up to 8 nodes. It is right if it follows edges and ends on the target.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.sparse.csgraph import shortest_path

from benchmarks.common.problems import Problem, Split
from benchmarks.common.transformer import Transformer
from benchmarks.tasks.start import SyntheticTask
from retain_grpo.util.types import Bools, Ints

NODES = 200
END = NODES  # a node's token is its number
_NEAREST = 2
_FARTHEST = 6
LONGEST_WALK = 8
_CHANCE_OF_A_SHORTEST_EDGE = 0.55  # in pretraining, which otherwise takes any edge
_PRETRAINING_BATCHES = 1500
_PRETRAINING_ROWS = 128


@dataclass(frozen=True)
class Graph:
    """One seed's world. Prompts are (rows, 2): the target, and then the source. Walks are (rows, 9), ended by END."""

    neighbours: Ints  # (nodes, 3)
    distance: Ints  # (nodes, nodes): the fewest edges from the row's node to the column's

    @classmethod
    def of(cls, seed: int) -> "Graph":
        rng = np.random.default_rng([seed, 0])
        nodes = np.arange(NODES)
        ahead = np.array([[1, *rng.choice(np.arange(2, NODES), 2, replace=False)] for _ in nodes])
        neighbours = (nodes[:, None] + ahead) % NODES
        edges = np.zeros((NODES, NODES))
        edges[nodes[:, None], neighbours] = 1
        return cls(neighbours, shortest_path(edges, unweighted=True).astype(np.int64))

    def prompts(self) -> Ints:
        """Every prompt."""
        return np.argwhere((self.distance.T >= _NEAREST) & (self.distance.T <= _FARTHEST))

    def walk(self, prompts: Ints, chance_of_shortest: float, rng: np.random.Generator) -> Ints:
        """A walk from each source. It ends on the target, or where it has no room left."""
        target, current = prompts.T
        rows = np.arange(len(prompts))
        walks = np.full((len(prompts), LONGEST_WALK + 1), END)
        for place in range(LONGEST_WALK):
            options = self.neighbours[current]
            is_guided = rng.random((len(prompts), 1)) < chance_of_shortest
            # The random part is below 1, so it only breaks ties between distances.
            costs = is_guided * self.distance[options, target[:, None]] + rng.random(options.shape)
            arrived = current == target
            current = np.where(arrived, target, options[rows, costs.argmin(axis=1)])
            walks[:, place] = np.where(arrived, END, current)
        return walks

    def are_right(self, prompts: Ints, walks: Ints) -> Bools:
        """Which walks follow edges from their source, and end on their target in time: (rows,)."""
        target, current = prompts.T
        is_legal = walks[:, -1] == END
        for node in walks.T:
            moves = node != END
            is_legal &= ~moves | (self.neighbours[current] == node[:, None]).any(axis=1)
            current = np.where(moves, node, current)
        return is_legal & (current == target)


class Path(SyntheticTask):
    """A prompt has about fifty right walks, so they are checked and not listed."""

    @property
    def policy_name(self) -> str:
        return "path"

    def split(self, seed: int, training: int, held_out: int) -> Split:
        rng = np.random.default_rng([seed, 1])
        graph = Graph.of(seed)
        prompts = rng.permutation(graph.prompts())[: held_out + training]
        problems = []
        for prompt, shortest in zip(prompts.tolist(), graph.walk(prompts, 1.0, rng).tolist(), strict=True):
            problems.append(Problem(tuple(prompt), [tuple(shortest)], check=graph.are_right))
        return Split(problems[held_out:], problems[:held_out])

    def untrained_policy(self) -> Transformer:
        return Transformer(vocabulary=END + 1, positions=2 + LONGEST_WALK, width=48, end=END)

    def lessons(self, seed: int) -> Iterator[tuple[Ints, Ints]]:
        """The batches of pretraining: prompts, and walks."""
        rng = np.random.default_rng([seed, 2])
        graph = Graph.of(seed)
        every_prompt = graph.prompts()
        for _ in range(_PRETRAINING_BATCHES):
            prompts = rng.choice(every_prompt, _PRETRAINING_ROWS)
            yield prompts, graph.walk(prompts, _CHANCE_OF_A_SHORTEST_EDGE, rng)

    def pretrain(self, policy: Transformer, seed: int) -> None:
        step = policy.optimizer(3e-3)
        for prompts, walks in self.lessons(seed):
            (-policy(prompts, walks).log_probs.sum(dim=1).mean()).backward()
            step()
