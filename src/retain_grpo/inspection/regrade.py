"""Grades kept responses again, with a function that the user names."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tqdm import tqdm

from retain_grpo.core.kept import KeptResponses, Scorer
from retain_grpo.grading.problem import Problem
from retain_grpo.grading.workers import GradingPool
from retain_grpo.inspection.browse import Decoder
from retain_grpo.util.errors import RetainError

_GRADED_AT_ONCE = 1024


@dataclass
class Regrading:
    """The outcome of grading kept responses again: their keys, by what the grader said."""

    confirmed: dict[str, float] = field(default_factory=dict)  # with the new reward
    rejected: list[str] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)  # with the error
    unknown: list[str] = field(default_factory=list)  # their prompt is in none of the files

    def apply(self, kept: KeptResponses, scorer: Scorer) -> None:
        """Remove the rejected responses from `kept`, and record that `scorer` passed the confirmed ones.

        Those with no verdict keep their old scorer, so a run under the new one still looks at them.
        """
        for key, reward in self.confirmed.items():
            kept.confirm(key, reward, scorer)
        for key in self.rejected:
            kept.remove(key)


def regrade(keys: Sequence[str], decoder: Decoder, problems: Mapping[str, Problem], pool: GradingPool) -> Regrading:
    """Grade the responses to `keys` against their `problems`. Raises RetainError if none gets a verdict."""
    result = Regrading(unknown=[key for key in keys if key not in problems])
    known = [key for key in keys if key in problems]
    if not known:
        raise RetainError(
            f"--train_file holds the prompt of none of the {len(keys)} responses. A prompt matches by data_source, "
            "index, text and ground truth, so give the files that the run trained on or protected."
        )
    pool.check_sources([problems[key] for key in known], "--train_file")
    with tqdm(total=len(known), desc="Grading", unit="response") as bar:
        for start in range(0, len(known), _GRADED_AT_ONCE):
            batch = known[start : start + _GRADED_AT_ONCE]
            grades = pool.grade([(problems[key], decoder.response(key)) for key in batch])
            for key, grade in zip(batch, grades, strict=True):
                pool.check_scale(grade.score, grade.verdict)
                if grade.score is None:
                    result.failed[key] = str(grade.failure)
                elif grade.success:
                    result.confirmed[key] = grade.score
                else:
                    result.rejected.append(key)
            bar.update(len(batch))
    if len(result.failed) == len(known):
        raise RetainError(f"The grader failed on every response, such as with {result.failed[known[0]]}.")
    return result
