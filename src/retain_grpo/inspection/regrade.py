"""Grades kept responses again, with the run's own reward function or one that the user names."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from retain_grpo.core.kept import KeptResponses, Scorer
from retain_grpo.grading.graders import VERL, Grader
from retain_grpo.grading.problem import Problem
from retain_grpo.grading.workers import GradingPool
from retain_grpo.inspection.browse import Decoder
from retain_grpo.store.provenance import source_file
from retain_grpo.store.scorer import RewardFunction
from retain_grpo.util.errors import RetainError
from retain_grpo.util.progress import progress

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


def choose_grader(run: Scorer | None, path: str | None, name: str | None, arguments: dict[str, Any] | None) -> Grader:
    """The reward function of the `run`, as its file is now, unless the user gave another's `path`.

    `name` and `arguments` are the user's too, or None. Raises RetainError where the run's own cannot be had, since
    another function would delete right responses.
    """
    own = RewardFunction.of(run)
    if path is not None and (own is None or source_file(path).name != own.file):
        return Grader(path, name or Grader.function, arguments or {})
    scored = f"The run scored with {(run or {}).get('reward_function', 'a reward that was not recorded')}"
    remedy = "Name the function to grade with in --reward_fn FILE, or choose a --grader."
    if own is None or (path is None and not own.is_whole_reward):
        raise RetainError(f"{scored}, which cannot be repeated outside a run. {remedy}")
    if own.file is None:
        return Grader(VERL, name or own.name, arguments or {})
    if path is None and not (own.path and source_file(own.path).is_file()):
        where = f"which is no longer at {own.path}" if own.path else "and the checkpoint does not say where that is"
        raise RetainError(f"{scored}, {where}. {remedy}")
    if own.has_arguments and arguments is None:
        raise RetainError(
            f"{scored}. A checkpoint does not store those arguments, as they may hold credentials. Give the run's "
            "reward.custom_reward_function.reward_kwargs in --reward_kwargs, or '{}' if it had none."
        )
    return Grader(path or str(own.path), name or own.name, arguments or {})


def judged_alike(kept: KeptResponses, keys: Sequence[str], run: Scorer | None) -> list[str]:
    """Those of `keys` whose responses the run's own function can judge as it did in training.

    It knows nothing of what an earlier stage's function passed, and outside a run it gets no tool's results.
    """

    def function_of(scorer: Scorer | None) -> tuple[str | None, str] | None:
        function = RewardFunction.of(scorer)
        return None if function is None else (function.file, function.name)

    alike = []
    for key in keys:
        entry = kept.entry(key)
        if not entry.shape.masked and function_of(entry.scored_by or run) == function_of(run):
            alike.append(key)
    return alike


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
    with progress(None, "Grading", "response", len(known)) as bar:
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
