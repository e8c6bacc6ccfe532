"""The size of a training run, for the in-process trainer and for main_ppo alike."""

from dataclasses import dataclass

DEFAULT_N = 8


@dataclass(frozen=True)
class Recipe:
    """A run gets the rollouts of `steps` full batches, however its method spends them."""

    training_prompts: int
    held_out_prompts: int
    steps: int
    batch_prompts: int
    lr: float
    n: int = DEFAULT_N
    response_limit: int | None = None  # None: as long as the longest answer. A response that hits a limit is not kept
    curve_every: int = 16  # steps between measurements of the pass rates

    @property
    def step_rollouts(self) -> int:
        return self.batch_prompts * self.n

    @property
    def steps_in_epoch(self) -> int:
        return self.training_prompts // self.batch_prompts


def name_with_n(method: str, n: int) -> str:
    """How the tables and the tuned rates name a method with `n` rollouts a prompt."""
    is_usual = n == DEFAULT_N and not method.startswith("retain")  # which run in pairs unless told otherwise
    return method if is_usual else f"{method}, n = {n}"
