"""`doctor` on whole training commands. The recipes are the kinds that stand among verl's own examples."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from retain_grpo import PromptMemoryBank, ema_advantages
from retain_grpo.doctor.commands import Command
from retain_grpo.doctor.preview import preview
from support.scripted import write_prompts

MAIN_PPO = ["python3", "-m", "verl.trainer.main_ppo"]
ACTOR = "actor_rollout_ref.actor"
GROUPS = "actor_rollout_ref.rollout.n=8"
GRPO = f"algorithm.adv_estimator=grpo {GROUPS}"
LOSS = f"{ACTOR}.policy_loss.loss_mode"
CORRECTION = "algorithm.rollout_correction"
MTP = "actor_rollout_ref.model.mtp"

# Each with what keeps skipping off under +preset=anchor, if anything does.
ACCEPTED = [
    (f"{GRPO} {ACTOR}.use_kl_loss=true data.image_key=images {ACTOR}.strategy=fsdp2", None),
    (f"--config-path=config --config-name=ppo_megatron_trainer.yaml {GRPO} reward.reward_manager.name=dapo", None),
    (f"--config-path=./config --config-name=ppo_trainer model_engine=veomni {GRPO} {LOSS}=gspo", None),
    (f"model_engine=megatron {GRPO} {MTP}.enable=true {MTP}.enable_train=true", "mtp.enable_train"),
    (f"model_engine=megatron {GRPO} {LOSS}=dppo_tv {ACTOR}.loss_agg_mode=seq-mean-token-sum-norm", "loss_scale_factor"),
    (f"{GRPO} {LOSS}=sapo reward.reward_model.enable=true", None),
    (f"{GRPO} {LOSS}=cispo {ACTOR}.entropy_coeff=0.001", None),
    (f"{GRPO} {LOSS}=geo_mean {ACTOR}.use_dynamic_bsz=true", "geo_mean"),
    (f"{GRPO} {CORRECTION}.rollout_is=sequence {CORRECTION}.rollout_rs=token_k1", None),
    (f"{GRPO} {ACTOR}.use_prefix_grouper=true", None),
    (f"{GROUPS} algorithm.adv_estimator=gpg {LOSS}=gpg", None),
    (f"{GROUPS} algorithm.adv_estimator=gdpo +algorithm.gdpo_reward_keys=[a,b] reward.reward_manager.name=gdpo", None),
    (f"{GROUPS} algorithm.adv_estimator=optimal_token_baseline", None),
    (f"{GROUPS} algorithm.adv_estimator=reinforce_plus_plus algorithm.use_kl_in_reward=true", "use_kl_in_reward"),
    (f"{GROUPS} algorithm.adv_estimator=remax algorithm.use_kl_in_reward=true", "use_kl_in_reward"),
    (f"{GROUPS} algorithm.adv_estimator=rloo algorithm.use_kl_in_reward=true", "use_kl_in_reward"),
]
ONLY_WATCHED = [
    ("algorithm.adv_estimator=gae", "rollout.n must be at least 2"),
    ("algorithm.adv_estimator=grpo distillation.enabled=true data.image_key=images", "rollout.n must be at least 2"),
    (f"algorithm.adv_estimator=rloo {CORRECTION}.bypass_mode=true", "rollout.n must be at least 2"),
    (f"model_engine=veomni {GRPO} {ACTOR}.veomni.router_replay.mode=R2", "veomni.router_replay.mode needs data"),
    (f"model_engine=megatron {GRPO} actor_rollout_ref.rollout.enable_rollout_routing_replay=true", "replay needs data"),
]


@pytest.fixture
def look(tiny_model):
    def looked(recipe):
        return preview(Command({}, [*recipe.split(), f"actor_rollout_ref.model.path={tiny_model}"]))

    return looked


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "against_skipping"), ACCEPTED)
def test_recipes_with_groups_can_be_watched_and_anchored(look, recipe, against_skipping):
    watched = look(f"{recipe} +preset=watch")
    anchored = look(f"{recipe} +preset=anchor")
    features = watched.sections["command"]
    assert (watched.errors, features["memory"], features["anchors"]) == (
        [],
        "on",
        "off",
    )
    assert (anchored.errors, anchored.sections["command"]["anchors"]) == ([], "on")
    skipping = anchored.sections["command"]["skipping"]
    assert skipping == "on" if against_skipping is None else skipping.startswith("off") and against_skipping in skipping


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "reason"), ONLY_WATCHED)
def test_the_others_can_be_watched_and_are_told_why_not_anchored(look, recipe, reason):
    assert look(f"{recipe} +preset=watch").errors == []
    assert reason in look(f"{recipe} +preset=anchor").errors[0]


def test_a_pasted_command_is_checked_with_its_variables_and_its_data(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    data = write_prompts(tmp_path / "my prompts.parquet", ["4", "4", "4"])
    line = (
        f"VERL_PLATFORM=cpu uv run --frozen python -m verl.trainer.main_ppo \\\n +backend=cpu +preset=retain {GROUPS}"
    )
    status, shown, _ = cli("doctor", "--json", "--", f"{line} 'data.train_files=\"{data}\"' 2>&1 | tee log")
    report = json.loads(shown)
    assert (status, report["command"]["estimator"], report["command"]["skipping"]) == (1, "retain_grpo", "on")
    assert report["errors"] == ["verl cannot score data_source ['scripted']. Set reward.custom_reward_function.path."]
    assert (report["data"]["prompts"], report["data"]["unscorable_sources"]) == (3, ["scripted"])


@pytest.mark.parametrize(
    ("overrides", "status", "said"),
    [
        ("+preset=anchor", 1, "error: actor_rollout_ref.rollout.n must be at least 2"),
        ("algorithm.kl_gama=1", 1, "error: Hydra rejects the command: Could not override 'algorithm.kl_gama'"),
        (f"{GRPO} algorithm.rescue=true", 0, "warning: algorithm.rescue will do nothing"),
        (f"{GRPO} +preset=anchor reward.reward_model.enable=true", 0, "warning: A reward model's score outside"),
        (f"{GRPO} --bogus", 1, "error: Hydra rejects the command"),
        (f"{GRPO} --config-name", 1, "error: Hydra rejects the command: argument --config-name"),
        (f"{GRPO} data.train_batch_size=0", 1, "error: data.train_batch_size must be a whole number of at least 1"),
        (f"{GRPO} data.train_files=absent.parquet", 0, "warning: The data was not checked: absent.parquet"),
    ],
)
def test_what_doctor_says(cli, overrides, status, said):
    found, shown, _ = cli("doctor", "--", *MAIN_PPO, *overrides.split())
    assert found == status and said in shown


def test_a_sound_installation_gets_one_line_and_another_its_versions(cli, monkeypatch):
    assert cli("doctor")[:2] == (0, "The installation is ready to train.\n")
    assert "versions" in json.loads(cli("doctor", "--json")[1])
    monkeypatch.setattr("verl.__version__", "0.9.99")
    answer, warning, *details = cli("doctor")[1].splitlines()
    assert answer.endswith("but see the warnings.") and "0.9.99" in warning
    assert {"versions", "  verl: 0.9.99", "seams"} <= set(details)


def test_a_commands_error_comes_first_and_shows_no_versions(cli):
    answer, error, *details = cli("doctor", "--", *MAIN_PPO, "+preset=anchor")[1].splitlines()
    assert answer == "Training could not start." and error.startswith("error: ")
    assert "command" in details and not {"versions", "seams"} & set(details)


def test_a_missing_flash_attn_is_named_unless_the_command_does_without(look, monkeypatch):
    monkeypatch.setattr("retain_grpo.training.config.pitfalls.find_spec", lambda _name: None)
    assert "flash-attn" in look(GRPO).warnings[0]
    assert look(f"{GRPO} +actor_rollout_ref.model.override_config.attn_implementation=sdpa").warnings == []


@pytest.mark.parametrize(
    "launch",
    [
        'python3 -m verl.trainer.main_ppo \\\n  "${ALGORITHM[@]}" "$@"',
        'PYTHONUNBUFFERED=1 python3 -m verl.trainer.main_ppo "${ALGORITHM[@]}" 2>&1 | cat',
        '"$PWD/bin/python3" -m verl.trainer.main_ppo "${ALGORITHM[@]}"',
        'ray job submit --no-wait --working-dir . -- python3 -m verl.trainer.main_ppo "${ALGORITHM[@]}"',
    ],
    ids=["with its arguments", "without them", "an absolute path", "a Ray job"],
)
def test_the_advice_for_a_script_checks_its_command_and_trains_nothing(cli, tmp_path, monkeypatch, launch):
    monkeypatch.chdir(tmp_path)
    Path("bin").mkdir()
    # The last hands its words to this process, which has verl loaded already.
    programs = {"python3": "touch trained", "ray": "touch trained", "retain-grpo": "printf '%s\\0' \"$@\" > words"}
    for name, body in programs.items():
        Path("bin", name).write_text(f"#!/bin/sh\n{body}\n")
        Path("bin", name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    setup = f"set -eu\nESTIMATOR=maxrl\nALGORITHM=(algorithm.adv_estimator=$ESTIMATOR {GROUPS})\n"
    Path("train.sh").write_text(setup + launch)

    status, _, advice = cli("doctor", "--", "bash", "train.sh")
    assert status == 2 and "does not name verl.trainer.main_ppo" in advice
    (prefix,) = re.findall("`(.*?)`", advice)
    Path("copy.sh").write_text(f"{setup}{prefix} {launch}")
    subprocess.run(["bash", "copy.sh"], check=True)
    status, shown, _ = cli(*Path("words").read_text().split("\0")[:-1])
    assert status == 0 and "estimator: maxrl" in shown
    assert not Path("trained").exists()

    subprocess.run(["bash", "train.sh"], check=True)
    assert Path("trained").exists()


def test_a_bank_can_be_examined_with_no_data(cli, tmp_path):
    bank = PromptMemoryBank()
    ema_advantages(bank, ["a", "b"], [1, 0])
    bank.save(tmp_path / "bank.json")
    status, shown, _ = cli("doctor", "--json", "--bank", tmp_path / "bank.json")
    assert (status, json.loads(shown)["bank"]["prompts"]) == (0, 2)
