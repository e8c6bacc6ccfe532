"""The cost of whole steps through main_ppo on the CPU back end, from verl's own timers."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from benchmarks.common.main_ppo import Job, MainPpo, StepMetrics
from benchmarks.common.methods import on_policy, preset
from benchmarks.common.probe import fingerprint_of_run, probe
from benchmarks.common.recipe import Recipe
from benchmarks.speed import half_tied_reward
from benchmarks.speed.measurement import Measurement
from retain_grpo.demo.task import write_prompts

_GRPO = ("algorithm.adv_estimator=grpo", f"reward.custom_reward_function.path={half_tied_reward.__file__}")
_CPU_CLOCK = f"{__package__}.cpu_clock"  # not imported here, since it changes the clocks of its process
_STEPS = 5
# At its dearest: the floor has every drawn anchor replayed, and the shared gold answers do not count as guessable.
_ANCHOR_PRESET = ("+preset=anchor", "algorithm.anchor_floor=0.01", "algorithm.keep_max_luck=null")


def _seconds(steps: StepMetrics, *timers: str) -> list[float]:
    return [sum(step[f"timing_s/{timer}"] for timer in timers) for step in steps]


def skipping(kl_loss: bool) -> Iterator[Measurement]:
    """SmolLM2 on six prompts a step, three of them with no advantage. With a rate of 0, all runs sample alike.

    Times are CPU time, summed over the run's processes.
    """
    prompts = []
    for row in range(6 * _STEPS):
        prompts.append((f"2 * 5 = 10\n{11 + row} * 7 =", half_tied_reward.TIED if row % 2 else "mixed"))
    overrides = [
        *_GRPO,
        "data.shuffle=false",
        f"actor_rollout_ref.model.external_lib={_CPU_CLOCK}",
        f"actor_rollout_ref.actor.use_kl_loss={kl_loss}",
    ]
    with MainPpo.started() as main_ppo:
        path = main_ppo.scratch / "prompts.parquet"
        write_prompts(path, prompts)
        recipe = Recipe(len(prompts), 0, _STEPS, batch_prompts=6, lr=0.0, response_limit=6)
        job = Job(main_ppo.line_ending_smol(), path, recipe)
        stock = main_ppo.run(job, overrides)
        skipped = main_ppo.run(job, [*overrides, "algorithm.skip_zero_advantage=auto"])
        anchored = main_ppo.run(job, [*overrides, *_ANCHOR_PRESET])
    loss = "a KL loss" if kl_loss else "no KL loss"
    passes = ("old_log_prob", "ref", "update_actor") if kl_loss else ("old_log_prob", "update_actor")
    idle = np.mean([step["retain/zero_advantage_token_share"] for step in skipped])
    what = f"The model's passes with {idle:.0%} of the tokens idle and {loss}, SmolLM2"
    yield Measurement.paired(what, _seconds(skipped, *passes), "stock verl", _seconds(stock, *passes))
    what = f"A step of +preset=anchor on those batches, with {loss}"
    yield Measurement.paired(what, _seconds(anchored, "step"), "stock GRPO", _seconds(stock, "step"))


def fingerprint(kl_loss: bool) -> float:
    """Of the rows that those steps train on. It cannot tell how long the code takes over them."""
    run = partial(on_policy, kl_loss_coef=0.001 * kl_loss)
    skipped = probe(partial(run, skip_zero_advantage="auto"))
    anchored = probe(partial(run, **preset("anchor")))
    return fingerprint_of_run(skipped) + fingerprint_of_run(anchored)
