"""Evaluates a run's checkpoints one after another, into `step_<N>.json` files that `compare` and `report` read."""

import gc
import json
import math
import re
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from retain_grpo.evaluation.evaluate import checked_ks, evaluate_model
from retain_grpo.evaluation.models import locate_model
from retain_grpo.evaluation.pipeline import SPEED_SETTINGS
from retain_grpo.evaluation.rollouts import GenerationSettings
from retain_grpo.grading.problem import Problem
from retain_grpo.grading.workers import GradingPool
from retain_grpo.runs.evaluation_file import read_evaluation
from retain_grpo.store.checkpoint import marked_step
from retain_grpo.store.provenance import describe_model
from retain_grpo.util.console import warn
from retain_grpo.util.errors import RetainError
from retain_grpo.util.files import check_writable

# A stored result still answers the same question when these differ. The model is compared by its weights.
_MAY_DIFFER = (*SPEED_SETTINGS, "model_dir", "backend", "trust_remote_code")


@dataclass(frozen=True)
class Checkpoint:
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
    """Those that `steps` names by number or as `last`, or else all, earliest first. `base_model` is step 0."""
    output = output or run / "eval"
    if output.suffix == ".json" or output.is_file():
        raise RetainError(f"A run gives one result for each checkpoint, so --output must be a folder, not {output}.")
    folders = _step_folders(run)
    # verl deletes only the weights of an old checkpoint.
    models = {step: str(folder) for step, folder in folders.items() if (folder / "actor").is_dir()}
    evaluated = _numbered(output, "step_", ".json")
    available = {*models, *evaluated}
    if not available:
        raise RetainError(f"No checkpoint in {run} still has its weights, in global_step_<N>/actor.")
    if not steps and (gone := sorted(folders.keys() - available)):
        warn(f"The weights of these steps have been deleted, so they are left out: {_listed(gone)}.")
    unfinished = {step for step, folder in folders.items() if step > _last_saved_step(folder.parent)}
    unfinished &= models.keys() - evaluated.keys()
    if not steps and unfinished:
        warn(f"verl has not marked these steps as saved, so they are left out: {_listed(sorted(unfinished))}.")
    finished = available - unfinished
    if base_model is not None:
        if 0 in models:
            raise RetainError(f"--base_model stands for step 0, and {run} has a checkpoint of that step.")
        models[0] = base_model
    chosen = {_step_named(name, available | models.keys(), finished) for name in steps} or finished
    if base_model is not None:
        chosen.add(0)
    if not chosen:
        raise RetainError(f"{run} has no finished checkpoint yet.")
    return [Checkpoint(step, models.get(step), output / f"step_{step}.json") for step in sorted(chosen)]


def evaluate_checkpoints(
    checkpoints: Sequence[Checkpoint],
    settings: GenerationSettings,
    paths: dict[str, Path],
    datasets: dict[str, list[Problem]],
    ks: Sequence[int],
    pool: GradingPool,
    check_gold: bool,
) -> None:
    """Write each checkpoint's result, unless the same command already has. All are checked before any is sampled."""
    ks = checked_ks(ks, settings.n, f"--n is {settings.n}")
    waiting = []
    for checkpoint in checkpoints:
        # The test that compares two checkpoints takes their samples to be independent.
        own = replace(settings, model_dir=checkpoint.model or "", seed=settings.seed + checkpoint.step)
        source = locate_model(own.model_dir, own.trust_remote_code) if checkpoint.model else None
        if checkpoint.result.exists():
            wanted = {name: value for name, value in asdict(own).items() if name not in _MAY_DIFFER}
            wanted |= {"k": ks, "grader": pool.grader.describe(), **pool.judged_by()}
            _check_stored(
                checkpoint.result, wanted, datasets, None if source is None else describe_model(source.identity)
            )
        else:
            check_writable(checkpoint.result)
            waiting.append((checkpoint, own))
    if len(waiting) < len(checkpoints):
        done = len(checkpoints) - len(waiting)
        print(f"Resuming: {done} of {len(checkpoints)} checkpoints are done.", file=sys.stderr)
    for position, (checkpoint, own) in enumerate(waiting):
        print(f"Step {checkpoint.step}: {checkpoint.model}, with seed {own.seed}.", file=sys.stderr)
        evaluate_model(own, paths, datasets, ks, pool, checkpoint.result, check_gold and position == 0)
        gc.collect()  # an engine holds its GPU memory until it is collected


def _check_stored(path: Path, wanted: dict[str, Any], datasets: dict[str, list[Problem]], model: str | None) -> None:
    stored = read_evaluation(path)
    settings = stored["settings"]
    changed = [name for name, value in json.loads(json.dumps(wanted)).items() if settings.get(name) != value]
    stored_ids = {name: {row["id"] for row in each["per_problem"]} for name, each in stored["datasets"].items()}
    if stored_ids != {name: {problem.id for problem in problems} for name, problems in datasets.items()}:
        changed.append("set of problems")
    # A run that resumes from an earlier step writes the later checkpoints again.
    if model is not None and _weights_in(str(settings.get("model"))) != _weights_in(model):
        changed.append("model")
    if changed:
        raise RetainError(
            f"{path} was made with a different {', '.join(changed)}. "
            "Use the same settings, give another folder with --output, or delete the file."
        )


def _weights_in(described_model: str) -> str:
    """Without the folder's path, since a run may be moved."""
    return described_model.rpartition(" (weights ")[2]


def _step_named(name: str, available: set[int], finished: set[int]) -> int:
    if name == "last" and finished:
        return max(finished)
    if not name.isdecimal() or int(name) not in available:
        raise RetainError(
            f"--steps takes `last` and the steps that have weights, not {name}: {_listed(sorted(available))}."
        )
    return int(name)


def _step_folders(run: Path) -> dict[int, Path]:
    return _numbered(run, "global_step_") or _numbered(run / "checkpoints", "global_step_")


def _numbered(folder: Path, prefix: str, suffix: str = "") -> dict[int, Path]:
    names = {
        path: re.fullmatch(rf"{prefix}([0-9]+){re.escape(suffix)}", path.name) for path in folder.glob(f"{prefix}*")
    }
    return {int(name[1]): path for path, name in names.items() if name}


def _last_saved_step(folder: Path) -> float:
    """verl writes this mark once a checkpoint is whole. With no mark, as in a copy, every step is taken to be."""
    step = marked_step(folder)
    return math.inf if step is None else step


def _listed(steps: Sequence[int]) -> str:
    return ", ".join(map(str, steps))
