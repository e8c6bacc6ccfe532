"""The policy and the data that every method starts from, for one task and seed."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import torch

from retain_grpo import __version__
from retain_grpo.bench.common.transformer import Policy
from retain_grpo.bench.retention.tasks import HELD_OUT_PROMPTS, TASKS, TRAINING_PROMPTS, Problem, ProblemSet
from retain_grpo.util.errors import RetainError
from retain_grpo.util.files import atomic_writer
from retain_grpo.util.types import Ints

_PROBE_PROMPTS = 512
_STARTING_PASS_RATE = 0.4
# Row d holds the chances of the digit after d in a free part. Uneven rows give free parts a style, and some entropy.
_NEXT_DIGIT = np.random.default_rng(0).dirichlet(np.full(10, 0.3), size=10)


@dataclass(frozen=True)
class Start:
    """Late problems stand last in `training`."""

    policy: Policy
    training: ProblemSet
    held_out: ProblemSet


@cache
def prepare(task: str, seed: int, policies: Path | None = None) -> Start:
    """Split the task's problems and pretrain a policy. The folder `policies` keeps that policy for later commands."""
    rng = np.random.default_rng(seed)
    free_tokens = TASKS[task].free_tokens
    problems = [TASKS[task].problem(*divmod(int(pair), 100)) for pair in rng.permutation(10_000)]
    probe_from = HELD_OUT_PROMPTS + TRAINING_PROMPTS
    pretraining_from = probe_from + _PROBE_PROMPTS
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        policy = Policy(free_tokens)

    saved = policies / f"{task}-{seed}-{__version__}.pt" if policies else None
    if saved and saved.exists():
        _load(policy, saved)
    else:
        probe = ProblemSet(problems[probe_from:pretraining_from], free_tokens)
        _pretrain(policy, problems[pretraining_from:], probe, rng)
        if saved:
            with atomic_writer(saved) as stream:
                torch.save(policy.state_dict(), stream)

    training = sorted(problems[HELD_OUT_PROMPTS:probe_from], key=lambda problem: problem.late)
    return Start(policy, ProblemSet(training, free_tokens), ProblemSet(problems[:HELD_OUT_PROMPTS], free_tokens))


def _load(policy: Policy, path: Path) -> None:
    try:
        policy.load_state_dict(torch.load(path, weights_only=True))
    except Exception as error:  # torch has no one class for a damaged file
        raise RetainError(f"{path} is not a policy of this benchmark. Delete it to pretrain again.") from error


def _pretrain(policy: Policy, problems: list[Problem], probe: ProblemSet, rng: np.random.Generator) -> None:
    """Supervised steps until pass@1 on the probe reaches the starting rate."""
    data = ProblemSet(problems, probe.free_tokens)
    weights = np.array([(0.1 if problem.carries else 1.0) / len(problem.answers) for problem in problems])[data.owner]
    optimizer = torch.optim.Adam(policy.parameters(), lr=3e-3, fused=True)
    for _ in range(1000):
        for rows in rng.choice(len(weights), (10, 64), p=weights / weights.sum()):
            responses = np.hstack([_free_parts(len(rows), data.free_tokens, rng), data.answers[rows]])
            optimizer.zero_grad()
            (-policy.log_probs(data.prompts[data.owner[rows]], responses).sum(dim=1).mean()).backward()
            optimizer.step()
        if probe.pass_rates(policy, free_parts=1).mean() >= _STARTING_PASS_RATE:
            return
    raise RuntimeError(f"Pretraining did not reach pass@1 {_STARTING_PASS_RATE} in 10,000 steps.")


def _free_parts(rows: int, length: int, rng: np.random.Generator) -> Ints:
    """Walks of the Markov chain from a uniform first digit, (rows, length)."""
    digits = np.empty((rows, length), dtype=np.int64)
    chances = np.full((rows, 10), 0.1)
    for place in range(length):
        digits[:, place] = (chances[:, :-1].cumsum(axis=1) <= rng.random((rows, 1))).sum(axis=1)
        chances = _NEXT_DIGIT[digits[:, place]]
    return digits
