"""`doctor`'s forecast and its table of options, against the manual's arithmetic, worked out by hand."""

import json

import pytest

from support.launches import N
from support.reports import write_dump, write_dumps
from support.scripted import row, write_rows

ACTOR = "actor_rollout_ref.actor"
ROLLOUTS = "actor_rollout_ref.rollout.n"
SKIPPING = "algorithm.skip_zero_advantage=auto"
FILTER = "algorithm.filter_groups.enable=true algorithm.filter_groups.metric=acc"
# Each prompt's successes, in eight visits.
STEADY = {f"q{number}": [4 if number % 2 else 2] * 8 for number in range(20)}
FALLING = STEADY | {f"lost{number}": [4] * 4 + [0] * 4 for number in range(4)}


@pytest.fixture
def command(tiny_model, tmp_path, monkeypatch):
    """3 epochs of GRPO on 1,280 prompts, in batches of 64 groups of 4."""
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    data = write_rows(tmp_path / "data.parquet", [row(f"q{number:04}", index=number) for number in range(1280)])
    return (
        f"python -m verl.trainer.main_ppo algorithm.adv_estimator=grpo {ROLLOUTS}={N} "
        f"actor_rollout_ref.model.path={tiny_model} data.train_files={data} data.train_batch_size=64 "
        f"reward.custom_reward_function.path=pkg://support.scripted trainer.default_local_dir={tmp_path}/new "
        f"trainer.total_epochs=3 data.max_prompt_length=100 data.max_response_length=900 "
        f"{ACTOR}.ppo_mini_batch_size=32 +actor_rollout_ref.model.override_config.attn_implementation=sdpa"
    )


@pytest.fixture
def doctor(cli, command):
    def report(overrides, *flags):
        status, shown, _ = cli("doctor", "--json", *flags, "--", *command.split(), *overrides.split())
        assert status == 0, shown
        return json.loads(shown)

    return report


@pytest.fixture
def dumps(tmp_path):
    """One visit a prompt. Half are always right in 100 characters, and half are mixed in 300: a quarter is idle."""
    rows = []
    for prompt in range(40):
        for sample in range(N):
            text, score = ("a" * 100, 1) if prompt % 2 else ("b" * 300, sample % 2)
            rows.append({"input": f"q{prompt}", "output": text, "gts": "4", "score": score, "step": 1})
    write_dump(tmp_path / "rollouts", 1, rows)
    return tmp_path / "rollouts"


@pytest.fixture
def old(tmp_path):
    return write_rows(tmp_path / "old.parquet", [row(f"old{number}", source="old") for number in range(640)])


def test_the_forecast_from_the_command_alone(doctor, old):
    report = doctor(f"algorithm.protect_files={old} algorithm.rescue=true algorithm.pre_init_memory_bank=true")
    assert report["forecast"] == {
        "steps": 60,
        "visits_a_prompt": 3,
        "pre_init_share_of_rollouts": 0.333,  # 1,920 groups, and then 3,840
        "rows_a_step": 256,
        "replayed_rows_a_step": 64 + 16,
        "kept_mb": round(1920 * (4 * 1000 + 4 * 900 + 400) / 2**20, 3),
    }
    assert "options" not in report


def test_the_forecast_keeps_to_the_commands_limits(doctor):
    limits = "trainer.total_training_steps=10 algorithm.kept_responses_max_mb=2"
    found = doctor(f"+preset=anchor {limits}")["forecast"]
    assert (found["steps"], found["visits_a_prompt"], found["kept_mb"]) == (10, 0.5, 2)
    assert "kept_mb" not in doctor("+preset=watch")["forecast"]


def test_responses_that_an_earlier_stage_kept_get_the_protected_rows(doctor, launch, tmp_path):
    rows = [row(f"old{number}", "4", index=number) for number in range(2)]
    launch(rows, overrides="+preset=anchor", batch=2).begin().train(1)
    carried = f"+preset=anchor algorithm.memory_bank_init_path={tmp_path}/run/global_step_1"
    assert doctor("+preset=anchor")["forecast"]["replayed_rows_a_step"] == 64 + 16
    assert doctor(carried)["forecast"]["replayed_rows_a_step"] == 64 + 16 + 16


def test_transcripts_are_replayed_and_never_sampled(doctor, tmp_path):
    messages = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]
    (tmp_path / "chats.jsonl").write_text(100 * (json.dumps({"messages": messages}) + "\n"))
    found = doctor(f"algorithm.protect_transcripts={tmp_path}/chats.jsonl")["forecast"]
    assert (found["pre_init_share_of_rollouts"], found["replayed_rows_a_step"]) == (0, 16)


def test_the_share_of_idle_rows_that_stays_is_shown(doctor):
    assert doctor(f"{SKIPPING} {ACTOR}.use_kl_loss=true")["command"]["idle rows kept"] == "0.25"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "actor", "stock_actor", "is_bound"),
    [
        (SKIPPING, 0.54 * 0.75, 0.54, False),
        (f"{SKIPPING} trainer.use_v1=false", 0.17 + 0.37 * 0.75, 0.54, False),
        (f"{SKIPPING} {ACTOR}.use_kl_loss=true", 0.71 * (1 - 0.25 * 0.75), 0.71, False),
        # A rescue for each group and a sixteenth of anchors, and each group's success is scored.
        ("+preset=anchor", 0.54 * (0.75 + 1 / 4 + 1 / 16) + 0.17 / 4, 0.54, True),
        # The record does not show which rows these would leave idle.
        (f"{SKIPPING} {ROLLOUTS}=16", 0.54, 0.54, True),
        (f"{SKIPPING} algorithm.adv_estimator=ema_grpo", 0.54, 0.54, True),
        (f"{SKIPPING} algorithm.review_max_interval=8", 0.54, 0.54, True),
    ],
)
def test_a_steps_cost_from_an_earlier_runs_dumps(doctor, dumps, overrides, actor, stock_actor, is_bound):
    report = doctor(overrides, "--run", dumps)
    found = report["forecast"]
    assert found["actor_cost_against_stock"] == pytest.approx(actor / stock_actor, abs=1e-3)
    assert found["step_cost_against_stock"] == pytest.approx((0.46 + actor) / (0.46 + stock_actor), abs=1e-3)
    assert report["options"]["rows"]["as given"]["is_upper_bound"] == is_bound


def test_a_stock_command_is_told_to_take_pairs_and_a_single_visit_gets_no_replay(doctor, dumps):
    options = doctor("trainer.total_epochs=1", "--run", dumps)["options"]
    assert options["take"] == ["retain_grpo"] and "at equal cost" in options["advice"][0]
    # The run's mean is 3/4, and a prediction is (the others' successes + 3/8) / 3.5. In a mixed group, |A| is then
    # above 1 for a right rollout and 1 for a wrong one. In the others it is (1 - p) / p = 1/27.
    trained = (1 + 1 / 27) / 2
    costs = {name: each["step_cost_against_stock"] for name, each in options["rows"].items()}
    assert costs == pytest.approx({"as given": 1, "retain_grpo": 0.46 + 0.54 * trained, "skipping": 0.865}, abs=1e-3)

    pairs = doctor(f"trainer.total_epochs=1 {options['rows']['retain_grpo']['flags']}", "--run", dumps)
    assert (pairs["forecast"]["steps"], pairs["forecast"]["rows_a_step"]) == (20, 256)
    assert (list(pairs["options"]["rows"]), pairs["options"]["take"]) == (["as given"], [])


def test_a_table_serves_as_the_earlier_run(doctor, dumps, tmp_path):
    rows = [json.loads(line) for line in (dumps / "1.jsonl").read_text().splitlines()]
    table = write_rows(tmp_path / "log.parquet", [each | {"exact": each["score"], "score": None} for each in rows])
    report = doctor(SKIPPING, "--run", table, "--prompt_column", "input", "--success_key", "exact")
    assert report["forecast"]["actor_cost_against_stock"] == pytest.approx(0.75)
    assert any("do nothing there" in note for note in doctor(SKIPPING, "--run", dumps, "--step_column", "it")["notes"])


def test_grpo_in_pairs_is_offered_the_estimator_alone(doctor, dumps):
    rows = doctor(f"{ROLLOUTS}=2", "--run", dumps)["options"]["rows"]
    assert rows["retain_grpo"]["flags"] == "algorithm.adv_estimator=retain_grpo"


def test_under_filter_groups_neither_skipping_nor_retain_grpo_is_offered(doctor, dumps):
    report = doctor(f"{FILTER} +preset=watch", "--run", dumps)
    assert list(report["options"]["rows"]) == ["as given"]
    assert "Under filter_groups, skipping saves nothing" in report["options"]["advice"][-1]
    assert any("there will be more visits" in note for note in report["notes"])
    assert doctor(f"{FILTER} {SKIPPING}", "--run", dumps)["forecast"]["step_cost_against_stock"] == 1


def test_no_replay_is_offered_for_the_falls_of_single_prompts(doctor, tmp_path):
    write_dumps(tmp_path / "earlier", FALLING)
    options = doctor(f"{FILTER} +preset=watch", "--run", tmp_path / "earlier")["options"]
    assert (list(options["rows"]), options["take"]) == (["as given"], [])


def test_a_fall_in_validation_is_offered_protection_unless_the_command_has_it(doctor, dumps, old, tmp_path):
    write_dumps(tmp_path / "validation", {f"sum{number}": [4, number % 2] for number in range(20)}, validation=True)
    options = doctor("", "--run", tmp_path)["options"]
    assert options["take"] == ["protection", "retain_grpo"]
    cost = 1 + (0.54 * 16 + 0.17 * (128 - 16)) / 256  # 128 are scored, and 16 of them trained on
    assert options["rows"]["protection"]["step_cost_against_stock"] == pytest.approx(cost, abs=1e-3)
    assert doctor(f"algorithm.protect_files={old}", "--run", tmp_path)["options"]["take"] == ["retain_grpo"]


def test_an_option_that_a_launch_would_refuse_is_not_offered(doctor, tmp_path):
    write_dumps(tmp_path / "earlier" / "rollouts", STEADY)
    fallen = {f"sum{number}": [4, number % 2] for number in range(20)}
    write_dumps(tmp_path / "earlier" / "validation", fallen, validation=True)
    routes = "actor_rollout_ref.rollout.enable_rollout_routing_replay=true"
    options = doctor(routes, "--run", tmp_path / "earlier")["options"]
    assert list(options["rows"]) == ["as given", "retain_grpo"]  # and skipping would stay off
    assert "leaves out protection, which a launch would refuse: actor_rollout_ref" in options["advice"][-1]


def test_the_advice_and_one_table_follow_the_answer(cli, command, dumps):
    shown = cli("doctor", "--run", dumps, "--", f"{command} +preset=anchor")[1]
    answer, advice, table, details = shown.split("\n\n")
    assert answer == "Nothing was found that would stop this launch." and advice.startswith("Take retain_grpo: ")
    assert "| as given " in table and "| at most 1.08 " in table and f"{ROLLOUTS}=2" in table
    assert f"{ROLLOUTS}=2" not in details and "replayed_rows_a_step: at most 80" in details


def test_a_run_that_cannot_be_used_is_named(doctor, command, dumps, cli, tmp_path):
    (dumps / "1.jsonl").write_text("{}\n")
    assert "--run was not used. " in doctor("", "--run", dumps)["warnings"][0]
    status, shown, _ = cli("doctor", "--run", dumps, "--", f"{command} algorithm.kl_gama=1")
    assert status == 1 and "--run was not used, since the command has errors" in shown
    assert "Give that after `--`" in cli("doctor", "--run", dumps)[2]
    assert "is not a folder" in cli("doctor", "--run", tmp_path / "absent", "--", "python -m verl.trainer.main_ppo")[2]
