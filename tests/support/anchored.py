"""One short run with every kind of replay and with skipping, and its check against the saved weights."""

from collections import Counter

import pytest
import torch
from transformers import AutoModelForCausalLM

from support.runs import SAVE_WEIGHTS
from support.scripted import write_prompts

TRUTHS = ["8", "4", "4", "0", "8", "4", "2", "2"]
PROTECTED = ["8"] * 6
WEIGHT = 2.0
FLOOR = 0.001  # so that every drawn response is replayed, and yet some slip
UNIT = 0.75 / 0.5  # GRPO's advantage for one success in four
STEPS = 3


def settings(protected, weight=WEIGHT):
    return [
        "algorithm.adv_estimator=grpo",
        f"algorithm.protect_files={protected}",
        "algorithm.pre_init_memory_bank=false",
        "algorithm.skip_zero_advantage=true",
        "algorithm.rescue=true",
        f"algorithm.anchor_weight={weight}",
        f"algorithm.anchor_floor={FLOOR}",
        "algorithm.anchor_row_share=0.5",
        "algorithm.protect_row_share=0.5",
        "actor_rollout_ref.actor.ppo_mini_batch_size=2",
        "actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=2",
        "actor_rollout_ref.actor.optim.lr=3e-3",
        f"trainer.total_training_steps={STEPS}",
        SAVE_WEIGHTS,
    ]


def write_protected(folder):
    return write_prompts(folder / "protected.parquet", PROTECTED, "e", "earlier")


def policies_of(run, model_class=AutoModelForCausalLM):
    """The weights before each step's first update."""
    first = model_class.from_pretrained(run.model, dtype="float32")
    return {1: first} | {step + 1: run.policy(step, model_class) for step in run.steps[:-1]}


def assert_anchors_and_skips(
    run,
    policies,
    log_probs=lambda row, model: row.log_probs_under(model),
    updates=1,
    rounding=1e-4,
    weight=WEIGHT,
    epsilon=0,
):
    """Check the first update of each step, of `updates`, and return the rows that were replayed in them.

    The protected prompts, which begin with "e", are sampled once, so their slip is measured from the first weights.
    `epsilon` is that of an actor that computes in 16 bits, where a small fall counts as no slip.
    """
    replayed = []
    seen = Counter()
    for step in run.steps:
        rows = [row for rows in run.update(updates * (step - 1)) for row in rows if any(row.response_mask)]
        real = {(prompt, response) for prompt, response, _ in run.rollouts(step)}
        for row in rows:
            mask = row.response_mask
            now = log_probs(row, policies[step])
            assert any(row.advantages), "a row with no advantage was not skipped"
            assert not any(advantage for advantage, own in zip(row.advantages, mask, strict=True) if not own)
            assert _own(row.old_log_probs, mask) == pytest.approx(_own(now.tolist(), mask), abs=rounding)
            if row.counted:
                assert (row.prompt, row.response) in real and row.counted == sum(mask)
                continue
            replayed.append(row)
            if row.prompt.startswith("e"):
                then = log_probs(row, policies[1])
                slip = (1 - (now - then).exp()).clamp(min=0)
                if epsilon:
                    excused = then - now <= epsilon * (1 + 48 * (1 - then.exp())) + rounding
                    slip[excused & torch.tensor(row.advantages).isclose(torch.tensor(weight * UNIT * FLOOR))] = 0
                expected = (weight * UNIT * (slip + FLOOR)).tolist()
                assert _own(row.advantages, mask) == pytest.approx(_own(expected, mask), abs=weight * UNIT * rounding)
                seen["slipped"] += max(_own(slip.tolist(), mask)) > 0.01
            else:
                seen["trained on"] += 1
        seen["skipped"] += run.metrics[step]["retain/skipped_token_share"] > 0
    assert all(seen[kind] for kind in ("slipped", "trained on", "skipped")), seen
    return replayed


def assert_slip_outlasts_a_change_of_temperature(run):
    """`run` has `settings`, and has not trained. It takes one step at 0.6, and is resumed for one at 1."""
    run.train("actor_rollout_ref.rollout.temperature=0.6", "trainer.total_training_steps=1")
    resumed = run.resumed_at(1, "trainer.total_training_steps=2")
    first, drifted = policies_of(run)[1], run.policy(1)
    protected = [row for row in resumed.actor_rows(2)[0] if row.prompt.startswith("e")]
    slipped = 0
    for row in protected:
        slip = (1 - (row.log_probs_under(drifted, 0.6) - row.log_probs_under(first, 0.6)).exp()).clamp(min=0)
        assert row.advantages == pytest.approx((WEIGHT * UNIT * (slip + FLOOR)).tolist(), abs=1e-3)
        assert row.old_log_probs == pytest.approx(row.log_probs_under(drifted).tolist(), abs=1e-4)
        slipped += int((slip > 0.05).sum())
    assert slipped


def _own(values, mask):
    return [value for value, own in zip(values, mask, strict=True) if own]
