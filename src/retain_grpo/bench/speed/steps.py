"""The cost of whole steps through main_ppo on the CPU back end, in wall time from verl's own timers."""

from collections.abc import Iterator

import numpy as np

from retain_grpo.bench.common.main_ppo import Job, MainPpo, StepMetrics
from retain_grpo.bench.common.recipe import Recipe
from retain_grpo.bench.speed import half_tied_reward
from retain_grpo.bench.speed.measurement import Measurement
from retain_grpo.demo.task import write_prompts
from retain_grpo.demo.tiny_model import TinyModel

_GRPO = ("algorithm.adv_estimator=grpo", f"reward.custom_reward_function.path={half_tied_reward.__file__}")


def _seconds(steps: StepMetrics, *timers: str) -> list[float]:
    return [sum(step[f"timing_s/{timer}"] for timer in timers) for step in steps]


def hooks() -> Iterator[Measurement]:
    """An untrained tiny model, and a reward under which every group has an advantage."""

    def measure(what: str, prompts: int, steps: int, override: str) -> Measurement:
        """Our time is taken off that of the same step, so the machine's mood cancels."""
        path = main_ppo.scratch / f"{prompts}.parquet"
        write_prompts(path, [(f"{number:04}=", "mixed") for number in range(prompts)])
        job = Job(model, path, Recipe(prompts, 0, steps, batch_prompts=prompts, lr=0.0, response_limit=4))
        measured = main_ppo.run(job, [*_GRPO, override])[-11:]  # a long run's first step warms up
        whole = _seconds(measured, "step")
        rest = [seconds - step["retain/seconds"] for seconds, step in zip(whole, measured, strict=True)]
        return Measurement.paired(what, whole, "less our hooks", rest)

    with MainPpo.started() as main_ppo:
        model = main_ppo.scratch / "model"
        TinyModel(seed=0).save(model)
        yield measure("A step of 128 rollouts under ema_grpo, tiny model", 16, 12, "algorithm.adv_estimator=ema_grpo")
        yield measure("A watched step of 1,024 × 8 rollouts, tiny model", 1024, 2, "+preset=watch")


def skipping() -> Iterator[Measurement]:
    """SmolLM2 on four prompts a step, two of them with no advantage. With a rate of 0, all runs sample alike."""
    worked = "".join(f"{a} * {a + 3} = {a * (a + 3)}\n" for a in range(2, 6))
    prompts = [(f"{worked}{11 + row} * 7 =", half_tied_reward.TIED if row % 2 else "mixed") for row in range(16)]
    with MainPpo.started(threads=2) as main_ppo:
        path = main_ppo.scratch / "prompts.parquet"
        write_prompts(path, prompts)
        job = Job(main_ppo.line_ending_smol(), path, Recipe(16, 0, steps=4, batch_prompts=4, lr=0.0, response_limit=6))
        overrides = [*_GRPO, "data.shuffle=false"]
        skipped = main_ppo.run(job, [*overrides, "algorithm.skip_zero_advantage=true"])[1:]
        stock = main_ppo.run(job, overrides)[1:]
        # Pre-init fills the store, so that every step has its whole share of anchors.
        anchored = main_ppo.run(job, [*overrides, "+preset=anchor", "algorithm.pre_init_memory_bank=true"])[1:]
    share = np.mean([step["retain/skipped_token_share"] for step in skipped])
    passes = ("old_log_prob", "update_actor")
    what = f"The actor's passes with {share:.0%} of the tokens skipped, SmolLM2"
    yield Measurement.paired(what, _seconds(skipped, *passes), "stock verl", _seconds(stock, *passes))
    what = "A step of +preset=anchor on those batches"
    yield Measurement.paired(what, _seconds(anchored, "step"), "stock GRPO", _seconds(stock, "step"))
