"""Problems and their rewards. Where right responses can be listed, a pass rate is a probability, and not a count."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from benchmarks.common.policy import FREE, PAD, Policy, response_mask
from retain_grpo.core.passk import pass_at_k
from retain_grpo.util.types import Bools, Floats, Ints

Tokens = tuple[int, ...]
# A problem is mastered once its pass rate reaches the first, and has lapsed if that later falls to the second.
MASTERED_AT = 0.9
LAPSED_AT = 0.5
# Measuring goes in chunks that stay in a CPU's cache, or that keep a GPU busy.
_CHUNK_ROWS = {"cpu": 1024, "cuda": 8192}


@dataclass(frozen=True)
class Problem:
    """A prompt, and the templates of its right responses. The reward ignores a place that is FREE in a template.

    Where there are too many to list, `answers` holds one, and `check` says which rows of prompts and responses are
    right. All problems of a task then have the same `check`.
    """

    prompt: Tokens
    answers: Sequence[Tokens]
    sound: Tokens | None = None  # where a wrong chain of thought can be rewarded, the template of the right one
    late: bool = False  # whether it joins the training data only halfway through
    check: Callable[[Ints, Ints], Bools] | None = None
    source: str = ""  # as a dataset's `data_source`, within which `keep_max_luck` counts answers


@dataclass(frozen=True)
class Split:
    """The problems of one task, for one seed. Late problems stand last."""

    training: list[Problem]
    held_out: list[Problem]


class ProblemSet:
    """Problems as arrays, with their rewards and pass rates. A problem is named by its position.

    Responses have `response_length` tokens, or else as many as the longest answer. `samples` is how many fillings of
    its FREE places a problem's pass rate is averaged over or, under a `check`, how many responses.
    """

    def __init__(
        self, problems: Sequence[Problem], end: int, response_length: int | None = None, samples: int = 12
    ) -> None:
        answers = [answer for problem in problems for answer in problem.answers]
        prompt_length = max(len(problem.prompt) for problem in problems)
        self.end = end
        self.response_length = response_length or max(map(len, answers))
        self.prompts: Ints = np.array([(PAD,) * (prompt_length - len(each.prompt)) + each.prompt for each in problems])
        self.answers = self.padded(answers)
        self.owner: Ints = np.repeat(np.arange(len(problems)), [len(problem.answers) for problem in problems])
        self.sources = [problem.source for problem in problems]
        self._first_answer = np.searchsorted(self.owner, np.arange(len(problems) + 1))
        self._sound = self.padded([problem.sound or (FREE,) * self.response_length for problem in problems])
        self._samples = samples
        self._check = problems[0].check

    def __len__(self) -> int:
        return len(self.prompts)

    def padded(self, responses: Sequence[Tokens | np.ndarray]) -> Ints:
        """Responses of any lengths as one array, (responses, response length)."""
        tokens = np.full((len(responses), self.response_length), self.end)
        for row, response in zip(tokens, responses, strict=True):
            row[: len(response)] = response
        return tokens

    def tokens(self, problem: Ints, responses: Ints) -> int:
        """How many tokens these rows have, in prompts and responses."""
        return int((self.prompts[problem] != PAD).sum() + response_mask(responses, self.end).sum())

    def rewards(self, problem: Ints, responses: Ints) -> Floats:
        """1 for each response that fits one of its problem's answers, else 0: (rows,)."""
        if self._check is not None:
            return self._check(self.prompts[problem], responses).astype(np.float64)
        first = self._first_answer[problem]
        last = self._first_answer[problem + 1] - 1
        right = np.zeros(len(problem), dtype=bool)
        for offset in range((last - first).max(initial=0) + 1):
            right |= _fits(responses, self.answers[np.minimum(first + offset, last)])
        return right.astype(np.float64)

    def truth_of(self, problem: int) -> bytes:
        """What a dataset would give as the problem's ground truth: the tokens that the reward reads."""
        answers = self.answers[self._first_answer[problem] : self._first_answer[problem + 1]]
        return answers[(answers != FREE) & (answers != self.end)].tobytes()

    def is_lucky(self, problem: Ints, successes: Ints) -> Bools:
        """Which rewarded responses reached their answer by a wrong chain of thought: (rows,)."""
        return ~_fits(successes, self._sound[problem])

    def pass_rates(self, policy: Policy) -> Floats:
        """Each problem's probability of a right response, (problems,). It is exact if all are listed in full."""
        if self._check is not None:
            return self._successes_among(self._samples, policy) / self._samples
        return np.bincount(self.owner, self._chances(policy)).clip(0, 1)

    def diversity(self, policy: Policy) -> float:
        """The effective number of right answers a prompt: exp of their entropy, given that the answer is right."""
        if len(self.answers) == len(self):
            return 1.0
        chances = self._chances(policy) + 1e-300
        shares = chances / np.bincount(self.owner, chances)[self.owner]
        return float(np.exp(np.bincount(self.owner, -shares * np.log(shares))).mean())

    def pass_at(self, k: int, policy: Policy) -> float:
        """The mean pass@k. It is exact where pass rates are, and otherwise the unbiased estimate from 2k samples."""
        if self._check is None and not (self.answers == FREE).any():
            return float(np.mean(1 - (1 - self.pass_rates(policy)) ** k))
        return float(pass_at_k(np.full(len(self), 2 * k), self._successes_among(2 * k, policy), k).mean())

    def entropy(self, policy: Policy) -> float:
        """Nats a token along sampled responses: over the FREE places if there are any, else over all."""
        rng = np.random.default_rng(0)
        free = self.answers[self._first_answer[:-1]] == FREE
        counted = free if free.any() else ~free
        nats = []
        for problem in _in_chunks(np.repeat(np.arange(len(self)), 4), policy):
            responses = self.sample(policy, problem, rng)
            entropies = policy.entropies(self.prompts[problem], responses)
            nats.append(entropies[counted[problem] & response_mask(responses, self.end)])
        return float(np.concatenate(nats).mean())

    def sample(self, policy: Policy, problem: Ints, rng: np.random.Generator) -> Ints:
        """One response to each of these problems, (rows, response length)."""
        anything = np.full((len(problem), self.response_length), FREE)
        return policy.sample(self.prompts[problem], anything, rng).tokens

    def _successes_among(self, samples: int, policy: Policy) -> Floats:
        """How many of so many responses to each problem are right, (problems,). The draws are always the same."""
        rng = np.random.default_rng(0)
        successes = np.zeros(len(self))
        for problem in _in_chunks(np.repeat(np.arange(len(self)), samples), policy):
            np.add.at(successes, problem, self.rewards(problem, self.sample(policy, problem, rng)))
        return successes

    def _chances(self, policy: Policy) -> Floats:
        """The probability of each answer, (answers,). Only FREE places are sampled, and the rest is multiplied out."""
        has_free_places = (self.answers == FREE).any()
        samples = self._samples if has_free_places else 1
        rng = np.random.default_rng(0)  # the same draws every time, so that a rate moves only if the policy does
        chances = []
        for rows in _in_chunks(np.repeat(np.arange(len(self.answers)), samples), policy):
            prompts = self.prompts[self.owner[rows]]
            template = self.answers[rows]
            if has_free_places:
                drawn = policy.sample(prompts, template, rng)
                forced = np.where(template == FREE, 0.0, drawn.log_probs)
                chances.append(np.exp(forced.sum(axis=1)) * _fits(drawn.tokens, template))  # 0 if it ended early
            else:
                chances.append(np.exp(policy.score(prompts, template).sum(axis=1)))
        return np.concatenate(chances).reshape(-1, samples).mean(axis=1)


def _fits(responses: Ints, templates: Ints) -> Bools:
    return ((responses == templates) | (templates == FREE)).all(axis=1)


def _in_chunks(rows: Ints, policy: Policy) -> list[Ints]:
    size = _CHUNK_ROWS[next(policy.parameters()).device.type]
    return np.split(rows, range(size, len(rows), size))
