"""Names the keys that a command sets, and that can do nothing in its run."""

from collections.abc import Iterator

from omegaconf import DictConfig

from retain_grpo.training.config.options import Options, changed_keys
from retain_grpo.training.config.skipping import regularisers

_OF_KEEPING = ("keep_key", "keep_max_luck", "kept_responses_max_mb", "on_reward_change")
_OF_ANCHORS = ("anchor_floor", "anchor_fall_gamma", "anchor_row_share", "anchor_token_share")
_OF_EMA = ("mastery_filter", "mastery_soft_alpha", "kl_gamma")


def idle_key_warnings(config: DictConfig, options: Options) -> Iterator[str]:
    """One warning, with the reason, for each key that is not at its default and changes nothing."""
    reasons = _idle_in_memory(options) | _idle_in_estimator(config, options)
    for key in changed_keys(config.algorithm):
        if key in reasons:
            yield f"algorithm.{key} is ignored: {reasons[key]}."
    if options.memory.review_max_interval == 1:
        yield "algorithm.review_max_interval=1 lets no prompt rest, since the shortest rest is 2 sweeps. Set it to 8."
    if options.uses_retain and not config.algorithm.get("norm_adv_by_std_in_grpo", True):
        yield "algorithm.norm_adv_by_std_in_grpo is ignored: retain_grpo divides by the predicted pass rate."


def _idle_in_memory(options: Options) -> dict[str, str]:
    """The keys of replay that this run does not read, each with the reason."""
    memory = options.memory
    reasons: dict[str, str] = {}
    if not memory.keeps_responses:
        reasons |= dict.fromkeys(_OF_KEEPING, "rescue and anchors are off, so no response is kept")
    if not memory.protect_transcripts:
        reasons["protect_max_chats"] = "algorithm.protect_transcripts names no file"
    if not memory.rescue:
        reasons |= dict.fromkeys(("rescue_weight", "rescue_max_uses"), "algorithm.rescue is off")
    if not memory.anchor_strength:
        reasons |= dict.fromkeys(_OF_ANCHORS, "algorithm.anchor_weight is 0")
    return reasons


def _idle_in_estimator(config: DictConfig, options: Options) -> dict[str, str]:
    """Likewise, the keys of the estimators and of skipping."""
    reasons = dict.fromkeys(("ema_alpha", "mastery_threshold"), "alpha and the mastery threshold follow from rollout.n")
    if not options.uses_ema:
        of_another = f"it belongs to ema_grpo, and not to {options.estimator}"
        reasons |= dict.fromkeys(_OF_EMA, of_another)
        if not options.memory.degradation_gamma:  # the sampler waits for the warm-up too
            reasons["ema_warmup_steps"] = of_another
    elif options.bank.mastery_soft_alpha:
        reasons["mastery_filter"] = "algorithm.mastery_soft_alpha takes its place"
    if not options.uses_retain:
        reasons["thin_below"] = f"it belongs to retain_grpo, and not to {options.estimator}"
    elif not options.skip.skip_zero_advantage:
        reasons["thin_below"] = "thinning is a part of skipping, and skip_zero_advantage is false"
    if not regularisers(config):
        reasons["idle_row_share"] = "with no KL loss and no entropy bonus, every idle row is skipped"
    return reasons
