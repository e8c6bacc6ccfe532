"""`doctor`'s forecast, against figures worked out by hand and against a run's files."""

import json

import numpy as np
import pytest

from retain_grpo.core.kept import KeptResponse
from retain_grpo.data.keys import identify
from retain_grpo.training.step.rollouts import Rollouts
from support.disk import our_bytes
from support.launches import END, N
from support.reports import write_dump
from support.scripted import row, write_rows

ACTOR = "actor_rollout_ref.actor"
ANCHORS = "algorithm.anchor_weight=1 algorithm.anchor_floor=0.1 algorithm.anchor_row_share=0.125"
KL_LOSS = f"{ACTOR}.use_kl_loss=true algorithm.idle_row_share=0.25"


@pytest.fixture
def doctor(cli, tiny_model, tmp_path, monkeypatch):
    """The report on 3 epochs of GRPO on 1,280 prompts of 5 tokens, in batches of 64."""
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    data = write_rows(tmp_path / "data.parquet", [row(f"q{number:04}", index=number) for number in range(1280)])
    command = (
        f"python -m verl.trainer.main_ppo algorithm.adv_estimator=grpo actor_rollout_ref.rollout.n={N} "
        f"actor_rollout_ref.model.path={tiny_model} data.train_files={data} data.train_batch_size=64 "
        f"reward.custom_reward_function.path=pkg://support.scripted trainer.default_local_dir={tmp_path}/new "
        "trainer.total_epochs=3 data.max_prompt_length=100 data.max_response_length=900"
    )

    def report(overrides, *flags):
        status, shown, _ = cli("doctor", "--json", *flags, "--", *command.split(), *overrides.split())
        assert status == 0, shown
        return json.loads(shown)

    return report


@pytest.fixture
def dumps(tmp_path):
    """A stock run in which half of the prompts are always right in 95 tokens, and half are mixed in 295."""
    rows = []
    for prompt in range(40):
        for sample in range(N):
            text, score = ("a" * 95, 1) if prompt % 2 else ("b" * 295, sample % 2)
            rows.append({"input": f"q{prompt}", "output": text, "gts": "4", "score": score, "step": 1})
    write_dump(tmp_path / "rollouts", 1, rows)
    return tmp_path / "rollouts"


def test_from_the_command_alone(doctor, tmp_path):
    old = write_rows(tmp_path / "old.parquet", [row(f"old{number}", source="old") for number in range(640)])
    protect = f"algorithm.protect_files={old} algorithm.protect_row_share=0.0625"
    found = doctor(f"{protect} algorithm.pre_init_memory_bank=true")["forecast"]
    assert (found["steps"], found["visits_a_prompt"], found["rows_a_step"]) == (60, 3, 256)
    assert found["pre_init_share_of_rollouts"] == pytest.approx(1920 / (1920 + 3840), abs=1e-3)
    assert found["tokens_a_step"] == pytest.approx(256_000, rel=0.02)
    assert found["replayed_rows_a_step"] == pytest.approx(16, rel=0.03)
    assert found["replayed_tokens_a_step"] == pytest.approx(16_000, rel=0.03)
    assert "step_cost_against_stock" not in found and "as long as the command allows" in found["assumptions"][0]


@pytest.mark.parametrize(
    ("overrides", "skipped", "actor"),
    [
        ("", 0.25, 0.75),
        ("trainer.use_v1=false", 0.25, (1 + 3 * 0.75) / 4),
        (f"trainer.use_v1=false {KL_LOSS}", 0.1875, (2 + 3 * 0.8125) / 5),
        # An eighth more rows are scored and trained on, and each group's success is scored.
        (ANCHORS, 0.25, (0.75 + (0.125 + 0.25) + 3 * (0.75 + 0.125)) / 4),
    ],
)
def test_a_steps_cost_from_an_earlier_runs_dumps(doctor, dumps, overrides, skipped, actor):
    found = doctor(f"algorithm.skip_zero_advantage=true {overrides}", "--run", dumps)["forecast"]
    expected = {
        "tokens_a_step": 256 * 200,
        "idle_token_share": 0.25,
        "skipped_token_share": skipped,
        "actor_cost_against_stock": actor,
        "step_cost_against_stock": (1 + actor) / 2,
    }
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=0.02)


def test_prompts_whose_answer_may_be_guessed_are_not_anchored(doctor, tmp_path):
    choices = [row(f"q{number}", "AB"[number % 2], index=number) for number in range(128)]
    short_run = f"{ANCHORS} data.train_files={write_rows(tmp_path / 'choices.parquet', choices)}"
    assert doctor(short_run)["forecast"]["replayed_rows_a_step"] == 32
    assert doctor(f"{short_run} algorithm.keep_max_luck=0.1")["forecast"]["replayed_rows_a_step"] == 0


@pytest.mark.parametrize(("chats", "rows"), [(10, 10), (100, 16)])
def test_transcripts_fill_the_protected_rows_and_are_never_sampled(doctor, tmp_path, chats, rows):
    messages = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]
    (tmp_path / "chats.jsonl").write_text(chats * (json.dumps({"messages": messages}) + "\n"))
    found = doctor(f"algorithm.protect_transcripts={tmp_path}/chats.jsonl")["forecast"]
    assert found["pre_init_share_of_rollouts"] == 0
    assert found["replayed_rows_a_step"] == pytest.approx(rows * 59 / 60, rel=0.005)  # none has slipped at step 1


def test_the_share_of_idle_rows_that_stays_is_shown(doctor):
    assert doctor(f"algorithm.skip_zero_advantage=true {KL_LOSS}")["command"]["idle rows kept"] == "0.25"


def test_dropped_groups_are_visits_too_and_a_long_run_is_scaled_down(doctor, dumps):
    long_run = "trainer.total_epochs=100 trainer.total_training_steps=1000"
    filtered = (
        "algorithm.filter_groups.enable=true algorithm.filter_groups.metric=acc algorithm.skip_zero_advantage=true"
    )
    found = doctor(f"{long_run} {filtered}", "--run", dumps)["forecast"]
    assert (found["steps"], found["idle_token_share"]) == (1000, 0)
    assert found["visits_a_prompt"] == pytest.approx(2 * 1000 * 64 / 1280, rel=0.1)


def test_the_disk_is_within_a_fifth_of_a_runs_files(doctor, launch, dumps, tmp_path):
    rescue = "algorithm.adv_estimator=grpo algorithm.prompt_memory=true algorithm.rescue=true"
    rows = [row(f"q{number:04}", index=number) for number in range(1280)]
    run = launch(rows, overrides=rescue, batch=64).begin()
    rng = np.random.default_rng(0)

    def fetch(rows):
        lengths = [95 if each < 32 * N else 295 for each in rows]
        return [KeptResponse.of([3] * 5, [*rng.integers(3, 100, length - 1), END]) for length in lengths]

    for step in range(1, 61):
        batch = rows[(step - 1) % 20 * 64 :][:64]
        keys = [identify(each).key for each in batch for _ in range(N)]
        rewards = np.array([1.0] * 32 * N + [0.0, 1.0] * 16 * N)
        run.run.observe(step, Rollouts(keys, rewards, [{}] * len(keys), fetch), 64)
        if step % 10 == 0:
            run.run.save(step, lambda: None)
    run.run.finish(60)
    found = doctor(f"{rescue} trainer.save_freq=10", "--run", dumps)["forecast"]
    assert found["disk_mb"] == pytest.approx(our_bytes(tmp_path / "run") / 2**20, rel=0.2)


def test_a_run_that_cannot_be_used_is_named(doctor, dumps, cli, tmp_path):
    unloadable = doctor(f"+preset=watch actor_rollout_ref.model.tokenizer_path={tmp_path}", "--run", dumps)
    assert "The forecast does without --run. The tokenizer of" in " ".join(unloadable["warnings"])
    assert "--run was not used" in " ".join(doctor("", "--run", dumps)["warnings"])
    assert "Give that after `--`" in cli("doctor", "--run", dumps)[2]
    assert "is not a folder" in cli("doctor", "--run", tmp_path / "absent", "--", "python -m verl.trainer.main_ppo")[2]
