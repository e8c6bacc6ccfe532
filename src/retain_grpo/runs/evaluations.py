"""The results that `retain-grpo eval` left in a run's folder."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from retain_grpo.runs import evaluation_file
from retain_grpo.runs.dumps import encodable
from retain_grpo.runs.prompt_set import PromptSet, by_prompt, plain_prompts
from retain_grpo.util.errors import RetainError


@dataclass
class Evaluations:
    results: list[dict[str, Any]] = field(default_factory=list)  # one for each file and dataset
    series: list[PromptSet] = field(default_factory=list)  # one for each folder of `step_<N>.json` files


def evaluation_files(run_dir: Path) -> list[Path]:
    """Those in the folder and its direct subfolders, and in those of its `checkpoints`, in order of their numbers."""
    paths = {path for pattern in ("*.json", "*/*.json", "checkpoints/*/*.json") for path in run_dir.glob(pattern)}
    in_order = sorted(paths, key=lambda path: re.sub(r"\d+", lambda number: number[0].zfill(12), str(path)))
    return list(filter(_is_evaluation, in_order))


def read_evaluations(run_dir: Path, notes: list[str]) -> Evaluations:
    """A damaged file is named in `notes`."""
    found = Evaluations()
    by_folder: dict[str, _Series] = defaultdict(_Series)
    for path in evaluation_files(run_dir):
        try:
            datasets = evaluation_file.read_evaluation(path)["datasets"]
        except RetainError as error:
            notes.append(f"An evaluation is left out: {error}")
            continue
        place = path.relative_to(run_dir)
        step = re.fullmatch(r"step_([0-9]{1,9})", path.stem)
        for name, dataset in datasets.items():
            rates = {key: dataset.get(key, {}) for key in ("pass_at_k", "pass_at_k_interval")}
            found.results.append(
                {"file": str(place), "dataset": name, "problems": len(dataset["per_problem"]), **rates}
            )
            if step:
                by_folder[place.parent.as_posix()].add(int(step[1]), encodable(name), dataset["per_problem"])
    for folder, series in by_folder.items():
        found.series.append(series.prompt_set("eval" if len(by_folder) == 1 else f"eval in {folder}"))
    return found


def _is_evaluation(path: Path) -> bool:
    """A checkpoint's bank is JSON too, and far too large to parse for nothing."""
    if not path.is_file():
        return False
    with path.open("rb") as stream:
        return f'"{evaluation_file.FORMAT}"'.encode() in stream.read(200)


class _Series:
    def __init__(self) -> None:
        self._numbers: dict[tuple[str, str], int] = {}
        self._texts: dict[int, str] = {}
        self._visits: list[tuple[int, int, int, int]] = []

    def add(self, step: int, dataset: str, problems: list[dict[str, Any]]) -> None:
        for problem in problems:
            number = self._numbers.setdefault((dataset, encodable(problem["id"])), len(self._numbers))
            self._texts[number] = problem["problem"]
            self._visits.append((number, step, problem["n"], problem["c"]))

    def prompt_set(self, name: str) -> PromptSet:
        prompts = plain_prompts([key for _, key in self._numbers], [dataset for dataset, _ in self._numbers])
        visits = pd.DataFrame(self._visits, columns=["prompt", "step", "count", "successes"]).astype("int32")
        return PromptSet(name, prompts, by_prompt(visits), self._texts.__getitem__)
