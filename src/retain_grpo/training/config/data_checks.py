"""Judges a run's data against its settings, before the model loads. A launch and `doctor` both come through here."""

from omegaconf import DictConfig

from retain_grpo.core.bank import PromptMemoryBank
from retain_grpo.core.schedule import PromptScheduler
from retain_grpo.data.prompts import KeyedDataset, PromptTable
from retain_grpo.data.scorers import unscorable_message, unscorable_sources
from retain_grpo.training.config.checks import filters_groups
from retain_grpo.training.config.description import uses_builtin_scorer
from retain_grpo.training.config.options import Options
from retain_grpo.util.errors import RetainError


def check_dataset(config: DictConfig, dataset: KeyedDataset) -> None:
    """Refuse training or protected data that verl could not roll out or could not score."""
    # Other agent loops may take other prompts, and they and other reward managers may bring their own scores.
    default_loop = config.actor_rollout_ref.rollout.agent.default_agent_loop
    if "agent_name" in dataset.columns or "single_turn" not in default_loop:
        return
    if not config.data.custom_cls.path:
        dataset.table.check_chats()
    if config.reward.reward_manager.name in ("naive", "dapo") and uses_builtin_scorer(config):
        unknown = unscorable_sources(prompt.data_source for prompt in dataset.table.prompts.values())
        if unknown:
            raise RetainError(unscorable_message(unknown))


def check_batch_size(config: DictConfig, options: Options, training: PromptTable) -> None:
    """Refuse a batch that the training data cannot fill, with verl's sampler or with ours."""
    batch_size = config.data.train_batch_size
    rows = len(training.row_keys)
    if rows < batch_size:
        raise RetainError(f"The training data has {rows} rows. Lower data.train_batch_size to that or less.")
    if options.memory.schedules_prompts:
        PromptScheduler(PromptMemoryBank(), training.keys, options.memory).check_batch_size(batch_size)


def single_visit_warning(config: DictConfig, options: Options, training: PromptTable) -> str | None:
    """The warning for a run that meets each prompt once, if some feature needs it to come back.

    With an empty `training` table, which stands for data that is not at hand, only the epochs are judged.
    """
    rows = len(training.row_keys)
    starts_with_a_visit = options.pre_inits or options.start.memory_bank_init_path
    # Our sampler draws with replacement, and group filtering takes more prompts than its steps show.
    may_repeat = rows > len(training.keys) or options.memory.degradation_gamma or filters_groups(config)
    if starts_with_a_visit or may_repeat:
        return None

    steps = config.trainer.total_training_steps
    batch_size = config.data.get("gen_batch_size") or config.data.train_batch_size
    if config.trainer.total_epochs == 1:
        cause = "trainer.total_epochs=1"
    elif steps is not None and steps * max(batch_size, config.data.train_batch_size) <= rows:
        cause = f"trainer.total_training_steps={steps} and {rows} rows"
    else:
        return None

    memory = options.memory
    consequences = {
        "ema_grpo has no baseline, and is Dr. GRPO": options.uses_ema,
        "retain_grpo has no history to predict from": options.uses_retain,
        "rescue has no earlier success to replay": memory.rescue,
        "review has no prompt to rest": memory.review_max_interval,
        "anchor_fall_gamma sees no fall": memory.anchor_strength and memory.anchor_fall_gamma,
        "the history cannot show what is forgotten": config.algorithm.get("prompt_memory") and options.only_watches,
    }
    idle = [consequence for consequence, applies in consequences.items() if applies]
    if not idle:
        return None
    anchors = " Anchors still act." if memory.anchor_strength else ""
    return (
        f"With {cause}, no prompt is seen twice. So {'; '.join(idle)}.{anchors} Train for longer, or set "
        "algorithm.pre_init_memory_bank=true to sample each prompt once beforehand."
    )
