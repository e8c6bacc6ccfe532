"""The retention benchmark is fair to its methods, and its command keeps what it has measured."""

import json
import shutil
from dataclasses import dataclass

import numpy as np
import pytest
import torch

from benchmarks.common.methods import parse_methods
from benchmarks.common.trainer import AddedRows, Costs, Rollouts, Snapshot
from benchmarks.retention.catalogue import TASKS, methods, tuned_rates
from benchmarks.retention.run import Retention, figures_of
from retain_grpo import RetainError
from support.oracle import RetainOracle

pytestmark = pytest.mark.slow

UNIT = 7 / 8 / np.sqrt(1 / 8)  # GRPO's, for one success in eight


@dataclass
class Update:
    fresh: Rollouts
    batch: Rollouts
    advantages: np.ndarray
    added: AddedRows | None
    log_probs_before: list  # of the batch, and of the added rows if there are any


def updates_of(method, trainer):
    """Runs the method, and returns what it trained on."""
    batches = []
    updates = []
    roll_out = trainer.roll_out
    train = trainer.train

    def recording_roll_out(*arguments, **options):
        batches.append(roll_out(*arguments, **options))
        return batches[-1]

    def recording_train(batch, advantages, added=None, loss=None):
        rows = [(each.problem, each.responses) for each in (batch, added) if each is not None and len(each.problem)]
        scores = [trainer.policy.score(trainer.problems.prompts[problem], responses) for problem, responses in rows]
        updates.append(Update(batches[-1], batch, advantages, added, scores))
        train(batch, advantages, added, loss)

    trainer.roll_out = recording_roll_out
    trainer.train = recording_train
    trainer.run(*parse_methods([method], methods()))
    return updates


@pytest.fixture
def bench(cli, policies, tmp_path):
    """Later flags override these. Returns the status, the runs in the output, and stderr."""
    output = tmp_path / "runs.json"

    def run(*flags):
        short = ["--seeds", 0, "--lr", 1e-3, "--epochs", 2, "--policies", policies, "--output", output]
        status, _, error = cli("retention", *short, *flags)
        return status, json.loads(output.read_text())["runs"] if output.exists() else None, error

    return run


def untimed(run):
    return {**run, "seconds": None, "curves": {**run["curves"], "seconds": None}}


def test_every_method_gets_the_same_rollouts_and_start(bench):
    status, runs, _ = bench("--task", "two_phase")
    assert status == 0 and [run["method"] for run in runs] == [method.name for method in methods()]
    assert len({(run["rollouts"], run["curves"]["pass_at_1"][0]) for run in runs}) == 1
    assert runs[0]["rollouts"] == 2 * 512 * 8
    assert all(0 < run["tokens_with_advantage"] <= run["trained_tokens"] for run in runs if run["method"] != "dapo")
    _, (alone,), _ = bench("--task", "two_phase", "--methods", runs[-1]["method"])
    assert untimed(alone) == untimed(runs[-1])


def test_resuming_keeps_the_runs_there_and_adds_the_missing(bench):
    _, first, _ = bench("--methods", "grpo")
    status, runs, _ = bench("--methods", "grpo", "grpo:kl_loss_coef=0.1", "--resume")
    assert status == 0 and runs[:1] == first
    assert [run["settings"] for run in runs] == [{}, {"kl_loss_coef": 0.1}]
    for flags, message in [
        (["--epochs", 3], "of 2 epochs, not 3"),
        (["--task", "two_phase"], "not two_phase"),
        (["--prompts", 256], "on 512 prompts, not 256"),
    ]:
        status, after, error = bench(*flags, "--resume")
        assert status != 0 and message in error and after == runs


def test_resuming_measures_a_stale_run_again_and_leaves_one_outside_the_plan_with_its_stamp(bench, tmp_path):
    _, (grpo, dbb), _ = bench("--methods", "grpo", "dbb")
    output = tmp_path / "runs.json"
    old = [run | {"commit": "0123abc", "fingerprint": 0.0, "heldout_pass_at_1": 1.0} for run in (grpo, dbb)]
    output.write_text(json.dumps(json.loads(output.read_text()) | {"runs": old}))
    _, (kept, again), error = bench("--methods", "grpo", "--resume")
    assert kept == old[1] and untimed(again) == untimed(grpo)
    assert "Other code measured 1 of the runs" in error


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--n", 3], "--n must be one of"),
        (["--n", 1, "--methods", "grpo"], "grpo needs groups"),
        (["--prompts", 100, "--methods", "retain_grpo"], "has 128 prompts. Raise --prompts"),
        (["--prompts", 50_000, "--methods", "grpo"], "Lower --prompts"),
        (["--task", "sums"], "Choose from chain"),
        (["--methods", "ppo"], "There is no method 'ppo'"),
        (["--methods", "grpo:adv_estimator=gae"], "adv_estimator must be one of"),
        (["--methods", "grpo:anchor_floor=0.1"], "shapes anchors, which are off"),
        (["--methods", "dapo:rescue=true"], "It has: none"),
        (["--methods", "anchor:rescue_max_uses=0"], "at least 1, or null"),
        (["--methods", "anchor:anchor_floor=null"], "anchor_floor must be a number"),
        (["--lr", "nan"], "--lr must be"),
        (["--jobs", 0], "--jobs must be"),
    ],
)
def test_bad_input_is_refused_before_any_work(bench, flags, message):
    status, runs, error = bench(*flags)
    assert (status, runs) == (2, None) and message in error


def test_a_method_takes_its_searched_rate_or_else_the_one_of_its_task():
    def rates(task, *names):
        return [spec.lr for spec in Retention(task, 2).plan(names, [0], [], None)]

    assert rates("chain", "grpo", "dapo") == [tuned_rates()["chain"][name] for name in ("grpo", "dapo")]
    assert rates("addition") == [TASKS["addition"].lr] * len(methods())
    with pytest.raises(RetainError, match="grpo has no tuned rate on long_chain"):
        rates("long_chain")


def test_a_missing_gpu_is_named(bench, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert "needs an NVIDIA GPU" in bench("--device", "cuda")[2]


def test_a_kept_policy_gives_the_same_run_and_a_damaged_one_is_named(bench, tmp_path):
    _, fresh, _ = bench("--methods", "grpo", "--policies", tmp_path / "first")
    _, again, _ = bench("--methods", "grpo", "--policies", shutil.copytree(tmp_path / "first", tmp_path / "copy"))
    assert untimed(*fresh) == untimed(*again)
    (policy,) = (tmp_path / "copy").iterdir()
    policy.write_bytes(policy.read_bytes()[:100])
    assert f"{policy} is not a policy" in bench("--methods", "grpo", "--policies", policy.parent)[2]


def test_smaller_groups_get_the_same_rollouts_and_steps(trainer_on):
    updates = updates_of("anchor", trainer_on("addition", epochs=1, n=4))
    assert len(updates) == 16
    assert all(np.unique(each.batch.problem, return_counts=True)[1].tolist() == [4] * 64 for each in updates)


def test_more_prompts_keep_the_rollouts_and_retain_grpo_runs_in_pairs_unless_told_otherwise(bench):
    flags = ["--task", "chain", "--prompts", 1024, "--methods", "grpo", "retain_grpo"]
    _, runs, _ = bench(*flags)
    assert [(run["n"], run["rollouts"]) for run in runs] == [(8, 2 * 512 * 8), (2, 2 * 512 * 8)]
    _, brief, _ = bench(*flags, "--brief", "--n", 8)
    assert [run["n"] for run in brief] == [8, 8] and "curves" not in brief[0]
    assert brief[0]["heldout_pass_at_1"] == runs[0]["heldout_pass_at_1"]


@pytest.mark.parametrize("method", ["retain_grpo", "retain_no_history"])
def test_retain_grpo_gets_the_oracles_advantages_with_and_without_a_history(trainer_on, method):
    trainer = trainer_on("addition", epochs=1, n=2)
    oracle = RetainOracle()
    for update in updates_of(method, trainer):
        rollouts = list(zip(update.batch.problem.tolist(), update.batch.rewards.tolist(), strict=True))
        if method == "retain_no_history":
            oracle.counts.clear()
        advantage = oracle.step(rollouts)
        assert update.advantages == pytest.approx([advantage(*each) for each in rollouts])
    assert 0.46 < trainer.costs.compute / trainer.costs.rollouts < 0.9


def test_dbb_standardises_by_its_discounted_counts(trainer_on):
    counts = {}
    for update in updates_of("dbb", trainer_on("addition", epochs=2)):
        for problem in set(update.batch.problem):
            rewards = update.batch.rewards[update.batch.problem == problem]
            wins, losses = counts.get(problem, (1, 1))
            wins, losses = counts[problem] = wins / 2 + rewards.sum(), losses / 2 + 8 - rewards.sum()
            expected = (rewards - wins / (wins + losses)) * (wins + losses) / np.sqrt(wins * losses)
            assert update.advantages[update.batch.problem == problem] == pytest.approx(expected, abs=1e-4)


def test_spo_spends_no_short_run_on_first_samples(trainer_on):
    assert len(updates_of("spo", trainer_on("addition", epochs=1))) == 16


def test_a_lapse_needs_earlier_mastery_and_forgetting_needs_it_to_last(trainer_on):
    trainer = trainer_on("addition")
    paths = [[0.95, 0.4, 0.95], [0.95, 0.95, 0.5], [0.4, 0.85, 0.1], [0.1, 0.6, 0.95]] + [[0, 0, 0]] * 508
    trainer.snapshots = [
        Snapshot(Costs(), 0.0, 512, {"training": rates, "held_out": rates}) for rates in np.array(paths).T
    ]
    figures = figures_of(trainer)
    assert [figures[count] for count in ("mastered", "lapsed", "forgotten")] == [3, 2, 1]


def test_anchored_rows_get_the_advantages_of_the_rule(trainer_on):
    method = "grpo:rescue=true,rescue_weight=2,anchor_weight=6.4,anchor_floor=0.3,anchor_row_share=0.5"
    kept = {}
    slips = []
    rescues = 0
    for update in updates_of(method, trainer_on("addition", lr=1e-3, epochs=2)):
        batch, added = update.batch, update.added
        sampled, now = update.log_probs_before
        kept.update({batch.problem[row]: (batch.responses[row], sampled[row]) for row in np.flatnonzero(batch.rewards)})
        failed = batch.problem[::8][batch.rewards.reshape(-1, 8).sum(axis=1) == 0]
        rescued = len(set(failed) & set(kept))
        rescues += rescued
        assert added.advantages[:rescued] == pytest.approx(2 * UNIT, rel=1e-4)
        assert len(added.problem) - rescued == min(128, len(kept))
        for row in range(rescued, len(added.problem)):
            response, then = kept[added.problem[row]]
            assert added.responses[row].tolist() == response.tolist()
            slips.append(np.maximum(0, 1 - np.exp(now[row] - then)))
            assert added.advantages[row] == pytest.approx(6.4 * UNIT * (slips[-1] + 0.3), abs=1e-3)
    assert np.max(slips) > 0.3 and rescues


def test_lucky_responses_are_counted_and_the_oracle_keeps_none(trainer_on):
    shares = []
    for method in ("grpo:rescue=true", "grpo:rescue=true,sound_only=true"):
        trainer = trainer_on("guessable_chain", epochs=1)
        kept = {}
        for update in updates_of(method, trainer):
            kept.update(
                {update.batch.problem[row]: update.batch.responses[row] for row in np.flatnonzero(update.batch.rewards)}
            )
        shares.append(figures_of(trainer)["lucky_share"] or 0)
    sound = trainer_on("chain").problems.answers
    assert shares == [pytest.approx(np.mean([(sound[key] != kept[key]).any() for key in kept]), abs=1e-4), 0]
    assert shares[0] > 0


def test_rlep_adds_two_stored_successes_to_a_group_and_its_baseline(trainer_on):
    solved = set()
    for update in updates_of("rlep", trainer_on("addition", epochs=2)):
        batch = update.batch
        assert batch.rewards[256:].all()
        for each in set(update.fresh.problem):
            group = batch.rewards[batch.problem == each]
            assert len(group) == (10 if each in solved else 8)
            expected = (group - group.mean()) / (group.std(ddof=1) + 1e-6)
            assert update.advantages[batch.problem == each] == pytest.approx(expected, abs=1e-4)
        solved.update(update.fresh.problem[update.fresh.rewards == 1])
    assert len(batch) > 256
