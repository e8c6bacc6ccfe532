"""What verl's own vLLM rollout needs on a CPU build of vLLM, besides the settings in conf/backend/cpu.yaml."""

import os
import tempfile
from pathlib import Path
from typing import Any

# Otherwise vLLM reports its usage to its makers, and listens on the address that faces the network.
PRIVATE = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
_SHARING_A_CPU = {
    # vLLM would pin its threads to cores, which the trainer needs too.
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    # Even in eager mode its sampler is compiled, at each launch and with a C++ compiler.
    "TORCH_COMPILE_DISABLE": "1",
}


def server_variables() -> dict[str, str]:
    """The environment variables of verl's vLLM server. Any that the user has set keep their value."""
    return {name: os.environ.get(name, value) for name, value in (PRIVATE | _SHARING_A_CPU).items()}


def keep_linear_weights(layer_utils: Any) -> None:
    """Make vLLM's linear layers keep their weights, so that verl can update them.

    On a CPU, vLLM packs each weight for its kernel and drops the original. verl writes an update into the
    originals, and then has vLLM pack them again. `layer_utils` is `vllm.model_executor.layers.utils`.
    """
    pack = layer_utils.dispatch_cpu_unquantized_gemm

    def pack_and_keep(layer: Any, remove_weight: bool) -> None:
        pack(layer, remove_weight=False)

    layer_utils.dispatch_cpu_unquantized_gemm = pack_and_keep


def meet_through_a_file(cpu_worker: Any) -> None:
    """Make vLLM's workers find each other through a file, since torch's TCP store listens on every interface.

    `cpu_worker` is `vllm.v1.worker.cpu_worker`.
    """
    initialize = cpu_worker.init_worker_distributed_environment

    def initialize_with_a_file(config: Any, rank: int, tcp_address: str, *args: Any) -> None:
        port = tcp_address.rpartition(":")[2]
        store = Path(tempfile.gettempdir(), f"vllm-{config.instance_id}-{port}")
        initialize(config, rank, store.as_uri(), *args)

    cpu_worker.init_worker_distributed_environment = initialize_with_a_file
