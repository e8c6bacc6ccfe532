"""What a run's replays amount to, how the count of rescues is carried on, and what a resume says of its settings."""

from types import SimpleNamespace

import numpy as np
import pytest

from retain_grpo.data.keys import identify
from retain_grpo.store import checkpoint, edits
from retain_grpo.training.config.resumed import settings_of
from retain_grpo.training.step.actor_batch import BatchShape
from retain_grpo.training.step.micro_batches import Cut
from retain_grpo.training.step.protocol import RowSummary
from support.launches import GRPO, N, numbered

RESCUE = f"{GRPO} algorithm.prompt_memory=true algorithm.rescue=true"
ROWS = numbered(2)
KEYS = [identify(each).key for each in ROWS]
SOLVED = [1] * 2 * N
FAILED = [0] * 2 * N


def step(run, rewards, advantages=(0,) * 2 * N, log_prob=0.0):
    """One step on both prompts, then a save. Real row i has i + 1 tokens. Returns the metrics."""
    run.observe(ROWS, rewards)
    lengths = np.arange(2 * N) + 1
    of_tokens = np.repeat(np.array(advantages, dtype=float), lengths)
    actor = SimpleNamespace(
        shape=BatchShape(mini_batch=2 * N, update=Cut(ranks=1), scoring=Cut(ranks=1)),
        summary=lambda: RowSummary.of(lengths > 0, lengths + 2, lengths, of_tokens, lengths.cumsum() - lengths),
        score=lambda rows: [np.full(len(row.response_mask), log_prob) for row in rows],
    )
    run.run.plan(run.observed, actor)
    run.run.save(run.step, lambda: None)
    return run.run.reporter.metrics()


def rescues(run, steps):
    return [step(run, rewards)["retain/rescued_groups"] for rewards in steps]


def test_the_count_goes_on_after_a_resume_an_edit_and_in_a_new_stage(launch, tmp_path):
    twice = f"{RESCUE} algorithm.rescue_max_uses=2"
    second_fails = [1] * N + [0] * N
    rest = [FAILED, FAILED, FAILED, SOLVED, FAILED]
    assert rescues(launch(ROWS, overrides=twice).begin(), [SOLVED, second_fails, *rest]) == [0, 1, 2, 1, 0, 0, 2]
    assert rescues(launch(ROWS, overrides=twice, resume=2).begin(2), rest) == [2, 1, 0, 0, 2]

    folder = tmp_path / "run" / "global_step_2"
    stage = launch(ROWS, overrides=f"{twice} algorithm.memory_bank_init_path={folder}", name="stage")
    assert rescues(stage.begin(), rest[:3]) == [2, 1, 0]

    opened = checkpoint.read(folder)
    opened.kept.remove(KEYS[0])
    edits.commit(opened, {KEYS[0]})
    assert rescues(launch(ROWS, overrides=twice, resume=2).begin(2), rest[:2]) == [1, 0]


def test_a_limit_with_no_rescue_is_named(launch, caplog):
    launch(ROWS, overrides="algorithm.rescue_max_uses=2")
    assert "algorithm.rescue_max_uses is ignored" in caplog.text


def test_replay_advantage_share_is_over_tokens(launch):
    run = launch(ROWS, overrides=f"{RESCUE} algorithm.norm_adv_by_std_in_grpo=false").begin()
    assert step(run, SOLVED)["retain/replay_advantage_share"] == 0
    values = step(run, [1, 0, 0, 0] + [0] * N, advantages=[0.75, -0.25, -0.25, -0.25] + [0] * N)
    real = 1 * 0.75 + (2 + 3 + 4) * 0.25
    replayed = 2 * 0.75  # a rescue of two tokens, at one unit
    assert values["retain/replay_advantage_share"] == pytest.approx(replayed / (replayed + real))


FSDP_DTYPE = "+actor_rollout_ref.actor.fsdp_config.mixed_precision.param_dtype"


@pytest.mark.parametrize(
    ("engine", "counted"),
    [
        ("", [False, False, True]),
        (f"{FSDP_DTYPE}=fp16", [False, True, True]),
        (f"{FSDP_DTYPE}=fp32", [True, True, True]),
        ("model_engine=megatron", [False, False, True]),
        ("model_engine=megatron actor_rollout_ref.actor.megatron.dtype=float16", [False, True, True]),
    ],
)
def test_anchors_and_the_metric_allow_for_the_type_that_the_actor_computes_in(launch, engine, counted):
    run = launch(ROWS, overrides=f"{GRPO} algorithm.anchor_weight=1 {engine}").begin()
    step(run, SOLVED, log_prob=-1.0)
    for fall, counts in zip((0.01, 0.1, 0.5), counted, strict=True):
        values = step(run, FAILED, log_prob=-1.0 - fall)
        assert values["retain/slip"] == (pytest.approx(1 - np.exp(-fall)) if counts else 0)
        assert values["retain/anchored_responses"] == 2 * counts


def differences(caplog):
    """What each line about settings lists."""
    lines = [record.message for record in caplog.records if "The settings differ" in record.message]
    return [line.partition(": ")[2].removesuffix(".").split("; ") for line in lines]


def test_a_resume_names_the_settings_that_differ(launch, caplog):
    step(launch(ROWS, overrides=f"{RESCUE} algorithm.reward_range=[0,1]").begin(), SOLVED)
    launch(ROWS, overrides=f"{RESCUE} algorithm.reward_range=[0,${{algorithm.gamma}}]", resume=1)
    assert differences(caplog) == []
    changed = "algorithm.reward_range=[0,1] algorithm.rescue_max_uses=null algorithm.adv_estimator=rloo"
    launch(ROWS, overrides=f"{RESCUE} {changed}", resume=1)
    assert differences(caplog) == [
        ["algorithm.adv_estimator was grpo and is now rloo", "algorithm.rescue_max_uses was 1 and is now null"]
    ]


def test_a_checkpoint_that_holds_a_removed_key_resumes_and_names_it(launch, caplog, monkeypatch):
    with monkeypatch.context() as patch:
        of_release_0_3 = {"rehearsal_weight": 0.3, "review_failures": 0, "protect_review_share": 0.0}
        patch.setattr("retain_grpo.training.run.settings_of", lambda config: settings_of(config) | of_release_0_3)
        step(launch(ROWS, overrides=RESCUE).begin(), SOLVED)
    assert rescues(launch(ROWS, overrides=RESCUE, resume=1).begin(1), [FAILED]) == [2]
    assert differences(caplog) == [["algorithm.rehearsal_weight was 0.3 and has been removed"]]
