"""An agent loop that makes up long responses in no time, so that a CPU can move a batch of a real run's size.

A run loads it as `actor_rollout_ref.model.external_lib`.
"""

from typing import Any

import numpy as np
import torch
from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopMetrics, AgentLoopOutput, register
from verl.utils import torch_functional

from retain_grpo.cpu.agent_loop import SEED_COLUMN

NAME = "long_responses"
VOCABULARY = 13  # the tiny model's special tokens and digits. Logits over more would take most of the time


def _log_probs_at_once(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return logits.log_softmax(dim=-1).gather(-1, labels[..., None])[..., 0]


# On a CPU verl's workers take the tokens one at a time, which would cost minutes a step. The driver is unaffected.
torch_functional.logprobs_from_logits_v2 = _log_probs_at_once


@register(NAME)
class LongResponses(AgentLoopBase):
    """Answers with random tokens and the end token. Lengths are uniform, from an eighth of the limit to all of it."""

    async def run(self, sampling_params: dict[str, Any], **row: Any) -> AgentLoopOutput:
        rng = np.random.default_rng([int(row[SEED_COLUMN]), row.get("session_id", 0)])
        limit = self.rollout_config.response_length
        length = int(rng.integers(limit // 8, limit)) + 1
        first_character = len(self.tokenizer.all_special_ids)
        text = rng.integers(first_character, VOCABULARY, length - 1)
        return AgentLoopOutput(
            prompt_ids=self.tokenizer.encode(row["raw_prompt"][0]["content"]),
            response_ids=[*text.tolist(), self.tokenizer.eos_token_id],
            response_mask=[1] * length,
            response_logprobs=[-np.log(VOCABULARY)] * length,
            num_turns=2,
            metrics=AgentLoopMetrics(),
            extra_fields={"min_global_steps": 0, "max_global_steps": 0},
        )
