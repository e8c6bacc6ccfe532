"""Each prompt's latest successful response. The tokens of a run's responses wait on disk until they are drawn."""

import math
from collections import OrderedDict
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

from retain_grpo.core.draw_pool import DrawPool
from retain_grpo.util.types import Bools, PromptKey

# What a response counts against the bound besides its tokens.
ENTRY_OVERHEAD_BYTES = 400
UNKNOWN_STEP = -1
# What called a response a success: the reward function with its arguments, and the success rule, as JSON values.
Scorer = Mapping[str, Any]


class Shape(NamedTuple):
    """The size of a kept response, which is known with no look at its tokens."""

    prompt_tokens: int
    response_tokens: int
    scored: bool  # whether it has log-probabilities
    masked: bool  # whether it has a loss mask

    @property
    def tokens(self) -> int:
        """The length of prompt and response together."""
        return self.prompt_tokens + self.response_tokens

    @property
    def nbytes(self) -> int:
        """What it counts against the store's bound."""
        return 4 * self.tokens + (4 * self.scored + self.masked) * self.response_tokens + ENTRY_OVERHEAD_BYTES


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
    key: PromptKey | None = None  # its prompt's, by which its images are found; the store sets it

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
    def shape(self) -> Shape:
        scored = self.log_probs is not None
        return Shape(len(self.prompt_ids), len(self.response_ids), scored, masked=self.loss_mask is not None)

    @property
    def nbytes(self) -> int:
        """What it counts against the store's bound."""
        return self.shape.nbytes


@dataclass(slots=True)
class KeptEntry:
    """All that the store knows of one prompt's response. A new response gets a new entry, so nothing outlives it.

    Its tokens are either `held`, or on disk under its `digest`.
    """

    shape: Shape
    step: int = UNKNOWN_STEP  # these four as in KeptResponse
    reward: float = math.nan
    pass_rate: float = math.nan
    scored_by: Scorer | None = None
    slip: float = math.nan  # the response's mean slip when it was last anchored; NaN if unknown
    rescues: int = 0  # how many groups the response has rescued
    digest: bytes | None = None  # of the response's arrays, once a writer has computed it
    held: KeptResponse | None = None  # only its arrays count


class Disk(Protocol):
    """Where the tokens are that a store no longer holds."""

    def read(self, digest: bytes) -> KeptResponse:
        """The arrays of the response with this digest."""


class KeptResponses:
    """The store of kept responses: at most one for each prompt, within a bound on their bytes if one is set.

    `kept[key]` is a prompt's response, which may cost a read from `disk`. `kept.entry(key)` has all but its tokens, and
    reads nothing. A new response is held in memory until a writer has put it on disk and calls `release`.

    Beyond the bound, the one that was kept longest ago is evicted, and those of protected prompts go last. What a
    training step calls costs the same however many responses there are.
    """

    def __init__(self, max_mb: float | None = None) -> None:
        self.disk: Disk | None = None
        self.nbytes = 0
        self.held_bytes = 0  # of those, the part that is in memory
        self.evicted = 0  # since this store was made
        self.evicted_protected = 0  # of those
        self._max_mb = max_mb
        self._protected: Container[PromptKey] = ()
        self._entries: dict[PromptKey, KeptEntry] = {}  # oldest first
        self._unscored_count = 0
        # Indexes of the entries, so that no write, eviction or draw has to search.
        self._held: dict[PromptKey, None] = {}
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
        entry = self._entries[key]
        arrays = entry.held
        if arrays is None:
            assert self.disk is not None and entry.digest is not None, "whoever releases tokens sets the disk"
            arrays = self.disk.read(entry.digest)
        return replace(
            arrays, step=entry.step, reward=entry.reward, pass_rate=entry.pass_rate, scored_by=entry.scored_by, key=key
        )

    def entry(self, key: PromptKey) -> KeptEntry:
        """The prompt's record, whose `slip`, `rescues` and `digest` the caller may set."""
        return self._entries[key]

    def entries(self) -> list[KeptEntry]:
        """Every record, in the order of the prompts."""
        return list(self._entries.values())

    def keep(self, key: PromptKey, response: KeptResponse) -> None:
        """Make `response` the prompt's kept one, and the newest of the store. Others may be evicted for it."""
        origin = (response.step, response.reward, response.pass_rate, response.scored_by)
        self.add(key, KeptEntry(response.shape, *origin, held=response))

    def add(self, key: PromptKey, entry: KeptEntry) -> None:
        """As `keep`, for a response whose tokens may be on disk."""
        if key in self._entries:
            self._drop_entry(key)
        else:
            self.draws.add(key)
        self._entries[key] = entry
        self._count(key, +1)
        if key not in self._protected:
            self._unprotected[key] = None
        self._evict()

    def remove(self, key: PromptKey) -> None:
        """Drop the prompt's response. This does not count as an eviction."""
        self._drop_entry(key)
        self.draws.remove(key)

    def held(self) -> list[PromptKey]:
        """The prompts whose tokens are in memory."""
        return list(self._held)

    def release(self, key: PromptKey) -> None:
        """Forget the prompt's tokens. `disk` must have them, under the entry's digest."""
        self._count(key, -1)
        self._entries[key].held = None
        self._count(key, +1)

    def confirm(self, key: PromptKey, reward: float, scored_by: Scorer) -> None:
        """Record that another scorer also calls the response a success. It keeps its turn for eviction."""
        entry = self._entries[key]
        entry.reward = reward
        entry.scored_by = scored_by

    def protect(self, keys: Container[PromptKey]) -> None:
        """Name the prompts, kept yet or not, that are evicted only when no other is left."""
        self._protected = keys
        self._unprotected = OrderedDict.fromkeys(key for key in self if key not in keys)

    def set_bound(self, max_mb: float | None) -> None:
        """Change the bound, and evict what no longer fits. None is no bound."""
        self._max_mb = max_mb
        self._evict()

    def unscored(self) -> list[PromptKey]:
        """The prompts whose response has no log-probabilities yet, oldest first."""
        # A run with anchors scores them at each step, so they are the newest, and the search ends early.
        newest_first = (key for key in reversed(self._entries) if not self._entries[key].shape.scored)
        return list(islice(newest_first, self._unscored_count))[::-1]

    def set_log_probs(self, scores: Mapping[PromptKey, ArrayLike]) -> None:
        """Give unscored responses their log-probabilities, each (response tokens,). Others may be evicted for them."""
        for key, log_probs in scores.items():
            entry = self._entries[key]
            assert not entry.shape.scored, f"{key} has been scored already"
            scored = replace(self[key], log_probs=np.asarray(log_probs).astype(np.float32))
            self._count(key, -1)
            entry.held = scored
            entry.shape = scored.shape
            entry.digest = None
            self._count(key, +1)
        self._evict()

    def _evict(self) -> None:
        while self._max_mb is not None and self.nbytes > self._max_mb * 2**20:
            self.evicted += 1
            self.evicted_protected += not self._unprotected
            self.remove(next(iter(self._unprotected or self._entries)))

    def _drop_entry(self, key: PromptKey) -> None:
        self._count(key, -1)
        del self._entries[key]
        self._unprotected.pop(key, None)

    def _count(self, key: PromptKey, sign: int) -> None:
        """Add the prompt's entry to the totals and to the index of held tokens, or with a `sign` of -1 take it out."""
        entry = self._entries[key]
        self.nbytes += sign * entry.shape.nbytes
        self._unscored_count += sign * (not entry.shape.scored)
        if entry.held is not None:
            self.held_bytes += sign * entry.shape.nbytes
            if sign > 0:
                self._held[key] = None
            else:
                del self._held[key]
