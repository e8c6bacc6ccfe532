"""From graded responses to a dataset's figures."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import combinations
from typing import Any

import numpy as np

from retain_grpo.core.passk import pass_at_k
from retain_grpo.evaluation.pipeline import Record
from retain_grpo.grading.workers import TIMEOUT
from retain_grpo.util.intervals import rate_interval

_MOST_SUBSETS = 200
_PREVIEW_CHARACTERS = 200
# Each response is in exactly one of the first five.
_COUNTS = (
    *("right", "wrong", "truncated", "timeouts", "grader_errors"),
    *("reached_token_limit", "no_answer", "guessed", "guessed_right"),
)


class DatasetMetrics:
    """One dataset's figures. Call `add` with each graded record, and then `summary`. No response's text is kept."""

    def __init__(self) -> None:
        self.first_error: str | None = None
        self._previews: dict[str, str] = {}  # this and the next three are by the problem's id
        self._votes: dict[str, list[int | None]] = defaultdict(list)  # 0 if right, or the hash of a wrong answer
        self._text_golds: dict[str, str] = {}
        self._truncated: Counter[str] = Counter()
        self._unknown: set[str] = set()  # the counts that some response cannot be placed in
        self._counts: Counter[str] = Counter()
        self._lengths: dict[str, list[int]] = {"tokens": [], "characters": []}

    def add(self, record: Record) -> None:
        self._previews.setdefault(record["id"], record["problem"][:_PREVIEW_CHARACTERS])
        columns = (record[name] for name in ("successes", "answers", "failures", "truncated", "guessed"))
        for right, answer, failure, cut, guessed in zip(*columns, strict=True):
            # All right answers are one answer, however they are spelt.
            self._votes[record["id"]].append(0 if right else None if answer is None else hash(answer) | 1)
            if failure is None:
                self._counts["right" if right else "truncated" if cut else "wrong"] += 1
                self._counts["no_answer"] += answer is None and not right
                self._counts["guessed"] += bool(guessed)
                self._counts["guessed_right"] += bool(guessed and right)
                if guessed is None:  # under a reward function
                    self._unknown |= {"guessed", "guessed_right"}
            elif failure == TIMEOUT:
                self._counts["timeouts"] += 1
            else:
                self._counts["grader_errors"] += 1
                self.first_error = self.first_error or failure
            self._counts["reached_token_limit"] += bool(cut)
            self._truncated[record["id"]] += bool(cut and not right)
            if cut is None:  # in another tool's file
                self._unknown.add("reached_token_limit")
        if record["gold_is_text"]:
            self._text_golds[record["id"]] = str(record["ground_truth"])[:_PREVIEW_CHARACTERS]
        self._lengths["tokens"].extend(length for length in record["tokens"] if length is not None)
        self._lengths["characters"].extend(map(len, record["responses"]))

    def summary(self, ks: Sequence[int]) -> dict[str, Any]:
        """The dataset's entry in an evaluation file."""
        rows = [
            {
                "id": id_,
                "problem": self._previews[id_],
                "n": len(votes),
                "c": votes.count(0),
                "truncated": self._truncated[id_],
            }
            for id_, votes in self._votes.items()
        ]
        n, c = np.array([(row["n"], row["c"]) for row in rows]).T
        majorities = {k: [majority(votes, k) for votes in self._votes.values()] for k in ks}
        rates = {k: pass_at_k(n, c, k) for k in ks}
        counts = {name: None if name in self._unknown else self._counts[name] for name in _COUNTS}
        return {
            "n_problems": len(rows),
            "pass_at_k": {f"pass@{k}": float(rates[k].mean()) for k in ks},
            "pass_at_k_interval": {f"pass@{k}": rate_interval(rates[k]) for k in ks},
            "majority_at_k": {f"maj@{k}": float(np.mean(majorities[k])) for k in ks},
            "never_correct": int((c == 0).sum()),
            "always_correct": int((c == n).sum()),
            "responses": {"total": int(n.sum()), **counts},
            "response_length": {unit: _spread(lengths) for unit, lengths in self._lengths.items() if lengths},
            "golds_compared_as_text": self._text_golds,
            "per_problem": rows,
        }


def doubtful_shares(dataset: dict[str, Any]) -> dict[str, float | None]:
    """The shares of a dataset's responses that were cut off, guessed and unanswered. None where that is unknown."""
    counts = dataset.get("responses", {})  # older files lack some counts, and MemPO's lack all
    names = {"cut_off": "reached_token_limit", "guessed": "guessed", "unanswered": "no_answer"}
    return {
        share: None if counts.get(name) is None else counts[name] / counts["total"] for share, name in names.items()
    }


def majority(votes: Sequence[int | None], k: int) -> float:
    """The chance that vote 0 wins among k of `votes`. Ties are split, and None abstains."""
    if k == 1 or 0 not in votes:
        return votes.count(0) / len(votes)
    subsets: Any = combinations(range(len(votes)), k)
    if math.comb(len(votes), k) > _MOST_SUBSETS:
        subsets = np.random.default_rng(0).random((_MOST_SUBSETS, len(votes))).argsort(axis=1)[:, :k].tolist()
    wins = []
    for subset in subsets:
        counts = Counter(votes[position] for position in subset if votes[position] is not None)
        leaders = [vote for vote, count in counts.items() if count == max(counts.values())]
        wins.append(1 / len(leaders) if 0 in leaders else 0.0)
    return float(np.mean(wins))


def _spread(lengths: list[int]) -> dict[str, float]:
    median, p95 = np.quantile(lengths, [0.5, 0.95], method="inverted_cdf")
    return {"mean": float(np.mean(lengths)), "median": int(median), "p95": int(p95), "max": max(lengths)}
