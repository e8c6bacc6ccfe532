"""What the forecast expects of a run's rollouts: how often they succeed, and how long they are."""

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from omegaconf import DictConfig

from retain_grpo.data.prompts import columns_of
from retain_grpo.runs.dumps import Judging
from retain_grpo.runs.prompt_set import TRAINING, PromptSet
from retain_grpo.runs.run import RunFiles, read_runs
from retain_grpo.training.config.options import Options
from retain_grpo.training.config.run_data import RunData
from retain_grpo.util.errors import RetainError
from retain_grpo.util.types import Ints

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_TOKENIZED_TEXTS = 200
_ASSUMED_PROMPTS = 64
_ASSUMED_VISITS = 16


@dataclass(frozen=True)
class Outcomes:
    """Some prompts' visits, from which the forecast draws those of a run.

    `visits` has `prompt`, `count`, `successes`, `equal_rewards` and `length`, the mean tokens of its responses. It is
    ordered by prompt. `trained` and `protected` are the prompts that stand for those of each kind.
    """

    visits: pd.DataFrame
    trained: Ints
    protected: Ints
    prompt_tokens: float  # the mean
    assumptions: list[str]


def assumed_outcomes(config: DictConfig) -> Outcomes:
    """The outcomes of a run of which nothing is known: pass rates of every size, and the longest texts."""
    rollout = config.actor_rollout_ref.rollout
    prompts = np.arange(_ASSUMED_PROMPTS)
    of_visit = prompts.repeat(_ASSUMED_VISITS)
    successes = np.random.default_rng(0).binomial(rollout.n, (of_visit + 0.5) / _ASSUMED_PROMPTS)
    columns = {
        "count": rollout.n,
        "successes": successes,
        "equal_rewards": successes % rollout.n == 0,
        "length": rollout.response_length,
    }
    assumption = "pass rates are spread evenly from 0 to 1, and every text is as long as the command allows"
    visits = pd.DataFrame({"prompt": of_visit, **columns})
    return Outcomes(visits, prompts, prompts, rollout.prompt_length, [assumption])


def read_outcomes(files: RunFiles, config: DictConfig, options: Options, data: RunData) -> Outcomes:
    """The outcomes that an earlier run recorded, with texts counted by the command's tokenizer.

    Raises RetainError if the run's files show no training, or the tokenizer cannot be loaded.
    """
    (run,) = read_runs([files], Judging(options.success, options.bank.reward_range))
    if run.sets[0].name != TRAINING:
        raise RetainError(f"{files.folder} has neither a history nor dumps of training rollouts.")
    # A history has exact lengths, and the groups that verl dropped. An old one, or one of shaped rewards, says less.
    is_whole = {"tokens", "equal_rewards"} <= set(run.sets[0].visits)
    earlier = run.sets[0] if is_whole or run.dumped is None else run.dumped
    rollout = config.actor_rollout_ref.rollout
    tokenizer = _load_tokenizer(config)
    assumptions = [f"prompts succeed as those of {files.folder} did, and learn nothing more"]
    if earlier.doubt:
        assumptions.append(f"its dumps were judged rightly, though {earlier.doubt}")

    visits = earlier.visits.copy()
    if "equal_rewards" not in visits:
        visits["equal_rewards"] = False
        assumptions.append("no group's rewards are equal, since a history of shaped rewards does not show which are")
    if "tokens" in visits:
        length = visits.tokens.where(visits.tokens > 0) / visits["count"]  # 0 stands for unknown
    elif "characters" in visits:  # without the special tokens, which are too few to matter
        length = _tokens_per_character(earlier, tokenizer) * visits.characters / visits["count"]
    else:
        length = pd.Series(rollout.response_length, visits.index)
        assumptions.append("every response is as long as the command allows, since that history has no lengths")
    visits["length"] = length.fillna(length.mean()).clip(upper=rollout.response_length)

    seen = earlier.prompts[earlier.length > 0]
    trained = seen.index[seen.trained] if seen.trained.any() else seen.index
    protected = seen.index[seen.protected] if seen.protected.any() else trained
    prompt_tokens = _mean_prompt_tokens(config, data, tokenizer)
    return Outcomes(visits, trained.to_numpy(), protected.to_numpy(), prompt_tokens, assumptions)


def _load_tokenizer(config: DictConfig) -> "PreTrainedTokenizerBase":
    from transformers import AutoTokenizer

    model = config.actor_rollout_ref.model
    path = os.path.expanduser(model.get("tokenizer_path") or model.path)
    try:
        tokenizer = AutoTokenizer.from_pretrained(path, trust_remote_code=bool(config.data.get("trust_remote_code")))
    except (OSError, ValueError) as error:
        raise RetainError(f"The tokenizer of {path} cannot be loaded: {str(error).splitlines()[0]}") from None
    tokenizer.chat_template = model.get("custom_chat_template") or tokenizer.chat_template
    return tokenizer


def _tokens_per_character(dumped: PromptSet, tokenizer: "PreTrainedTokenizerBase") -> float:
    """The ratio in a sample of the dumps' responses."""
    assert dumped.find_response is not None, "dumps hold their responses"
    tokens = characters = 0
    for visit in dumped.visits.iloc[_spread_over(len(dumped.visits))].itertuples():
        if response := dumped.find_response(visit.prompt, visit.step, visit.step, True):
            tokens += len(tokenizer.encode(response.text, add_special_tokens=False))
            characters += len(response.text)
    return tokens / max(characters, 1)


def _mean_prompt_tokens(config: DictConfig, data: RunData, tokenizer: "PreTrainedTokenizerBase") -> float:
    """The mean length of a sample of the command's prompts. The limit stands in for what images or tools add."""
    limit = config.actor_rollout_ref.rollout.prompt_length
    has_media = data.training.columns & set(columns_of(config.data).media)
    if has_media or config.actor_rollout_ref.rollout.multi_turn.enable or not tokenizer.chat_template:
        return float(limit)
    arguments = {**(config.data.get("apply_chat_template_kwargs") or {}), "add_generation_prompt": True}
    lengths = []
    for row in _spread_over(len(data.training)).tolist():
        text = tokenizer.apply_chat_template(data.training[row]["raw_prompt"], tokenize=False, **arguments)
        lengths.append(min(len(tokenizer.encode(text, add_special_tokens=False)), limit))
    return float(np.mean(lengths))


def _spread_over(rows: int) -> Ints:
    """The positions of a sample of so many rows, evenly spaced."""
    return np.linspace(0, rows - 1, min(rows, _TOKENIZED_TEXTS)).astype(np.int64)
