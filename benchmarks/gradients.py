"""The benchmark `gradients`: how close one batch's gradient comes to its large-sample value, on a pretrained model.

The model is sampled once, and the gradient of each distinct response is taken once. That pool then stands in for the
data and the policy, and batches are drawn from it again and again. So there is none of the noise of training runs.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import torch

from benchmarks.common.estimators import ESTIMATORS
from benchmarks.common.policy import Policy
from benchmarks.common.pretrained import load_policy, load_tokenizer
from benchmarks.common.problems import ProblemSet
from benchmarks.common.results import Record
from benchmarks.common.stamps import fingerprint_of, stamp
from benchmarks.tasks.one_shot import SMOL, draw_split
from retain_grpo.core.bank import PromptMemoryBank
from retain_grpo.core.costs import FORWARD_COST, GENERATION_COST, UPDATE_COST
from retain_grpo.core.groups import update_bank
from retain_grpo.core.predictor import retain_terms
from retain_grpo.core.rewards import Rewards
from retain_grpo.core.thinning import THIN_BELOW, Thinning
from retain_grpo.util.table import Table
from retain_grpo.util.types import Floats, Ints

BENCHMARK = "gradients"
STEP_ROLLOUTS = 256
_PROMPTS = 48
_SAMPLES = 24
_RESPONSE_LIMIT = 6
_COORDINATES = 512  # of each trainable tensor
_BATCHES = 2000


@dataclass(frozen=True)
class Pool:
    """Sampled responses, with the inner products of their log-probabilities' gradients."""

    response: Ints  # (prompts, samples): which of the distinct responses each sample is
    rewards: Floats  # (distinct responses,)
    products: Floats  # (distinct responses, distinct responses)

    def draw(self, prompts: Ints, samples: int, rng: np.random.Generator) -> Ints:
        """So many responses to each of these prompts, side by side."""
        rows = prompts.repeat(samples)
        return self.response[rows, rng.integers(self.response.shape[1], size=len(rows))]


# From a pool, a batch's prompts, its responses and a generator, to the responses' advantages, (rollouts,).
Advantages = Callable[[Pool, Ints, Ints, np.random.Generator], Floats]


@dataclass(frozen=True)
class Arm:
    """An estimator, at `n` rollouts a prompt."""

    name: str
    n: int
    advantages: Advantages
    thin_below: float = 0.0


def _of_groups(name: str, pool: Pool, prompts: Ints, responses: Ints, _rng: np.random.Generator) -> Floats:
    return ESTIMATORS[name](pool.rewards[responses], np.arange(len(prompts)).repeat(len(responses) // len(prompts)))


def _of_retain(earlier: int, pool: Pool, prompts: Ints, responses: Ints, rng: np.random.Generator) -> Floats:
    """With a history of `earlier` rollouts of each prompt, from the same policy."""

    def rewards_of(drawn: Ints) -> Rewards:
        return Rewards.of(np.arange(len(prompts)).repeat(len(drawn) // len(prompts)).tolist(), pool.rewards[drawn])

    bank = PromptMemoryBank()
    bank.pools_visits = True
    bank.overall_mean = pool.rewards[pool.response].mean()
    if earlier:
        update_bank(bank, rewards_of(pool.draw(prompts, earlier, rng)))
    rewards = rewards_of(responses)
    return retain_terms(bank, rewards, update_bank(bank, rewards)).advantages()


ARMS = [
    *(Arm(name, n, partial(_of_groups, name)) for name in ("grpo", "maxrl") for n in (8, 4, 2)),
    Arm("retain_grpo, first visit", 2, partial(_of_retain, 0), THIN_BELOW),
    Arm("retain_grpo, 6 earlier rollouts", 2, partial(_of_retain, 6), THIN_BELOW),
    Arm("retain_grpo, 24 earlier rollouts", 2, partial(_of_retain, 24), THIN_BELOW),
    Arm("the same, with no thinning", 2, partial(_of_retain, 24)),
    Arm("retain_grpo, 24 earlier rollouts", 8, partial(_of_retain, 24), THIN_BELOW),
]


def run_gradients(task: str, seed: int) -> Record:
    """The figures of every arm, on one pool of a one-shot task."""
    rng = np.random.default_rng(seed)
    policy = load_policy(SMOL, torch.float32)
    split = draw_split(task, load_tokenizer(SMOL), _PROMPTS, 0, seed)
    pool = sample_pool(policy, ProblemSet(split.training, policy.end, _RESPONSE_LIMIT), _SAMPLES, rng)
    arms = [{"method": arm.name, "n": arm.n, **measure(arm, pool, _BATCHES, rng)} for arm in ARMS]
    pass_rate = pool.rewards[pool.response].mean()
    return {"task": task, "seed": seed, **stamp(fingerprint()), "pass_rate": pass_rate, "arms": arms}


@cache
def fingerprint() -> float:
    """Of every arm's figures on a small made-up pool."""
    rng = np.random.default_rng(0)
    gradients = rng.normal(size=(64, 16))
    rewards = rng.random(64) < np.linspace(0, 1, 64)
    pool = Pool(np.arange(64).reshape(16, 4), rewards.astype(np.float64), gradients @ gradients.T)
    return fingerprint_of([list(measure(arm, pool, 4, rng).values()) for arm in ARMS])


def sample_pool(policy: Policy, problems: ProblemSet, samples: int, rng: np.random.Generator) -> Pool:
    """Sample every problem. Inner products are estimated from a random sample of each tensor's coordinates."""
    problem = np.arange(len(problems)).repeat(samples)
    rows = np.column_stack([problem, problems.sample(policy, problem, rng)])
    distinct, response = np.unique(rows, axis=0, return_inverse=True)
    weights = list(policy.trainable().values())
    picks = [rng.choice(weight.numel(), min(_COORDINATES, weight.numel()), replace=False) for weight in weights]
    sketches = []
    for row in distinct:
        log_prob = policy(problems.prompts[row[:1]], row[None, 1:]).log_probs.sum()
        parts = []
        for gradient, picked in zip(torch.autograd.grad(log_prob, weights), picks, strict=True):
            parts.append(gradient.flatten()[picked] * (gradient.numel() / len(picked)) ** 0.5)
        sketches.append(torch.cat(parts))
    stacked = torch.stack(sketches).double()
    rewards = problems.rewards(distinct[:, 0], distinct[:, 1:])
    return Pool(response.reshape(-1, samples), rewards, (stacked @ stacked.T).numpy())


def measure(arm: Arm, pool: Pool, batches: int, rng: np.random.Generator) -> Record:
    """Compare each of many batches' gradients with their mean, and that mean with the gradient of the pass rate."""
    # A gradient is held as its weights on the distinct responses' gradients.
    gradients = np.zeros((batches, len(pool.rewards)))
    trained = 0
    for gradient in gradients:
        prompts = rng.integers(len(pool.response), size=STEP_ROLLOUTS // arm.n)
        responses = pool.draw(prompts, arm.n, rng)
        advantages = arm.advantages(pool, prompts, responses, rng)
        row_weights = Thinning(arm.thin_below).weights(np.abs(advantages), rng.random())
        np.add.at(gradient, responses, row_weights * advantages)
        trained += int(np.count_nonzero(row_weights))

    mean = gradients.mean(axis=0)
    rewards = pool.rewards[pool.response]
    of_pass_rate = np.zeros(len(mean))
    np.add.at(of_pass_rate, pool.response, rewards - rewards.mean(axis=1, keepdims=True))

    def inner(left: Floats, right: Floats) -> Floats:
        return ((left @ pool.products) * right).sum(axis=-1)

    def cosine(left: Floats, right: Floats) -> float:
        return float(np.mean(inner(left, right) / np.sqrt(inner(left, left) * inner(right, right))))

    return {
        "noise": float(inner(gradients - mean, gradients - mean).mean() / inner(mean, mean)),
        "cosine": cosine(gradients, mean),
        "cosine_to_pass_rate": cosine(gradients, of_pass_rate),
        "cost": GENERATION_COST + (FORWARD_COST + UPDATE_COST) * trained / (batches * STEP_ROLLOUTS),
    }


def gradients_table(pools: list[Record]) -> Table:
    """A row for each arm. A cell has a figure for each pool, in their order."""
    columns = {
        "Noise over signal": "noise",
        "Cosine to its own mean": "cosine",
        "To the pass rate's gradient": "cosine_to_pass_rate",
        "Cost": "cost",
    }
    rows = []
    for arms in zip(*(pool["arms"] for pool in pools), strict=True):
        cells = [" / ".join(f"{arm[figure]:.2f}" for arm in arms) for figure in columns.values()]
        rows.append([arms[0]["method"], str(arms[0]["n"]), *cells])
    return Table(["Estimator", "n", *columns], rows)
