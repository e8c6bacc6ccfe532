"""Turns the numpy and torch scalars that a reward function returns into Python numbers, in verl's reward workers.

verl assigns a reward into a tensor, which torch refuses for most numpy types, and the rollout is then dropped.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

from retain_grpo.training.config.options import uses_memory


def with_plain_rewards(load_reward_manager: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps verl's function of that name. A run with no memory gets the manager as verl made it."""

    @wraps(load_reward_manager)
    def load(config: Any, *args: Any, **kwargs: Any) -> Any:
        manager = load_reward_manager(config, *args, **kwargs)
        if uses_memory(config) and hasattr(manager, "run_single"):  # verl 0.7.1 has managers of an older kind too
            run_single = manager.run_single

            async def run_plainly(data: Any) -> Any:
                return _plain_output(await run_single(data))

            manager.run_single = run_plainly
        return manager

    return load


def _plain_output(output: dict[str, Any]) -> dict[str, Any]:
    plain = {name: _plain(value) for name, value in output.items()}
    if info := output.get("reward_extra_info"):
        plain["reward_extra_info"] = {name: _plain(value) for name, value in info.items()}
    return plain


def _plain(value: Any) -> Any:
    if getattr(value, "ndim", None) != 0:
        return value
    item = value.item()
    return float(item) if hasattr(item, "ndim") else item  # numpy's long double is its own item
