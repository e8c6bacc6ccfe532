"""Grades a folder of verl's dumps, one step after another."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from retain_grpo.evaluation.evaluate import Evaluator
from retain_grpo.evaluation.saved import SavedResponses
from retain_grpo.runs.dump_file import dump_files, unpacked
from retain_grpo.util.console import warn
from retain_grpo.util.errors import RetainError


def evaluate_dumps(
    folder: Path, open_saved: Callable[[Path, str], SavedResponses], evaluator: Evaluator, output: Path | None
) -> dict[int, dict[str, Any]]:
    """The result of each `<step>.jsonl` in `folder`, by step. Each is saved as `step_<N>.json` in `output`, if given.

    `open_saved` takes a file and the name of its dataset.
    """
    results: dict[int, dict[str, Any]] = {}
    for step, path in dump_files(folder).items():
        with TemporaryDirectory() as scratch:
            plain = unpacked(path, scratch)
            if not plain.stat().st_size:
                warn(f"{path} is empty, and is left out.")
                continue
            saved = open_saved(plain, folder.resolve().name)
            results[step] = evaluator.of_saved(saved, output and output / f"step_{step}.json")
        evaluator = replace(evaluator, shows_first_problem=False)
    if not results:
        raise RetainError(f"{folder} holds no <step>.jsonl with responses. Give a file, or a folder of verl's dumps.")
    return results
