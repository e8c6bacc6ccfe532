"""Evaluates a run's checkpoints one after another, into `step_<N>.json` files that `compare` and `report` read."""

import gc
import json
import re
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from retain_grpo.evaluation.evaluate import Evaluator
from retain_grpo.evaluation.models import ModelSource, locate_model
from retain_grpo.evaluation.pipeline import SPEED_SETTINGS
from retain_grpo.evaluation.rollouts import GenerationSettings
from retain_grpo.runs.evaluation_file import read_evaluation
from retain_grpo.store.checkpoint import marked_step
from retain_grpo.store.provenance import describe_model
from retain_grpo.tables.datasets import Datasets
from retain_grpo.util.console import warn
from retain_grpo.util.errors import RetainError
from retain_grpo.util.files import check_writable

# A stored result still answers the same question when these differ. The model is compared by its weights.
_MAY_DIFFER = (*SPEED_SETTINGS, "model_dir", "backend", "trust_remote_code")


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


def choose_checkpoints(
    run: Path, steps: Sequence[str], base_model: str | None, output: Path | None
) -> list[Checkpoint]:
    """The checkpoints of `run` that `steps` names by number or as `last`, or else all, earliest first.

    `base_model` is added as step 0. `output` is the folder for their results.
    """
    output = output or run / "eval"
    if output.suffix == ".json" or output.is_file():
        raise RetainError(f"A run gives one result for each checkpoint, so --output must be a folder, not {output}.")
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
    ks = evaluator.ks_for(settings.n, f"--n is {settings.n}")
    judging = {"k": ks, "grader": evaluator.pool.grader.describe(), **evaluator.pool.judged_by()}
    waiting = []
    for checkpoint in checkpoints:
        # The test that compares two checkpoints takes their samples to be independent.
        own = replace(settings, model_dir=checkpoint.model or "", seed=settings.seed + checkpoint.step)
        source = locate_model(own.model_dir, own.trust_remote_code) if checkpoint.model else None
        if checkpoint.result.exists():
            wanted = {name: value for name, value in asdict(own).items() if name not in _MAY_DIFFER}
            _check_stored(checkpoint.result, wanted | judging, datasets, source)
        else:
            check_writable(checkpoint.result)
            waiting.append((checkpoint, own))
    if done := len(checkpoints) - len(waiting):
        print(f"Resuming: {done} of {len(checkpoints)} checkpoints are done.", file=sys.stderr)
    for checkpoint, own in waiting:
        print(f"Step {checkpoint.step}: {checkpoint.model}, with seed {own.seed}.", file=sys.stderr)
        evaluator.of_model(own, datasets, checkpoint.result)
        evaluator = replace(evaluator, checks_golds=False)  # once is enough
        gc.collect()  # an engine holds its GPU memory until it is collected
    return {checkpoint.step: read_evaluation(checkpoint.result) for checkpoint in checkpoints}


def _check_stored(path: Path, wanted: dict[str, Any], datasets: Datasets, source: ModelSource | None) -> None:
    """Refuse the result at `path` unless it has the `wanted` settings, these problems and these weights."""
    stored = read_evaluation(path)
    settings = stored["settings"]
    changed = [name for name, value in json.loads(json.dumps(wanted)).items() if settings.get(name) != value]
    stored_ids = {name: {row["id"] for row in each["per_problem"]} for name, each in stored["datasets"].items()}
    if stored_ids != {name: {problem.id for problem in problems} for name, problems in datasets.problems.items()}:
        changed.append("set of problems")
    # A run that resumes from an earlier step writes the later checkpoints again. Only the path may differ.
    stored_weights = str(settings.get("model")).rpartition(" (weights ")[2]
    if source is not None and describe_model(source.identity).rpartition(" (weights ")[2] != stored_weights:
        changed.append("model")
    if changed:
        raise RetainError(
            f"{path} was made with a different {', '.join(changed)}. "
            "Use the same settings, give another folder with --output, or delete the file."
        )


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
