"""Deals with kept responses that another reward function or success rule let through, before any is replayed."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from enum import Enum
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


class Fate(Enum):
    """What becomes of a response that another scorer kept. The values are for the log."""

    SUCCEEDS = "still succeed"
    FAILS = "dropped, since they no longer succeed"
    REFUSED = "dropped, since algorithm.keep_key refuses them"
    TRUSTED = "taken on trust"
    DROPPED = "dropped"
    OF_ANOTHER_STAGE = "left as they are, since this run scores no prompt of their data_source"
    UNDECIDED = "cannot be scored again"


class Obstacle(Enum):
    """Why a response cannot be scored again. The values are for the log."""

    NEEDS_MORE_THAN_TEXT = "their reward needs a reward model, tools or an agent loop"
    NO_PROMPT = "none of this run's files has their prompt and ground truth"
    SCORING_FAILED = "scoring them failed"


@dataclass(frozen=True)
class Verdict:
    """The fate of one response, with its new reward if it succeeds, or with what kept it from being scored."""

    fate: Fate
    reward: float = math.nan
    obstacle: Obstacle | None = None
    error: str = ""  # with SCORING_FAILED


# By `on_reward_change`, the fate of the responses that are not scored. With UNDECIDED, the run stops.
_FATE_WITHOUT_A_SCORE = {
    "rescore": Fate.UNDECIDED,
    "rescore_all": Fate.TRUSTED,
    "rescore_or_drop": Fate.DROPPED,
    "rescore_or_keep": Fate.TRUSTED,
    "drop": Fate.DROPPED,
    "keep": Fate.TRUSTED,
}
_DROPPING = (Fate.FAILS, Fate.REFUSED, Fate.DROPPED)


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
        verdicts = self._decide(kept, stale)
        if undecided := [verdict for verdict in verdicts.values() if verdict.fate is Fate.UNDECIDED]:
            raise RetainError(_ask_for_a_choice(reasons, undecided))
        for key, verdict in verdicts.items():
            if verdict.fate in _DROPPING:
                kept.remove(key)
            elif verdict.fate is Fate.SUCCEEDS:
                kept.confirm(key, verdict.reward, self.scorer)
            elif verdict.fate is Fate.TRUSTED:
                kept.confirm(key, kept.entry(key).reward, self.scorer)
        logger.warning(
            "%d kept responses were scored otherwise (%s), and algorithm.on_reward_change is %s: %s.",
            len(stale),
            reasons,
            self.options.start.on_reward_change,
            _in_words(list(verdicts.values())),
        )
        return {key for key in stale if key not in kept}

    def _find_stale(self, kept: KeptResponses) -> tuple[list[str], str]:
        """The keys of the responses that another scorer kept, and in words how it differs.

        The others gain the digests of the code, if an earlier release scored them.
        """
        responses = [str(key) for key in kept if not is_transcript(str(key))]
        if self.options.start.on_reward_change == "rescore_all":
            return responses, "a change that the launch cannot see"
        stale = []
        reasons: dict[str, None] = {}
        completed: dict[int, Scorer] = {}  # by the identity of the earlier scorer, which many responses share
        for key in responses:
            earlier = kept.entry(key).scored_by
            if changed := changes(earlier, self.scorer):
                stale.append(key)
                reasons |= dict.fromkeys(changed)
            elif earlier:
                scorer = completed.setdefault(id(earlier), with_code_of(self.scorer, earlier))
                kept.confirm(key, kept.entry(key).reward, scorer)
        return stale, "; ".join(reasons)

    def _decide(self, kept: KeptResponses, stale: list[str]) -> dict[str, Verdict]:
        """The verdict on each of the `stale` responses. It changes nothing."""
        policy = self.options.start.on_reward_change
        unscored = Verdict(_FATE_WITHOUT_A_SCORE[policy])
        if policy == "drop":
            return dict.fromkeys(stale, unscored)

        sources = {prompt.data_source for prompt in self.data.prompts.values()}
        scores_text = self._scores_text_alone()
        verdicts = {}
        for key in stale:
            if self.judge.source_of(key) not in sources:  # this stage's reward function says nothing about those
                verdicts[key] = Verdict(Fate.OF_ANOTHER_STAGE)
            elif policy == "keep":
                verdicts[key] = unscored
            elif not scores_text or kept.entry(key).shape.masked:
                verdicts[key] = replace(unscored, obstacle=Obstacle.NEEDS_MORE_THAN_TEXT)
            elif key not in self.data.prompts:
                verdicts[key] = replace(unscored, obstacle=Obstacle.NO_PROMPT)

        to_score = [key for key in stale if key not in verdicts]
        run_stops = any(verdict.fate is Fate.UNDECIDED for verdict in verdicts.values())
        if to_score and not run_stops:
            verdicts |= self._rescore(kept, to_score, unscored)
        return verdicts

    def _scores_text_alone(self) -> bool:
        single_turn = "single_turn" in self.config.actor_rollout_ref.rollout.agent.default_agent_loop
        own_agents = "agent_name" in self.data.training.columns
        return single_turn and not own_agents and not self.config.reward.reward_model.enable

    def _rescore(self, kept: KeptResponses, keys: list[str], unscored: Verdict) -> dict[str, Verdict]:
        """Judge these responses as a step judges its rollouts. One on which the reward fails has `unscored`'s fate."""
        scores = score_again(self.config, self.tokenizer, self.data, kept, keys)
        values = np.array([score.reward for score in scores])
        rewards = self.judge.judge(Rollouts(keys, values, [score.info for score in scores], lambda _rows: []))
        if not rewards.valid.any():
            raise RetainError(
                f"The reward has changed, and scoring the {len(keys)} kept responses again failed on all of them, such "
                f"as with {scores[0].error}. Fix that, or set algorithm.on_reward_change to drop or keep."
            )
        verdicts = {}
        for key, score, success, keepable in zip(keys, scores, rewards.success, rewards.keepable, strict=True):
            if not math.isfinite(score.reward):
                verdicts[key] = replace(unscored, obstacle=Obstacle.SCORING_FAILED, error=score.error)
            elif keepable:
                verdicts[key] = Verdict(Fate.SUCCEEDS, score.reward)
            else:
                verdicts[key] = Verdict(Fate.REFUSED if success else Fate.FAILS)
        return verdicts


def _in_words(verdicts: list[Verdict]) -> str:
    """How many responses met each fate, and why."""
    phrases = []
    for (fate, obstacle), count in Counter((verdict.fate, verdict.obstacle) for verdict in verdicts).items():
        phrase = f"{count} {fate.value}"
        if obstacle is not None:
            phrase += f", since {obstacle.value}"
        if obstacle is Obstacle.SCORING_FAILED:
            phrase += f", such as with {next(verdict.error for verdict in verdicts if verdict.error)}"
        phrases.append(phrase)
    return "; ".join(phrases)


def _ask_for_a_choice(reasons: str, undecided: list[Verdict]) -> str:
    """The error for the responses that cannot be scored again."""
    message = (
        f"The reward has changed ({reasons}). Of the kept responses, {_in_words(undecided)}. Nothing has been lost. "
        "Undo the change, or set algorithm.on_reward_change for this launch: rescore_or_keep takes those on trust, and "
        "rescore_or_drop drops them. Both score the others again."
    )
    if any(verdict.obstacle is Obstacle.NO_PROMPT for verdict in undecided):
        message += " Or name their files in algorithm.protect_files, to have them scored."
    return message
