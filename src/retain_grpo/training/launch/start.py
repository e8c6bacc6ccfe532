"""Starts or resumes a run's memory. This happens before the model loads, so that bad data or state stops it early."""

from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from omegaconf import DictConfig

from retain_grpo.core.luck import Answer
from retain_grpo.core.memory import PromptMemory
from retain_grpo.core.settings import MemorySettings
from retain_grpo.core.units import RETAIN_UNITS, EmaUnits, GroupUnits, Units
from retain_grpo.data.keys import PromptIdentity, is_transcript
from retain_grpo.data.prompts import Dataset
from retain_grpo.store.history_writer import History, PromptList
from retain_grpo.training.config.checks import advice, check_kept_lengths
from retain_grpo.training.config.coverage import warn_of_validation
from retain_grpo.training.config.description import describe_run
from retain_grpo.training.config.options import Options
from retain_grpo.training.config.pairs import advice_on_pairs
from retain_grpo.training.config.run_data import RunData
from retain_grpo.training.config.skipping import Skipping
from retain_grpo.training.config.unit import measure_unit
from retain_grpo.training.launch.origin import Kind, Origin, restore
from retain_grpo.training.launch.precomputed import drop_lucky_responses
from retain_grpo.training.launch.rescoring import Rescorer
from retain_grpo.training.launch.storage import RunStorage, only_validates
from retain_grpo.training.launch.transcripts import keep_transcripts
from retain_grpo.training.sampler import PromptQueue
from retain_grpo.training.step.media import Media
from retain_grpo.training.step.metrics import SourceOf
from retain_grpo.training.step.rollouts import RolloutJudge
from retain_grpo.util.log import logger

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase, ProcessorMixin


@dataclass(frozen=True)
class Start:
    """The parts of a run, restored and checked. Its folder is locked, and has gained nothing but kept tokens."""

    folder: Path
    data: RunData
    judge: RolloutJudge
    skipping: Skipping
    media: Media
    memory: PromptMemory
    origin: Origin
    storage: RunStorage
    queue: PromptQueue | None  # None if verl's own sampler chooses the prompts
    units: Units
    sampled: frozenset[str]  # the protected prompts that an earlier launch has sampled
    transcripts: dict[str, PromptIdentity]  # the rows of `protect_transcripts`, by key

    def begin_history(self, history: History) -> None:
        """Go on with the resumed run's history, or begin a new one with what the bank already holds."""
        origin = self.origin
        trained = self.data.training.table.keys
        prompts = PromptList(self.data.prompts | self.transcripts, set(trained), self.memory.protected)
        continues = origin.kind is Kind.OWN_CHECKPOINT
        history.begin(prompts, origin.state.history_segments, origin.earlier_run, continues)
        if not continues:
            known = list(dict.fromkeys([*trained, *self.memory.protected]))
            history.record_start(origin.step, self.memory.bank, known)


def start_or_resume(
    config: DictConfig,
    options: Options,
    dataset: Dataset,
    tokenizer: "PreTrainedTokenizerBase",
    processor: "ProcessorMixin | None",
    validation: Dataset | None,
) -> Start:
    """Build the memory for verl's training `dataset`, from a checkpoint or a bank if there is one.

    `validation` is verl's other dataset. Raises RetainError if the data or the stored state does not fit the run.
    """
    data = RunData.load(config, options, dataset, tokenizer, processor)
    sources = {key: prompt.data_source for key, prompt in data.prompts.items()}
    judge = RolloutJudge(config, options, sources, tokenizer.eos_token_id)
    for message in advice(config, options):
        logger.warning(message)
    skipping = Skipping.decide(config, options)
    if skipping.why_off:
        logger.warning("algorithm.skip_zero_advantage=auto stays off: %s.", skipping.why_off)
    if options.uses_retain and (pairs := advice_on_pairs(config, len(data.training))):
        logger.info(pairs)
    adds_rows = options.memory.keeps_responses or skipping.in_update
    media = Media(config, data, tokenizer, processor if adds_rows else None)

    bank = options.empty_bank()
    bank.measured_with = describe_run(config, tokenizer, options.bank.reward_range)
    memory = PromptMemory(bank, data.training.table.keys, options.memory, config.data.get("seed") or 0)
    storage = RunStorage(config, options, memory, tokenizer)
    origin = restore(memory, config, options, data, judge.scale, tokenizer, storage.write_out)
    rescorer = Rescorer(config, options, data, judge, tokenizer, storage.scorer)
    dropped = rescorer.review(memory.kept, origin.state.scorer)
    transcripts = keep_transcripts(memory, data.chats, config, tokenizer, origin, storage.write_out)
    _restore_anchors(memory, origin, data, judge)
    if options.memory.keep_max_luck and options.memory.keeps_responses:
        find_guessable(memory, data)
        if origin.kind is Kind.BANK:
            drop_lucky_responses(memory)
    queue = _restore_schedule(memory, origin, config.data.train_batch_size)
    storage.go_on_from(origin, data)
    units = _choose_units(config, options, memory, data, judge)
    if options.memory.keeps_responses:
        check_kept_lengths(config, memory.kept)
    if options.memory.anchor_strength:
        media.check_carried(memory.kept)
    if not only_validates(config):
        warn_of_validation(config, validation, data, memory, origin.earlier_run)

    folder = Path(config.trainer.default_local_dir).absolute()
    sampled = frozenset(origin.state.sampled) - dropped
    return Start(folder, data, judge, skipping, media, memory, origin, storage, queue, units, sampled, transcripts)


def _restore_anchors(memory: PromptMemory, origin: Origin, data: RunData, judge: RolloutJudge) -> None:
    if origin.state.anchor_rng is not None:
        memory.anchor_rng.bit_generator.state = origin.state.anchor_rng
    protect_earlier_stages(memory, data, judge.source_of)
    if not memory.protected and memory.settings.protect_row_share != MemorySettings.protect_row_share:
        logger.warning("algorithm.protect_row_share does nothing, since no prompt is protected. Set protect_files.")


def protect_earlier_stages(memory: PromptMemory, data: RunData, source_of: SourceOf) -> None:
    """If the run anchors, protect `protect_files` and every kept response that is not a training prompt's."""
    if memory.settings.anchor_strength:
        of_earlier_stages = [key for key in memory.kept if key not in data.training.table.prompts]
        memory.protect([*data.protected_keys, *of_earlier_stages], source_of)
        memory.transcripts = {key for key in of_earlier_stages if is_transcript(str(key))}


def find_guessable(memory: PromptMemory, data: RunData) -> None:
    """Apply `algorithm.keep_max_luck` to the training prompts, and say how many it affects."""
    prompts = data.training.table.prompts
    memory.find_guessable(
        {key: Answer(each.data_source, each.truth_digest, each.question_digest) for key, each in prompts.items()}
    )
    if memory.settings.keep_max_luck and prompts and not memory.guessable:
        logger.info("No answer is so common that it may be guessed, so algorithm.keep_max_luck holds nothing back.")
    if memory.guessable:
        logger.info(
            f"{len(memory.guessable)} of {len(prompts)} prompts have an answer so common that it may be guessed. Under "
            "algorithm.keep_max_luck they are not anchored, and a success is kept only from a group that has several "
            f"({max(memory.guessable.values())} for the commonest answer)."
        )


def _restore_schedule(memory: PromptMemory, origin: Origin, batch_size: int) -> PromptQueue | None:
    memory.scheduler.refresh(memory.scheduler.keys)
    if not memory.settings.schedules_prompts:
        return None
    queue = PromptQueue(memory, batch_size)
    if origin.state.sampler is not None:
        queue.load_state_dict(origin.state.sampler)
    if resting := len(memory.scheduler.resting()):
        logger.info("%d of %d training prompts rest at the start.", resting, len(memory.scheduler.keys))
    return queue


def _choose_units(
    config: DictConfig, options: Options, memory: PromptMemory, data: RunData, judge: RolloutJudge
) -> Units:
    if options.uses_retain:
        return RETAIN_UNITS
    if options.uses_ema:
        return EmaUnits(memory.bank, judge.range_of)
    unit_of_range = cache(partial(measure_unit, config))
    if options.memory.keeps_responses:
        # Now, so that an estimator that fails does so before the model loads, and is not run in mid-step.
        ranges = {judge.range_of(key) for key in (*data.prompts, *memory.kept)}
        for low, high in sorted(ranges):
            logger.info("One unit is %.4g for rewards from %g to %g.", unit_of_range((low, high)), low, high)
    return GroupUnits(lambda key: unit_of_range(judge.range_of(key)))
