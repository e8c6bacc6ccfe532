"""Run by `make test-vllm`: `ema_grpo` with pre-init under verl's other trainers, each with its own vLLM rollout.

Each trainer puts the engine to sleep, wakes it and updates its weights at other moments.
"""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

from retain_grpo.cpu.launch import QuickLauncher
from retain_grpo.demo.tiny_model import TinyModel
from support.oracle import Oracle
from support.paths import ROOT, TESTS
from support.runs import SEPARATE_ASYNC, N, Run, pre_initialised
from support.scripted import write_prompts

TRUTHS = ["8", "7", "7", "7", "4", "2", "1", "0"]
TRAINERS = {
    "RayPPOTrainer": ["trainer.use_v1=false"],
    "colocate_async": ["trainer.v1.trainer_mode=colocate_async"],
    "separate_async": [*SEPARATE_ASYNC, "trainer.v1.separate_async.parameter_sync_step=1"],
}


@pytest.fixture(scope="module")
def launcher():
    with QuickLauncher.started(PYTHONPATH=f"{ROOT / 'src'}:{TESTS}") as started:
        yield started


def listeners_during(work):
    """Call `work`, and return the (process name, address) of each socket that our descendants listened on."""
    listeners = set()
    with ThreadPoolExecutor() as pool:
        result = pool.submit(work)
        while not result.done():
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    sockets = [each for each in process.net_connections() if each.status == psutil.CONN_LISTEN]
                    listeners.update((process.name(), each.laddr.ip) for each in sockets)
            time.sleep(1)
    result.result()
    return listeners


@pytest.mark.parametrize("trainer", TRAINERS)
def test_a_run_stays_on_loopback_and_its_bank_and_advantages_follow_its_rewards(trainer, launcher, tmp_path):
    tiny = TinyModel(seed=0, width=64)
    tiny.save(tmp_path / "model")
    data = write_prompts(tmp_path / "prompts.parquet", TRUTHS)
    settings = [*TRAINERS[trainer], "actor_rollout_ref.rollout.name=vllm", "trainer.total_training_steps=2"]
    run = Run(launcher, tmp_path / "model", tiny.tokenizer, data, tmp_path / "run", settings)

    listeners = listeners_during(run.train)
    assert any(name.startswith("VLLM") for name, _ in listeners)
    assert [(name, address) for name, address in listeners if not address.endswith("127.0.0.1")] == []
    run.assert_follows(pre_initialised(Oracle(N), run, N * len(TRUTHS)), steps=[1, 2])
    # An async trainer's later steps hold rollouts of older weights.
    for step in [1, 2] if trainer == "RayPPOTrainer" else [1]:
        assert run.metrics[step]["training/rollout_probs_diff_max"] < 1e-5
