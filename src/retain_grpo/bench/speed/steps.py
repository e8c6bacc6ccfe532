"""The cost of whole steps through main_ppo on the CPU back end, in wall time from verl's own timers."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from retain_grpo.bench.common import main_ppo as runs
from retain_grpo.bench.speed import half_tied_reward
from retain_grpo.bench.speed.timing import Measurement
from retain_grpo.cpu.launch import QuickLauncher
from retain_grpo.demo import task
from retain_grpo.demo.tiny_model import TinyModel

_GRPO = "algorithm.adv_estimator=grpo"
Steps = list[dict[str, Any]]  # each step's metrics


@contextmanager
def _scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as name:
        yield Path(name)


def _tiny_run(folder: Path, batch: int, steps: int) -> list[str]:
    """An untrained model, and a reward under which every group has an advantage."""
    TinyModel(seed=0).save(folder / "model")
    task.write_prompts(folder / "prompts.parquet", [(f"{number:04}=", "mixed") for number in range(batch)])
    overrides = runs.base_overrides(
        replace(runs.TINY, batch=batch), folder / "model", folder / "prompts.parquet", 0, steps, 0
    )
    return [*overrides, _GRPO, f"reward.custom_reward_function.path={half_tied_reward.__file__}"]


def _seconds(steps: Steps, *timers: str) -> list[float]:
    return [sum(step[f"timing_s/{timer}"] for timer in timers) for step in steps]


def _with_and_without_our_hooks(what: str, steps: Steps, target: float) -> Measurement:
    """Both come from the same step, so the machine's mood cancels."""
    whole = _seconds(steps, "step")
    rest = [seconds - step["retain/seconds"] for seconds, step in zip(whole, steps, strict=True)]
    return Measurement.paired(what, whole, "without our hooks", rest, target)


def hooks() -> Iterator[Measurement]:
    with _scratch() as folder, QuickLauncher.started() as launcher:
        overrides = _tiny_run(folder / "small", batch=16, steps=12)
        steps = runs.launch(launcher, [*overrides, "algorithm.adv_estimator=ema_grpo"], folder / "run")
        yield _with_and_without_our_hooks("A step of 128 rollouts under ema_grpo, tiny model", steps[1:], 1.02)
        overrides = _tiny_run(folder / "large", batch=1024, steps=2)
        steps = runs.launch(launcher, [*overrides, "+preset=watch"], folder / "run")
        yield _with_and_without_our_hooks("A watched step of 1,024 × 8 rollouts, tiny model", steps, 1.01)


def back_end(earlier_source: Path) -> Iterator[Measurement]:
    """Stock GRPO on our CPU back end, against that in the `src` of an earlier commit. The launches take turns."""
    medians: dict[bool, list[float]] = {False: [], True: []}
    earlier_path = os.pathsep.join([str(earlier_source.absolute()), os.environ.get("PYTHONPATH", "")])
    with _scratch() as folder, QuickLauncher.started() as ours, QuickLauncher.started(PYTHONPATH=earlier_path) as peer:
        overrides = _tiny_run(folder, batch=16, steps=5)
        for earlier in (False, True, True, False, False, True):
            steps = runs.launch(peer if earlier else ours, overrides, folder / "run")
            medians[earlier].append(float(np.median(_seconds(steps[1:], "step"))))
    what = "The CPU back end's step of 128 rollouts, tiny model"
    yield Measurement.paired(what, medians[False], "the earlier commit", medians[True], 1 / 2)


def skipping() -> Iterator[Measurement]:
    """SmolLM2 on four prompts a step, two of them with no advantage. With a rate of 0, all runs sample alike."""
    worked = "".join(f"{a} * {a + 3} = {a * (a + 3)}\n" for a in range(2, 6))
    prompts = [(f"{worked}{11 + row} * 7 =", half_tied_reward.TIED if row % 2 else "mixed") for row in range(16)]
    with _scratch() as folder, QuickLauncher.started(OMP_NUM_THREADS="2") as launcher:
        task.write_prompts(folder / "prompts.parquet", prompts)
        model = runs.line_ending_smol(folder / "model")
        overrides = [
            *runs.base_overrides(replace(runs.SMALL, batch=4), model, folder / "prompts.parquet", 0, 4, 0),
            _GRPO,
            "data.shuffle=false",
            f"reward.custom_reward_function.path={half_tied_reward.__file__}",
        ]
        skipped = runs.launch(launcher, [*overrides, "algorithm.skip_zero_advantage=true"], folder / "run")[1:]
        stock = runs.launch(launcher, overrides, folder / "run")[1:]
        # Pre-init fills the store, so that every step has its whole share of anchors.
        anchors = ["+preset=anchor", "algorithm.pre_init_memory_bank=true"]
        anchored = runs.launch(launcher, [*overrides, *anchors], folder / "run")[1:]
    share = np.mean([step["retain/skipped_token_share"] for step in skipped])
    passes = ("old_log_prob", "update_actor")
    what = f"The actor's passes with {share:.0%} of the tokens skipped, SmolLM2"
    yield Measurement.paired(what, _seconds(skipped, *passes), "stock verl", _seconds(stock, *passes), 0.6)
    what = "A step of +preset=anchor on those batches"
    yield Measurement.paired(what, _seconds(anchored, "step"), "stock GRPO", _seconds(stock, "step"), 1.0)
