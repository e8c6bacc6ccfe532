"""The CPU as a verl platform. Ray's "GPUs" are only counters here, one for each training rank."""

import os
import tempfile
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from types import ModuleType
from typing import Any

import psutil
import ray
import torch
from verl.plugin.platform import PlatformBase, PlatformRegistry

from retain_grpo.cpu import on_vllm


def _do_nothing(*_args: Any, **_kwargs: Any) -> None:
    return None


def _resident_bytes(_device: Any = None) -> int:
    return psutil.Process().memory_info().rss


def _free_and_total_bytes(_device: Any = None) -> tuple[int, int]:
    memory = psutil.virtual_memory()
    return memory.available, memory.total


# torch.cpu, with the memory calls that verl makes on any device.
_DEVICE_MODULE = ModuleType("cpu")
vars(_DEVICE_MODULE).update(
    {name: getattr(torch.cpu, name) for name in torch.cpu.__all__},
    **dict.fromkeys(
        ("memory_allocated", "memory_reserved", "max_memory_allocated", "max_memory_reserved"), _resident_bytes
    ),
    empty_cache=_do_nothing,
    set_rng_state=torch.set_rng_state,
    reset_peak_memory_stats=_do_nothing,
    mem_get_info=_free_and_total_bytes,
    get_device_name=lambda _device=None: "CPU",
)


class CpuPlatform(PlatformBase):
    device_name = vendor_name = "cpu"
    device_module = _DEVICE_MODULE
    set_device = synchronize = set_allocator_settings = empty_cache = _do_nothing
    profiler_start = profiler_stop = cudart = _do_nothing

    def is_available(self) -> bool:
        return True

    def current_device(self) -> str:
        return "cpu"  # verl passes this to Tensor.to, where an integer would mean a GPU

    def device_count(self) -> int:
        return 1

    def manual_seed(self, seed: int) -> None:
        torch.manual_seed(seed)

    manual_seed_all = manual_seed

    def get_device_capability(self, device_index: int = 0) -> tuple[None, None]:
        return None, None

    def communication_backend_name(self) -> str:
        return "gloo"

    def visible_devices_envvar(self) -> str:
        return "CUDA_VISIBLE_DEVICES"

    def nvtx_range(self, msg: str) -> AbstractContextManager[None]:
        return nullcontext()

    def ray_resource_name(self) -> str:
        return "GPU"

    def ray_noset_envvars(self) -> list[str]:
        return ["RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES"]

    def is_ipc_supported(self) -> bool:
        return False

    def rollout_env_vars(self) -> dict[str, str]:
        return on_vllm.server_variables()


def register() -> None:
    PlatformRegistry.register("cpu")(CpuPlatform)


def use_gloo_process_group(distributed: Any) -> None:
    """Make `verl.utils.distributed` start the training ranks' process group on gloo, through a file.

    verl would ask for "cpu:gloo,cpu:gloo", which torch refuses.
    A file store needs no DNS look-up and no listening socket, but it keeps all ranks on one machine.
    """

    def initialize(*_args: Any, **_kwargs: Any) -> None:
        if not torch.distributed.is_initialized():
            session = ray.get_runtime_context().get_session_name()
            store = Path(tempfile.gettempdir(), f"gloo-{session}-{os.environ['MASTER_PORT']}")
            rank = int(os.environ["RANK"])
            world_size = int(os.environ["WORLD_SIZE"])
            torch.distributed.init_process_group("gloo", store.as_uri(), rank=rank, world_size=world_size)

    distributed.initialize_global_process_group_ray = initialize
