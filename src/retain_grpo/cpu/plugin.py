"""verl loads this in every process. It does nothing unless VERL_PLATFORM=cpu."""

import os
from functools import partialmethod
from importlib import import_module
from typing import Any

from wrapt import when_imported

ROLLOUT_NAME = "cpu"


def _register_rollout_adapter(base: Any) -> None:
    base._ROLLOUT_REGISTRY[ROLLOUT_NAME, "async"] = "retain_grpo.cpu.rollout.CpuRolloutAdapter"


def _register_rollout_replica(replica: Any) -> None:
    def load() -> type:
        from retain_grpo.cpu.rollout import CpuRolloutReplica

        return CpuRolloutReplica

    replica.RolloutReplicaRegistry.register(ROLLOUT_NAME, load)


def _adapt_replay_buffer(replay_buffer: Any) -> None:
    buffer = replay_buffer.ReplayBuffer
    materialize = buffer._materialize_batch

    def materialize_in_order(*args: Any, **kwargs: Any) -> Any:
        from retain_grpo.cpu.agent_manager import in_seed_order

        return in_seed_order(materialize(*args, **kwargs))

    buffer._materialize_batch = materialize_in_order
    # verl's 2 s between polls is longer than a whole step of a tiny model.
    buffer.__init__ = partialmethod(buffer.__init__, poll_interval=0.05)


if os.environ.get("VERL_PLATFORM", "").strip().lower() == "cpu":
    from retain_grpo.cpu import on_vllm, padding, platform

    platform.register()
    when_imported("verl.utils.distributed")(platform.use_gloo_process_group)
    when_imported("verl.utils.attention_utils")(padding.pad_without_flash_attn)
    when_imported("verl.workers.engine")(lambda _: import_module("retain_grpo.cpu.engine"))
    when_imported("verl.experimental.agent_loop")(lambda _: import_module("retain_grpo.cpu.agent_loop"))
    when_imported("verl.workers.rollout.base")(_register_rollout_adapter)
    when_imported("verl.workers.rollout.replica")(_register_rollout_replica)
    when_imported("verl.trainer.ppo.v1.replay_buffer")(_adapt_replay_buffer)
    when_imported("vllm.model_executor.layers.utils")(on_vllm.keep_linear_weights)
    when_imported("vllm.v1.worker.cpu_worker")(on_vllm.meet_through_a_file)
