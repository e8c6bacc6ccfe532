"""What a `MemoryRun` does with the state that it finds: another reward, a feature off, a bound, a second writer."""

import asyncio
import shutil

import pandas as pd
import pytest
from verl.experimental.agent_loop.agent_loop import AgentLoopOutput
from verl.trainer.ppo import reward as verl_reward

from retain_grpo import RetainError
from retain_grpo.core.kept import KeptResponse
from retain_grpo.data.keys import identify
from retain_grpo.training.launch.reward_manager import _as_rollout
from support.checkpoints import stored
from support.launches import ANCHORS, END, GRPO, OLD, REPLAY, N
from support.locks import held_elsewhere
from support.paths import RELEASED_RUN
from support.rewards import write_reward
from support.scripted import row, write_rows

ROWS = [row(f"q{number}", "4", index=number) for number in range(4)]
KEYS = [identify(each).key for each in ROWS]
FOOLED = "1.0"
CORRECTED = "float(solution_str == ground_truth)"
FAILS_ON_TWO = "float(solution_str) / 4"
JUDGED = "reward.reward_model.enable=true"
OR_DROP = "algorithm.on_reward_change=rescore_or_drop"
OR_KEEP = "algorithm.on_reward_change=rescore_or_keep"


@pytest.fixture
def under(launch, tmp_path):
    """Launches with the reward function that returns `expression`."""

    def make(expression, overrides="", rows=ROWS, resume=1, **details):
        reward = f"reward.custom_reward_function.path={write_reward(tmp_path, expression)}"
        settings = f"{GRPO} {REPLAY} {reward} {overrides}"
        return launch(rows, overrides=settings, resume=resume, custom_reward=False, **details)

    return make


@pytest.fixture
def fooled(under, tiny):
    """Step 1 of a run that kept the right answer to two prompts, and nonsense for the other two."""
    run = under(FOOLED, resume=None).begin()
    for rows, text in ((ROWS[:2], "4"), (ROWS[2:], "hack")):
        run.observe(rows, [1] * 2 * N, response=[*tiny.tokenizer.encode(text, add_special_tokens=False), END])
    run.run.save(1, lambda: None)
    return run


def kept_by(run):
    return list(run.run.memory.kept)


def test_a_corrected_reward_scores_them_again_once(fooled, under, caplog):
    assert kept_by(under(FOOLED)) == KEYS and "has changed" not in caplog.text
    run = under(f"{{'score': 0.5, 'acc': {CORRECTED}}}").begin(1)
    assert [(key, run.run.memory.kept[key].reward) for key in kept_by(run)] == [(KEYS[0], 0.5), (KEYS[1], 0.5)]
    assert "4 kept responses were scored otherwise (reward_function was 'reward.py:compute_score" in caplog.text
    assert "2 still succeed; 2 dropped, since they no longer succeed" in caplog.text
    assert "The bank was measured with a different reward_function" in caplog.text
    run.run.save(2, lambda: None)
    caplog.clear()
    assert kept_by(under(f"{{'score': 0.5, 'acc': {CORRECTED}}}", resume=2)) == KEYS[:2]
    assert "scored otherwise" not in caplog.text


@pytest.mark.parametrize(
    ("expression", "overrides", "left", "said"),
    [
        (CORRECTED, "algorithm.on_reward_change=keep", 4, "4 taken on trust"),
        (CORRECTED, "algorithm.on_reward_change=drop", 0, "is drop: 4 dropped"),
        (FOOLED, "algorithm.success_threshold=1.5", 0, "success_threshold was None and is now 1.5"),
        (FOOLED, "algorithm.reward_range=[0,2]", 0, "The bank's means and the review schedule"),
        (FOOLED, "+reward.custom_reward_function.reward_kwargs.strict=true", 4, "arguments"),
        (f"{CORRECTED} if arguments['strict'] else 1", "+reward.custom_reward_function.reward_kwargs.strict=1", 2, ""),
        (FAILS_ON_TWO, OR_DROP, 2, "2 dropped, since scoring them failed, such as with ValueError"),
        (FAILS_ON_TWO, OR_KEEP, 4, "2 still succeed; 2 taken on trust, since scoring them failed"),
        (CORRECTED, f"{JUDGED} {OR_DROP}", 0, "4 dropped, since their reward needs a reward model"),
    ],
)
def test_each_kind_of_change(fooled, under, caplog, expression, overrides, left, said):
    assert kept_by(under(expression, overrides)) == KEYS[:left]
    assert said in caplog.text


@pytest.mark.parametrize(
    ("expression", "overrides", "rows", "said"),
    [
        (FAILS_ON_TWO, "", ROWS, "2 cannot be scored again, since scoring them failed"),
        (CORRECTED, JUDGED, ROWS, "4 cannot be scored again, since their reward needs a reward model"),
        (CORRECTED, "", ROWS[1:], "1 cannot be scored again, since none of this run's files.*algorithm.protect_files"),
    ],
)
def test_responses_that_cannot_be_scored_again_stop_the_run(fooled, under, expression, overrides, rows, said):
    with pytest.raises(RetainError, match=said) as refusal:
        under(expression, overrides, rows)
    assert "rescore_or_keep" in str(refusal.value) and "rescore_or_drop" in str(refusal.value)


def test_a_comment_in_the_reward_file_changes_nothing(fooled, under, caplog):
    assert kept_by(under(f"({FOOLED})  # a note", rows=ROWS[2:])) == KEYS  # two of them could not be scored again
    assert "scored otherwise" not in caplog.text and "The reward has changed" not in caplog.text


def test_responses_of_release_0_2_outlast_a_comment_once_they_have_been_resumed(under, tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("retain_grpo.training.launch.storage.describe_files", lambda *_: {})
        under(FOOLED, resume=None).begin().train(2)
    under(FOOLED, resume=2).begin(2).run.save(3, lambda: None)
    assert sorted(kept_by(under(f"{FOOLED}  # a note", rows=ROWS[2:], resume=3))) == KEYS


def test_rescore_all_applies_a_change_that_the_launch_cannot_see(under, tiny, monkeypatch, caplog):
    asks_a_judge = "float(solution_str in __import__('os').environ['ACCEPTED'].split())"
    run = under(asks_a_judge, resume=None).begin()
    for rows, text in ((ROWS[:2], "4"), (ROWS[2:], "hack")):
        run.observe(rows, [1] * 2 * N, response=[*tiny.tokenizer.encode(text, add_special_tokens=False), END])
    run.run.save(1, lambda: None)
    monkeypatch.setenv("ACCEPTED", "4")
    assert kept_by(under(asks_a_judge)) == KEYS
    assert kept_by(under(asks_a_judge, "algorithm.on_reward_change=rescore_all", rows=ROWS[:3])) == [*KEYS[:2], KEYS[3]]
    assert "1 taken on trust, since none of this run's files" in caplog.text


def test_a_reward_that_fails_on_all_of_them_stops_the_run(fooled, under):
    with pytest.raises(RetainError, match="failed on all of them, such as with ZeroDivisionError"):
        under("1 / 0")


def test_only_another_sources_responses_outlast_a_change_unchecked(fooled, under, caplog):
    assert kept_by(under(CORRECTED, OR_DROP, rows=ROWS[1:3])) == KEYS[1:2]
    assert "2 dropped, since none of this run's files has their prompt" in caplog.text
    stage = under(CORRECTED, rows=OLD).begin(1)
    assert kept_by(stage) == KEYS and "4 left as they are" in caplog.text
    stage.run.save(2, lambda: None)
    assert kept_by(under(CORRECTED, resume=2)) == KEYS[:2]


def test_a_protected_prompt_that_loses_its_response_is_sampled_again(under, tmp_path):
    protect = f"algorithm.protect_files={write_rows(tmp_path / 'old.parquet', OLD)}"
    under(FOOLED, protect, resume=None).begin().train(1)
    assert [each["extra_info"]["index"] for each in under(CORRECTED, protect).begin(1).pre_initialised] == [0, 1]


def test_a_released_checkpoint_knows_its_reward_from_its_bank(under, tmp_path, caplog):
    shutil.copytree(RELEASED_RUN / "checkpoints", tmp_path / "run")
    assert kept_by(under(FOOLED, "algorithm.on_reward_change=drop", resume=3)) == []
    assert "reward_function was 'scripted.py:compute_score" in caplog.text


OFF = "algorithm.rescue=false algorithm.review_max_interval=0"


@pytest.mark.parametrize("bound", [0, 0.0005])
def test_a_run_that_replays_nothing_hands_everything_on_and_vouches_for_nothing(fooled, under, tmp_path, bound):
    under(CORRECTED, f"{OFF} algorithm.kept_responses_max_mb={bound}").begin(1).train(1)
    (_, before, *responses), (_, after, *carried) = (stored(tmp_path / f"run/global_step_{n}") for n in (1, 2))
    assert carried == responses and after.sampler == before.sampler is not None
    assert kept_by(under(CORRECTED, resume=2)) == KEYS[:2]


def test_steps_with_no_memory_in_between_lose_nothing(fooled, under, tmp_path, caplog):
    history = pd.read_parquet(tmp_path / "run" / "prompt_history")
    (tmp_path / "run" / "global_step_5").mkdir()
    run = under(FOOLED, resume=5).begin(5)
    assert (kept_by(run), run.means) == (KEYS, fooled.means)
    assert run.run.memory.scheduler.state_dict() == fooled.run.memory.scheduler.state_dict()
    assert pd.read_parquet(tmp_path / "run" / "prompt_history").equals(history)
    assert f"the memory goes on from {tmp_path}/run/global_step_1" in caplog.text


def test_a_lower_bound_loses_nothing_that_was_kept(launch, tmp_path):
    protect = f"{ANCHORS} algorithm.protect_files={write_rows(tmp_path / 'old.parquet', OLD)}"
    first = launch(ROWS, overrides=protect, batch=4).begin()
    first.train(1)
    run = launch(ROWS, overrides=f"{protect} algorithm.kept_responses_max_mb=0.0005", resume=1).begin(1)
    assert kept_by(run) == kept_by(first) and len(kept_by(run)) == 6


def test_a_second_run_in_one_folder_is_refused_unless_it_only_validates(launch, tmp_path):
    with held_elsewhere("lock_run(path)", tmp_path / "run") as first:
        with pytest.raises(RetainError, match=f"{tmp_path}/run is in use by process {first.pid}"):
            launch(ROWS)
        launch(ROWS, overrides="trainer.val_only=true")
        first.kill()
        first.wait()
        assert len(launch(ROWS).begin().bank) == 4


SCALARS = [
    *(f"np.{name}(1)" for name in ("bool_", "uint8", "int64", "float16", "float32", "longdouble", "array")),
    *(f"torch.tensor(1, dtype=torch.{name})" for name in ("bool", "int64", "bfloat16")),
]


def test_scalars_of_numpy_and_torch_reach_verls_batch_as_numbers(configure, tiny, tmp_path):
    path = write_reward(tmp_path, f"dict.fromkeys(['score', 'acc'], [{', '.join(SCALARS)}][ground_truth])")

    async def outputs(config):
        manager = verl_reward.load_reward_manager(config, tiny.tokenizer)
        rows = [row("q", number, index=0) for number in range(len(SCALARS))]
        return [await manager.run_single(_as_rollout(each, KeptResponse.of([3], [5]))) for each in rows]

    def batch_row(output):
        rollout = AgentLoopOutput(prompt_ids=[3], response_ids=[5], response_mask=[1], metrics={})
        rollout.reward_score = output["reward_score"]
        return rollout.as_dict()

    reward = f"reward.custom_reward_function.path={path}"
    for output in asyncio.run(outputs(configure(reward, "+preset=watch"))):
        assert batch_row(output)["rm_scores"].tolist() == [1]
        assert type(output["reward_extra_info"]["acc"]) in (bool, int, float)
    stock = asyncio.run(outputs(configure(reward)))[SCALARS.index("np.float32(1)")]
    with pytest.raises(TypeError, match="float32"):  # why it is needed, and that other runs are left alone
        batch_row(stock)
