"""A step-3 checkpoint that release 0.1.0 wrote with this file's settings, resumed through main_ppo."""

import shutil
from fractions import Fraction

from retain_grpo import PromptMemoryBank
from support.oracle import Oracle
from support.paths import RELEASED_RUN
from support.runs import N
from support.scripted import score
from support.settings import REVIEW_AND_REPLAY

TRUTHS = ["8", "8", "8", "8", "2", "2", "2", "2", "1", "0", "0", "0"]
SETTINGS = [*REVIEW_AND_REPLAY, "actor_rollout_ref.actor.optim.lr=0"]


def oracle_at(run, step):
    """An oracle that goes on from a stored bank."""
    bank = PromptMemoryBank.load(run.bank_path(step))
    oracle = Oracle(N)
    for key, text in zip(run.prompts.key, run.prompts.text, strict=True):
        oracle.mu[text] = Fraction(bank.mean(key))
        oracle.mu0[text] = Fraction(bank.initial_mean(key))
        oracle.visits[text] = bank.visits(key)
    return oracle


def test_a_released_checkpoint_resumes_whole(new_run):
    # verl's own files are pickles, which we do not keep as samples. At a learning rate of 0, any run's will do.
    donor = new_run(TRUTHS, *SETTINGS, ending=True).train("trainer.total_training_steps=3")
    old = donor.sibling("released")
    shutil.copytree(RELEASED_RUN / "checkpoints", old.checkpoints)
    shutil.copytree(donor.checkpoints / "global_step_3" / "actor", old.checkpoints / "global_step_3" / "actor")
    oracle = oracle_at(old, 3)
    stored_history = old.history

    resumed = old.resumed_at(3, "trainer.total_training_steps=5")
    assert resumed.steps == [4, 5] and "Pre-init" not in resumed.log
    for step in resumed.steps:
        oracle.step([(prompt, reward) for prompt, _, reward in resumed.rollouts(step)])
        resumed.assert_bank_matches(oracle, step)
    assert resumed.history.query("step <= 3").equals(stored_history)

    # A prompt that step 4 did not roll out can only be replayed from the stored schedule and tokens.
    _, replayed = resumed.real_and_replayed(4)
    assert {row.prompt for row in replayed} - {prompt for prompt, *_ in resumed.rollouts(4)}
    assert all(score(row.prompt, TRUTHS[int(row.prompt[1:3])], row.response) for row in replayed)
