"""Finds the files that `--datasets` names."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from retain_grpo.grading.problem import Problem
from retain_grpo.tables.columns import ColumnSettings
from retain_grpo.tables.problem_reader import read_problems
from retain_grpo.tables.rows import SUFFIXES
from retain_grpo.util.errors import RetainError

# The names under which each benchmark's public files go.
BENCHMARKS = {
    "math500": ("math500", "math_500", "math-500"),
    "gsm8k": ("gsm8k",),
    "aime2024": ("aime2024", "aime24", "aime_2024"),
    "aime2025": ("aime2025", "aime25", "aime_2025"),
    "amc": ("amc", "amc23", "amc2023"),
}


class Datasets(NamedTuple):
    """The files that models are measured on, and the problems in them. Both are by the dataset's label."""

    paths: dict[str, Path]
    problems: dict[str, list[Problem]]


def read_datasets(
    names: Sequence[str], data_dir: Path, columns: ColumnSettings, data_source: str, for_our_grader: bool
) -> Datasets:
    """Read the files that `locate_datasets` finds. `data_source` is for rows that have none."""
    datasets = Datasets(locate_datasets(names, data_dir), {})
    for label, path in datasets.paths.items():
        problems = read_problems(path, columns, for_our_grader)
        datasets.problems[label] = [each.with_default_source(data_source) for each in problems]
    return datasets


def locate_datasets(names: Sequence[str], data_dir: Path) -> dict[str, Path]:
    """Each dataset's file, by its label. A name is a file, `label=file`, or a benchmark under `data_dir`."""
    located: dict[str, Path] = {}
    for name in names:
        label, _, file = (Path(name).stem, "", name) if Path(name).is_file() else name.partition("=")
        path = Path(file).expanduser() if file else _find_benchmark(name, data_dir)
        if label in located:
            raise RetainError(f"Two datasets are named {label!r}. Name one yourself: --datasets other={path}")
        located[label] = path
    return located


def _find_benchmark(name: str, data_dir: Path) -> Path:
    if name.lower() not in BENCHMARKS:
        raise RetainError(f"The dataset {name!r} is neither a file nor one of {', '.join(BENCHMARKS)}.")
    stems = [stem for alias in BENCHMARKS[name.lower()] for stem in (alias, f"{alias}_test", f"{alias}/test")]
    for path in (data_dir / f"{stem}{suffix}" for suffix in SUFFIXES for stem in stems):
        if path.is_file():
            return path
    raise RetainError(
        f"Found no {name}.parquet, {name}_test.jsonl, {name}/test.parquet or the like in {data_dir}. Set --data_dir."
    )
