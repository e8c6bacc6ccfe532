"""The results file of the retention benchmark."""

from dataclasses import dataclass, fields
from pathlib import Path

from retain_grpo.bench.common.summary import Run
from retain_grpo.util.errors import RetainError
from retain_grpo.util.files import check_format, read_json, write_json

FORMAT = "retain-grpo-retention"
VERSION = 2
DEFAULT_N = 8


@dataclass(frozen=True)
class RunSpec:
    """What tells one run from another."""

    task: str
    method: str
    seed: int
    lr: float
    n: int = DEFAULT_N

    @classmethod
    def of(cls, run: Run) -> "RunSpec":
        return cls(*(run[field.name] for field in fields(cls)))


@dataclass(frozen=True)
class Results:
    epochs: int
    runs: list[Run]


def label(method: str, n: int) -> str:
    """How the tables and the tuned rates name a method with `n` rollouts a prompt."""
    return method if n == DEFAULT_N else f"{method}, n = {n}"


def read_results(path: Path) -> Results:
    """Runs measured under version 1 get their `n`. They lack the figures that version 2 added, such as `seconds`."""
    document = read_json(path)
    check_format(document, FORMAT, VERSION, path)
    try:
        runs = [{"n": DEFAULT_N, **run} for run in document["runs"]]
        if len(set(map(RunSpec.of, runs))) < len(runs):
            raise RetainError(f"{path} is damaged: it holds a run twice.")
        return Results(document["epochs"], runs)
    except (KeyError, TypeError):
        raise RetainError(f"{path} is damaged: its runs cannot be read.") from None


def write_results(path: Path, epochs: int, runs: list[Run]) -> None:
    write_json(path, {"format": FORMAT, "version": VERSION, "epochs": epochs, "runs": runs}, indent=None)
