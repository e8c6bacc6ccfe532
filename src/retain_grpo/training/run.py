"""The memory in a training run: start or resume, observe each step, plan the actor's batch, save.

Both trainer adapters drive this, and it knows neither trainer.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from omegaconf import DictConfig
from torchdata.stateful_dataloader import StatefulDataLoader

from retain_grpo.core.bank import PromptMemoryBank
from retain_grpo.core.baseline import ema_terms
from retain_grpo.core.groups import in_tied_group
from retain_grpo.core.kept import KeptResponse
from retain_grpo.core.memory import FetchResponses, Observation, PromptMemory
from retain_grpo.core.plan import BatchSize, plan_step
from retain_grpo.core.rewards import Rewards
from retain_grpo.core.units import EmaUnits, GroupUnits, Units
from retain_grpo.data.prompts import Dataset
from retain_grpo.store import checkpoint
from retain_grpo.store.history import History, PromptList
from retain_grpo.training.config.checks import advice, check_kept_lengths, filters_groups
from retain_grpo.training.config.description import describe_run
from retain_grpo.training.config.options import Options
from retain_grpo.training.config.run_data import RunData
from retain_grpo.training.config.skipping import LOSS_WITHOUT_MASKED_ROWS, Skipping
from retain_grpo.training.config.unit import measure_unit
from retain_grpo.training.launch.origin import restore
from retain_grpo.training.launch.pre_init import PreInit
from retain_grpo.training.launch.rescoring import Rescorer
from retain_grpo.training.launch.storage import RunStorage
from retain_grpo.training.sampler import OnDemandLoader, PromptQueue
from retain_grpo.training.step import metrics
from retain_grpo.training.step.actor_batch import AddedRow, RealRows, lay_out, rows_to_score
from retain_grpo.training.step.alerts import Alerts
from retain_grpo.training.step.estimator import EmaEstimator
from retain_grpo.training.step.media import Media
from retain_grpo.training.step.protocol import ActorStep, Generate, Metrics
from retain_grpo.training.step.rollouts import RolloutJudge, RolloutRows, Rollouts
from retain_grpo.training.step.stopwatch import Stopwatch
from retain_grpo.util.errors import RetainError
from retain_grpo.util.log import logger
from retain_grpo.util.types import Bools, Floats

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase, ProcessorMixin

# The most kept responses in one forward pass. After pre-init there may be a dataset's worth to score.
_SCORED_AT_ONCE = 4096
_NAMED_PROMPTS = 5


class MemoryRun:
    """Made before the model loads, so bad data or a bad bank stops the run early. Until `begin` it only locks."""

    def __init__(
        self,
        config: DictConfig,
        options: Options,
        dataset: Dataset,
        tokenizer: "PreTrainedTokenizerBase",
        processor: "ProcessorMixin | None" = None,
    ) -> None:
        self._config = config
        self._options = options
        self._folder = Path(config.trainer.default_local_dir).absolute()
        self._data = RunData.load(config, options, dataset, tokenizer, processor)
        sources = {key: prompt.data_source for key, prompt in self._data.prompts.items()}
        self._judge = RolloutJudge(config, options, sources, tokenizer.eos_token_id)
        self._end_token = tokenizer.eos_token_id
        for message in advice(config, options):
            logger.warning(message)
        self.skipping = Skipping.decide(config, options)
        if self.skipping.why_off:
            logger.warning("algorithm.skip_zero_advantage=auto stays off: %s.", self.skipping.why_off)
        self.stopwatch = Stopwatch()
        self.adds_rows = options.memory.keeps_responses or self.skipping.in_update
        self.media = Media(config, self._data, tokenizer, processor if self.adds_rows else None)

        bank = PromptMemoryBank.from_settings(options.bank)
        bank.measured_with = describe_run(config, tokenizer, options.bank.reward_range)
        self.memory = PromptMemory(bank, self._data.training.table.keys, options.memory, config.data.get("seed") or 0)
        self._storage = RunStorage(config, options, self.memory, tokenizer)
        self._origin = restore(self.memory, config, options, self._data, self._judge.scale, tokenizer)
        rescorer = Rescorer(config, options, self._data, self._judge, tokenizer, self._storage.scorer)
        self._sampled = set(self._origin.state.sampled) - rescorer.review(self.memory.kept, self._origin.state.scorer)
        self._queue = self._restore_schedule()
        self._storage.go_on_from(self._origin)
        self._units = self._choose_units()
        if options.memory.keeps_responses:
            check_kept_lengths(config, self.memory.kept)
        if options.memory.anchor_strength:
            self.media.check_carried(self.memory.kept)

        self._history = History(self._folder)
        self._pre_init = PreInit(self._folder, self.memory, options.success, self._origin.resumed)
        self._alerts = Alerts(options)
        self._dropped: list[Rollouts] = []

    def loader_for(self, stock: StatefulDataLoader) -> "StatefulDataLoader | OnDemandLoader":
        """verl's training loader again, with prompt keys. Its order is verl's unless an option chooses the prompts."""
        if self._queue is not None:
            return OnDemandLoader(self._data, self._queue, stock.batch_size, stock.collate_fn, self._origin.step)
        return StatefulDataLoader(
            self._data.training,
            batch_size=stock.batch_size,
            sampler=stock.sampler,
            num_workers=stock.num_workers,
            collate_fn=stock.collate_fn,
            drop_last=stock.drop_last,
        )

    def begin(self, loaded_step: int, generate: Generate) -> None:
        """Call once verl has loaded its checkpoint. This runs pre-init, and samples the protected prompts."""
        origin = self._origin
        if loaded_step != origin.step:
            raise RetainError(f"verl resumed at step {loaded_step}, but the bank is from step {origin.step}.")
        trained = self._data.training.table.keys
        prompts = PromptList(self._data.prompts, set(trained), self.memory.protected)
        self._history.begin(prompts, origin.state.history_segments, origin.earlier_run, origin.continues_history)
        if not origin.continues_history:
            self._history.record_start(
                origin.step, self.memory.bank, [*dict.fromkeys([*trained, *self.memory.protected])]
            )

        unsampled = [
            key for key in self._data.protected_keys if key not in self.memory.kept and key not in self._sampled
        ]
        wants_pre_init = self._options.start.pre_init_memory_bank and origin.needs_pre_init
        unseen = [key for key in trained if key not in self.memory.bank] if wants_pre_init else []
        done = self._pre_init.run(
            keys=[*dict.fromkeys([*unseen, *unsampled])],
            roll_out=lambda chunks: map(self._judged, generate(list(map(self._data.row, keys)) for keys in chunks)),
            ranges=self._judge.ranges,
            observe=partial(self._observe, origin.step),
            chunk_size=self._config.data.train_batch_size,
            reuse_earlier=self._config.trainer.resume_mode != "disable",
        )
        self._sampled |= done.intersection(unsampled)
        if done:
            # A relaunch does not replay pre-init's evictions, which have shuffled these places.
            self.memory.kept.draws.set_places({key: place for place, key in enumerate(self.memory.kept)})
            self._alerts.check_successes(self.memory)
        self._report_protected()
        self._progress = metrics.TrainingProgress(self.memory)

    def hold_dropped(self, rollouts: Rollouts) -> None:
        """Rollouts that verl is about to discard. They are observed with the step's batch, so a prompt moves once."""
        wanted = np.flatnonzero(self._judge.judge(rollouts).success).tolist()
        keeps = self._options.memory.keeps_responses and wanted
        responses = dict(zip(wanted, rollouts.fetch(wanted), strict=True)) if keeps else {}
        self._dropped.append(replace(rollouts, fetch=lambda rows: [responses[row] for row in rows]))

    def observe(self, step: int, rollouts: Rollouts, prompts: int) -> Metrics:
        """Take in the real rollouts of one update, before verl's estimator runs. The batch was to have `prompts`."""
        dropped = sum(len(part.keys) for part in self._dropped)
        everything = Rollouts.joined([rollouts, *self._dropped]) if self._dropped else rollouts
        self._dropped = []
        self._step = step
        self._prompts = prompts
        self._rollouts = rollouts
        self.observation = self._observe(step, *self._judged(everything))
        self._progress.record(self.observation.groups)

        lost = max(0, prompts * self._config.actor_rollout_ref.rollout.n - len(rollouts.keys))
        values = self._progress.values() | metrics.of_observation(self.observation, lost)
        values |= metrics.of_protected_groups(self.memory, self.observation.groups, self._judge.source_of)
        if filters_groups(self._config):
            values["dropped_rollouts"] = dropped
        self._alerts.after_observing(step, values, self.memory)
        return metrics.named(values)

    def estimating(self, rows: RolloutRows) -> AbstractContextManager[None]:
        """Run verl's estimator inside this. It changes nothing unless the estimator is `ema_grpo`."""
        if not self._options.uses_ema:
            return nullcontext()
        terms = ema_terms(self._options.bank, self.observation.rewards, self.observation.groups)
        return EmaEstimator(terms, rows).registered()

    def likely_idle(self) -> Bools:
        """Which of the observed rollouts the estimator will probably give no advantage, (rollouts,)."""
        observation = self.observation
        if self._options.uses_ema:
            return ema_terms(self._options.bank, observation.rewards, observation.groups).advantages() == 0
        return in_tied_group(observation.rewards, observation.groups)

    def update_actor(self, actor: ActorStep) -> Metrics:
        """Plan the update that follows the latest `observe`, and have the trainer carry it out."""
        with self.stopwatch.running():
            summary = actor.summary()
            left_out = summary.idle & self.skipping.in_update
            real = RealRows(summary.tokens, summary.loss_tokens, left_out)
            size = BatchSize(self._prompts, len(self._rollouts.keys), int(summary.tokens[summary.real].sum()))
            room = min(int(summary.tokens.min()), self._config.actor_rollout_ref.rollout.prompt_length + 1)
            filler = self.media.filler(AddedRow.filler(self._end_token, room), self._rollouts)
            at_once = len(summary.tokens) if self.media.in_use else _SCORED_AT_ONCE  # images take far more memory
            plan = plan_step(self.memory, self.observation, size, self._units, partial(_score, actor, filler, at_once))
            plan.record_in(self.memory)
            if plan.replays and self._config.actor_rollout_ref.actor.policy_loss.loss_mode == LOSS_WITHOUT_MASKED_ROWS:
                filler = AddedRow.unmasked_filler(plan)
            layout = lay_out(plan, real, actor.shape, filler) if plan.replays or left_out.any() else None

            self._history.record_slip(self._step, plan.slips)
            values = metrics.of_plan(self.memory, plan, size) | metrics.of_advantages(summary, plan)
            values |= metrics.of_protected_anchors(self.memory, plan, self._judge.source_of) | self._protected_counts
            values |= self._storage.report_evictions(self._step)
            if self._options.skip.skip_zero_advantage:
                values["skipped_token_share"] = summary.tokens[left_out & summary.real].sum() / size.tokens
            self._alerts.after_updating(self._step, values)
        actor.update(layout)
        values["seconds"] = self.stopwatch.seconds
        self.stopwatch.reset()
        return metrics.named(values)

    def save(self, step: int, save_verl_checkpoint: Callable[[], None]) -> None:
        """Write our part of the checkpoint, and have verl write its own."""
        self._history.flush(step)
        state = checkpoint.State(
            history_segments=self._history.segments,
            # A run with review off hands the schedule on, for a later one that has it on again.
            sampler=self._origin.state.sampler if self._queue is None else self._queue.state_dict(),
            anchor_rng=dict(self.memory.anchor_rng.bit_generator.state),
            sampled=sorted(self._sampled),
        )
        self._storage.save(step, state, save_verl_checkpoint)
        # An asynchronous save writes the marker later, so it may still name the step before pre-init.
        if checkpoint.marked_step(self._folder) not in (None, self._origin.step):
            self._pre_init.discard_journal()

    def finish(self, step: int) -> None:
        """A run that saves no checkpoints still leaves its history."""
        self._history.flush(step)
        self._alerts.check_successes(self.memory)
        if step > self._origin.step:
            self._pre_init.discard_journal()
        self._storage.close()

    def _restore_schedule(self) -> PromptQueue | None:
        memory = self.memory
        state = self._origin.state
        memory.scheduler.refresh(memory.scheduler.keys)
        if state.anchor_rng is not None:
            memory.anchor_rng.bit_generator.state = state.anchor_rng
        if memory.settings.anchor_strength:
            carried = (key for key in memory.kept if key not in self._data.training.table.prompts)
            memory.protect(reviewable=self._data.protected_keys, others=carried)
        if not memory.settings.schedules_prompts:
            return None
        queue = PromptQueue(memory, self._config.data.train_batch_size)
        if state.sampler is not None:
            queue.load_state_dict(state.sampler)
        return queue

    def _choose_units(self) -> Units:
        if self._options.uses_ema:
            return EmaUnits(self.memory.bank, self._judge.range_of)
        unit_of_range = cache(partial(measure_unit, self._config))
        if self._options.memory.keeps_responses:
            # Now, so that an estimator that fails does so before the model loads, and is not run in mid-step.
            for low, high in sorted({self._judge.range_of(key) for key in (*self._data.prompts, *self.memory.kept)}):
                logger.info("One unit is %.4g for rewards from %g to %g.", unit_of_range((low, high)), low, high)
        return GroupUnits(lambda key: unit_of_range(self._judge.range_of(key)))

    def _judged(self, rollouts: Rollouts) -> tuple[Rewards, FetchResponses]:
        self._alerts.note_reward_info(rollouts.reward_info)
        return self._judge.judge(rollouts), rollouts.fetch

    def _observe(self, step: int, rewards: Rewards, fetch: FetchResponses) -> Observation:
        def can_replay(response: KeptResponse) -> bool:
            return not (self._judge.hit_length_limit(response) or self.media.in_response(response))

        def fetch_whole(rows: list[int]) -> list[KeptResponse | None]:
            return [each if each is not None and can_replay(each) else None for each in fetch(rows)]

        observation = self.memory.observe(rewards, fetch_whole, step)
        self._history.record(step, observation.groups, self._options.bank.rollout_n, observation.review_intervals)
        self._alerts.note_rewards(rewards)
        return observation

    def _report_protected(self) -> None:
        protected = self.memory.protected
        unsolved = [str(key) for key in protected if key not in self.memory.kept]
        counts = Counter(map(self._judge.source_of, protected))
        self._protected_counts = metrics.of_protected_prompts(counts, Counter(map(self._judge.source_of, unsolved)))
        if protected:
            by_source = ", ".join(f"{count} of {source!r}" for source, count in counts.items())
            logger.info("Protecting %d prompts: %s.", len(protected), by_source)
        if unsolved:
            examples = ", ".join(
                f"{key} ({self._data.prompts[key].preview[-60:]!r})" for key in unsolved[:_NAMED_PROMPTS]
            )
            logger.warning(
                "%d of %d protected prompts have no kept response, so nothing anchors them: they were never solved "
                "within the length limit. Among them: %s. The report lists them.",
                len(unsolved),
                len(protected),
                examples,
            )


def _score(actor: ActorStep, filler: AddedRow, at_once: int, responses: Sequence[KeptResponse]) -> list[Floats]:
    scores: list[Floats] = []
    for start in range(0, len(responses), at_once):
        rows, places = rows_to_score(responses[start : start + at_once], actor.shape, filler)
        scored = actor.score(rows)
        scores += [scored[place] for place in places]
    return scores
