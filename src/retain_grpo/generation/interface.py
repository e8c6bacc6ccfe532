"""What every engine takes and returns."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol


@dataclass(frozen=True)
class Sampling:
    """How tokens are drawn. The defaults are verl's for training: the model's own distribution, uncut."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = -1
    ignore_eos: bool = False


@dataclass(frozen=True)
class Request:
    """A prompt to sample from, once for each seed. The prompt and `max_tokens` must fit the context together."""

    prompt_ids: tuple[int, ...]
    seeds: tuple[int, ...]
    max_tokens: int


@dataclass(frozen=True)
class Sample:
    """One response, as tokens. `truncated` says that it ended at `max_tokens`."""

    token_ids: list[int]  # with the end-of-sequence token, if one was drawn
    truncated: bool
    log_probs: list[float] | None = None


class Engine(Protocol):
    """Returns, for each request, one sample for each of its seeds."""

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Sample]]: ...


def derive_seed(*parts: Any) -> int:
    """Unrelated seeds for different `parts`. vLLM adds i for sample i, so neighbouring seeds would share samples."""
    return int.from_bytes(hashlib.blake2b(json.dumps(parts).encode(), digest_size=7).digest(), "big")
