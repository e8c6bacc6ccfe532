"""What a run and a trainer adapter hand each other. A step has this order:

    real rollouts -> memory.observe -> verl's estimator -> the plan -> the actor's own copy of the batch

verl's metrics, dumps and critic keep the real batch, so nothing has to be undone.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import NDArray

from retain_grpo.core.baseline import Terms
from retain_grpo.core.kept import KeptResponse
from retain_grpo.core.memory import Observation
from retain_grpo.training.config.run_data import DatasetRow
from retain_grpo.training.step.actor_batch import AddedRow, BatchShape, rows_to_score
from retain_grpo.training.step.rollouts import Rollouts
from retain_grpo.util.types import Bools, Floats, Ints, PromptKey

if TYPE_CHECKING:
    from tensordict import TensorDict

Metrics = dict[str, Any]
# Samples and scores so many responses to each row, with no gradient, and yields them chunk by chunk, in order.
# A chunk's tokens can be fetched until the next is asked for.
Generate = Callable[[Iterable[list[DatasetRow]], int], Iterator[Rollouts]]


@dataclass(frozen=True)
class Step:
    """One update's real rollouts, once the memory has observed them."""

    number: int  # verl's global step, which several updates share under `separate_async`
    prompts: int  # how many the batch was to have
    rollouts: int  # how many it has. In `observation`, those that verl dropped follow them
    observation: Observation
    with_media: KeptResponse | None  # the rollout with the shortest prompt that has an image, video or audio
    terms: Terms | None = None  # of the advantages of `observation`, under an estimator that reads the bank


@dataclass(frozen=True)
class RowSummary:
    """The rows of verl's batch after its estimator has run. Arrays are (rows,)."""

    real: Bools  # false for verl's padding
    tokens: Ints  # of prompt and response
    loss_tokens: Ints
    positive: Floats  # the mean over a row's tokens of the positive part of the advantage
    negative: Floats  # likewise, as a magnitude

    @property
    def real_tokens(self) -> int:
        """The tokens of the batch's prompts and responses, without verl's padding."""
        return int(self.tokens[self.real].sum())

    @property
    def sizes(self) -> Floats:
        """The mean size of the advantage over each row's tokens. It is 0 for an idle row."""
        return self.positive + self.negative

    @classmethod
    def of(cls, real: Bools, tokens: Ints, loss_tokens: Ints, advantages: NDArray[Any], starts: Ints) -> "RowSummary":
        """A summary from the advantages of all rows end to end, (all response tokens,), which are 0 where masked.

        Row i's begin at `starts[i]`. The other arrays are (rows,).
        """

        def mean(values: NDArray[Any]) -> Floats:
            return np.add.reduceat(values, starts).astype(np.float64) / np.maximum(loss_tokens, 1)

        return cls(real, tokens, loss_tokens, mean(advantages.clip(min=0)), -mean(advantages.clip(max=0)))

    @classmethod
    def of_padded(cls, real: Bools, tokens: Ints, tensors: "TensorDict") -> "RowSummary":
        """A summary from `tensors` that hold `advantages` and `response_mask`, each (rows, longest response)."""
        mask = tensors["response_mask"]
        rows, width = mask.shape
        advantages = (tensors["advantages"] * mask).flatten().numpy()
        return cls.of(real, tokens, mask.sum(dim=-1).long().numpy(), advantages, starts=np.arange(rows) * width)


class Actor(Protocol):
    """What planning needs of verl's actor, for one batch that has its advantages."""

    @property
    def shape(self) -> BatchShape:
        """How verl divides the actor's work. It is read only if there is something to replay or to leave out."""

    def summary(self) -> RowSummary:
        """The lengths and the advantages of the batch's rows."""

    def score(self, rows: Sequence[AddedRow]) -> list[Floats]:
        """The actor's log-probabilities of each row, (response tokens,). The rows divide evenly among the ranks."""

    def at(self, temperature: float) -> "Actor":
        """The same actor, but its `score` uses this temperature in place of the run's. verl takes one for a pass."""


def score_at_temperatures(
    actor: Actor,
    real_tokens: Ints,
    filler: AddedRow,
    responses: Mapping[PromptKey, KeptResponse],
    temperatures: Mapping[PromptKey, float],
) -> dict[PromptKey, Floats]:
    """As `score_in_parts`, but a response that `temperatures` names is scored at that one, and not at the run's."""
    by_temperature: dict[float | None, dict[PromptKey, KeptResponse]] = defaultdict(dict)
    for key, response in responses.items():
        by_temperature[temperatures.get(key)][key] = response
    scores: dict[PromptKey, Floats] = {}
    for temperature, alike in by_temperature.items():
        scores |= score_in_parts(actor if temperature is None else actor.at(temperature), real_tokens, filler, alike)
    return scores


def score_in_parts(
    actor: Actor, real_tokens: Ints, filler: AddedRow, responses: Mapping[PromptKey, KeptResponse]
) -> dict[PromptKey, Floats]:
    """The actor's log-probabilities of each response, (response tokens,), in passes no larger than verl's own.

    `real_tokens`, (rows,), are the lengths of verl's own rows, which bound a pass's rows and its micro-batches.
    """
    keys = list(responses)
    at_once = len(real_tokens)
    scores: dict[PromptKey, Floats] = {}
    for first in range(0, len(keys), at_once):
        part = keys[first : first + at_once]
        cut = actor.shape.scoring
        rows, places = rows_to_score([responses[key] for key in part], cut, filler, cut.largest(real_tokens))
        scored = actor.score(rows)
        scores |= {key: scored[place] for key, place in zip(part, places, strict=True)}
    return scores
