"""Scores kept responses outside training, with the run's own reward manager, so that its arguments apply."""

import asyncio
import copy
import math
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from omegaconf import DictConfig

from retain_grpo.core.kept import KeptResponse, KeptResponses
from retain_grpo.training.config.run_data import RunData
from retain_grpo.util.log import logger

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase
    from verl import DataProto

_SCORED_AT_ONCE = 256
_SECONDS_BETWEEN_LINES = 10


@dataclass(frozen=True)
class Score:
    """What the run's reward manager made of one response."""

    reward: float = math.nan
    info: dict[str, Any] = field(default_factory=dict)
    error: str = "a reward that is not a number"  # read only if the reward is NaN


def score_again(
    config: DictConfig, tokenizer: "PreTrainedTokenizerBase", data: RunData, kept: KeptResponses, keys: Sequence[str]
) -> list[Score]:
    """The score of each of these prompts' kept responses. Where the user's code fails, the reward is NaN."""

    async def score_all() -> list[Score]:
        from verl.trainer.ppo.reward import load_reward_manager

        manager = load_reward_manager(config, tokenizer, reward_router_address=None, reward_model_tokenizer=None)
        scores: list[Score] = []
        last_line = -math.inf
        for start in range(0, len(keys), _SCORED_AT_ONCE):
            if time.monotonic() - last_line >= _SECONDS_BETWEEN_LINES:
                logger.info("Scoring kept responses again: %d of %d.", start, len(keys))
                last_line = time.monotonic()
            batch = [_as_rollout(data.row(key), kept[key]) for key in keys[start : start + _SCORED_AT_ONCE]]
            scores += await asyncio.gather(*(_score(manager, rollout) for rollout in batch))
        return scores

    # In a thread of its own, since asyncio.run would leave the trainer's thread with no event loop.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, score_all()).result()


async def _score(manager: Any, rollout: "DataProto") -> Score:
    try:
        output = await manager.run_single(rollout)
        return Score(float(output["reward_score"]), output.get("reward_extra_info") or {})
    except (Exception, SystemExit) as error:  # the user's code
        return Score(error=repr(error)[:300])


def _as_rollout(row: dict[str, Any], response: KeptResponse) -> "DataProto":
    """One row, as verl's single-turn agent loop hands it to a reward manager."""
    from verl import DataProto

    prompt_ids = torch.from_numpy(response.prompt_ids).long()[None]
    response_ids = torch.from_numpy(response.response_ids).long()[None]
    input_ids = torch.cat([prompt_ids, response_ids], dim=1)
    tensors = {
        "prompts": prompt_ids,
        "responses": response_ids,
        "input_ids": input_ids,
        "attention_mask": torch.ones_like(input_ids),
        "position_ids": torch.arange(response.tokens)[None],
    }
    lengths = {"prompt_len": len(response.prompt_ids), "response_len": len(response.response_ids)}
    # A copy, since verl's managers write into `extra_info`.
    fields = copy.deepcopy({name: value for name, value in row.items() if not torch.is_tensor(value)})
    fields |= {"__num_turns__": 2, "tool_extra_fields": {}, **lengths}
    columns = {name: np.fromiter([value], dtype=object) for name, value in fields.items()}
    return DataProto.from_dict(tensors, columns)
