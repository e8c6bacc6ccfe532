"""The retention benchmark is fair and exact."""

import json
from contextlib import suppress

import numpy as np
import pytest
import torch

import publish_results as publish
from retain_grpo.bench.common.methods import METHODS, settings_of
from retain_grpo.bench.common.results import RunSpec, read_results
from retain_grpo.bench.common.trainer import Arena, BudgetSpent, Snapshot
from retain_grpo.bench.common.transformer import END
from retain_grpo.bench.retention.pretraining import prepare
from retain_grpo.bench.retention.replay_peers import shaped_weight
from retain_grpo.bench.retention.run import RunOptions, run_one, tuned_rates
from retain_grpo.bench.retention.tasks import TASKS
from retain_grpo.bench.training import one_stage as training
from retain_grpo.core.presets import ANCHOR_PRESET
from support.paths import ROOT


def arena_on(task, lr=0.0, epochs=40, n=8):
    return Arena(prepare(task, 0, None), lr, seed=0, epochs=epochs, n=n)


def untimed(run):
    return {**run, "seconds": None, "curves": {**run["curves"], "seconds": None}}


def steps_of(method, arena):
    """Runs the method, and yields its rollouts and what it trained on, with log-probabilities from before the step."""
    batches = []
    steps = []
    roll_out = arena.roll_out
    train = arena.train

    def recording_roll_out(*arguments):
        batches.append(roll_out(*arguments))
        return batches[-1]

    def recording_train(problem, responses, advantages):
        steps.append((batches[-1], problem, responses, advantages, arena.score(arena.data.prompts[problem], responses)))
        train(problem, responses, advantages)

    arena.roll_out = recording_roll_out
    arena.train = recording_train
    with suppress(BudgetSpent):
        METHODS[method](arena)
    return steps


def test_every_method_gets_the_same_rollouts_and_start(cli, tmp_path):
    flags = ["--task", "two_phase", "--seeds", 0, "--lr", 1e-3, "--epochs", 2, "--output", tmp_path / "runs.json"]
    assert cli("bench", "retention", *flags)[0] == 0
    runs = json.loads((tmp_path / "runs.json").read_text())["runs"]
    assert [run["method"] for run in runs] == list(METHODS)
    assert len({(run["rollouts"], run["curves"]["pass_at_1"][0]) for run in runs}) == 1
    assert runs[0]["rollouts"] == 2 * 512 * 8
    assert all(0 < run["tokens_with_advantage"] <= run["trained_tokens"] for run in runs)
    assert untimed(runs[-1]) == untimed(run_one(RunSpec("two_phase", "anchor", 0, 1e-3), RunOptions(epochs=2)))


def test_smaller_groups_get_the_same_rollouts_and_steps():
    steps = steps_of("anchor", arena_on("addition", epochs=1, n=4))
    assert len(steps) == 16
    assert all(np.unique(batch.problem, return_counts=True)[1].tolist() == [4] * 64 for batch, *_ in steps)


@pytest.mark.parametrize("task", TASKS)
def test_pass_rates_are_those_of_sampling(task):
    arena = arena_on(task)
    sampled = arena.roll_out(np.arange(32), samples=500).rewards.reshape(32, -1).mean(axis=1)
    assert sampled == pytest.approx(arena.data.pass_rates(arena.policy, free_parts=48)[:32], abs=0.09)


@pytest.mark.parametrize("task", ["many_answers", "long_addition"])
def test_the_cached_decoder_agrees_with_the_whole_model(task):
    arena = arena_on(task)
    batch = arena.roll_out(np.arange(32))
    assert batch.log_probs == pytest.approx(arena.score(arena.data.prompts[batch.problem], batch.responses), abs=1e-4)


def test_the_reward_ignores_free_tokens():
    data = arena_on("long_addition").data
    prompts = data.prompts[[0, 0, 0, 0]]
    total = int(prompts[0] @ [10, 1, 10, 1])
    right, wrong = ([int(digit) for digit in f"{number:03}"] for number in (total, total + 1))
    responses = np.array([[1] * 12 + right, [7] * 12 + right, [1] * 12 + wrong, right + [END] * 12])
    assert data.rewards(prompts, responses).tolist() == [1, 1, 0, 0]


def test_a_lapse_needs_earlier_mastery_and_forgetting_needs_it_to_last():
    arena = arena_on("addition")
    paths = [[0.95, 0.4, 0.95], [0.95, 0.95, 0.5], [0.4, 0.85, 0.1], [0.1, 0.6, 0.95]] + [[0, 0, 0]] * 508
    arena.snapshots = [Snapshot(epoch, 0, 0.0, 512, rates) for epoch, rates in enumerate(np.array(paths).T)]
    assert [arena.measurements()[count] for count in ("mastered", "lapsed", "forgotten")] == [3, 2, 1]


def test_skipping_saves_tokens_and_leaves_the_gradient():
    gradients = []
    counts = []
    for skip in (True, False):
        arena = arena_on("addition")
        batch = arena.roll_out(np.arange(32))
        arena.train(batch.problem, batch.responses, np.where(np.arange(256) < 40, 1.0, 0.0), skip)
        gradients.append(torch.cat([parameter.grad.flatten() for parameter in arena.policy.parameters()]))
        counts.append((arena.trained_tokens, arena.tokens_with_advantage))
    torch.testing.assert_close(*gradients)
    assert counts == [(40 * 3, 40 * 3), (256 * 3, 40 * 3)]


def test_anchored_rows_get_the_advantages_of_the_rule():
    unit = 7 / 8 / np.sqrt(1 / 8)  # GRPO's, for one success in eight
    kept = {}
    slips = []
    for batch, problem, responses, advantages, now in steps_of("anchor", arena_on("addition", lr=1e-3, epochs=2)):
        kept.update({batch.problem[row]: batch[row : row + 1] for row in np.flatnonzero(batch.rewards)})
        failed = batch.problem[::8][batch.rewards.reshape(-1, 8).sum(axis=1) == 0]
        first_anchor = 256 + len(set(failed) & set(kept))
        assert advantages[256:first_anchor] == pytest.approx(ANCHOR_PRESET.rescue_weight * unit, rel=1e-4)
        assert len(problem) - first_anchor == min(128, len(kept))
        for row in range(first_anchor, len(problem)):
            then = kept[problem[row]]
            assert responses[row].tolist() == then.responses[0].tolist()
            slips.append(np.maximum(0, 1 - np.exp(now[row] - then.log_probs[0])))
            expected = ANCHOR_PRESET.anchor_weight * unit * (slips[-1] + ANCHOR_PRESET.anchor_floor)
            assert advantages[row] == pytest.approx(expected, abs=1e-3)
    assert np.max(slips) > 0.3


def test_rlep_adds_two_stored_successes_to_a_group_and_its_baseline():
    arena = arena_on("addition", epochs=2)
    solved = set()
    for batch, problem, responses, advantages, _ in steps_of("rlep", arena):
        rewards = arena.data.rewards(arena.data.prompts[problem], responses)
        assert rewards[256:].all()
        for each in set(batch.problem):
            group = rewards[problem == each]
            assert len(group) == (10 if each in solved else 8)
            expected = (group - group.mean()) / (group.std(ddof=1) + 1e-6)
            assert advantages[problem == each] == pytest.approx(expected, abs=1e-4)
        solved.update(batch.problem[batch.rewards == 1])
    assert len(problem) > 256


def test_exgrpo_puts_a_damped_success_in_the_place_of_one_rollout():
    arena = arena_on("addition", epochs=1)
    batch, problem, responses, advantages, _ = steps_of("exgrpo", arena)[-1]
    assert (len(batch), len(problem)) == (256 - 16, 256)
    assert arena.data.rewards(arena.data.prompts[problem[240:]], responses[240:]).all()
    baselines = (batch.rewards[: 16 * 7].reshape(16, 7).sum(axis=1) + 1) / 8
    # At a rate of 0 the importance weight w stays 1, where w / (w + 0.1) has the slope 0.1 / 1.1².
    assert advantages[240:, 0] == pytest.approx((1 - baselines) * 0.1 / 1.1**2, abs=1e-4)


def test_exgrpo_shapes_the_importance_weight():
    log_ratio = torch.linspace(-6, 2, 9, dtype=torch.float64, requires_grad=True)
    (log_ratio.exp() / (log_ratio.exp() + 0.1)).sum().backward()
    assert shaped_weight(log_ratio.detach().numpy()) == pytest.approx(log_ratio.grad.numpy())


def test_docs_and_tuned_rates_follow_from_the_results():
    assert tuned_rates() == publish.best_rates(ROOT)
    current = publish.tables(ROOT)
    for page in ("README.md", "docs/benchmarks.md", "docs/report.md"):
        text = (ROOT / page).read_text(encoding="utf-8")
        assert "<!-- table:" in text and text == publish.with_tables(text, current), "run `make tables`"


def test_the_committed_results_are_of_the_presets_that_ship():
    runs = [run for path in ROOT.glob("results/retention_*.json") for run in read_results(path).runs]
    recorded = [run for run in runs if "settings" in run]
    assert "anchor" in {run["method"] for run in recorded}
    assert all(run["settings"] == settings_of(run["method"]) for run in recorded), "measure them again"


def test_the_rates_of_the_main_ppo_benchmark_are_the_best_of_its_search():
    runs = [run for path in ROOT.glob("results/training_search_*.json") for run in json.loads(path.read_text())["runs"]]
    best = {run["method"]: run["lr"] for run in sorted(runs, key=lambda run: run["pass_at_1"])}
    assert best == training.TASKS["addition"].tuned_rates
