"""The in-process trainer computes what verl would, and its pass rates are exact."""

import copy
import subprocess
import sys

import numpy as np
import pytest
import torch
from verl.trainer.ppo.core_algos import agg_loss, get_adv_estimator_fn, kl_penalty

from benchmarks.common import estimators
from benchmarks.common.policy import FREE, response_mask
from benchmarks.common.trainer import AddedRows, Loss
from benchmarks.common.transformer import END
from benchmarks.retention.catalogue import TASKS
from support.draws import regulariser_weights
from support.paths import ROOT

pytestmark = pytest.mark.slow


def gradient_of(trainer, *arguments):
    """What `train` hands to the optimiser."""
    trainer._apply_gradients = lambda: None
    trainer.train(*arguments)
    return torch.cat([weight.grad.flatten() for weight in trainer.policy.parameters()])


@pytest.mark.parametrize("name", ["grpo", "dr_grpo"])
def test_the_advantages_are_verls(name):
    rng = np.random.default_rng(0)
    group = rng.permutation(np.repeat(np.arange(40), rng.integers(2, 11, 40)))
    rewards = np.where(group < 30, rng.random(len(group)) < group / 29, rng.random(len(group)))
    column = torch.from_numpy(rewards)[:, None]
    expected, _ = get_adv_estimator_fn("grpo")(
        column, torch.ones_like(column), group, norm_adv_by_std_in_grpo=name == "grpo"
    )
    assert estimators.ESTIMATORS[name](rewards, group) == pytest.approx(expected[:, 0].numpy(), abs=1e-5)


@pytest.mark.parametrize(("entropy", "kl"), [(0, 0), (0.05, 0), (0, 0.5)])
def test_the_gradient_is_that_of_verls_token_mean_loss(trainer_on, entropy, kl):
    trainer = trainer_on("many_answers")
    batch = trainer.roll_out(np.arange(8))
    advantages = np.where(np.arange(64) < 40, np.linspace(-1.1, 2, 64), 0.0)
    mask = torch.from_numpy(response_mask(batch.responses, END))
    added = AddedRows(batch.problem[:2], batch.responses[[3, 5]], 0.7 * mask[[3, 5]].double().numpy())
    trainer._reference = trainer_on("addition").policy

    policy = copy.deepcopy(trainer.policy)
    prompts = trainer.problems.prompts
    scores = policy(prompts[batch.problem], batch.responses, with_entropies=True)
    reference = trainer._reference(prompts[batch.problem], batch.responses).log_probs.detach()
    per_token = -torch.from_numpy(advantages)[:, None] * scores.log_probs - entropy * scores.entropies
    expected = agg_loss(per_token + kl * kl_penalty(scores.log_probs, reference, "low_var_kl"), mask, "token-mean")
    replayed = policy(prompts[added.problem], added.responses, with_entropies=True)
    expected -= (0.7 * replayed.log_probs + entropy * replayed.entropies).sum() / mask.sum()
    expected.backward()

    found = gradient_of(trainer, batch, advantages, added, Loss(entropy, kl))
    wanted = torch.cat([weight.grad.flatten() for weight in policy.parameters()])
    torch.testing.assert_close(found, wanted, atol=1e-5, rtol=1e-3)
    rows = 64 if entropy or kl else 40
    assert trainer.costs.compute == pytest.approx(0.46 * 64 + 0.54 * rows + 0.37 * 2 + 0.17 * 64 * bool(kl))


def test_a_quarter_of_the_idle_rows_gives_the_whole_gradient_on_average(trainer_on):
    advantages = np.where(np.arange(64) < 16, 1.0, 0.0)

    def gradient(seed, **skipping):
        trainer = trainer_on("many_answers")
        trainer._reference = trainer_on("addition").policy
        trainer._seed = seed
        found = gradient_of(trainer, trainer.roll_out(np.arange(8)), advantages, None, Loss(0.05, 0.5, **skipping))
        return found, trainer.costs.compute

    # A seed for each of the four possible draws.
    seeds = {regulariser_weights(advantages == 0, 0.25, seed, 64).tobytes(): seed for seed in range(40)}.values()
    gradients, costs = zip(*(gradient(seed, skip_zero_advantage="auto") for seed in seeds), strict=True)
    torch.testing.assert_close(sum(gradients) / 4, gradient(0)[0], atol=1e-5, rtol=1e-3)
    assert costs == pytest.approx([0.46 * 64 + 0.71 * (16 + 12)] * 4)


def test_skipping_saves_tokens_and_leaves_the_gradient(trainer_on):
    gradients = []
    counts = []
    for skip in (True, False):
        trainer = trainer_on("addition")
        batch = trainer.roll_out(np.arange(32))
        advantages = np.where(np.arange(256) < 40, 1.0, 0.0)
        gradients.append(gradient_of(trainer, batch, advantages, None, Loss(skip_zero_advantage=skip)))
        counts.append((trainer.costs.trained_response_tokens, trainer.costs.tokens_with_advantage))
    torch.testing.assert_close(*gradients)
    lengths = [row.index(END) + 1 if END in row else 3 for row in batch.responses.tolist()]
    assert counts == [(sum(lengths[:40]), sum(lengths[:40])), (sum(lengths), sum(lengths[:40]))]
    assert trainer.costs.compute == pytest.approx(256)


@pytest.mark.parametrize("task", [name for name in TASKS if name not in ("long_chain", "running_sums")])
def test_pass_rates_are_those_of_sampling(trainer_on, task):
    trainer = trainer_on(task)
    trainer.problems = trainer.watched["training"] if task == "path" else trainer.problems
    trainer.problems._samples = 512 if task == "path" else 48  # its rates are shares of samples
    rates = trainer.problems.pass_rates(trainer.policy)
    easiest = rates.argsort()[-16:]
    sampled = trainer.roll_out(easiest, samples=1000).rewards.reshape(16, -1).mean(axis=1)
    assert sampled == pytest.approx(rates[easiest], abs=0.09)
    assert sampled.mean() == pytest.approx(rates[easiest].mean(), rel=0.25)


@pytest.mark.parametrize("task", ["many_answers", "long_addition"])
def test_sampling_with_a_cache_agrees_with_the_whole_model(trainer_on, task):
    trainer = trainer_on(task)
    prompts = trainer.problems.prompts[:32]
    template = np.full((32, trainer.problems.response_length), FREE)
    template[::2, 0] = 7
    drawn = trainer.policy.sample(prompts, template, np.random.default_rng(0))
    assert set(drawn.tokens[::2, 0]) == {7} != set(drawn.tokens[1::2, 0])
    assert drawn.log_probs == pytest.approx(trainer.policy.score(prompts, drawn.tokens), abs=1e-4)


def test_the_trainer_needs_only_torch_numpy_and_scipy():
    script = """
import sys
import numpy, scipy.stats, torch
torch.optim.Adam([torch.zeros(1)])
known = {name.partition(".")[0] for name in sys.modules}
import benchmarks.retention.run, benchmarks.stages.run
print(*{name.partition(".")[0] for name in sys.modules} - known - sys.stdlib_module_names)
"""
    loaded = set(subprocess.check_output([sys.executable, "-c", script], text=True, cwd=ROOT).split())
    assert loaded - {"__mp_main__"} == {"benchmarks", "retain_grpo"}
