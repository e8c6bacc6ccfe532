"""The peak memory of verl's driver, the process that holds the batch, with long responses (Linux)."""

import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path

from benchmarks.common.main_ppo import Job, MainPpo
from benchmarks.common.recipe import Recipe
from benchmarks.speed import half_tied_reward, long_responses
from benchmarks.speed.measurement import Measurement
from retain_grpo.demo.task import write_prompts
from retain_grpo.demo.tiny_model import TinyModel

_PROMPTS = 64
_ROLLOUTS = 4
_RESPONSE_LIMIT = 16_384
_LONG_GRPO = (
    "algorithm.adv_estimator=grpo",
    f"reward.custom_reward_function.path={half_tied_reward.__file__}",
    f"actor_rollout_ref.model.external_lib={long_responses.__name__}",
    f"actor_rollout_ref.rollout.agent.default_agent_loop={long_responses.NAME}",
    # With no layers, the model's work grows with the tokens alone, and not with their square.
    "+actor_rollout_ref.model.override_config.num_hidden_layers=0",
    "+actor_rollout_ref.actor.fsdp_config.wrap_policy.transformer_layer_cls_to_wrap=[LlamaRMSNorm]",
    "actor_rollout_ref.actor.use_dynamic_bsz=false",
    "actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=1",
    "ray_kwargs.ray_init.object_store_memory=1000000000",
)
# The largest copy of the batch that the default share of anchors makes: all are replayed, and no row is skipped.
_ANCHORS = (
    "algorithm.anchor_weight=1",
    "algorithm.anchor_floor=0.1",
    "algorithm.anchor_row_share=0.25",
    "algorithm.pre_init_memory_bank=false",
)


def peak_memory() -> Iterator[Measurement]:
    """Two steps on each trainer, with anchors and without us."""
    with MainPpo.started() as main_ppo:
        model = main_ppo.scratch / "model"
        tiny = TinyModel(seed=0, width=8)
        tiny.model.resize_token_embeddings(long_responses.VOCABULARY)
        tiny.save(model)
        prompts = main_ppo.scratch / "prompts.parquet"
        write_prompts(prompts, [(f"{number:04}", "mixed") for number in range(2 * _PROMPTS)])
        recipe = Recipe(2 * _PROMPTS, 0, 2, _PROMPTS, n=_ROLLOUTS, lr=0.0, response_limit=_RESPONSE_LIMIT)
        job = Job(model, prompts, recipe)
        size = f"{_PROMPTS * _ROLLOUTS} responses of up to {_RESPONSE_LIMIT:,} tokens"
        for trainer, use_v1 in (("V1", "true"), ("RayPPOTrainer", "false")):
            overrides = [*_LONG_GRPO, f"trainer.use_v1={use_v1}"]
            ours = _growth_of_driver(main_ppo, job, [*overrides, *_ANCHORS], f"{trainer}_ours")
            stock = _growth_of_driver(main_ppo, job, overrides, f"{trainer}_stock")
            yield Measurement(f"The driver's peak with anchors, {size}, {trainer}", ours, "stock verl", stock, "MB")


def _growth_of_driver(main_ppo: MainPpo, job: Job, overrides: Sequence[str], name: str) -> float:
    """Run the job, and return the driver's peak resident memory in MB, less what it held as it started."""
    log = main_ppo.scratch / name / "verl.log"
    peaks = []
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(main_ppo.run, job, overrides, name)
        while wait([running], timeout=0.2).not_done:
            with suppress(FileNotFoundError, ProcessLookupError):  # before the log begins, and after the driver ends
                if driver := re.search(r"\(\w*TaskRunner\w* pid=(\d+)\)", log.read_text(errors="replace")):
                    peaks += re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc", driver[1], "status").read_text())
        running.result()
    return (int(peaks[-1]) - int(peaks[0])) * 1024 / 1e6
