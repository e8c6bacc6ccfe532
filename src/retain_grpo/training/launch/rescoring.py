"""Deals with kept responses that another reward function or success rule let through, before any is replayed."""

import asyncio
import copy
import math
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from omegaconf import DictConfig

from retain_grpo.core.kept import KeptResponse, KeptResponses, Scorer
from retain_grpo.store.scorer import changes
from retain_grpo.training.config.options import Options
from retain_grpo.training.config.run_data import RunData
from retain_grpo.training.launch.storage import only_validates
from retain_grpo.training.step.rollouts import RolloutJudge, Rollouts
from retain_grpo.util.errors import RetainError
from retain_grpo.util.log import logger

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase
    from verl import DataProto

_SCORED_AT_ONCE = 256
_SECONDS_BETWEEN_LINES = 10


@dataclass(frozen=True)
class _Result:
    """What the run's reward manager made of one response."""

    reward: float = math.nan
    info: dict[str, Any] = field(default_factory=dict)
    error: str = "a reward that is not a number"  # read only if the reward is NaN


@dataclass(frozen=True)
class Rescorer:
    """Applies `algorithm.on_reward_change` to the kept responses that a run has restored.

    `scorer` describes this run's reward function and success rule.
    """

    config: DictConfig
    options: Options
    data: RunData
    judge: RolloutJudge
    tokenizer: "PreTrainedTokenizerBase"
    scorer: Scorer

    def review(self, kept: KeptResponses, earlier: Scorer | None) -> set[str]:
        """Confirm or drop what another scorer kept, and return the dropped keys. `earlier` is the last run's scorer."""
        behind_the_means = {name: value for name, value in self.scorer.items() if name != "keep_key"}
        if changed := changes(earlier, behind_the_means):
            logger.warning(
                "The reward has changed: %s. The bank's means and the review schedule were measured under the old one, "
                "and follow the new one only as each prompt is visited.",
                "; ".join(changed),
            )
        if not self.options.memory.keeps_responses or only_validates(self.config):
            if self.options.start.on_reward_change != "rescore":
                logger.warning("algorithm.on_reward_change does nothing in this run, which replays no responses.")
            return set()
        stale = [str(key) for key in kept if changes(kept.entry(key).scored_by, self.scorer)]
        if not stale:
            return set()
        reasons = dict.fromkeys(phrase for key in stale for phrase in changes(kept.entry(key).scored_by, self.scorer))
        outcomes = self._settle(kept, stale)
        logger.warning(
            "%d kept responses were scored otherwise (%s), and algorithm.on_reward_change is %s: %s.",
            len(stale),
            "; ".join(reasons),
            self.options.start.on_reward_change,
            "; ".join(f"{count} {outcome}" for outcome, count in outcomes.items()),
        )
        return {key for key in stale if key not in kept}

    def _settle(self, kept: KeptResponses, stale: list[str]) -> Counter[str]:
        """Confirm or drop each of the `stale` responses. Returns how many met each outcome, in words for the log."""
        policy = self.options.start.on_reward_change
        sources = {prompt.data_source for prompt in self.data.prompts.values()}
        scores_text = self._scores_text_alone()
        outcomes: Counter[str] = Counter()
        rescorable = []
        for key in stale:
            if policy == "drop":
                kept.remove(key)
                outcomes["dropped"] += 1
            elif self.judge.source_of(key) not in sources:
                # A later stage's reward function says nothing about the sources of an earlier one.
                outcomes["left as they are, since this run scores no prompt of their data_source"] += 1
            elif policy == "keep":
                kept.confirm(key, kept.entry(key).reward, self.scorer)
                outcomes["taken on trust"] += 1
            elif key not in self.data.prompts:
                kept.remove(key)
                outcomes["dropped, since none of this run's files has their prompt and ground truth"] += 1
            elif not scores_text or kept.entry(key).shape.masked:
                kept.remove(key)
                outcomes["dropped, since their reward needs a reward model, tools or an agent loop"] += 1
            else:
                rescorable.append(key)
        outcomes.update(self._rescore(kept, rescorable) if rescorable else ())
        return outcomes

    def _scores_text_alone(self) -> bool:
        single_turn = "single_turn" in self.config.actor_rollout_ref.rollout.agent.default_agent_loop
        own_agents = "agent_name" in self.data.training.columns
        return single_turn and not own_agents and not self.config.reward.reward_model.enable

    def _rescore(self, kept: KeptResponses, keys: list[str]) -> Iterator[str]:
        """Score these responses again, and confirm or drop each. Yields each one's outcome, in words for the log."""
        # In a thread of its own, since asyncio.run would leave the trainer's thread with no event loop.
        with ThreadPoolExecutor(1) as thread:
            results = thread.submit(asyncio.run, self._score_all(kept, keys)).result()
        values = np.array([result.reward for result in results])
        rewards = self.judge.judge(Rollouts(keys, values, [result.info for result in results], lambda _rows: []))
        if not rewards.valid.any():
            raise RetainError(
                f"The reward has changed, and scoring the {len(keys)} kept responses again failed on all of them, such "
                f"as with {results[0].error}. Fix that, or set algorithm.on_reward_change to drop or keep."
            )
        first_error = next((result.error for result in results if not math.isfinite(result.reward)), None)
        judged = zip(keys, values.tolist(), rewards.success, rewards.keepable, strict=True)
        for key, reward, success, keepable in judged:
            if keepable:
                kept.confirm(key, reward, self.scorer)
                yield "still succeed"
            elif success:
                kept.remove(key)
                yield "dropped, since algorithm.keep_key refuses them"
            else:
                kept.remove(key)
                failed = f"dropped, since scoring them failed, such as with {first_error}"
                yield "dropped, since they no longer succeed" if math.isfinite(reward) else failed

    async def _score_all(self, kept: KeptResponses, keys: Sequence[str]) -> list[_Result]:
        """Score responses with the run's own reward manager, so that its arguments and length penalty apply."""
        from verl.trainer.ppo.reward import load_reward_manager

        manager = load_reward_manager(
            self.config, self.tokenizer, reward_router_address=None, reward_model_tokenizer=None
        )
        results: list[_Result] = []
        last_line = -math.inf
        for start in range(0, len(keys), _SCORED_AT_ONCE):
            if time.monotonic() - last_line >= _SECONDS_BETWEEN_LINES:
                logger.info("Scoring kept responses again: %d of %d.", start, len(keys))
                last_line = time.monotonic()
            batch = [_as_rollout(self.data.row(key), kept[key]) for key in keys[start : start + _SCORED_AT_ONCE]]
            results += await asyncio.gather(*(_score(manager, rollout) for rollout in batch))
        return results


async def _score(manager: Any, rollout: "DataProto") -> _Result:
    try:
        output = await manager.run_single(rollout)
        return _Result(float(output["reward_score"]), output.get("reward_extra_info") or {})
    except (Exception, SystemExit) as error:  # the user's code
        return _Result(error=repr(error)[:300])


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
