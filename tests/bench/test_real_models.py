"""The benchmarks on a run's record and on gradients, against cases whose answers are known."""

import json

import numpy as np
import pytest
import torch

from benchmarks.gradients import ARMS, STEP_ROLLOUTS, Pool, measure, sample_pool
from benchmarks.record import run_record

pytestmark = pytest.mark.slow


def test_a_record_of_steady_prompts_gives_the_errors_of_theory():
    successes = np.random.default_rng(0).binomial(8, 0.5, (30, 4000))
    found = run_record(successes, 8)
    left = (31 / 32) ** 8
    of_fading_mean = 0.25 / 8 * (1 - left) / (1 + left)
    assert found["late_error"]["group_mean"] == pytest.approx(0.25 / 8, rel=0.02)
    assert found["late_error"]["retain_grpo"] == pytest.approx(of_fading_mean, abs=0.001)
    assert found["noise_in_pairs"] == pytest.approx(1 + of_fading_mean / 0.25, abs=0.01)
    assert found["idle_share"] == pytest.approx(2 / 256, abs=0.002)
    assert all(report["verdict"].startswith("Nothing was forgotten") for report in found["reports"])


def test_a_record_shows_planted_falls_and_the_rests_of_solved_prompts():
    successes = np.full((20, 100), 4)
    successes[:, :50] = 8
    successes[12:, :10] = 0
    found = run_record(successes, 8)
    assert [report["estimated_fallen"] for report in found["reports"]] == [0, 0, 10]
    # In ten epochs, a solved prompt is visited in the first, the third and the seventh.
    assert (found["review_saves"], found["review_misses"]) == pytest.approx((0.5 * 0.7, 0))


@pytest.mark.parametrize(
    ("record", "flags", "message"),
    [
        ([0.5], [], "must map each prompt"),
        ({"a": [0.5] * 3}, [], "has 3 visits"),
        ({"a": [0.2] * 20}, [], "0.2, which 8 rollouts cannot"),
        ({"a": [1.0] * 20}, [], "too few groups"),
        ({"a": [0.2] * 20}, ["--n", 5], "--n must be an even number"),
    ],
)
def test_a_record_that_cannot_be_replayed_is_refused(cli, tmp_path, record, flags, message):
    (tmp_path / "record.json").write_text(json.dumps(record))
    status, _, error = cli("record", tmp_path / "record.json", *flags)
    assert status == 2 and message in error


def test_the_real_record_is_predicted_better_than_by_its_groups(cli, public_data, tmp_path):
    cli("record", public_data / "records/oneshot_acc_step_500.json", "--output", tmp_path / "out.json")
    found = json.loads((tmp_path / "out.json").read_text())
    assert (found["prompts"], found["visits"]) == (1209, 44)
    assert found["late_error"]["retain_grpo"] < found["late_error"]["group_mean"] / 4


def test_the_noise_of_pairs_under_grpo_is_that_of_a_coin():
    # One prompt, with a right and a wrong response. Half of the pairs are mixed, and each of those has one gradient.
    pool = Pool(np.array([[0, 1]]), np.array([1.0, 0.0]), np.eye(2))
    (arm,) = [arm for arm in ARMS if (arm.name, arm.n) == ("grpo", 2)]
    found = measure(arm, pool, 3000, np.random.default_rng(0))
    assert found["noise"] == pytest.approx(2 / STEP_ROLLOUTS, rel=0.1)
    assert (found["cosine"], found["cosine_to_pass_rate"]) == pytest.approx((1, 1))
    assert found["cost"] == pytest.approx(0.46 + 0.54 / 2, abs=0.01)


def test_a_pool_holds_the_inner_products_of_its_responses_gradients(trainer_on, monkeypatch):
    monkeypatch.setattr("benchmarks.gradients._COORDINATES", 10**6)
    trainer = trainer_on("addition")
    problems, policy = trainer.problems, trainer.policy
    problems.prompts = problems.prompts[:2]
    pool = sample_pool(policy, problems, 3, np.random.default_rng(0))
    problem = np.arange(2).repeat(3)
    responses = problems.sample(policy, problem, np.random.default_rng(0))
    policy(problems.prompts[problem], responses).log_probs.sum().backward()
    total = torch.cat([weight.grad.flatten() for weight in policy.parameters()])
    counts = np.bincount(pool.response.ravel())
    assert counts @ pool.products @ counts == pytest.approx(float(total @ total), rel=1e-3)
    assert pool.rewards[pool.response.ravel()].tolist() == problems.rewards(problem, responses).tolist()
