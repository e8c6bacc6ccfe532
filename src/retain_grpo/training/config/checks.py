"""Refuses the settings under which the memory would be wrong, before anything costly starts."""

import difflib
import math
from collections.abc import Iterator
from pathlib import Path

from omegaconf import DictConfig

from retain_grpo.core.kept import KeptResponses
from retain_grpo.training.config import seams
from retain_grpo.training.config.idle_keys import idle_key_warnings
from retain_grpo.training.config.options import (
    DEFAULTS,
    RETAIN_GRPO,
    Options,
    reasons_for_memory,
)
from retain_grpo.training.config.skipping import (
    LEGACY_WORKERS_KEY,
    Skipping,
    routing_replay_keys,
    uses_legacy_workers,
)
from retain_grpo.training.config.verl_config import value_of
from retain_grpo.util.errors import RetainError

_REPLAY = "rescue and anchors"
_CACHED_ROLLOUTS = (
    "skip.rollout_tq.enable",
    "skip.rollout.enable",
    "actor_rollout_ref.rollout.skip_rollout",
    "actor_rollout_ref.rollout.skip.enable",
)
# Under `actor`, the number by which each engine multiplies its token budget for a micro-batch. A config has the keys
# of one engine only. FSDP has two, of which the first is deprecated.
_SEQUENCE_PARALLEL_KEYS = (
    "ulysses_sequence_parallel_size",
    "fsdp_config.ulysses_sequence_parallel_size",
    "megatron.context_parallel_size",
    "veomni.ulysses_parallel_size",
    "torchtitan.tensor_parallel_size",
)
_TOKEN_BUDGETS = (
    "actor_rollout_ref.actor.ppo_max_token_len_per_gpu",
    "actor_rollout_ref.rollout.log_prob_max_token_len_per_gpu",
)
_UNSEEDED_SUBSET = "Set data.seed: without it, data.train_max_samples takes other prompts at each launch."


def checked_options(config: DictConfig, v1: bool) -> Options:
    """Read our settings, and hold them against the rest of verl's config and against the installed verl.

    `v1` says whether the V1 trainer will run, or RayPPOTrainer. A RetainError has one line for each thing to change.
    """
    options = Options.from_config(config)
    if missing := list(seams.faults(_seams_needed(options, v1))):
        raise RetainError("\n".join([*missing, f"Install a tested release: {', '.join(seams.TESTED_RELEASES)}."]))
    problems = [*_mistyped_keys(config), *_conflicts(config, options, v1)]
    if options.memory.keeps_responses:
        problems += _replay_conflicts(config, options)
    if problems:
        raise RetainError("\n".join(problems))
    if options.skip.skip_zero_advantage is True:
        Skipping.decide(config, options)  # raises where skipping would change the gradient
    return options


def advice(config: DictConfig, options: Options) -> Iterator[str]:
    """One warning for each setting that works, but probably not as the user hopes."""
    if untested := seams.untested_release():
        yield untested
    if config.get("preset_estimator") == RETAIN_GRPO and not options.uses_retain:
        yield (
            f"+preset=retain only turns skipping on here, since your command or config file names {options.estimator}. "
            f"To train with our estimator, set algorithm.adv_estimator={RETAIN_GRPO}."
        )
    yield from idle_key_warnings(config, options)
    if options.bank.rollout_n == 2 and not options.uses_retain:
        n = config.actor_rollout_ref.rollout.n
        yield f"With rollout.n={n} the mastery threshold is 0.5, so prompts count as mastered very early."
    if _takes_an_unseeded_subset(config):
        yield _UNSEEDED_SUBSET
    checks_default_range = options.bank.reward_range is None and not options.only_watches
    if value_of(config, "reward.reward_model.enable") and checks_default_range:
        yield "A reward model's score outside [0, 1] will stop the run. Set algorithm.reward_range to its range."


def filters_groups(config: DictConfig) -> bool:
    """Whether verl drops the groups whose rewards are all equal, as DAPO does."""
    return bool(value_of(config, "algorithm.filter_groups.enable"))


def _seams_needed(options: Options, v1: bool) -> list[seams.Seam]:
    needed = seams.MEMORY + (seams.V1_TRAINER if v1 else seams.RAY_TRAINER)
    if options.memory.keeps_responses or options.skip.skip_zero_advantage:
        needed += seams.ACTOR_BATCH
    return needed


def _takes_an_unseeded_subset(config: DictConfig) -> bool:
    return (config.data.get("train_max_samples") or 0) > 0 and config.data.shuffle and config.data.get("seed") is None


def _mistyped_keys(config: DictConfig) -> Iterator[str]:
    """Name each key that is nearly one of ours. Hydra rejects such a key only if it was typed with no plus sign."""
    for name in config.algorithm:
        close = difflib.get_close_matches(name, DEFAULTS, n=1, cutoff=0.85)
        if close and name not in DEFAULTS:
            yield f"algorithm.{name} is not a setting. Did you mean algorithm.{close[0]}?"


def _conflicts(config: DictConfig, options: Options, v1: bool) -> Iterator[str]:
    """One line, with its remedy, for each setting that the memory cannot work with."""
    if options.start.prompt_memory is False:
        yield f"algorithm.{reasons_for_memory(config.algorithm)[0]} needs the memory. Drop prompt_memory=false."
    if config.actor_rollout_ref.rollout.n < 2 and not (options.only_watches or options.uses_retain):
        yield (
            "actor_rollout_ref.rollout.n must be at least 2 for ema_grpo, review, the sampler and replay. "
            "Raise it, set algorithm.adv_estimator=retain_grpo, or only watch this run, with +preset=watch."
        )
    if filters_groups(config) and options.uses_retain:
        yield (
            "algorithm.filter_groups would undo retain_grpo: it drops the groups whose rewards are equal, which in "
            "pairs are most groups, and which carry a gradient here. Set algorithm.filter_groups.enable=false."
        )
    elif filters_groups(config) and not v1:
        yield (
            "Only the V1 trainer of verl 0.9 and later shows the memory the groups that it drops. "
            "Set trainer.use_v1=true, or algorithm.filter_groups.enable=false."
        )
    for key in _CACHED_ROLLOUTS:
        if value_of(config, key):
            yield f"Set {key}=false: cached rollouts would enter the bank as if the policy had just made them."
    if options.uses_ema and options.bank.kl_gamma and not config.algorithm.use_kl_in_reward:
        yield "algorithm.kl_gamma scales the in-reward KL penalty. Set algorithm.use_kl_in_reward=true, or kl_gamma=0."
    if _takes_an_unseeded_subset(config) and not options.only_watches:
        yield _UNSEEDED_SUBSET
    if options.memory.schedules_prompts and value_of(config, "data.sampler.class_path"):
        yield "Review and degradation_gamma choose the prompts themselves. Unset data.sampler.class_path."


def _replay_conflicts(config: DictConfig, options: Options) -> Iterator[str]:
    """As `_conflicts`, for a run that replays kept responses."""
    from retain_grpo.training.config.unit import why_no_unit

    if uses_legacy_workers(config):
        yield f"verl's legacy workers cannot take the rows that {_REPLAY} add. Set {LEGACY_WORKERS_KEY}=disable."
    need_fresh_rollouts = routing_replay_keys(config)
    if value_of(config, "distillation.enabled"):
        need_fresh_rollouts.append("distillation.enabled")
    for key in need_fresh_rollouts:
        yield f"{key} needs data that a kept response does not have. Turn it off, or {_REPLAY}."
    measures_unit = not options.estimator_reads_bank and config.actor_rollout_ref.rollout.n >= 2
    if measures_unit and (reason := why_no_unit(config)):
        yield (
            f"{_REPLAY.capitalize()} are weighted by the advantage of one success in a group, and {reason}. "
            "Name an outcome estimator, such as algorithm.adv_estimator=grpo, or use +preset=watch."
        )
    for path in options.memory.protected_paths:
        if "://" not in path and not Path(path).is_file():
            yield f"algorithm.protect_files names {path}, which is not a file."
    for path in options.memory.transcript_paths:
        if not Path(path).expanduser().is_file():
            yield f"algorithm.protect_transcripts names {path}, which is not a file."


def check_kept_lengths(config: DictConfig, kept: KeptResponses) -> None:
    """Refuse kept responses that this run's batches cannot hold, as those of an earlier stage may be."""
    rollout = config.actor_rollout_ref.rollout
    actor = config.actor_rollout_ref.actor
    shapes = [entry.shape for entry in kept.entries()]
    if not shapes:
        return
    if not config.trainer.get("use_v1"):  # RayPPOTrainer pads every row to these widths
        longest_prompt = max(each.prompt_tokens for each in shapes)
        longest_response = max(each.response_tokens for each in shapes)
        _check_room("data.max_prompt_length", rollout.prompt_length, longest_prompt)
        _check_room("data.max_response_length", rollout.response_length, longest_response)
    if actor.use_dynamic_bsz:
        gpus_per_sequence = max(value_of(actor, key) or 1 for key in _SEQUENCE_PARALLEL_KEYS)
        tokens_per_gpu = math.ceil(max(each.tokens for each in shapes) / gpus_per_sequence)
        for key in _TOKEN_BUDGETS:
            _check_room(key, value_of(config, key), tokens_per_gpu)


def _check_room(key: str, limit: int, needed: int) -> None:
    if needed > limit:
        raise RetainError(f"Some kept responses do not fit this run's batches. Raise {key} to {needed}.")
