"""Notices when the rule for success did not do what the user meant."""

import math
from collections import Counter

from retain_grpo.core.success import SuccessRule
from retain_grpo.grading.workers import GradingPool
from retain_grpo.store.journal import Record
from retain_grpo.util.console import warn


class SuccessCheck:
    """Give it every record, and then call `warn`."""

    def __init__(self, pool: GradingPool) -> None:
        self._pool = pool
        self._counts: Counter[str] = Counter()
        self._best = -math.inf
        self._worst = math.inf

    def add(self, record: Record) -> None:
        for score, verdict in zip(record["scores"], record["verdicts"], strict=True):
            if score is None:
                continue
            self._pool.check_scale(score, verdict)
            self._counts["by_score" if verdict is None else "by_verdict"] += 1
            self._best = max(self._best, score)
            self._worst = min(self._worst, score)
        self._counts["successes"] += sum(record["successes"])

    def warn(self) -> None:
        rule = self._pool.rule
        if rule.success_key not in (None, SuccessRule().success_key) and not self._counts["by_verdict"]:
            warn(f"The grader never returned --success_key {rule.success_key}, so the score decided what is right.")
        if rule.success_threshold is not None and self._counts["by_verdict"] and not self._counts["by_score"]:
            warn(
                f"--success_threshold did nothing, since the grader's `{rule.success_key}` decided every response. "
                "To judge by the score, add --success_key null."
            )
        if self._best > self._worst and not self._counts["successes"]:
            warn(
                f"Scores vary, up to {self._best:g}, and yet no response counts as right. If some should, name the "
                "reward function's verdict with --success_key, or set --success_threshold."
            )
