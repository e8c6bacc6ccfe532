"""The results that `retain-grpo eval` left in a run's folder."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import pandas as pd

from retain_grpo.runs.evaluation_file import FORMAT, read_evaluation
from retain_grpo.runs.prompt_set import PromptSet, by_prompt, prompt_table
from retain_grpo.util.errors import RetainError
from retain_grpo.util.files import in_numbered_order


def evaluation_files(run_dir: Path) -> list[Path]:
    """The results in a folder, its direct subfolders and those of its `checkpoints`, in order of their numbers."""
    paths = {path for pattern in ("*.json", "*/*.json", "checkpoints/*/*.json") for path in run_dir.glob(pattern)}
    return [path for path in in_numbered_order(paths) if path.is_file() and _is_evaluation(path)]


def read_evaluations(run_dir: Path, notes: list[str]) -> tuple[list[dict[str, Any]], list[PromptSet]]:
    """The pass@k of each file and dataset, and a set of prompts for each folder of `step_<N>.json` files.

    A damaged file is named in `notes`.
    """
    results = []
    by_folder: dict[str, list[pd.DataFrame]] = defaultdict(list)
    for path in evaluation_files(run_dir):
        try:
            datasets = read_evaluation(path)["datasets"]
        except RetainError as error:
            notes.append(f"An evaluation is left out: {error}")
            continue
        place = path.relative_to(run_dir)
        for name, dataset in datasets.items():
            problems = pd.DataFrame(
                dataset["per_problem"], columns=["id", "problem", "n", "c", "truncated"], dtype=object
            )
            rates = {key: dataset.get(key, {}) for key in ("pass_at_k", "pass_at_k_interval")}
            results.append({"file": str(place), "dataset": name, "problems": len(problems), **rates})
            if step := re.fullmatch(r"step_([0-9]{1,9})", path.stem):
                by_folder[place.parent.as_posix()].append(problems.assign(dataset=encodable(name), step=int(step[1])))
    names = ["eval"] if len(by_folder) == 1 else [f"eval in {folder}" for folder in by_folder]
    return results, list(map(_prompt_set, names, by_folder.values()))


def encodable(text: str) -> str:
    """The text with its lone surrogates, which JSON can spell and UTF-8 cannot, written out."""
    return text.encode(errors="backslashreplace").decode()


def _is_evaluation(path: Path) -> bool:
    """Whether a file begins as a result does. A checkpoint's bank is JSON too, and too large to parse for nothing."""
    with path.open("rb") as stream:
        return f'"{FORMAT}"'.encode() in stream.read(200)


def _prompt_set(name: str, steps: list[pd.DataFrame]) -> PromptSet:
    rows = pd.concat(steps, ignore_index=True)
    rows["id"] = rows["id"].map(encodable)
    rows["prompt"] = rows.groupby(["dataset", "id"], sort=False).ngroup()
    problems = rows.drop_duplicates("prompt", ignore_index=True)
    visits = rows[["prompt", "step", "n", "c"]].rename(columns={"n": "count", "c": "successes"}).astype("int32")
    visits["cut_off"] = rows.truncated.astype(float).fillna(0).astype("int32")  # files before version 3 have none
    visits["equal_rewards"] = visits.successes % visits["count"] == 0  # eval counts only right and wrong
    return PromptSet(name, prompt_table(problems["id"], problems.dataset), by_prompt(visits), problems.problem.get)
