"""Stand-ins for published methods that need a loop of their own."""

from collections import defaultdict
from itertools import islice

import numpy as np

from benchmarks.common.estimators import grpo
from benchmarks.common.trainer import Rollouts, Trainer
from retain_grpo.util.types import Floats, Ints

_SPO_FEWEST_EPOCHS = 8  # with fewer, its first samples would take over an eighth of the budget
_RLEP_REPLAYS = 2  # in each group
_RLEP_POOL = 16  # successes of each prompt


def dapo(trainer: Trainer) -> None:
    """Drop uniform groups and refill. Surplus groups wait for the next step, so none of the budget is wasted."""
    n = trainer.recipe.n
    size = trainer.recipe.batch_prompts
    problems = trainer.shuffled()
    waiting: list[Rollouts] = []
    while True:
        while len(waiting) < size:
            batch = trainer.roll_out(list(islice(problems, size)))
            groups = (batch[start : start + n] for start in range(0, len(batch), n))
            waiting += [group for group in groups if 0 < group.rewards.sum() < n]
        batch = Rollouts.join(waiting[:size])
        trainer.train(batch, grpo(batch.rewards, trainer.groups_of(batch)))
        del waiting[:size]


def spo(trainer: Trainer) -> None:
    """One rollout a prompt, against a Beta tracker that forgets faster when the policy has moved more.

    The tracker starts from `n` samples of each prompt or, in a run too short to pay for them, from Beta(1/2, 1/2).
    """
    n = trainer.recipe.n
    samples_first = trainer.recipe.steps >= _SPO_FEWEST_EPOCHS * trainer.recipe.steps_in_epoch
    wins, losses = np.full((2, len(trainer.problems)), 0.5)
    last_chance = np.full(len(trainer.problems), np.nan)
    last_response = np.zeros((len(trainer.problems), trainer.problems.response_length), dtype=np.int64)
    known = 0

    def chance_of_last(problem: Ints) -> Floats:
        return (
            np.exp(trainer.policy.score(trainer.problems.prompts[problem], last_response[problem]).sum(axis=1)) + 1e-30
        )

    def remember(batch: Rollouts) -> None:
        last_response[batch.problem] = batch.responses
        last_chance[batch.problem] = chance_of_last(batch.problem)

    while True:
        new = np.arange(known, trainer.available)
        known = trainer.available
        if samples_first and len(new):
            first = trainer.roll_out(new)
            wins[new] = first.rewards.reshape(-1, n).sum(axis=1)
            losses[new] = n - wins[new]
            remember(first[::n])
        value = wins[:known] / (wins[:known] + losses[:known])
        weights = np.sqrt(value * (1 - value)) + 0.05
        size = min(trainer.recipe.step_rollouts, known)
        batch = trainer.roll_out(trainer.rng.choice(known, size, replace=False, p=weights / weights.sum()), samples=1)
        drawn = batch.problem
        ratio = np.nan_to_num(chance_of_last(drawn) / last_chance[drawn], nan=1.0)
        discount = (2 ** (-(ratio - 1 - np.log(ratio)) / 0.06)).clip(0.875, 0.96)
        wins[drawn] = discount * wins[drawn] + batch.rewards
        losses[drawn] = discount * losses[drawn] + 1 - batch.rewards
        remember(batch)
        advantages = batch.rewards - value[drawn]
        trainer.train(batch, (advantages - advantages.mean()) / (advantages.std() + 1e-6))


def dbb(trainer: Trainer, discount: float) -> None:
    """GRPO's formula, with the mean and the deviation of a Beta(1, 1) prior whose counts fade at each visit."""
    n = trainer.recipe.n
    wins, losses = np.ones((2, len(trainer.problems)))
    problems = trainer.shuffled()
    while True:
        batch = trainer.roll_out(list(islice(problems, trainer.recipe.batch_prompts)))
        drawn = batch.problem[::n]
        successes = batch.rewards.reshape(-1, n).sum(axis=1)
        wins[drawn] = discount * wins[drawn] + successes
        losses[drawn] = discount * losses[drawn] + n - successes
        mean = (wins / (wins + losses))[batch.problem]
        trainer.train(batch, (batch.rewards - mean) / (np.sqrt(mean * (1 - mean)) + 1e-6))


class _SuccessPool:
    """Each problem's latest distinct successes, oldest first, as batches of one row."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._successes: dict[int, dict[bytes, Rollouts]] = defaultdict(dict)

    def __getitem__(self, problem: int) -> list[Rollouts]:
        return list(self._successes[problem].values())

    def add(self, batch: Rollouts) -> None:
        for row in np.flatnonzero(batch.rewards).tolist():
            stored = self._successes[int(batch.problem[row])]
            stored.setdefault(batch.responses[row].tobytes(), batch[row : row + 1])
            if len(stored) > self._size:
                del stored[next(iter(stored))]


def rlep(trainer: Trainer) -> None:
    """Stored successes join each fresh group, and share its mean and standard deviation.

    They come from the run itself, where RLEP collects them with a model that it has trained before.
    """
    n = trainer.recipe.n
    problems = trainer.shuffled()
    pool = _SuccessPool(_RLEP_POOL)
    while True:
        fresh = trainer.roll_out(list(islice(problems, trainer.recipe.batch_prompts)))
        replays = []
        groups = trainer.groups_of(fresh).tolist()
        for group, problem in enumerate(fresh.problem[::n].tolist()):
            if stored := pool[problem]:
                replays += [stored[drawn] for drawn in trainer.rng.integers(len(stored), size=_RLEP_REPLAYS)]
                groups += [group] * _RLEP_REPLAYS
        pool.add(fresh)
        batch = Rollouts.join([fresh, *replays])
        trainer.train(batch, grpo(batch.rewards, np.array(groups)))
