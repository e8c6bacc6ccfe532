"""Anchors and protected prompts through main_ppo, against the saved weights."""

import json
from collections import Counter

import pandas as pd
import pytest
import torch

from support import scripted
from support.anchored import UNIT, assert_slip_outlasts_a_change_of_temperature, policies_of, settings, write_protected
from support.runs import SAVE_WEIGHTS, STEADY_ADAM, N, base_overrides
from support.scripted import score, write_prompts, write_rows

TRUTHS = ["8", "6", "4", "4", "4", "2", "2", "0"]
PROTECTED = ["8", "8", "8", "8", "0"]
WEIGHT = 2.0
FLOOR = 0.05


@pytest.fixture(scope="module")
def run(new_run, tmp_path_factory):
    earlier = write_prompts(tmp_path_factory.mktemp("earlier") / "prompts.parquet", PROTECTED, "e", "earlier")
    return new_run(
        TRUTHS,
        "algorithm.adv_estimator=grpo",
        f"algorithm.protect_files={earlier}",
        "algorithm.pre_init_memory_bank=false",
        "algorithm.skip_zero_advantage=auto",
        f"algorithm.anchor_weight={WEIGHT}",
        f"algorithm.anchor_floor={FLOOR}",
        "algorithm.anchor_row_share=0.5",
        "algorithm.protect_row_share=0.5",
        "actor_rollout_ref.actor.ppo_mini_batch_size=2",
        "actor_rollout_ref.actor.optim.lr=3e-3",
        "trainer.total_training_steps=5",
        SAVE_WEIGHTS,
        ending=True,
    ).train()


def is_right(prompt, response):
    return score(prompt, (PROTECTED if prompt[0] == "e" else TRUTHS)[int(prompt[1:3])], response)


def test_each_token_of_an_anchored_row_is_pushed_by_as_much_as_it_has_slipped(run):
    policies = policies_of(run)
    kept_at = {}  # the step of each prompt's latest success. Protected prompts were sampled before step 1.
    slipped = Counter()
    for step in run.steps:
        kept_at |= {prompt: step for prompt, _, reward in run.rollouts(step) if reward}
        real = {(prompt, response) for prompt, response, _ in run.rollouts(step)}
        rows, _ = run.actor_rows(step)
        anchored = [row for row in rows if not row.counted]
        assert all((row.prompt, row.response) in real for row in rows if row.counted)
        assert 0 < len(anchored) == run.metrics[step]["retain/anchored_responses"]
        assert max(Counter(row.prompt[0] for row in anchored).values()) <= 0.5 * 4 * N  # protected, and the run's own

        slips = []
        for row in anchored:
            assert is_right(row.prompt, row.response)
            now = row.log_probs_under(policies[step])
            then = row.log_probs_under(policies[kept_at.get(row.prompt, 1)])
            slip = (1 - (now - then).exp()).clamp(min=0)
            assert row.advantages == pytest.approx((WEIGHT * UNIT * (slip + FLOOR)).tolist(), abs=1e-4)
            assert row.old_log_probs == pytest.approx(now.tolist(), abs=1e-4)
            slips.append(slip.mean().item())
            slipped[row.prompt[0]] += int((slip > 0.05).sum())
        assert run.metrics[step]["retain/slip"] == pytest.approx(sum(slips) / len(slips), abs=1e-5)
    assert slipped["e"] and slipped["p"], slipped


def test_protected_prompts_are_sampled_once_and_counted_by_source(run):
    before_training = run.scored()[: N * len(PROTECTED)]
    assert Counter(prompt for prompt, _ in before_training) == {f"e{index:02}:": N for index in range(5)}
    for step in run.steps:
        assert Counter(prompt[0] for prompt, *_ in run.rollouts(step)) == {"p": 4 * N}
        counts = [run.metrics[step][f"retain/protected/earlier/{name}"] for name in ("prompts", "unsolved")]
        assert counts == [5, 1]
    assert "1 of 5 protected prompts have no kept response" in run.log and "e04:" in run.log


def test_the_log_closes_with_a_summary(run):
    updates = [run.actor_rows(step)[0] for step in run.steps]
    trained = sum(row.tokens for rows in updates for row in rows if row.counted)
    replayed = sum(row.tokens for rows in updates for row in rows if not row.counted)
    tokens = round(sum(run.metrics[step]["perf/total_num_tokens"] for step in run.steps))
    assert f"Steps 1 to 5 had {tokens:,} tokens" in run.log
    assert f"Skipping left {tokens - trained:,} of them" in run.log and f"Replay added {replayed:,} tokens" in run.log
    slips = pd.concat(map(pd.read_parquet, sorted(run.checkpoints.glob("prompt_history/_slip_*"))))
    latest = [slip for key, slip in slips.groupby("key").slip.last().items() if key.startswith("earlier|")]
    assert f"Protected 'earlier': a slip of {sum(latest) / 4:.3f}, on 4 of 5 prompts." in run.log
    assert f"retain-grpo report {run.checkpoints} --rollout_data_dir {run.folder / 'rollouts'}" in run.log


def test_doctors_forecast_holds_for_the_run(run, cli, tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    command = ["VERL_PLATFORM=cpu", "python", "-m", "verl.trainer.main_ppo"]
    command += [*base_overrides(run.model, run.data, tmp_path), *run.overrides]
    forecast = json.loads(cli("doctor", "--json", "--", *command)[1])["forecast"]

    assert [len(run.rollouts(step)) for step in run.steps] == [forecast["rows_a_step"]] * forecast["steps"]
    replayed = [sum(not row.counted for row in run.actor_rows(step)[0]) for step in run.steps]
    assert 0 < max(replayed) <= forecast["replayed_rows_a_step"]
    assert forecast["pre_init_share_of_rollouts"] == pytest.approx(N * len(PROTECTED) / len(run.scored()), abs=1e-3)


@pytest.mark.slow
def test_transcripts_are_pushed_by_their_slip_from_the_start_and_resume_exactly(new_run, tmp_path):
    turns = [
        {"role": role, "content": text}
        for role, text in zip(["user", "assistant"] * 2, ["hi", "ho", "so", "no"], strict=True)
    ]
    pd.DataFrame({"messages": [turns]}).to_parquet(tmp_path / "chat.parquet")
    template = "{% for turn in messages %}{{ turn.content }}<end>{% endfor %}"
    run = new_run(
        TRUTHS,
        "algorithm.adv_estimator=grpo",
        f"algorithm.protect_transcripts={tmp_path}/chat.parquet",
        f"actor_rollout_ref.model.custom_chat_template='{template}'",
        "trainer.total_training_steps=3",
        SAVE_WEIGHTS,
        ending=True,
    ).train()
    policies = policies_of(run)
    anchored = {step: [row for row in run.actor_rows(step)[0] if not row.counted] for step in run.steps}
    (chat,) = anchored[2]
    assert (chat.prompt, chat.response, chat.response_mask) == ("hi", "hosono", [1, 1, 1, 0, 0, 0, 1, 1, 1])
    for step, rows in anchored.items():
        slip = (1 - (chat.log_probs_under(policies[step]) - chat.log_probs_under(policies[1])).exp()).clamp(min=0)
        pushes = 1.6 * UNIT * slip * torch.tensor(chat.response_mask)
        expected = [pytest.approx(pushes.tolist(), abs=1e-4)] if pushes.any() else []
        assert [row.advantages for row in rows] == expected
    torch.testing.assert_close(run.resumed_at(1).weights(3), run.weights(3), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("trainer", ["trainer.use_v1=true", "trainer.use_v1=false"])
def test_slip_outlasts_a_change_of_temperature(new_run, tmp_path, trainer):
    run = new_run(TRUTHS, *settings(write_protected(tmp_path)), trainer, ending=True)
    assert_slip_outlasts_a_change_of_temperature(run)


@pytest.mark.slow
@pytest.mark.parametrize("trainer", ["trainer.use_v1=true", "trainer.use_v1=false"])
def test_micro_batches_that_are_widened_for_replays_end_on_the_same_weights(new_run, tmp_path, trainer):
    """Only a model that takes its rows without padding gets wider ones."""
    few_replays = [
        "algorithm.adv_estimator=grpo",
        f"algorithm.protect_files={write_protected(tmp_path)}",
        f"algorithm.anchor_floor={FLOOR}",
        "algorithm.protect_row_share=0.05",
        "trainer.n_gpus_per_node=2",
        "actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=4",
        "actor_rollout_ref.actor.optim.lr=1e-3",
        "trainer.total_training_steps=2",
        "data.max_prompt_length=64",
        "trainer.balance_batch=false",
    ]
    padded = new_run(TRUTHS, *few_replays, STEADY_ADAM, SAVE_WEIGHTS, trainer, ending=True)
    texts = ["a:", "b:", "c:", "long" * 15]  # so that verl's largest micro-batch leaves room in the others
    write_rows(padded.data, [scripted.row(text, index=0, text=text) for text in texts])
    padded.train()
    packed = padded.sibling("packed").train("actor_rollout_ref.model.use_remove_padding=true")
    assert padded.micro_batch_sizes() == {4} and 5 in packed.micro_batch_sizes()
    for step in (1, 2):
        assert packed.metrics[step]["actor/grad_norm"] == pytest.approx(
            padded.metrics[step]["actor/grad_norm"], rel=1e-4
        )
    torch.testing.assert_close(packed.weights(2), padded.weights(2), rtol=0, atol=1e-6)


def test_it_resumes_exactly(run):
    resumed = run.resumed_at(3)
    resumed.assert_same_as(run)
    assert "Pre-init" not in resumed.log
    torch.testing.assert_close(resumed.weights(5), run.weights(5), rtol=0, atol=0)
