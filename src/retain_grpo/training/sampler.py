"""Samplers that follow the bank, and a loader that never reads ahead of it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sized
from itertools import islice
from typing import TYPE_CHECKING, Any

from torch.utils.data import Sampler

from retain_grpo.core.bank import PromptMemoryBank
from retain_grpo.core.memory import PromptMemory
from retain_grpo.core.settings import MemorySettings, non_negative
from retain_grpo.data.prompts import KEY_COLUMN, Dataset, PromptTable
from retain_grpo.util.errors import RetainError
from retain_grpo.util.types import PromptKey

if TYPE_CHECKING:
    from retain_grpo.training.config.run_data import RunData


class PromptQueue:
    """Hands out the memory's batches one prompt at a time, as the async trainers and group filtering take them."""

    def __init__(self, memory: PromptMemory, batch_size: int) -> None:
        memory.scheduler.check_batch_size(batch_size)
        self._memory = memory
        self._batch_size = batch_size
        self._pending: list[PromptKey] = []  # the rest of the current batch, last first

    def next_key(self) -> str:
        """The next prompt. A new batch is drawn only when the last is used up, and so from the latest weights."""
        if not self._pending:
            self._pending = self._memory.draw_batch(self._batch_size)[::-1]
        return str(self._pending.pop())

    def state_dict(self) -> dict[str, Any]:
        """The schedule and the rest of the current batch, as JSON values."""
        return {"scheduler": self._memory.scheduler.state_dict(), "pending": list(self._pending)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned, without the prompts that have left the data since."""
        self._memory.scheduler.load_state_dict(state["scheduler"])
        known = set(self._memory.scheduler.keys)
        self._pending = [key for key in state["pending"] if key in known]


class AbstractSampler(Sampler[int], ABC):
    """The constructor that verl 0.7.1 expects of `data.sampler.class_path`."""

    @abstractmethod
    def __init__(self, data_source: Sized, data_config: Any) -> None: ...


class AbstractCurriculumSampler(AbstractSampler):
    """A sampler that is told of each step's batch."""

    @abstractmethod
    def update(self, batch: Any) -> None:
        """Called after each step with its batch, a verl DataProto."""


class DegradationAwareSampler(AbstractCurriculumSampler):
    """Draws each batch of `data_config.train_batch_size` different prompts from the bank's current weights.

    It is for a loop of your own: pass `bank` and `gamma`, update the bank under `row_keys`, call `update`, and use no
    loader workers. In verl, `algorithm.degradation_gamma` makes the same draws.
    """

    def __init__(
        self,
        data_source: Dataset,
        data_config: Mapping[str, Any],
        *,
        bank: PromptMemoryBank | None = None,
        gamma: float = 1.0,
    ) -> None:
        if bank is None:
            raise RetainError("This sampler needs a bank. In verl, set algorithm.degradation_gamma instead.")
        self._table = PromptTable.of_dataset(data_source, data_config)
        self.row_keys = self._table.row_keys
        self._batch_size = data_config["train_batch_size"]
        settings = MemorySettings(degradation_gamma=non_negative("gamma", gamma))
        self._memory = PromptMemory(bank, self._table.keys, settings, data_config.get("seed") or 0)
        self._queue = PromptQueue(self._memory, self._batch_size)

    def __len__(self) -> int:
        return len(self.row_keys) // self._batch_size * self._batch_size

    def __iter__(self) -> Iterator[int]:
        return islice(iter(self.next_row, None), len(self))

    def next_row(self) -> int:
        """The row number in `data_source` of the next prompt."""
        return self._table.first_row[self._queue.next_key()]

    def update(self, batch: Any) -> None:
        """Re-read the weights of the batch's prompts, or of all prompts if it does not name them."""
        named = getattr(batch, "non_tensor_batch", {}).get(KEY_COLUMN)
        self._memory.scheduler.refresh(self._table.keys if named is None else list(named))

    def state_dict(self) -> dict[str, Any]:
        return self._queue.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._queue.load_state_dict(state)


class OnDemandLoader:
    """A training loader that draws each batch from the schedule only when the trainer asks for it.

    It takes the place of verl's loader, whose workers would draw up to 16 batches ahead, from stale weights. `step` is
    the step that the run resumes from, so that its first epoch ends on time.
    """

    sampler = None  # verl 0.7.1 looks at this after each step

    def __init__(
        self, data: "RunData", queue: PromptQueue, batch_size: int, collate_fn: Callable[..., Any], step: int
    ) -> None:
        self.dataset = data.training
        self.batch_size = batch_size
        self.collate_fn = collate_fn
        self._data = data
        self._queue = queue
        self._already_served = step % len(self)

    def __len__(self) -> int:
        return len(self.dataset) // self.batch_size

    def __iter__(self) -> Iterator[Any]:
        first = self._already_served
        self._already_served = 0
        for _ in range(first, len(self)):
            yield self.collate_fn([self._data.row(self._queue.next_key()) for _ in range(self.batch_size)])

    def state_dict(self) -> dict[str, Any]:
        """Nothing: the schedule is saved with our state, since RayPPOTrainer skips data.pt at an epoch's end."""
        return {}

    def load_state_dict(self, _state: dict[str, Any]) -> None:
        """See `state_dict`."""
