"""The trainer's side of repeatable sampling: it deals a seed to each prompt, and orders a batch by those seeds."""

from typing import Any

import numpy as np
import transfer_queue
from verl.experimental.agent_loop import AgentLoopManager
from verl.utils import tensordict_utils

from retain_grpo.cpu.agent_loop import SEED_COLUMN
from retain_grpo.cpu.agent_worker import CpuAgentLoopManager
from retain_grpo.generation.interface import derive_seed


class SeededManager:
    """Wraps the agent loop manager that verl would have used, and adds a seed to each row."""

    def __init__(self, manager: Any, v1: bool, refills: bool = False) -> None:
        self._manager = manager
        self._v1 = v1
        self._refills = refills
        self._occasion: tuple[int, bool] | None = None
        self._rows_sent = 0

    @classmethod
    def create(cls, config: Any, **kwargs: Any) -> "SeededManager":
        if not config.trainer.use_v1:
            return cls(AgentLoopManager.create(config=config, **kwargs), v1=False)
        refills = config.algorithm.filter_groups.enable
        return cls(CpuAgentLoopManager.create(config=config, **kwargs), v1=True, refills=refills)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._manager, name)

    def generate_sequences(self, prompts: Any) -> Any:
        about = prompts if self._v1 else prompts.meta_info
        occasion = int(about["global_steps"]), "validate" in about and bool(about["validate"])
        # Group filtering refills a step in several calls, whose rows must not share seeds.
        first = self._rows_sent if self._refills and occasion == self._occasion else 0
        self._occasion = occasion
        self._rows_sent = first + len(prompts)
        seeds = [derive_seed(occasion, first + row) for row in range(len(prompts))]
        if self._v1:
            tensordict_utils.assign_non_tensor_stack(prompts, SEED_COLUMN, seeds)
        else:
            prompts.non_tensor_batch[SEED_COLUMN] = np.array(seeds, dtype=object)
        return self._manager.generate_sequences(prompts)


def in_seed_order(batch: Any) -> Any:
    """Sort a V1 batch by its rows' seeds, in place, and return it. A batch with no seeds is left as it is.

    verl puts rows in the order in which they finished, which a second run would not repeat.
    """
    fields = [SEED_COLUMN, "session_id"]
    data = transfer_queue.kv_batch_get(keys=batch.keys, partition_id=batch.partition_id, select_fields=fields)
    if SEED_COLUMN in data:
        ranks = list(zip(*(map(int, data[name]) for name in fields), batch.keys, strict=True))
        batch.reorder(sorted(range(len(ranks)), key=ranks.__getitem__))
    return batch
