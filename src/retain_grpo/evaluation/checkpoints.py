"""Evaluates a run's checkpoints one after another, into `step_<N>.json` files that `compare` and `report` read."""

import gc
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from retain_grpo.evaluation.evaluate import Evaluator
from retain_grpo.evaluation.models import locate_model
from retain_grpo.evaluation.rollouts import GenerationSettings
from retain_grpo.runs.evaluation_file import read_evaluation
from retain_grpo.store import bank_file
from retain_grpo.store.checkpoint import BANK_FILE, marked_step
from retain_grpo.store.provenance import describe_model
from retain_grpo.tables.datasets import Datasets
from retain_grpo.util.console import tell, warn
from retain_grpo.util.errors import RetainError
from retain_grpo.util.files import check_writable


@dataclass(frozen=True)
class Checkpoint:
    """One step of a run: where its weights are, and where its evaluation is or will be."""

    step: int
    model: str | None  # None if verl has deleted the weights since they were evaluated
    result: Path


def is_run(model_dir: str) -> bool:
    """Whether this is a run's trainer.default_local_dir, or holds that as `checkpoints`."""
    folder = Path(model_dir).expanduser()
    return not (folder / "config.json").exists() and bool(_step_folders(folder))


def trained_response_length(model_dir: str) -> int | None:
    """The response length that a checkpoint was trained with, or a run's latest. None if no bank of ours records it."""
    folder = Path(model_dir).expanduser()
    if is_run(model_dir):
        checkpoints = [path for _, path in sorted(_step_folders(folder).items(), reverse=True)]
    else:
        checkpoints = [path for path in (folder, *folder.parents) if path.name.startswith("global_step_")]
    for checkpoint in checkpoints:
        if (checkpoint / BANK_FILE).is_file():
            return bank_file.read(checkpoint / BANK_FILE).measured_with.get("response_length")
    return None


def choose_checkpoints(
    run: Path, steps: Sequence[str], base_model: str | None, output: Path | None
) -> list[Checkpoint]:
    """The checkpoints of `run` that `steps` names by number or as `last`, or else all, earliest first.

    `base_model` is added as step 0. `output` is the folder for their results.
    """
    output = output or run / "eval"
    folders = _step_folders(run)
    # verl deletes only the weights of an old checkpoint.
    models = {step: str(folder) for step, folder in folders.items() if (folder / "actor").is_dir()}
    evaluated = _numbered(output, r"step_([0-9]+)\.json")
    available = {*models, *evaluated}
    if not available:
        raise RetainError(f"No checkpoint in {run} still has its weights, in global_step_<N>/actor.")
    if not steps and (gone := folders.keys() - available):
        warn(f"The weights of these steps have been deleted, so they are left out: {_listed(gone)}.")
    # verl writes this mark once a checkpoint is whole. With no mark, as in a copy, every step is taken to be.
    marked = marked_step(folders[min(folders)].parent)
    unfinished = set() if marked is None else {step for step in available - evaluated.keys() if step > marked}
    if not steps and unfinished:
        warn(f"verl has not marked these steps as saved, so they are left out: {_listed(unfinished)}.")
    finished = available - unfinished
    if base_model is not None and 0 in models:
        raise RetainError(f"--base_model stands for step 0, and {run} has a checkpoint of that step.")
    base = {} if base_model is None else {0: base_model}
    models |= base
    named = {_step_named(name, available | base.keys(), finished) for name in steps}
    chosen = (named or finished) | base.keys()
    if not chosen:
        raise RetainError(f"{run} has no finished checkpoint yet.")
    return [Checkpoint(step, models.get(step), output / f"step_{step}.json") for step in sorted(chosen)]


def evaluate_checkpoints(
    checkpoints: Sequence[Checkpoint], settings: GenerationSettings, datasets: Datasets, evaluator: Evaluator
) -> dict[int, dict[str, Any]]:
    """Write each checkpoint's result, unless the same command already has, and return the results by step.

    All the checkpoints are checked before any is sampled.
    """
    judging = evaluator.judging(evaluator.ks_for(settings.n, f"--n is {settings.n}"))
    waiting = []
    for checkpoint in checkpoints:
        # The test that compares two checkpoints takes their samples to be independent.
        own = replace(settings, model_dir=checkpoint.model or "", seed=settings.seed + checkpoint.step)
        wanted = asdict(own) | judging
        if checkpoint.model:  # a run that resumes from an earlier step writes the later checkpoints again
            wanted["model"] = describe_model(locate_model(own.model_dir, own.trust_remote_code).identity)
        if evaluator.check_stored(checkpoint.result, wanted, datasets.problems):
            continue
        if checkpoint.model is None:
            raise RetainError(
                f"{checkpoint.result} cannot be made again, since its weights are gone. Leave it out with --steps."
            )
        check_writable(checkpoint.result)
        waiting.append((checkpoint, own))
    if done := len(checkpoints) - len(waiting):
        tell(f"Resuming: {done} of {len(checkpoints)} checkpoints are done.")
    for checkpoint, own in waiting:
        tell(f"Step {checkpoint.step}: {checkpoint.model}, with seed {own.seed}.")
        evaluator.of_model(own, datasets, checkpoint.result)
        evaluator = replace(evaluator, checks_golds=False)  # once is enough
        gc.collect()  # an engine holds its GPU memory until it is collected
    return {checkpoint.step: read_evaluation(checkpoint.result) for checkpoint in checkpoints}


def _step_named(name: str, available: set[int], finished: set[int]) -> int:
    if name == "last" and finished:
        return max(finished)
    if not name.isdecimal() or int(name) not in available:
        raise RetainError(f"--steps takes `last` and the steps that have weights, not {name}: {_listed(available)}.")
    return int(name)


def _step_folders(run: Path) -> dict[int, Path]:
    return _numbered(run, "global_step_([0-9]+)") or _numbered(run / "checkpoints", "global_step_([0-9]+)")


def _numbered(folder: Path, pattern: str) -> dict[int, Path]:
    """The entries of `folder` whose names match `pattern`, by the number that it captures."""
    names = (re.fullmatch(pattern, path.name) for path in folder.glob("*"))
    return {int(name[1]): folder / name[0] for name in names if name}


def _listed(steps: set[int]) -> str:
    return ", ".join(map(str, sorted(steps)))
