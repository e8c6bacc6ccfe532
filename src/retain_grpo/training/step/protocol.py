"""What a run needs of a trainer. A step has this order:

    real rollouts -> memory.observe -> verl's estimator -> plan_step -> the actor's own copy of the batch

verl's metrics, dumps and critic keep the real batch, so nothing has to be undone.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import NDArray

from retain_grpo.training.config.run_data import DatasetRow
from retain_grpo.training.step.actor_batch import ActorLayout, AddedRow, BatchShape
from retain_grpo.training.step.rollouts import Rollouts
from retain_grpo.util.types import Bools, Floats, Ints

if TYPE_CHECKING:
    from tensordict import TensorDict

Metrics = dict[str, Any]
# Samples and scores `rollout.n` responses to each row, with no gradient, and yields them chunk by chunk, in order.
# A chunk's tokens can be fetched until the next is asked for.
Generate = Callable[[Iterable[list[DatasetRow]]], Iterator[Rollouts]]


@dataclass(frozen=True)
class RowSummary:
    """The rows of verl's batch after its estimator has run. Arrays are (rows,)."""

    real: Bools  # false for verl's padding
    tokens: Ints  # of prompt and response
    loss_tokens: Ints
    positive: Floats  # the mean over a row's tokens of the positive part of the advantage
    negative: Floats  # likewise, as a magnitude

    @property
    def idle(self) -> Bools:
        """No token has an advantage."""
        return self.positive + self.negative == 0

    @classmethod
    def of(cls, real: Bools, tokens: Ints, loss_tokens: Ints, advantages: NDArray[Any], starts: Ints) -> "RowSummary":
        """`advantages` are those of all rows end to end, 0 where masked, and row i's begin at `starts[i]`."""

        def mean(values: NDArray[Any]) -> Floats:
            return np.add.reduceat(values, starts).astype(np.float64) / np.maximum(loss_tokens, 1)

        return cls(real, tokens, loss_tokens, mean(advantages.clip(min=0)), -mean(advantages.clip(max=0)))

    @classmethod
    def of_padded(cls, real: Bools, tokens: Ints, tensors: "TensorDict") -> "RowSummary":
        """`tensors` has `advantages` and `response_mask`, each (rows, longest response)."""
        mask = tensors["response_mask"]
        rows, width = mask.shape
        advantages = (tensors["advantages"] * mask).flatten().numpy()
        return cls.of(real, tokens, mask.sum(dim=-1).long().numpy(), advantages, starts=np.arange(rows) * width)


class ActorStep(Protocol):
    """One update of the actor, on a batch that has its advantages."""

    @property
    def shape(self) -> BatchShape:
        """Read only if there is something to replay or to leave out."""

    def summary(self) -> RowSummary: ...

    def score(self, rows: Sequence[AddedRow]) -> list[Floats]:
        """The actor's log-probability of each row's response tokens. The rows divide evenly among the ranks."""

    def update(self, layout: ActorLayout | None) -> None:
        """Run verl's own update, on the real batch or on the copy that `layout` describes."""
