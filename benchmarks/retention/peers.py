"""Stand-ins for published methods that need a loop of their own."""

from collections import defaultdict
from itertools import islice

import numpy as np

from benchmarks.common.estimators import dr_grpo, grpo
from benchmarks.common.policy import response_mask
from benchmarks.common.trainer import Rollouts, Trainer
from retain_grpo.util.types import Floats, Ints

_SPO_FEWEST_EPOCHS = 8  # with fewer, its first samples would take over an eighth of the budget
_RLEP_REPLAYS = 2  # in each group
_RLEP_POOL = 16  # successes of each prompt
_EXGRPO_POOL = 4
_EXGRPO_SHAPING = 0.1


def _train_with_grpo(trainer: Trainer, batch: Rollouts) -> None:
    trainer.train(batch, grpo(batch.rewards, trainer.groups_of(batch)))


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
        _train_with_grpo(trainer, Rollouts.join(waiting[:size]))
        del waiting[:size]


def greso(trainer: Trainer) -> None:
    """Skip a prompt more often the longer its run of all-wrong (kind 0) or all-right (kind 1) groups."""
    n = trainer.recipe.n
    explore = np.array([0.5, 0.5])
    wanted_share = np.array([1 / 6, 1 / 12])
    kind = np.zeros(len(trainer.problems), dtype=np.int64)
    run = np.zeros(len(trainer.problems), dtype=np.int64)

    def is_tried(problem: int) -> bool:
        return trainer.rng.random() < max(explore[kind[problem]] ** run[problem], 0.01)

    problems = filter(is_tried, trainer.shuffled())
    while True:
        batch = trainer.roll_out(list(islice(problems, trainer.recipe.batch_prompts)))
        drawn = batch.problem[::n]
        means = batch.rewards.reshape(-1, n).mean(axis=1)
        uniform = (means == 0) | (means == 1)
        new_kind = (means == 1).astype(np.int64)
        run[drawn] = uniform * (1 + run[drawn] * (kind[drawn] == new_kind))
        kind[drawn] = new_kind
        too_many = np.array([(means == 0).mean(), (means == 1).mean()]) > wanted_share
        explore[:] = (explore + np.where(too_many, -0.01, 0.01)).clip(0.05, 0.95)
        _train_with_grpo(trainer, batch)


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


def exgrpo(trainer: Trainer) -> None:
    """Half of each batch revisits prompts of middling difficulty, with a stored success in place of one rollout.

    A solved prompt leaves the pool only until it fails again, where ExGRPO retires it.
    """
    n = trainer.recipe.n
    size = trainer.recipe.batch_prompts
    pool = _SuccessPool(_EXGRPO_POOL)
    first_log_probs: dict[tuple[int, bytes], Floats] = {}  # of each stored success, when it was first sampled
    bucket = np.zeros(len(trainer.problems), dtype=np.int64)  # the successes of the latest mixed group, or 0
    problems = trainer.shuffled()
    while True:
        revisited = _draw_by_bucket(bucket, size // 2, n, trainer.rng)
        drawn = np.concatenate([revisited, list(islice(problems, size - len(revisited)))])
        samples = n - (np.arange(size) < len(revisited))
        fresh = trainer.roll_out(drawn, samples)
        if len(fresh) < samples.sum():  # the budget ended within this batch
            continue
        batch = Rollouts.join([fresh, *(_lowest_entropy(trainer, pool[problem]) for problem in revisited.tolist())])
        groups = np.concatenate([np.repeat(np.arange(size), samples), np.arange(len(revisited))])
        log_probs = trainer.policy.score(trainer.problems.prompts[batch.problem], batch.responses)
        weights = np.ones(batch.responses.shape)
        for row in np.flatnonzero(batch.rewards).tolist():
            first = first_log_probs.setdefault((batch.problem[row], batch.responses[row].tobytes()), log_probs[row])
            if row >= len(fresh):
                weights[row] = shaped_weight(log_probs[row] - first)
        trainer.train(batch, dr_grpo(batch.rewards, groups)[:, None] * weights)

        successes = np.bincount(groups, batch.rewards).astype(np.int64)
        mixed = (successes > 0) & (successes < n)
        pool.add(fresh[mixed[groups[: len(fresh)]]])
        bucket[drawn[mixed]] = successes[mixed]
        bucket[drawn[successes == n]] = 0


def shaped_weight(log_ratio: Floats) -> Floats:
    """What multiplies a replayed token's advantage: the derivative of w / (w + 0.1) by log w, for the ratio w."""
    ratio = np.exp(log_ratio)
    return _EXGRPO_SHAPING * ratio / (ratio + _EXGRPO_SHAPING) ** 2


def _draw_by_bucket(bucket: Ints, count: int, n: int, rng: np.random.Generator) -> Ints:
    """Distinct problems. A bucket's chance is a Gaussian around n / 2 successes, which its problems share."""
    pooled = np.flatnonzero(bucket)
    if len(pooled) <= count:
        return pooled
    successes = bucket[pooled]
    weights = np.exp(-((successes - n / 2) ** 2) / 2) / np.bincount(successes)[successes]
    return rng.choice(pooled, count, replace=False, p=weights / weights.sum())


def _lowest_entropy(trainer: Trainer, stored: list[Rollouts]) -> Rollouts:
    """The response along which the current policy has the lowest mean entropy."""
    if len(stored) == 1:
        return stored[0]
    batch = Rollouts.join(stored)
    nats = trainer.policy.entropies(trainer.problems.prompts[batch.problem], batch.responses).sum(axis=1)
    return stored[(nats / response_mask(batch.responses, trainer.policy.end).sum(axis=1)).argmin()]
