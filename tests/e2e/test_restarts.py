"""Review and rescue under `ema_grpo`. A killed run goes on exactly, and a released one resumes."""

import shutil
from fractions import Fraction

import pytest

from retain_grpo import PromptMemoryBank
from support.oracle import Oracle
from support.paths import RELEASED_RUN
from support.runs import N, pre_initialised
from support.scripted import score
from support.settings import REPLAY_WEIGHT, REVIEW_AND_REPLAY

TRUTHS = ["8", "8", "8", "8", "2", "2", "2", "2", "1", "0", "0", "0"]  # three steps an epoch


@pytest.fixture(scope="module")
def run(new_run):
    settings = [*REVIEW_AND_REPLAY, "data.dataloader_num_workers=8", "trainer.total_training_steps=8"]
    return new_run(TRUTHS, *settings, ending=True).train()


def test_resting_prompts_get_no_rollouts(run):
    visited_at = [
        [step for step in run.steps if any(r[0] == f"p{i:02}:" for r in run.rollouts(step))] for i in range(12)
    ]
    # Pre-init rests the four solved prompts through sweep 1, which is steps 1 and 2. Solved in sweep 2, they next
    # come in sweep 6, after the run's end.
    for steps in visited_at[:4]:
        assert len(steps) == 1 and 3 <= steps[0] <= 5
    assert all(len(steps) >= 3 for steps in visited_at[4:])


def test_kept_responses_reach_the_actor_with_their_advantage_and_nothing_else(run):
    oracle = pre_initialised(Oracle(N), run, len(TRUTHS) * N)
    ever_solved, rescued = {prompt for prompt, mu in oracle.mu.items() if mu}, 0
    for step in run.steps:
        rollouts, (real, replayed), logged = run.rollouts(step), run.real_and_replayed(step), run.metrics[step]
        assert len(real) == 4 * N
        assert logged["critic/score/mean"] == pytest.approx(sum(reward for *_, reward in rollouts) / (4 * N))
        assert logged["training/rollout_probs_diff_max"] < 1e-4
        assert sum(row.counted for row in real) == pytest.approx(4 * N * logged["response_length/mean"])
        advantage = oracle.step([(prompt, reward) for prompt, _, reward in rollouts])
        run.assert_bank_matches(oracle, step)
        solved = {prompt for prompt, _, reward in rollouts if reward}
        needs_rescue = {prompt for prompt, *_ in rollouts} & ever_solved - solved
        ever_solved |= solved

        for row in real:
            reward = score(row.prompt, TRUTHS[int(row.prompt[1:3])], row.response)
            assert row.advantage == pytest.approx(advantage(row.prompt, reward), abs=1e-6)
        for row in replayed:
            assert score(row.prompt, TRUTHS[int(row.prompt[1:3])], row.response) == 1
            assert row.advantage == pytest.approx(REPLAY_WEIGHT * advantage(row.prompt, 1), abs=1e-6)
        assert sorted(row.prompt for row in replayed) == sorted(needs_rescue)
        assert logged["retain/rescued_groups"] == len(replayed)
        rescued += len(replayed)
    assert rescued


def test_sigkill_during_pre_init_and_during_a_checkpoint_write(run):
    killed = run.sibling("killed")

    def two_chunks_are_saved():  # the third, which hangs, is in flight beside them
        return [len(path.read_text().splitlines()) for path in killed.checkpoints.glob("pre_init_*.jsonl")] == [1 + 2]

    killed.train_until_it_hangs_then_kill(once=two_chunks_are_saved, PROBE_HANG_ON_PROMPT="p09:")
    (killed.folder / "rewards.jsonl").unlink()

    killed.train_until_it_hangs_then_kill(PROBE_HANG_ON_FILE="global_step_4/.prompt_memory_bank.json")
    assert "sampling 4 prompts; 8 were saved" in killed.log
    assert len(killed.scored()) == (4 + 4 * 4) * N
    assert not killed.bank_path(4).exists()
    assert killed.history.step.max() == 4

    killed.forget_records()
    killed.train()
    assert killed.steps == [4, 5, 6, 7, 8]  # from an epoch's end
    killed.assert_same_as(run)
    assert not list(killed.checkpoints.glob("pre_init_*"))


def oracle_at(run, step):
    """An oracle that goes on from a stored bank."""
    bank = PromptMemoryBank.load(run.bank_path(step))
    oracle = Oracle(N)
    for key, text in zip(run.prompts.key, run.prompts.text, strict=True):
        oracle.mu[text] = Fraction(bank.mean(key))
        oracle.mu0[text] = Fraction(bank.initial_mean(key))
        oracle.visits[text] = bank.visits(key)
    return oracle


def test_a_released_checkpoint_resumes_whole(run):
    """From step 3 of a run that release 0.1.0 made on the same prompts, with review, rescue and rehearsal."""
    # verl's own files are pickles, which we do not keep as samples. Any run's will do.
    old = run.sibling("released")
    shutil.copytree(RELEASED_RUN / "checkpoints", old.checkpoints)
    shutil.copytree(run.checkpoints / "global_step_3" / "actor", old.checkpoints / "global_step_3" / "actor")
    oracle = oracle_at(old, 3)
    stored_history = old.history

    resumed = old.resumed_at(
        3, "trainer.total_training_steps=5", "algorithm.anchor_weight=1", "algorithm.anchor_floor=0.5"
    )
    assert resumed.steps == [4, 5] and "Pre-init" not in resumed.log
    for step in resumed.steps:
        oracle.step([(prompt, reward) for prompt, _, reward in resumed.rollouts(step)])
        resumed.assert_bank_matches(oracle, step)
    assert resumed.history.query("step <= 3").equals(stored_history)

    # A prompt that step 4 did not roll out can only be replayed from the stored tokens.
    _, replayed = resumed.real_and_replayed(4)
    assert {row.prompt for row in replayed} - {prompt for prompt, *_ in resumed.rollouts(4)}
    assert all(score(row.prompt, TRUTHS[int(row.prompt[1:3])], row.response) for row in replayed)
