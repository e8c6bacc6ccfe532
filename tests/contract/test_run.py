"""What a `MemoryRun` makes of its data, its rewards and an earlier stage."""

import copy
import logging
import re
import weakref
from collections import Counter
from itertools import islice

import numpy as np
import pandas as pd
import pytest
import torch
from verl.trainer.ppo.core_algos import get_adv_estimator_fn
from verl.utils.reward_score import default_compute_score

from retain_grpo import PromptMemoryBank, RetainError, ema_advantages
from retain_grpo.core.rewards import RewardScale
from retain_grpo.data.keys import identify
from retain_grpo.runs.run import read_runs
from retain_grpo.runs.run_files import RunFiles
from retain_grpo.training.sampler import DegradationAwareSampler
from retain_grpo.training.step.protocol import RowSummary
from support.launches import ANCHORS, END, GRPO, OLD, REPLAY, N, numbered, rollouts_of
from support.scripted import row, write_rows


def bank_file(path, rows, mean, **measured_with):
    bank = PromptMemoryBank(N)
    bank.measured_with = measured_with
    ema_advantages(bank, [identify(each).key for each in rows], [mean] * len(rows))
    bank.save(path)
    return f"algorithm.memory_bank_init_path={path}"


def test_null_extra_info_gives_an_entry_for_each_prompt(launch):
    assert len(launch([row("a"), row("b"), row("c")]).begin().bank) == 3


def test_answers_that_are_common_in_their_source_are_taken_as_guessable(launch, caplog):
    caplog.set_level(logging.INFO)
    truths = {"quiz": "1133", "open": "1234"}  # and so many of each group are right
    rows = [row(f"q{at}", truth, source, index=at) for source in truths for at, truth in enumerate(truths[source])]
    run = launch(rows, overrides="algorithm.rescue=true algorithm.keep_max_luck=0.2").begin()
    # A guess hits one time in three. Four guesses have 2 hits or more in 41% of groups, and 3 or more in 11%.
    assert set(run.run.memory.kept) == {identify(each).key for each in rows[2:]}
    assert "4 of 8 prompts have an answer so common" in caplog.text


def test_colliding_indices_stay_apart(launch):
    assert launch([row("a", "4", index=0)], [row("b", "0", index=0)]).begin().means == [0, 1]


def test_copies_are_one_entry_and_are_sampled_once(launch):
    run = launch([row("a", index="u-a"), row("b", index="u-b")] * 3).begin()
    assert (len(run.bank), len(run.pre_initialised)) == (2, 2)


def test_weights_follow_the_rows_that_survive_filtering(launch):
    rows = [row("a" * 5, "4", index=0), row("b" * 50, "2", index=1), row("c" * 5, "0", index=2)]
    options = "data.filter_overlong_prompts=true data.max_prompt_length=10 algorithm.degradation_gamma=8"
    run = launch(rows, overrides=options, batch=1).begin()
    assert run.run.memory.scheduler.weights.tolist() == [1, 9]
    drawn = Counter(batch["raw_prompt"][0][0]["content"] for batch in islice(run.batches, 300))
    assert drawn == pytest.approx({"aaaaa": 30, "ccccc": 270}, abs=15)


def test_with_eight_workers_the_next_draw_sees_a_changed_weight(launch):
    rows = [row(f"q{number}", "4", index=number) for number in range(200)]
    run = launch(rows, overrides="data.dataloader_num_workers=8 algorithm.degradation_gamma=1e9", batch=1).begin()
    run.train(1)
    run.observe([rows[77]], [0.0])
    assert run.train(1) == [["q77"]]


def test_the_order_depends_on_the_seed_alone(launch):
    def order(seed, other_use):
        run = launch(numbered(12), overrides=f"algorithm.degradation_gamma=2 data.seed={seed}").begin()
        return [(np.random.rand(other_use), torch.rand(other_use), run.train(1))[2] for _ in range(5)]

    assert order(1, 0) == order(1, 3) != order(2, 0)


@pytest.mark.parametrize("option", ["algorithm.degradation_gamma=2", "algorithm.review_max_interval=4"])
@pytest.mark.parametrize(("rows", "step"), [(12, 4), (8, 2)])
def test_resume_repeats_the_remaining_steps_and_drops_later_history(launch, tmp_path, option, rows, step):
    unbroken = launch(numbered(rows), overrides=option, batch=4).begin().train(8)
    history = pd.read_parquet(tmp_path / "run" / "prompt_history")
    assert list(history.columns) == [
        "step",
        "key",
        "successes",
        "count",
        "group_mean",
        "tokens",
        "cut_off",
        "mu",
        "mastered",
        "review_interval",
    ]
    assert len(history) == rows + 8 * 4
    resumed = launch(numbered(rows), overrides=option, batch=4, resume=step).begin(step)
    assert pd.read_parquet(tmp_path / "run" / "prompt_history").step.max() == step
    assert (resumed.pre_initialised, resumed.train(7 - step)) == ([], unbroken[step:7])
    launch(numbered(rows), overrides=option, batch=4, resume=8).begin(8)  # the later checkpoint gets its history back
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "run" / "prompt_history"), history)


@pytest.mark.parametrize("name", ["prompt_memory_bank.json", "retain_state.npz"])
@pytest.mark.parametrize("cut", [True, False], ids=["cut short", "absent"])
def test_a_damaged_checkpoint_is_named(launch, tmp_path, name, cut):
    launch(numbered(4)).begin().train(1)
    path = tmp_path / "run" / "global_step_1" / name
    path.write_bytes(path.read_bytes()[:200]) if cut else path.unlink()
    with pytest.raises(RetainError, match=str(path)):
        launch(numbered(4), resume=1)


def test_the_checkpoints_bank_wins_over_the_init_path(launch, tmp_path):
    rows = [row("a", "3", index=0)]
    launch(rows, batch=1).begin().train(1)
    assert launch(rows, batch=1, resume=1, overrides=bank_file(tmp_path / "b.json", rows, 0.25)).begin(1).means == [
        0.75
    ]


def test_a_starting_bank_reports_coverage_and_differences_and_the_rest_is_sampled(launch, tmp_path, caplog):
    rows = numbered(4)
    run = launch(rows, overrides=bank_file(tmp_path / "b.json", rows[:3], 0.25, n=N, temperature=0.6)).begin()
    assert [each["extra_info"]["index"] for each in run.pre_initialised] == [3]
    assert "covers 3 of 4" in caplog.text and "different temperature: the bank has 0.6, this run 1.0" in caplog.text
    assert caplog.text.count("different") == 1
    run.train(1)
    start = read_runs([RunFiles.find(tmp_path / "run")])[0].recorded
    assert start.bank.query("step == 0").mu.tolist() == [0.25, 0.25, 0.25, 0.75]
    assert start.prompts.visits.query("step == 0")["count"].tolist() == [N]
    with pytest.raises(RetainError, match="holds none of the 4"):
        launch(rows, overrides=bank_file(tmp_path / "b.json", [row("other", index=0)], 0.25))


def test_pre_init_is_not_reused_under_other_settings(launch):
    launch(numbered(4)).begin()
    assert len(launch(numbered(4)).begin().pre_initialised) == 0
    assert len(launch(numbered(4), overrides="actor_rollout_ref.rollout.temperature=0.5").begin().pre_initialised) == 4


def test_math_dapo_is_scored_from_minus_one_to_one(launch):
    rows = [row("a", source="math_dapo", index=0), row("b", source="openai/gsm8k", index=1)]
    run = launch(rows, custom_reward=False, overrides="algorithm.pre_init_memory_bank=false").begin()
    for _ in range(2):
        run.observe(rows, [1, -1, 1, 0])
        assert run.advantages.tolist() == [1, -1, 0.5, -0.5]
    assert run.means == [0.5, 0.5]


@pytest.mark.parametrize(
    "source", ["math", "math_dapo", "math_dapo_reasoning", "aime2025", "openai/gsm8k", "lighteval/MATH"]
)
def test_default_ranges_are_those_of_verls_scorer(source):
    wrong = default_compute_score(source, "no idea", "7")
    assert RewardScale().range_of(source)[0] == (wrong["score"] if isinstance(wrong, dict) else wrong)


def test_a_source_that_verl_cannot_score_stops_the_run_early(launch):
    with pytest.raises(RetainError, match="cannot score data_source"):
        launch(numbered(4), custom_reward=False)


class RecordedActor:
    """An actor whose batch has rows with these advantages and lengths."""

    def __init__(self, advantages, lengths):
        lengths = np.array(lengths)
        flat = np.repeat(advantages, lengths)
        self._summary = RowSummary.of(lengths > 0, lengths + 2, lengths, flat, lengths.cumsum() - lengths)

    def summary(self):
        return self._summary


def test_metrics_and_the_warnings_of_collapse(launch, caplog):
    rows = [row(f"q{number}", "4", index=number) for number in range(4)]
    run = launch(rows).begin()
    caplog.clear()
    run.observe(rows, [1] * 12 + [0] * 4)
    assert run.run.plan(run.observed, RecordedActor(run.advantages, [1] * 12 + [3] * 4)) is None
    values = run.run.reporter.metrics()
    expected = {
        "mastered_share": 0.75,
        "left_mastery": 1,
        "regressed_share": 0.25,
        "mean_alpha": (3 * 0.75 + 0.25) / 4,
        "baseline_lag": -0.25,
        "success_rate": 0.75,
        "zero_advantage_token_share": 0.5,
        "negative_advantage_share": 1,
    }
    assert {name: values[f"retain/{name}"] for name in expected} == expected
    assert not any(part in name for name in values for part in ("sum", "total", "min", "max"))
    run.observe(rows, [1] * 12 + [0] * 4)
    assert run.run.plan(run.observed, RecordedActor(run.advantages, [1] * 12 + [3] * 4)) is None
    assert [record.levelno for record in caplog.records] == [logging.WARNING] * 2
    assert "small effective batch" in caplog.text and "mass is negative" in caplog.text


@pytest.mark.parametrize(
    ("overrides", "info", "warning"),
    [
        ("", None, "nothing has succeeded: the best so far is 0.8.*success_key.*success_threshold"),
        ("algorithm.success_threshold=0.8", None, None),
        ("", "acc", None),
        ("algorithm.success_key=passed algorithm.success_threshold=0.8", "acc", "'passed', but the reward function"),
        ("algorithm.success_threshold=0.8", "acc", "success_threshold is not used"),
        ("algorithm.success_threshold=0.8 data.max_response_length=1", None, "none is kept"),
    ],
)
def test_a_success_rule_that_does_not_fit_is_named_once(launch, caplog, overrides, info, warning):
    rows = numbered(2)
    run = launch(rows, overrides=f"{GRPO} {REPLAY} {overrides}").begin()
    rewards = [0.8, 0.1] * N
    for _ in range(5):
        run.observe(rows, rewards, info=info and [{"score": r, info: r > 0.5} for r in rewards], response=[5])
    run.run.finish(5)
    warnings = [record.message for record in caplog.records if record.levelno == logging.WARNING]
    assert [bool(re.search(warning, message)) for message in warnings] == [True] * (warning is not None)
    assert bool(len(run.run.memory.kept)) == ("succeeded" not in caplog.text)


@pytest.mark.parametrize(
    ("limit", "response", "kept"),
    [
        ("data.max_response_length=3", [5, 5], True),
        ("data.max_response_length=3", [5, 5, END], True),
        ("data.max_response_length=3", [5, 5, 5], False),
        ("actor_rollout_ref.rollout.max_model_len=5", [5, 5, 5], False),
    ],
)
def test_a_response_that_hit_the_length_limit_is_never_kept(launch, limit, response, kept):
    rows = numbered(2)
    run = launch(rows, overrides=f"{GRPO} {REPLAY} {limit}").begin()
    assert run.observe(rows, [1] * 2 * N, response=response)["retain/success_rate"] == 1
    assert len(run.run.memory.kept) == 2 * kept


def test_nothing_holds_verls_batch_once_it_is_observed(launch):
    rows = numbered(2)
    run = launch(rows, overrides=ANCHORS).begin().run
    rollouts = rollouts_of([identify(each).key for each in rows], [1, 0])
    reader_of_the_batch = weakref.ref(rollouts.fetch)
    step = run.observe(1, rollouts, prompts=2)
    del rollouts
    assert (reader_of_the_batch(), step.rollouts, len(run.memory.kept)) == (None, 2, 1)


def test_only_a_watched_run_goes_on_after_a_reward_outside_the_default_range(launch):
    rows = numbered(2)
    assert launch(rows, overrides=f"{GRPO} +preset=watch").begin().observe(rows, [7, -3])["retain/clipped_rewards"] == 2
    with pytest.raises(RetainError, match="Set reward_range"):
        launch(rows, overrides=f"{GRPO} {REPLAY}").begin().observe(rows, [7, -3])


def test_dapos_overlong_penalty_widens_the_default_range_by_just_its_size(launch):
    rows = [row("a", source="math_dapo", index=0), row("b", source="math_dapo", index=1)]
    buffer = "+reward.reward_kwargs.overlong_buffer_cfg={enable:true,len:128,penalty_factor:0.5}"
    settings = f"algorithm.pre_init_memory_bank=false {buffer} +reward.reward_kwargs.max_resp_len=512"
    run = launch(rows, custom_reward=False, overrides=settings).begin()
    run.observe(rows, [-1.5, 1])
    assert run.means == [0, 1]
    with pytest.raises(RetainError, match=r"-1\.6, outside the default range \[-1, 1\]"):
        run.observe(rows, [-1.6, 1])


def test_multimodal_data_can_be_watched(launch):
    rows = [row("<image>what?") | {"images": [{"bytes": bytes([number])}]} for number in range(2)]
    unfiltered = "data.filter_overlong_prompts=false"
    run = launch(rows, overrides=f"{GRPO} {unfiltered} +preset=watch").begin()
    run.observe(rows, [1, 0])
    assert run.means == [0, 1]


def test_a_run_with_the_features_off_hands_their_state_on(launch):
    first = launch(numbered(5), overrides=REPLAY).begin()
    first.train(1)
    launch(numbered(5), resume=1).begin(1).train(1)
    again = launch(numbered(5), overrides=REPLAY, resume=2).begin(2).run.memory
    assert list(again.kept) == list(first.run.memory.kept) != []
    assert again.scheduler.state_dict() == first.run.memory.scheduler.state_dict()


def test_protected_prompts_are_sampled_once_and_the_unsolved_are_named(launch, tmp_path, caplog):
    protect = f"{GRPO} algorithm.protect_files={write_rows(tmp_path / 'old.parquet', OLD)}"
    run = launch(numbered(4), overrides=protect).begin()
    assert [each["data_source"] for each in run.pre_initialised] == ["old"] * 3
    assert list(run.run.memory.kept) == [identify(each).key for each in OLD[:2]]
    assert "1 of 3 protected prompts have no kept response" in caplog.text and "'old2'" in caplog.text
    assert all(text.startswith("q") for batch in run.train(2) for text in batch)
    assert launch(numbered(4), overrides=protect, resume=2).begin(2).pre_initialised == []


@pytest.mark.parametrize("way", ["resume", "init path"])
def test_an_earlier_stage_on_other_data_is_carried_along_and_protected(launch, tmp_path, caplog, way):
    launch(OLD, overrides=REPLAY).begin().train(1)
    if way == "resume":
        run = launch(numbered(4), overrides=ANCHORS, resume=1, name="second").begin(1)
    else:
        start = f"algorithm.memory_bank_init_path={tmp_path}/run/global_step_1"
        run = launch(numbered(4), overrides=f"{ANCHORS} {start}", name="second").begin()
    assert set(run.run.memory.protected) == {identify(each).key for each in OLD[:2]}
    assert run.means == [0, 0.25, 1] and run.pre_initialised == []
    assert "Carrying along 3 prompts that are not in the training data, 2 of them" in caplog.text
    prompts = pd.read_parquet(tmp_path / "second" / "prompt_history" / "_prompts.parquet")
    assert sorted(prompts[prompts.protected].text) == ["old0", "old1"]


def test_an_earlier_stage_with_another_tokenizer_is_refused(launch, tiny, tmp_path):
    launch(OLD, overrides=REPLAY).begin().train(1)
    other = copy.deepcopy(tiny.tokenizer)
    other.add_tokens(["<tool>"])
    start = f"algorithm.memory_bank_init_path={tmp_path}/run/global_step_1"
    with pytest.raises(RetainError, match="another tokenizer"):
        launch(numbered(4), overrides=f"{ANCHORS} {start}", name="second", tokenizer=other)


def test_an_earlier_stage_with_no_memory_or_too_long_responses_is_refused(launch, tmp_path):
    launch(OLD, overrides=REPLAY).begin().train(1)
    start = f"algorithm.memory_bank_init_path={tmp_path}/run/global_step_1"
    narrow = "trainer.use_v1=false data.max_response_length=1"
    with pytest.raises(RetainError, match=r"Raise data\.max_response_length to 2"):
        launch(numbered(4), overrides=f"{ANCHORS} {start} {narrow}", name="second")
    with pytest.raises(RetainError, match=r"algorithm\.protect_files protects its prompts"):
        launch(numbered(4), overrides=f"{ANCHORS} algorithm.memory_bank_init_path={tmp_path}", name="second")


def test_the_sampler_works_on_its_own(launch):
    run, bank = launch(numbered(6), batch=1), PromptMemoryBank(N)
    sampler = DegradationAwareSampler(run.dataset, run.config.data, bank=bank, gamma=1e9)
    ema_advantages(bank, sampler.row_keys, [1, 1, 0, 1, 1, 1])
    sampler.update(batch=None)
    assert list(sampler) == [2] * 6


def test_the_estimator_refuses_to_run_without_a_trainer():
    with pytest.raises(RetainError, match="keeps no bank"):
        get_adv_estimator_fn("ema_grpo")(token_level_rewards=torch.ones(2, 1), response_mask=torch.ones(2, 1))
