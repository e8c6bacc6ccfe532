"""Every variant of the example scripts composes under Hydra and passes verl's own validation."""

import os
import shlex
import subprocess
import sys

import pytest
from verl.trainer.ppo.utils import need_critic, need_reference_policy
from verl.utils.config import validate_config

from retain_grpo.doctor.commands import Command
from retain_grpo.doctor.preview import preview
from retain_grpo.training.config.checks import checked_options
from support.paths import ROOT

PRESETS = sorted(path.stem for path in (ROOT / "src/retain_grpo/training/conf/preset").glob("*.yaml"))


def dry_run(script, *arguments, **variables):
    environment = os.environ | {"DRY_RUN": "1", "PYTHON": sys.executable, **variables}
    output = subprocess.check_output([ROOT / "scripts" / script, *arguments], env=environment, cwd=ROOT, text=True)
    return [shlex.split(line) for line in output.splitlines()]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["grpo", "dr_grpo", "ema_grpo", "retain"])
@pytest.mark.parametrize(
    ("script", "nodes"), [("train_example.sh", 1), ("train_example.sh", 4), ("slurm_example.sh", 2)]
)
def test_training_variants(configure, method, script, nodes):
    (command,) = dry_run(script, "trainer.total_epochs=2", METHOD=method, NNODES=str(nodes), RUN_DIR="/my runs/a,b")
    config = configure(*command[3:])
    validate_config(config, need_reference_policy(config), need_critic(config))
    assert bool(checked_options(config, v1=True).skip.skip_zero_advantage) == (method == "retain")
    assert config.algorithm.adv_estimator == {"dr_grpo": "grpo", "retain": "retain_grpo"}.get(method, method)
    assert (config.trainer.nnodes, config.trainer.total_epochs, config.trainer.default_local_dir) == (
        nodes,
        2,
        "/my runs/a,b",
    )


@pytest.mark.parametrize(
    ("script", "anchors"),
    [("watch_example.sh", ["off"]), ("dapo_anchor_example.sh", ["on"]), ("two_stage_example.sh", [None, "on"])],
)
def test_the_recipes_pass_verls_validation_and_our_checks(script, anchors, tmp_path):
    (tmp_path / "first.parquet").touch()
    commands = dry_run(script, RUN_DIR="/my runs/a,b", FIRST_FILE=str(tmp_path / "first.parquet"))
    runs = [preview(Command({}, words[3:])) for words in commands]
    assert [(run.errors, run.sections["command"].get("anchors")) for run in runs] == [([], each) for each in anchors]
    for run in runs:
        validate_config(run.config, need_reference_policy(run.config), need_critic(run.config))


@pytest.mark.parametrize(("installed", "attention"), [(False, "sdpa"), (True, "flash_attention_2")])
def test_training_asks_for_flash_attention_only_where_it_is_installed(configure, tmp_path, installed, attention):
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nexec {sys.executable} -S "$@"\n')  # it sees PYTHONPATH and no other package
    python.chmod(0o755)
    if installed:
        (tmp_path / "flash_attn.py").touch()
    (command,) = dry_run("train_example.sh", PYTHON=str(python), PYTHONPATH=str(tmp_path))
    model = configure(*command[3:]).actor_rollout_ref.model
    assert (model.override_config.attn_implementation, model.use_remove_padding) == (attention, installed)


@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_is_a_method_and_an_argument_that_names_one_gets_nothing_else(configure, preset):
    (command,) = dry_run("train_example.sh", METHOD=preset)
    assert [sorted(each) for each in dry_run("train_example.sh", f"+preset={preset}")] == [sorted(command)]
    algorithm = configure(*command[3:]).algorithm
    asked = configure(f"+preset={preset}").algorithm
    asked.adv_estimator = asked.adv_estimator.replace("gae", "grpo")
    assert algorithm == asked


@pytest.mark.parametrize(("method", "said"), [("anchors", " ".join(PRESETS)), ("retain", "are two presets")])
def test_an_unknown_method_or_a_second_preset_is_refused(capfd, method, said):
    with pytest.raises(subprocess.CalledProcessError):
        dry_run("train_example.sh", "+preset=anchor", METHOD=method)
    assert said in capfd.readouterr().err


@pytest.mark.parametrize("script", sorted((ROOT / "scripts").glob("*_example.sh")), ids=lambda path: path.name)
def test_help_shows_the_usage_and_starts_nothing(script):
    shown = subprocess.check_output([script, "--help"], env=os.environ | {"DRY_RUN": "1"}, text=True)
    assert f"scripts/{script.name}" in shown and "--help" not in shown and "SBATCH" not in shown


def test_the_methods_are_alike_in_everything_else():
    commands = [
        set(*dry_run("train_example.sh", METHOD=method, RUN_DIR="/r")) for method in ("grpo", "ema_grpo", "retain")
    ]
    different = {word.partition("=")[0] for word in set.union(*commands) - set.intersection(*commands)}
    assert different == {
        "+preset",
        "algorithm.adv_estimator",
        "algorithm.pre_init_memory_bank",
        "trainer.experiment_name",
    }


def test_evaluation_hands_the_run_to_eval_and_keeps_its_results_where_they_were():
    (command,) = dry_run("eval_example.sh", "--k", "4", RUN_DIR="my run", BASE_MODEL="base")
    flags = dict(zip(command[2::2], command[3::2], strict=True))
    wanted = {"--model_dir": "my run", "--output": "my run/evaluations", "--base_model": "base", "--seed": "0"}
    assert command[:2] == ["retain-grpo", "eval"] and flags.items() >= wanted.items()
    assert command[-2:] == ["--k", "4"]


@pytest.mark.parametrize(("cuda", "seen"), [("0,1", "unset"), ("", "0,1")], ids=["both variables", "AMD's alone"])
def test_slurm_leaves_ray_one_list_of_gpus_and_asks_for_all_memory(tmp_path, cuda, seen):
    records = 'echo "${0##*/} ${ROCR_VISIBLE_DEVICES:-unset}"'
    stand_ins = {
        "srun": 'while [[ $1 == --* ]]; do shift; done; ROCR_VISIBLE_DEVICES=0,1 exec "$@"',
        "ray": records,
        "train_example.sh": records,
        "python": "true",
    }
    for name, body in stand_ins.items():
        (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    variables = {"PATH": f"{tmp_path}:{os.defpath}", "SCRIPTS": str(tmp_path)}
    variables |= {"CUDA_VISIBLE_DEVICES": cuda, "ROCR_VISIBLE_DEVICES": "0,1"}
    script = ROOT / "scripts" / "slurm_example.sh"
    said = subprocess.check_output([script], env=variables, text=True, timeout=60)
    assert sorted(said.splitlines()) == [f"ray {seen}", f"ray {seen}", f"train_example.sh {seen}"]
    assert "#SBATCH --mem=0" in script.read_text().splitlines()
