"""Each prompt's latest successful response, within a memory bound."""

import math
from collections import OrderedDict
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from retain_grpo.core.draw_pool import DrawPool
from retain_grpo.util.types import Bools, PromptKey

# The record, its array headers and its dict slot.
ENTRY_OVERHEAD_BYTES = 400
UNKNOWN_STEP = -1
# What called a response a success: the reward function with its arguments, and the success rule, as JSON values.
Scorer = Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class KeptResponse:
    """One successful response as tokens, with its prompt's tokens and where it came from."""

    prompt_ids: NDArray[np.int32]
    response_ids: NDArray[np.int32]
    log_probs: NDArray[np.float32] | None = None  # the paper's q_t, (response tokens,); only for anchors
    step: int = UNKNOWN_STEP
    reward: float = math.nan
    pass_rate: float = math.nan  # of the group that it came from
    loss_mask: Bools | None = None  # false at response tokens that a tool or a user wrote; None if there are none
    scored_by: Scorer | None = None  # None for one that this launch kept
    key: PromptKey | None = None  # its prompt's, by which its images are found; `keep` sets it

    @classmethod
    def of(
        cls,
        prompt_ids: ArrayLike,
        response_ids: ArrayLike,
        log_probs: ArrayLike | None = None,
        loss_mask: ArrayLike | None = None,
    ) -> "KeptResponse":
        """A response from token ids in any array type, copied so that it never pins the batch that it came from.

        `prompt_ids` is (prompt tokens,), and the others are (response tokens,). A mask of all ones is stored as None.
        """
        return cls(
            np.asarray(prompt_ids).astype(np.int32),
            np.asarray(response_ids).astype(np.int32),
            None if log_probs is None else np.asarray(log_probs).astype(np.float32),
            loss_mask=None if loss_mask is None or np.asarray(loss_mask).all() else np.asarray(loss_mask).astype(bool),
        )

    @property
    def policy_tokens(self) -> Bools:
        """Which of the response's tokens the policy wrote, (response tokens,)."""
        return np.ones(len(self.response_ids), dtype=bool) if self.loss_mask is None else self.loss_mask

    @property
    def tokens(self) -> int:
        """The length of prompt and response together."""
        return len(self.prompt_ids) + len(self.response_ids)

    @property
    def nbytes(self) -> int:
        """What it counts against the store's bound."""
        arrays = (self.prompt_ids, self.response_ids, self.log_probs, self.loss_mask)
        return sum(array.nbytes for array in arrays if array is not None) + ENTRY_OVERHEAD_BYTES


@dataclass(slots=True)
class KeptEntry:
    """All that the store holds for one prompt. A new response gets a new entry, so nothing outlives its response."""

    response: KeptResponse
    slip: float = math.nan  # the response's mean slip when it was last anchored; NaN if unknown
    rescues: int = 0  # how many groups the response has rescued
    digest: bytes | None = None  # of the response's arrays, once a save has computed it


class KeptResponses:
    """The store of kept responses: at most one for each prompt, within a bound on their bytes.

    `kept[key]` is a prompt's response. Beyond the bound, the one that was kept longest ago is evicted, and those of
    protected prompts go last. What a training step calls costs the same however many responses there are.
    """

    def __init__(self, max_mb: float = math.inf) -> None:
        self.nbytes = 0
        self.evicted = 0  # since this store was made
        self.evicted_protected = 0  # of those
        self._max_bytes = max_mb * 2**20
        self._protected: Container[PromptKey] = ()
        self._entries: OrderedDict[PromptKey, KeptEntry] = OrderedDict()  # oldest first
        self._unscored_count = 0
        # Two indexes of the entries, so that neither an eviction nor a draw has to search.
        self._unprotected: OrderedDict[PromptKey, None] = OrderedDict()
        self.draws = DrawPool()

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[PromptKey]:
        """The prompts, beginning with the one whose response was kept longest ago."""
        return iter(self._entries)

    def __contains__(self, key: object) -> bool:
        return key in self._entries

    def __getitem__(self, key: PromptKey) -> KeptResponse:
        return self._entries[key].response

    def entry(self, key: PromptKey) -> KeptEntry:
        """The prompt's record, whose `slip`, `rescues` and `digest` the caller may set."""
        return self._entries[key]

    def keep(self, key: PromptKey, response: KeptResponse) -> None:
        """Make `response` the prompt's kept one, and the newest of the store. Others may be evicted for it."""
        if key in self._entries:
            self._drop_entry(key)
        else:
            self.draws.add(key)
        self._entries[key] = KeptEntry(replace(response, key=key))
        self.nbytes += response.nbytes
        self._unscored_count += response.log_probs is None
        if key not in self._protected:
            self._unprotected[key] = None
        self._evict()

    def remove(self, key: PromptKey) -> None:
        """Drop the prompt's response. This does not count as an eviction."""
        self._drop_entry(key)
        self.draws.remove(key)

    def confirm(self, key: PromptKey, reward: float, scored_by: Scorer) -> None:
        """Record that another scorer also calls the response a success. It keeps its turn for eviction."""
        entry = self._entries[key]
        entry.response = replace(entry.response, reward=reward, scored_by=scored_by)

    def protect(self, keys: Container[PromptKey]) -> None:
        """Name the prompts, kept yet or not, that are evicted only when no other is left."""
        self._protected = keys
        self._unprotected = OrderedDict.fromkeys(key for key in self if key not in keys)

    def set_bound(self, max_mb: float) -> None:
        """Change the bound, and evict what no longer fits."""
        self._max_bytes = max_mb * 2**20
        self._evict()

    def unscored(self) -> list[PromptKey]:
        """The prompts whose response has no log-probabilities yet, oldest first."""
        # A run with anchors scores them at each step, so they are the newest, and the search ends early.
        newest_first = (key for key in reversed(self._entries) if self[key].log_probs is None)
        return list(islice(newest_first, self._unscored_count))[::-1]

    def set_log_probs(self, scores: Mapping[PromptKey, ArrayLike]) -> None:
        """Give unscored responses their log-probabilities, each (response tokens,). Others may be evicted for them."""
        for key, log_probs in scores.items():
            entry = self._entries[key]
            assert entry.response.log_probs is None, f"{key} has been scored already"
            stored = np.asarray(log_probs).astype(np.float32)
            entry.response = replace(entry.response, log_probs=stored)
            entry.digest = None
            self.nbytes += stored.nbytes
            self._unscored_count -= 1
        self._evict()

    def _evict(self) -> None:
        while self.nbytes > self._max_bytes:
            self.evicted += 1
            self.evicted_protected += not self._unprotected
            self.remove(next(iter(self._unprotected or self._entries)))

    def _drop_entry(self, key: PromptKey) -> None:
        response = self._entries.pop(key).response
        self.nbytes -= response.nbytes
        self._unscored_count -= response.log_probs is None
        self._unprotected.pop(key, None)
