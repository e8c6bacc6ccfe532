"""Many short sequences packed as one, with each shared prefix held once."""

from collections.abc import Iterable

import numpy as np

from retain_grpo.util.types import Bools

ROOT = -1


class PrefixTree:
    """A node is a token after a given prefix. Nodes are numbered as they are added, so a parent precedes its children.

    A causal model gives each node the output that it would have in its own sequence, if the node's position is its
    depth and it attends only to its ancestors and itself.
    """

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.depths: list[int] = []
        self._parents: list[int] = []
        self._children: dict[tuple[int, int], int] = {}

    def __len__(self) -> int:
        return len(self.tokens)

    def child(self, parent: int, token: int) -> int:
        """The node of `token` after `parent`, which is added if it is new."""
        if (parent, token) not in self._children:
            self._children[parent, token] = len(self)
            self.tokens.append(token)
            self.depths.append(0 if parent == ROOT else self.depths[parent] + 1)
            self._parents.append(parent)
        return self._children[parent, token]

    def add(self, sequence: Iterable[int]) -> list[int]:
        """The node of each token of `sequence`."""
        path = [ROOT]
        for token in sequence:
            path.append(self.child(path[-1], token))
        return path[1:]

    def visibility(self) -> Bools:
        """(nodes, nodes): whether the row's node may attend to the column's."""
        visible = np.eye(len(self), dtype=bool)
        for node, parent in enumerate(self._parents):
            if parent != ROOT:
                visible[node] |= visible[parent]
        return visible
