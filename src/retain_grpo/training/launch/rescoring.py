"""Deals with kept responses that another reward function or success rule let through, before any is replayed."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from omegaconf import DictConfig

from retain_grpo.core.kept import KeptResponses, Scorer
from retain_grpo.data.keys import is_transcript
from retain_grpo.store.scorer import changes, with_code_of
from retain_grpo.training.config.options import Options
from retain_grpo.training.config.run_data import RunData
from retain_grpo.training.launch.reward_manager import score_again
from retain_grpo.training.launch.storage import only_validates
from retain_grpo.training.step.rollouts import RolloutJudge, Rollouts
from retain_grpo.util.errors import RetainError
from retain_grpo.util.log import logger

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_NO_PROMPT = "none of this run's files has their prompt and ground truth"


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
        """Confirm or drop what another scorer kept, and return the dropped keys. `earlier` is the last run's scorer.

        Raises RetainError if some response cannot be scored again, and the user has not said what is to become of it.
        """
        behind_the_means = {name: value for name, value in self.scorer.items() if name != "keep_key"}
        if changed := changes(earlier, behind_the_means):
            logger.warning(
                "The reward has changed: %s. The bank's means and the review schedule were measured under the old one, "
                "and follow the new one only as each prompt is visited.",
                "; ".join(changed),
            )
        if not self.options.memory.keeps_responses or only_validates(self.config):
            return set()
        stale, reasons = self._find_stale(kept)
        if not stale:
            return set()
        outcomes = self._settle(kept, stale, reasons)
        logger.warning(
            "%d kept responses were scored otherwise (%s), and algorithm.on_reward_change is %s: %s.",
            len(stale),
            reasons,
            self.options.start.on_reward_change,
            "; ".join(f"{count} {outcome}" for outcome, count in outcomes.items() if count),
        )
        return {key for key in stale if key not in kept}

    def _find_stale(self, kept: KeptResponses) -> tuple[list[str], str]:
        """The keys of the responses that another scorer kept, and in words how it differs.

        The others gain the digests of the code, if an earlier release scored them.
        """
        stale = []
        reasons: dict[str, None] = {}
        completed: dict[int, Scorer] = {}  # by the identity of the earlier scorer, which many responses share
        for key, earlier in [(key, kept.entry(key).scored_by) for key in kept if not is_transcript(str(key))]:
            if changed := changes(earlier, self.scorer):
                stale.append(str(key))
                reasons |= dict.fromkeys(changed)
            elif earlier:
                scorer = completed.setdefault(id(earlier), with_code_of(self.scorer, earlier))
                kept.confirm(key, kept.entry(key).reward, scorer)
        return stale, "; ".join(reasons)

    def _settle(self, kept: KeptResponses, stale: list[str], reasons: str) -> Counter[str]:
        """Confirm or drop each of the `stale` responses. Returns how many met each outcome, in words for the log."""
        policy = self.options.start.on_reward_change
        if policy == "drop":
            return Counter(self._decide(kept, key, "drop") for key in stale)
        # A later stage's reward function says nothing about the sources of an earlier one.
        sources = {prompt.data_source for prompt in self.data.prompts.values()}
        ours = [key for key in stale if self.judge.source_of(key) in sources]
        left = "left as they are, since this run scores no prompt of their data_source"
        outcomes = Counter({left: len(stale) - len(ours)})
        if policy == "keep":
            return outcomes + Counter(self._decide(kept, key, "keep") for key in ours)

        obstacles = self._obstacles(kept, ours)
        if policy != "rescore" or not obstacles:  # otherwise the run stops, so it need not wait for the others' scores
            rescored, failures = self._rescore(kept, [key for key in ours if key not in obstacles])
            outcomes += rescored
            obstacles |= failures
        if policy == "rescore" and obstacles:
            raise RetainError(_ask_for_a_choice(reasons, Counter(obstacles.values())))
        for key, obstacle in obstacles.items():
            outcomes[f"{self._decide(kept, key, policy.removeprefix('rescore_or_'))}, since {obstacle}"] += 1
        return outcomes

    def _decide(self, kept: KeptResponses, key: str, fate: str) -> str:
        """`drop` or `keep` a response with no new score. Returns that outcome, in words for the log."""
        if fate == "drop":
            kept.remove(key)
            return "dropped"
        kept.confirm(key, kept.entry(key).reward, self.scorer)
        return "taken on trust"

    def _obstacles(self, kept: KeptResponses, keys: list[str]) -> dict[str, str]:
        """Those of `keys` whose responses cannot be scored again, each with the reason."""
        scores_text = self._scores_text_alone()
        obstacles = {}
        for key in keys:
            if not scores_text or kept.entry(key).shape.masked:
                obstacles[key] = "their reward needs a reward model, tools or an agent loop"
            elif key not in self.data.prompts:
                obstacles[key] = _NO_PROMPT
        return obstacles

    def _scores_text_alone(self) -> bool:
        single_turn = "single_turn" in self.config.actor_rollout_ref.rollout.agent.default_agent_loop
        own_agents = "agent_name" in self.data.training.columns
        return single_turn and not own_agents and not self.config.reward.reward_model.enable

    def _rescore(self, kept: KeptResponses, keys: list[str]) -> tuple[Counter[str], dict[str, str]]:
        """Score these responses again, and confirm or drop each that gets a reward.

        Returns how many met each outcome, in words for the log, and the keys of the others with the reason.
        """
        outcomes: Counter[str] = Counter()
        failures: dict[str, str] = {}
        if not keys:
            return outcomes, failures
        results = score_again(self.config, self.tokenizer, self.data, kept, keys)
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
            if not math.isfinite(reward):
                failures[key] = f"scoring them failed, such as with {first_error}"
            elif keepable:
                kept.confirm(key, reward, self.scorer)
                outcomes["still succeed"] += 1
            else:
                kept.remove(key)
                cause = "algorithm.keep_key refuses them" if success else "they no longer succeed"
                outcomes[f"dropped, since {cause}"] += 1
        return outcomes, failures


def _ask_for_a_choice(reasons: str, obstacles: Counter[str]) -> str:
    """The error for responses that cannot be scored again. `obstacles` counts them by the reason."""
    counts = "; ".join(f"{count}, since {obstacle}" for obstacle, count in obstacles.items())
    files = " Or name their files in algorithm.protect_files, to have them scored." if _NO_PROMPT in obstacles else ""
    return (
        f"The reward has changed ({reasons}), and some kept responses cannot be scored again: {counts}. Nothing has "
        "been lost. Undo the change, or set algorithm.on_reward_change for this launch: rescore_or_keep takes those on "
        f"trust, and rescore_or_drop drops them. Both score the others again.{files}"
    )
