"""The V1 trainer's agent loop worker, without the overheads that dwarf a small model's arithmetic.

For each rollout verl builds an agent loop through Hydra, pickles a batch for a reward worker, and makes four round
trips to its queue. Beside a GPU's generation that is nothing. Here it was most of a step.
"""

import asyncio
import inspect
from collections import defaultdict
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import ray
import transfer_queue
from omegaconf import DictConfig
from verl.experimental.reward_loop.reward_loop import RewardLoopWorker
from verl.trainer.ppo.v1 import agent_loop_tq
from verl.utils.tensordict_utils import list_of_dict_to_tensordict

from retain_grpo.cpu.agent_loop import SEEDED_LOOP, SeededAgentLoop
from retain_grpo.cpu.server import until_quiet

Row = dict[str, Any]


@dataclass(frozen=True)
class _Put:
    keys: list[str]
    rows: list[Row]
    tags: list[dict[str, Any]]
    done: "asyncio.Future[None]"


class BundlingQueue:
    """Stands in for the `transfer_queue` module. Rows that arrive together share one put."""

    def __init__(self) -> None:
        self._waiting: dict[object, list[_Put]] = defaultdict(list)
        self._turn = asyncio.Lock()

    def __getattr__(self, name: str) -> Any:
        return getattr(transfer_queue, name)

    async def async_kv_batch_put(self, keys: list[str], fields: list[Row], tags: list[Row], partition_id: str) -> None:
        put = _Put(keys, fields, tags, asyncio.get_running_loop().create_future())
        # One put needs rows with the same fields, and cannot hold an image's positions at several lengths.
        positions = fields[0]["position_ids"]
        kind = (partition_id, frozenset(fields[0]), positions.shape if positions.dim() > 1 else None)
        self._waiting[kind].append(put)
        async with self._turn:
            if not put.done.done():
                await until_quiet(self._waiting[kind])
                await self._send(self._waiting.pop(kind), partition_id)
        await put.done

    async def _send(self, puts: list[_Put], partition_id: str) -> None:
        try:
            await transfer_queue.async_kv_batch_put(
                keys=[key for put in puts for key in put.keys],
                fields=list_of_dict_to_tensordict([row for put in puts for row in put.rows]),
                tags=[tag for put in puts for tag in put.tags],
                partition_id=partition_id,
            )
        except Exception as error:
            for put in puts:
                put.done.set_exception(error)
        else:
            for put in puts:
                put.done.set_result(None)


class CpuAgentLoopWorker(agent_loop_tq.AgentLoopWorkerTQ.__ray_actor_class__):
    """verl's worker, which here reuses its agent loop, scores in its own process and bundles its puts."""

    def __init__(self, config: DictConfig, *args: Any, **kwargs: Any) -> None:
        super().__init__(config, *args, **kwargs)
        # Ray sends verl's class by value, so its methods have their own copy of their module's globals. With these
        # two, rows reach our queue as the dicts that they are.
        names = inspect.unwrap(type(self)._agent_loop_postprocess).__globals__
        names.update(tq=BundlingQueue(), list_of_dict_to_tensordict=list)
        # verl's own reward worker, called directly.
        scorer = RewardLoopWorker(config, None)
        self.reward_loop_worker_handles = [SimpleNamespace(compute_score=SimpleNamespace(remote=scorer.compute_score))]
        self._traced = bool(config.actor_rollout_ref.rollout.trace.backend)

    async def _run_agent_loop(
        self, sampling_params: Row, trajectory: Row, *, agent_name: str, trace: bool = True, **row: Any
    ) -> Any:
        loop = SeededAgentLoop.latest
        if agent_name != SEEDED_LOOP or type(loop) is not SeededAgentLoop or self._traced:
            return await super()._run_agent_loop(sampling_params, trajectory, agent_name=agent_name, trace=trace, **row)
        output = await loop.run(sampling_params, **row)
        return await self._agent_loop_postprocess(output, trajectory["validate"], **row)


class CpuAgentLoopManager(agent_loop_tq.AgentLoopManagerTQ):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.agent_loop_workers_class = ray.remote(CpuAgentLoopWorker)
