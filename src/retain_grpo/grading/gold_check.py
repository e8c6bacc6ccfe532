"""Finds gold answers that their own grader would never pass, before they can turn into a score of 0."""

from collections.abc import Collection, Sequence

from retain_grpo.grading.answers import ANSWER_FORMS
from retain_grpo.grading.golds import accepted_answers, texts_in
from retain_grpo.grading.problem import Problem
from retain_grpo.grading.workers import GradingPool
from retain_grpo.util.console import warn
from retain_grpo.util.errors import RetainError
from retain_grpo.util.progress import progress

# Many reward functions also ask for reasoning in tags.
_FORMS = (*ANSWER_FORMS, "<think>So.</think>\n<answer>{}</answer>", "<think>So.</think>\n\\boxed{{{}}}")
# A box cannot hold a gold answer whose braces do not balance. A box or a tag that holds only `?` or `{}` is empty.
_OUR_FORMS = ("\\boxed{{{}}}", "<answer>{}</answer>", "Answer: {}")
_MOST_CANDIDATES = 4
_EXAMPLES = 3
_CHECKED_AT_ONCE = 512


def failing_golds(pool: GradingPool, problems: Sequence[Problem]) -> dict[str, str]:
    """The problems whose own answer is no success in any of the usual ways to state it: a description for each id."""
    failing: dict[str, str] = {}
    with progress(None, "Checking gold answers", "problem", len(problems)) as bar:
        for start in range(0, len(problems), _CHECKED_AT_ONCE):
            some = problems[start : start + _CHECKED_AT_ONCE]
            failing |= _failing_among(pool, some)
            bar.update(len(some))
    return failing


def _failing_among(pool: GradingPool, problems: Sequence[Problem]) -> dict[str, str]:
    failing: dict[str, str] = {}
    untried = {problem.id: _attempts(pool, problem) for problem in problems}
    while trying := [(problem, untried[problem.id].pop(0)) for problem in problems if untried[problem.id]]:
        for (problem, _), grade in zip(trying, pool.grade(trying), strict=True):
            pool.check_scale(grade.score, grade.verdict)
            reason = grade.failure or "marked wrong"
            failing.setdefault(problem.id, f"{str(problem.ground_truth)[:80]!r} for {problem.text[:60]!r} ({reason})")
            if grade.success:
                del failing[problem.id]
                untried[problem.id].clear()
    return failing


def refuse_failing(name: str, failing: dict[str, str], total: int, solved: Collection[str] = ()) -> None:
    """Refuse the dataset `name`, of `total` problems, if it has failing gold answers that no real response clears.

    `solved` holds the ids of problems with a right response. A reward function may want a form that we did not try, or
    take unit tests for its ground truth. That shows when it passes a response to a problem whose gold answer it failed.
    """
    unsolved = {id_: description for id_, description in failing.items() if id_ not in solved}
    if failing and unsolved == failing:
        raise RetainError(
            f"{name}: {describe_failing(failing, total)}. Fix them, choose another grader with --grader or "
            "--reward_fn, or pass --skip_gold_check."
        )
    if unsolved and len(failing) < total:
        warn(f"{name}: {describe_failing(unsolved, total)}. No response to them is right, so pass@k may be too low.")


def describe_failing(failing: dict[str, str], total: int) -> str:
    """A clause that counts the failing gold answers and gives a few of them."""
    examples = "; ".join(list(failing.values())[:_EXAMPLES])
    return f"{len(failing)} of {total} gold answers do not pass their own grader, such as {examples}"


def _attempts(pool: GradingPool, problem: Problem) -> list[str]:
    """Responses that state the gold answer, the likeliest to pass first. There is always at least one."""
    if not pool.grader.is_ours:
        candidates = texts_in(problem.ground_truth)[:_MOST_CANDIDATES] or [""]
        return [form.format(candidate) for candidate in candidates for form in _FORMS]
    try:
        golds = accepted_answers(problem.ground_truth)
    except RetainError:  # grading will give this error as the reason
        return [""]
    return [form.format(gold) for form in _OUR_FORMS for gold in golds]
