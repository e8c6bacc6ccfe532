"""A per-prompt memory for GRPO in verl."""

from retain_grpo.bank import PromptMemoryBank
from retain_grpo.core.baseline import ema_advantages
from retain_grpo.util.errors import RetainError

__version__ = "0.3.0"
__all__ = ["PromptMemoryBank", "RetainError", "ema_advantages"]
