"""Adds our adapter to a verl trainer as it is constructed, if its config asks for the memory.

Choosing here leaves verl's classes under their own names, so Ray can pickle them, and a run with no memory gets
the stock class.
"""

from functools import cache
from typing import Any

from retain_grpo.training.config.options import uses_memory
from retain_grpo.util.errors import RetainError

_RAY_TRAINER = "verl.trainer.ppo.ray_trainer.RayPPOTrainer"
_SUPPORTED = {
    _RAY_TRAINER,
    "verl.trainer.ppo.v1.trainer_sync.PPOTrainerSync",
    "verl.trainer.ppo.v1.trainer_colocate_async.PPOTrainerColocateAsync",
    "verl.trainer.ppo.v1.trainer_separate_async.PPOTrainerSeparateAsync",
}


def choose_trainer(cls: type, config: Any = None, *_args: Any, **_kwargs: Any) -> Any:
    """Allocate a trainer: of `cls` if the run has no memory, and otherwise of `cls` with our adapter before it.

    The plugin installs this as `__new__` of verl's trainer base classes.
    """
    if getattr(getattr(config, "algorithm", None), "adv_estimator", None) == "maxrl":
        from retain_grpo.training.step.maxrl_estimator import offer_maxrl

        offer_maxrl()
    if not uses_memory(config):
        return object.__new__(cls)
    if _name(cls) not in _SUPPORTED and not issubclass(cls, RetainTrainerMixin):
        raise RetainError(
            f"The memory has not been tested with the trainer {_name(cls)}. If it keeps the steps of its verl base "
            "class, add retain_grpo.training.dispatch.RetainTrainerMixin as its first base."
        )
    return object.__new__(_with_adapter(cls))


class RetainTrainerMixin:
    """Gives the memory to a recipe's own subclass of a V1 trainer or of RayPPOTrainer.

    Write `class Mine(RetainTrainerMixin, Base)`. In a run with no memory it changes nothing.
    """

    __new__ = staticmethod(choose_trainer)


@cache
def _with_adapter(cls: type) -> type:
    if _RAY_TRAINER in map(_name, cls.__mro__):
        from retain_grpo.training.adapters.ray_trainer import RayTrainerAdapter

        return type(f"Retain{cls.__name__}", (RayTrainerAdapter, cls), {})
    from retain_grpo.training.adapters.v1 import V1Adapter

    return type(f"Retain{cls.__name__}", (V1Adapter, cls), {})


def _name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"
