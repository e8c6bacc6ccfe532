"""Pass rates from the samples that verl's validation leaves in a folder."""

import json
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from retain_grpo.core.success import SuccessRule
from retain_grpo.runs.dumps import VERL_FIELDS


@dataclass(frozen=True)
class Validation:
    """A `validation_data_dir`, and how its samples are judged."""

    folder: Path
    rule: SuccessRule = field(default_factory=SuccessRule)
    full_reward: float = 1.0

    def steps(self) -> list[int]:
        """In the order in which they were written, which a resume from an earlier checkpoint changes."""
        return [int(path.stem) for path in sorted(self.folder.glob("*.jsonl"), key=lambda path: path.stat().st_mtime)]

    def pass_at_1(self, step: int, prompts: Collection[str] | None = None) -> float:
        """The share of that step's samples that succeeded, of all prompts or of those with these texts."""
        with (self.folder / f"{step}.jsonl").open(encoding="utf-8") as stream:
            samples = [sample for sample in map(json.loads, stream) if prompts is None or sample["input"] in prompts]
        successes = 0
        for sample in samples:
            returned = {name: value for name, value in sample.items() if name not in VERL_FIELDS}
            successes += self.rule.is_success(sample["score"], returned, self.full_reward)
        return successes / len(samples)
