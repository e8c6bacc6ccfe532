"""Loads a pretrained model as a policy. transformers is imported late, since the synthetic tasks run without it."""

from typing import Any

import torch

from benchmarks.common.policy import Policy
from retain_grpo.util.errors import RetainError

STOP = "\n"
_FROZEN_SHARE = 0.5  # of the layers, from the bottom up, which then need no backward pass


def load_policy(model: str, dtype: torch.dtype) -> Policy:
    """A model whose responses end with a line break. `model` is a hub name or a folder."""
    from transformers import AutoModelForCausalLM

    from benchmarks.common.language_model import LanguageModel
    from retain_grpo.evaluation.models import locate_model

    (end,) = load_tokenizer(model).encode(STOP, add_special_tokens=False)
    weights = AutoModelForCausalLM.from_pretrained(locate_model(model).weights, dtype=dtype)
    return LanguageModel(weights, end, _FROZEN_SHARE)


def load_tokenizer(model: str) -> Any:
    """The tokenizer of a plain model that this benchmark can train. Raises RetainError for any other."""
    from transformers import AutoTokenizer
    from transformers.utils.logging import disable_progress_bar

    from retain_grpo.evaluation.models import locate_model

    disable_progress_bar()
    source = locate_model(model)
    if source.adapter or source.shards:
        raise RetainError(f"{model} is an adapter or a sharded checkpoint. Merge it into a plain model first.")
    tokenizer = AutoTokenizer.from_pretrained(source.tokenizer)
    if len(tokenizer.encode(STOP, add_special_tokens=False)) != 1:
        raise RetainError(f"Responses end with a newline, which the tokenizer of {model} has no token for.")
    return tokenizer
