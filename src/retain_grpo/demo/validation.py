"""Pass rates from the samples that verl's validation leaves in a folder."""

from collections.abc import Collection
from pathlib import Path

from retain_grpo.core.success import SuccessRule
from retain_grpo.runs.dump_file import dump_files
from retain_grpo.runs.dumps import Dumps, Judging
from retain_grpo.runs.prompt_set import VALIDATION


class Validation:
    """A `validation_data_dir`, and how its samples are judged."""

    def __init__(self, folder: Path, rule: SuccessRule | None = None, full_reward: float = 1.0) -> None:
        self._folder = folder
        self._judging = Judging(rule or SuccessRule(), (0, full_reward))

    def steps(self) -> list[int]:
        """The validated steps in the order of writing, which a resume from an earlier checkpoint changes."""
        files = dump_files(self._folder)
        return sorted(files, key=lambda step: files[step].stat().st_mtime)

    def pass_at_1(self, step: int, prompts: Collection[str] | None = None) -> float:
        """The share of that step's samples that succeeded, of all prompts or of those with these texts."""
        dumped = Dumps(self._folder, VALIDATION, self._judging).prompts
        visits = dumped.visits[dumped.visits.step == step]
        if prompts is not None:
            visits = visits[visits.prompt.map(dumped.text_of).isin(list(prompts))]
        return float(visits.successes.sum() / visits["count"].sum())
