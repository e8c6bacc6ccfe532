"""Where the in-process trainer computes."""

import torch

from retain_grpo.util.errors import RetainError


def check_device(device: str) -> None:
    """Refuse `cuda` where there is none. This opens no context on the GPU."""
    if device == "cuda" and not torch.cuda.device_count():
        raise RetainError("--device cuda needs an NVIDIA GPU and a CUDA build of torch, and found none.")


def prepare_device(device: str) -> str:
    """Set this process up for a run. Returns the name under which results record the device."""
    torch.set_num_threads(1)  # faster at these sizes, and the same sums whatever the core count
    return torch.cuda.get_device_name() if device == "cuda" else device
