"""Notices when the rule for success did not do what the user meant."""

from collections.abc import Iterable, Iterator

from retain_grpo.core.success import SuccessRule
from retain_grpo.grading.workers import GradingPool
from retain_grpo.store.journal import Record
from retain_grpo.util.console import warn


def with_success_check(records: Iterable[Record], pool: GradingPool) -> Iterator[Record]:
    """Pass graded records on, and after the last one warn of a setting of the rule that had no effect."""
    scores = set()
    verdicts = set()  # None where the score decided
    any_success = False
    for record in records:
        for score, verdict in zip(record["scores"], record["verdicts"], strict=True):
            if score is not None:
                pool.check_scale(score, verdict)
                scores.add(score)
                verdicts.add(verdict)
        any_success |= any(record["successes"])
        yield record
    if pool.rule.success_key not in (None, SuccessRule().success_key) and verdicts == {None}:
        warn(f"The grader never returned --success_key {pool.rule.success_key}, so the score decided what is right.")
    if pool.rule.success_threshold is not None and verdicts and None not in verdicts:
        warn(
            f"--success_threshold did nothing, since the grader's `{pool.rule.success_key}` decided every response. "
            "To judge by the score, add --success_key null."
        )
    if len(scores) > 1 and not any_success:
        warn(
            f"Scores vary, up to {max(scores):g}, and yet no response counts as right. If some should, name the "
            "reward function's verdict with --success_key, or set --success_threshold."
        )
