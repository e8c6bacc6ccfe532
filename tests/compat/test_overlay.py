"""For verl 0.7.1 or 0.8.0, first on PYTHONPATH and with the overlay copied in. The Makefile sets that up."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import verl

from retain_grpo import PromptMemoryBank
from retain_grpo.cpu.launch import supervised
from support import anchored
from support.oracle import Oracle
from support.paths import TESTS
from support.runs import STEADY_ADAM, N, Run, pre_initialised
from support.scripted import write_prompts

HAS_LEGACY_WORKERS = verl.__version__ == "0.7.1"
ENGINE_WORKERS = ["trainer.use_legacy_worker_impl=disable"] if HAS_LEGACY_WORKERS else []
IN_PLACE_OF_THE_BACK_END = [
    "actor_rollout_ref.rollout.name=vllm",
    "actor_rollout_ref.rollout.agent.num_workers=1",
    "actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=2",
    "actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=2",
    "actor_rollout_ref.actor.fsdp_config.use_torch_compile=false",
    "+actor_rollout_ref.actor.fsdp_config.mixed_precision.param_dtype=fp32",  # as the stand-in computes
    "actor_rollout_ref.model.use_remove_padding=false",
    "actor_rollout_ref.model.enable_gradient_checkpointing=false",
    "+actor_rollout_ref.model.override_config.attn_implementation=sdpa",
    "data.dataloader_num_workers=0",
]


class StandInLauncher:
    @contextmanager
    def main_ppo(self, overrides, log, **variables):
        overrides = [*IN_PLACE_OF_THE_BACK_END, *(each for each in overrides if each != "+backend=cpu")]
        variables |= {"PYTHONPATH": f"{os.environ['PYTHONPATH']}{os.pathsep}{TESTS}", "HF_HOME": str(log.parent / "hf")}
        command = [sys.executable, "-m", "support.stand_in_main", *overrides]
        with (
            log.open("a") as stream,
            supervised(command, variables, stdout=stream, stderr=stream, cwd=log.parent) as run,
        ):
            yield run


@pytest.fixture
def new_run(tiny, tiny_model, tmp_path):
    def make(truths, *overrides):
        data = write_prompts(tmp_path / "prompts.parquet", truths)
        return Run(StandInLauncher(), tiny_model, tiny.tokenizer, data, tmp_path / "unbroken", overrides)

    return make


def test_ema_grpo_with_pre_init_the_sampler_review_reactive_kl_and_a_resume(new_run):
    """On the release's default workers."""
    truths = ["8", "7", "7", "6", "4", "4", "2", "1", "0"]
    run = new_run(
        truths,
        "algorithm.degradation_gamma=2",
        "algorithm.review_max_interval=2",
        "algorithm.use_kl_in_reward=true",
        "algorithm.kl_ctrl.kl_coef=0.1",
        "algorithm.kl_gamma=2",
        "trainer.total_epochs=3",
    ).train()
    run.assert_follows(pre_initialised(Oracle(N, kl_gamma=2), run, N * len(truths)), kl_coef=0.1)
    assert "retain/mastered_share" in run.metrics[6]
    run.resumed_at(4).assert_same_as(run)  # an epoch's end, where verl skips its own loader state


def test_rescue_anchors_and_protected_prompts_end_on_the_same_weights_with_and_without_skipping(new_run, tmp_path):
    settings = anchored.settings(anchored.write_protected(tmp_path))
    # Without packing, verl 0.7.1 attends to no more of a row's tokens than this.
    wide = "data.max_response_length=12"
    run = new_run(anchored.TRUTHS, *settings, *ENGINE_WORKERS, STEADY_ADAM, wide).train()
    anchored.assert_anchors_and_skips(run, anchored.policies_of(run))
    whole = run.sibling("whole").train("algorithm.skip_zero_advantage=false")
    torch.testing.assert_close(run.weights(anchored.STEPS), whole.weights(anchored.STEPS), rtol=0, atol=1e-5)


def test_slip_outlasts_a_resume_at_another_temperature(new_run, tmp_path):
    settings = anchored.settings(anchored.write_protected(tmp_path))
    run = new_run(anchored.TRUTHS, *settings, *ENGINE_WORKERS, "data.max_response_length=12")
    anchored.assert_slip_outlasts_a_change_of_temperature(run)


@pytest.mark.skipif(not HAS_LEGACY_WORKERS, reason="this release has no legacy workers")
def test_replay_is_refused_on_the_legacy_workers(new_run):
    run = new_run(anchored.TRUTHS, "algorithm.rescue=true").train(status=1)
    assert "Set trainer.use_legacy_worker_impl=disable" in run.log


def test_doctor_sees_the_overlay_and_its_classes_import():
    from verl.experimental.dataset.degradation_sampler import DegradationAwareSampler
    from verl.experimental.dataset.sampler import AbstractCurriculumSampler, AbstractSampler
    from verl.utils import prompt_memory_bank

    assert issubclass(DegradationAwareSampler, AbstractCurriculumSampler) and issubclass(
        AbstractCurriculumSampler, AbstractSampler
    )
    assert prompt_memory_bank.PromptMemoryBank is PromptMemoryBank
    report = json.loads(subprocess.check_output([Path(sys.executable).with_name("retain-grpo"), "doctor", "--json"]))
    assert report["active"] == {"plugin": False, "overlay": True}
    assert (report["warnings"], report["errors"]) == ([], [])
