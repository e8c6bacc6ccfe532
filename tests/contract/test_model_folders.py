"""Where `--model_dir` finds the weights in verl's checkpoints."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from retain_grpo import RetainError
from retain_grpo.evaluation.models import locate_model
from retain_grpo.evaluation.rollouts import GenerationSettings, RolloutGenerator


def make(folder, *files):
    for name in files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("{}")
    return folder


def as_verls_merger_reads(arguments, monkeypatch):
    from verl.model_merger.base_model_merger import generate_config_from_args, parse_args

    monkeypatch.setattr(sys, "argv", ["merger", *arguments[arguments.index("merge") :]])
    return generate_config_from_args(parse_args())


@pytest.mark.parametrize("layout", ["actor/model", "actor"])
def test_a_megatron_checkpoints_exported_weights_are_found_from_any_of_its_folders(tmp_path, layout):
    exported = tmp_path / layout / "huggingface"
    make(tmp_path / layout, "huggingface/config.json", "huggingface/model.safetensors", "dist_ckpt/common.pt")
    given = [tmp_path, tmp_path / "actor", tmp_path / layout, exported]
    assert {locate_model(str(folder)).weights for folder in given} == {str(exported)}


@pytest.mark.parametrize("given", ["", "actor", "actor/model", "actor/model/huggingface", "actor/model/dist_ckpt"])
def test_megatron_shards_get_a_command_that_verls_merger_takes(tmp_path, monkeypatch, given):
    make(tmp_path / "actor/model", "huggingface/config.json", "dist_ckpt/common.pt")
    with pytest.raises(RetainError, match="Megatron checkpoint with only sharded weights") as refusal:
        locate_model(str(tmp_path / given), trust_remote_code=True)
    monkeypatch.chdir(tmp_path)
    config = as_verls_merger_reads(shlex.split(str(refusal.value).partition("python")[2]), monkeypatch)
    assert (config.backend, config.trust_remote_code) == ("megatron", True)
    assert Path(config.hf_model_config_path) == tmp_path / "actor/model/huggingface"


def test_a_megatron_lora_run_is_never_taken_for_its_base_model(tmp_path):
    exported = make(tmp_path / "actor/model/huggingface", "config.json", "model.safetensors")
    (tmp_path / "actor/ckpt_contents.json").write_text(json.dumps({"backend": {"peft": True}}))
    with pytest.raises(RetainError, match="no exported adapter"):
        locate_model(str(tmp_path))
    adapter = make(exported / "adapter", "adapter_model.safetensors")
    (adapter / "adapter_config.json").write_text(json.dumps({"lora_alpha": 8, "r": 4}))
    for given in (tmp_path, exported):
        source = locate_model(str(given))
        assert (source.weights, source.adapter) == (str(exported), str(adapter))


@pytest.mark.parametrize("trusted", [False, True])
def test_the_fsdp_merger_trusts_remote_code_only_if_the_user_does(tiny, tmp_path, monkeypatch, trusted):
    tiny.save(tmp_path / "actor/huggingface")
    (tmp_path / "actor/huggingface/model.safetensors").unlink()
    make(tmp_path / "actor", "model_world_size_1_rank_0.pt")
    merges = []

    def merge(command, **_):
        merges.append(as_verls_merger_reads(command, monkeypatch))
        tiny.save(Path(merges[0].target_dir))
        return subprocess.CompletedProcess(command, 0)

    generator = RolloutGenerator(GenerationSettings(str(tmp_path), trust_remote_code=trusted))
    monkeypatch.setattr("retain_grpo.evaluation.models.subprocess.run", merge)
    with generator.running():
        assert [(each.backend, each.trust_remote_code) for each in merges] == [("fsdp", trusted)]
