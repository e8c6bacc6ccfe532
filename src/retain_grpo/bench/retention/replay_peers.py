"""Stand-ins for the methods that replay stored successes. docs/benchmarks.md says how each differs from its paper."""

from collections import defaultdict

import numpy as np

from retain_grpo.bench.common.trainer import Arena, Rollouts
from retain_grpo.bench.common.transformer import response_mask
from retain_grpo.bench.retention.peers import groups_of, grpo_advantages, shuffled, take
from retain_grpo.bench.retention.tasks import TRAINING_PROMPTS
from retain_grpo.util.types import Bools, Floats, Ints

_RLEP_REPLAYS = 2  # in each group
_RLEP_POOL = 16  # successes of each prompt
_EXGRPO_POOL = 4
_EXGRPO_SHAPING = 0.1


class SuccessPool:
    """Each problem's latest distinct successes, oldest first, as batches of one row."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._successes: dict[int, dict[bytes, Rollouts]] = defaultdict(dict)

    def __getitem__(self, problem: int) -> list[Rollouts]:
        return list(self._successes[problem].values())

    def add(self, batch: Rollouts) -> None:
        """Store the batch's successes. One that is stored already keeps its first log-probabilities."""
        for row in np.flatnonzero(batch.rewards).tolist():
            stored = self._successes[int(batch.problem[row])]
            tokens = batch.responses[row].tobytes()
            if tokens not in stored:
                stored[tokens] = batch[row : row + 1]
            if len(stored) > self._size:
                del stored[next(iter(stored))]


def rlep(arena: Arena) -> None:
    """Stored successes join each fresh group, and share its mean and standard deviation."""
    problems = shuffled(arena)
    pool = SuccessPool(_RLEP_POOL)
    while True:
        fresh = arena.roll_out(take(problems, arena.batch_prompts))
        replays = []
        replay_groups = []
        for group, problem in enumerate(fresh.problem[:: arena.n].tolist()):
            if stored := pool[problem]:
                replays += [stored[drawn] for drawn in arena.rng.integers(len(stored), size=_RLEP_REPLAYS)]
                replay_groups += [group] * _RLEP_REPLAYS
        pool.add(fresh)
        batch = Rollouts.join([fresh, *replays])
        groups = np.concatenate([groups_of(fresh, arena.n), np.array(replay_groups, dtype=np.int64)])
        arena.train(batch.problem, batch.responses, grpo_advantages(batch.rewards, groups))


def exgrpo(arena: Arena) -> None:
    """Half of each batch revisits prompts of middling difficulty, with a stored success in place of one rollout."""
    pool = SuccessPool(_EXGRPO_POOL)
    bucket = np.zeros(TRAINING_PROMPTS, dtype=np.int64)  # the successes of the latest mixed group; 0 if not in the pool
    problems = shuffled(arena)
    while True:
        revisited = _draw_by_bucket(bucket, arena.batch_prompts // 2, arena.n, arena.rng)
        drawn = np.concatenate([revisited, take(problems, arena.batch_prompts - len(revisited))])
        samples = arena.n - (np.arange(len(drawn)) < len(revisited))
        fresh = arena.roll_out(drawn, samples)
        if len(fresh) < samples.sum():  # the budget ended within this batch
            continue
        batch = Rollouts.join([fresh, *_lowest_entropy(arena, [pool[problem] for problem in revisited.tolist()])])
        groups = np.concatenate([np.repeat(np.arange(len(drawn)), samples), np.arange(len(revisited))])
        weights = np.ones(batch.responses.shape)
        if len(revisited):
            replays = batch[len(fresh) :]
            log_probs = arena.score(arena.data.prompts[replays.problem], replays.responses)
            weights[len(fresh) :] = shaped_weight(log_probs - replays.log_probs)
        advantages = grpo_advantages(batch.rewards, groups, divide_by_std=False)
        arena.train(batch.problem, batch.responses, advantages[:, None] * weights)

        successes = np.bincount(groups, batch.rewards).astype(np.int64)
        mixed: Bools = (successes > 0) & (successes < arena.n)
        pool.add(fresh[mixed[groups[: len(fresh)]]])
        bucket[drawn[mixed]] = successes[mixed]
        bucket[drawn[successes == arena.n]] = 0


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


def _lowest_entropy(arena: Arena, candidates: list[list[Rollouts]]) -> list[Rollouts]:
    """Of each list, the response along which the current policy has the lowest mean entropy."""
    if all(len(stored) == 1 for stored in candidates):
        return [stored[0] for stored in candidates]
    batch = Rollouts.join([success for stored in candidates for success in stored])
    nats = arena.policy.entropies(arena.data.prompts[batch.problem], batch.responses).sum(axis=1)
    entropy = nats / response_mask(batch.responses).sum(axis=1)
    by_problem = np.split(entropy, np.cumsum([len(stored) for stored in candidates])[:-1])
    return [stored[entropies.argmin()] for stored, entropies in zip(candidates, by_problem, strict=True)]
