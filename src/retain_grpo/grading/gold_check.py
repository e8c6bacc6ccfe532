"""Finds gold answers that their own grader would never pass, before they can turn into a score of 0."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from retain_grpo.grading.answers import ANSWER_FORMS
from retain_grpo.grading.golds import accepted_answers, texts_in
from retain_grpo.grading.graders import MATH_VERIFY
from retain_grpo.grading.problem import Problem
from retain_grpo.grading.workers import GradingPool
from retain_grpo.util.console import warn
from retain_grpo.util.errors import RetainError

# Many reward functions also ask for reasoning in tags.
_FORMS = (*ANSWER_FORMS, "<think>So.</think>\n<answer>{}</answer>", "<think>So.</think>\n\\boxed{{{}}}")
_MOST_CANDIDATES = 4
_PROBLEMS_AT_ONCE = 512
_EXAMPLES = 3


@dataclass(frozen=True)
class FailingGold:
    problem: Problem
    reason: str


def failing_golds(pool: GradingPool, problems: Sequence[Problem]) -> list[FailingGold]:
    """The problems whose own answer is not a success, in any of the usual ways to state it."""
    batches = (problems[start : start + _PROBLEMS_AT_ONCE] for start in range(0, len(problems), _PROBLEMS_AT_ONCE))
    return [failing for batch in batches for failing in _failing_in(pool, batch)]


def settle_failing(name: str, failing: list[FailingGold], solved: set[str], total: int) -> None:
    """Refuse, unless real responses clear the gold answers. `solved` holds the ids of problems with a right response.

    A reward function may want a form that we did not try, or take unit tests for its ground truth. That shows when
    it passes a real response to a problem whose gold answer it failed.
    """
    unsolved = [each for each in failing if each.problem.id not in solved]
    if len(unsolved) == len(failing):
        refuse_failing(name, failing, total)
    elif unsolved and len(failing) < total:
        warn(f"{name}: {describe_failing(unsolved, total)}. No response to them is right, so pass@k may be too low.")


def describe_failing(failing: list[FailingGold], total: int) -> str:
    examples = (
        f"{str(each.problem.ground_truth)[:80]!r} for {each.problem.text[:60]!r} ({each.reason})"
        for each in failing[:_EXAMPLES]
    )
    return f"{len(failing)} of {total} gold answers do not pass their own grader, such as {'; '.join(examples)}"


def refuse_failing(name: str, failing: list[FailingGold], total: int) -> None:
    if failing:
        raise RetainError(
            f"{name}: {describe_failing(failing, total)}. Fix them, choose another grader with --grader or "
            "--reward_fn, or pass --skip_gold_check."
        )


def _failing_in(pool: GradingPool, problems: Sequence[Problem]) -> list[FailingGold]:
    attempts = {position: _attempts(pool, problem) for position, problem in enumerate(problems)}
    reasons: dict[int, str] = {}
    while trying := {position: text for position, texts in attempts.items() for text in islice(texts, 1)}:
        grades = pool.grade([(problems[position], text) for position, text in trying.items()])
        for position, grade in zip(trying, grades, strict=True):
            pool.check_scale(grade.score, grade.verdict)
            reasons.setdefault(position, grade.failure or "marked wrong")
            if grade.success:
                del attempts[position]
    return [FailingGold(problems[position], reasons[position]) for position in attempts]


def _attempts(pool: GradingPool, problem: Problem) -> Iterator[str]:
    """Responses that state the gold answer. There is always at least one."""
    if pool.grader.source == MATH_VERIFY:
        try:
            golds = accepted_answers(problem.ground_truth)
        except RetainError:  # grading will give this error as the reason
            golds = [""]
        # A box cannot hold a gold answer whose braces do not balance.
        return (form.format(gold) for form in ("\\boxed{{{}}}", "<answer>{}</answer>") for gold in golds)
    candidates = texts_in(problem.ground_truth)[:_MOST_CANDIDATES] or [""]
    return (form.format(candidate) for candidate in candidates for form in _FORMS)
