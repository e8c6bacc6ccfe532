"""Where rows go in the actor's batch. This knows verl's order of rows, and nothing of how they are stored.

verl gives each rank a consecutive share of the batch, and each rank cuts its share into consecutive mini-batches, one
optimiser step each. We call one rank's part of one mini-batch a cell. A real row never leaves its mini-batch, and all
cells get one size, so the number of optimiser steps and each step's real gradient are what they were.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle

import numpy as np
import torch
from omegaconf import DictConfig

from retain_grpo.core.kept import KeptResponse
from retain_grpo.core.plan import Replay, StepPlan
from retain_grpo.training.config.skipping import ENGINES_WITHOUT_BALANCING, EXACT_LOSSES, divides_by_tokens
from retain_grpo.training.step.micro_batches import Cut, deal
from retain_grpo.util.types import Bools, Floats, Ints

# The length of verl's own padding rows, which every model and parallel layout accepts.
_LONGEST_FILLER = 128
# As a share of the other rows. To save no more than these, it is not worth packing every row again.
_NEGLIGIBLE_FILLERS = 0.05
# Fields of verl's batch that only its estimator, critic and metrics read. Our copy goes to the actor without them.
UNREAD_BY_ACTOR = ("rm_scores", "token_level_scores", "token_level_rewards", "returns", "values")


@dataclass(frozen=True)
class BatchShape:
    """How verl divides the actor's work."""

    mini_batch: int  # rows, over all ranks
    update: Cut
    scoring: Cut  # of a forward pass
    divides_by_tokens: bool = False  # whether the policy loss of each of our mini-batches is divided by its tokens
    may_widen: bool = False  # whether the update's static micro-batches may have more rows, if they have no more tokens

    @classmethod
    def of(cls, config: DictConfig, ranks: int) -> "BatchShape":
        """The shape under `config`, for an actor with this many data-parallel `ranks`."""
        actor = config.actor_rollout_ref.actor
        rollout = config.actor_rollout_ref.rollout
        dynamic = actor.use_dynamic_bsz
        return cls(
            mini_batch=actor.ppo_mini_batch_size * rollout.n,
            update=Cut.of(actor, ranks, None if dynamic else actor.ppo_micro_batch_size_per_gpu),
            scoring=Cut.of(actor, ranks, None if dynamic else rollout.log_prob_micro_batch_size_per_gpu),
            # Shuffled mini-batches are alike, and are not those that we lay out.
            divides_by_tokens=divides_by_tokens(actor) and not actor.shuffle,
            may_widen=_may_widen(config),
        )


def _may_widen(config: DictConfig) -> bool:
    """Whether a static micro-batch's memory follows its tokens alone, and no gradient depends on who shares one."""
    actor = config.actor_rollout_ref.actor
    if actor.use_dynamic_bsz or actor.shuffle or not config.actor_rollout_ref.model.use_remove_padding:
        return False
    loss = actor.policy_loss.loss_mode
    sums_rows = loss in EXACT_LOSSES and loss != "geo_mean" and actor.loss_agg_mode != "seq-mean-token-sum-norm"
    return sums_rows and actor.strategy in ENGINES_WITHOUT_BALANCING


@dataclass(frozen=True)
class RealRows:
    """The rows of verl's batch. Arrays are (rows,)."""

    tokens: Ints  # of prompt and response
    loss_tokens: Ints  # what each adds to the loss's denominator
    left_out: Bools  # those that skipping takes out of the update


@dataclass(frozen=True)
class AddedRow:
    """A row that only the actor sees: a replay, or a filler that evens out a batch. Arrays are (response tokens,)."""

    response: KeptResponse
    response_mask: Bools  # false at tool output, and all false for a row that only fills a place
    advantages: Floats
    log_probs: Floats
    # verl takes the loss's numerator from `response_mask`, and its denominator from the sum of `loss_mask`.
    counted_tokens: int = 0
    scale: float = 1.0  # the actor gets `advantages` times this

    @classmethod
    def to_score(cls, response: KeptResponse) -> "AddedRow":
        """A row for a forward pass, which reads only its tokens. Its other arrays take no memory."""
        length = len(response.response_ids)
        zeros = np.broadcast_to(0.0, length)
        return cls(response, np.broadcast_to(True, length), zeros, zeros)

    @classmethod
    def of_replay(cls, replay: Replay, scale: float = 1.0) -> "AddedRow":
        """A row that trains on `replay`, and adds nothing to the loss's denominator."""
        return cls(replay.response, replay.response.policy_tokens, replay.advantages, replay.log_probs, scale=scale)

    @classmethod
    def masked(cls, response: KeptResponse) -> "AddedRow":
        """A row that only fills a place."""
        length = len(response.response_ids)
        return cls(response, np.zeros(length, dtype=bool), np.zeros(length), np.zeros(length))

    @classmethod
    def filler(cls, token: int, tokens: int) -> "AddedRow":
        """A short filler: `token` repeated at most `tokens` times, with the last as its masked response."""
        return cls.masked(KeptResponse.of([token] * (min(tokens, _LONGEST_FILLER) - 1), [token]))

    @classmethod
    def unmasked_filler(cls, plan: StepPlan) -> "AddedRow":
        """A filler for a loss that rejects a micro-batch of masked rows: the shortest replay, with no advantage."""
        shortest = cls.of_replay(min(plan.replays, key=lambda replay: replay.response.tokens))
        return replace(shortest, advantages=np.zeros_like(shortest.advantages))

    @classmethod
    def masked_copies(cls, plan: StepPlan) -> list["AddedRow"]:
        """Fillers of ordinary text: the beginnings of the plan's replays, shortest first, with every token masked."""
        copies = []
        for replay in sorted(plan.replays, key=lambda replay: replay.response.tokens):
            response = replay.response
            beginning = KeptResponse(response.prompt_ids, response.response_ids[:_LONGEST_FILLER], key=response.key)
            copies.append(cls.masked(beginning))
        return copies

    def lengthened(self, tokens: int, response_limit: int) -> "AddedRow":
        """This filler with its response repeated, until the row has `tokens` or the response `response_limit`."""
        length = min(max(1, tokens - len(self.response.prompt_ids)), response_limit)
        return self.masked(replace(self.response, response_ids=np.resize(self.response.response_ids, length)))

    def on_prompt_of(self, other: KeptResponse) -> "AddedRow":
        """This row's response after the prompt of `other`, and so with that prompt's images."""
        return replace(self, response=replace(self.response, prompt_ids=other.prompt_ids, key=other.key))

    @property
    def loss_mask(self) -> Ints:
        """verl's `loss_mask` for this row. Only its sum matters, so `counted_tokens` stands at the first token."""
        mask = np.zeros(len(self.response_mask), dtype=np.int64)
        mask[0] = self.counted_tokens
        return mask

    def response_fields(self) -> dict[str, torch.Tensor]:
        """The per-token fields that verl's losses read, under verl's names.

        The current policy stands in for the sampler and the reference. So rollout correction gives the row weight 1,
        however unlikely it has become, and a KL loss does not pull it toward the reference.
        """
        log_probs = torch.tensor(self.log_probs, dtype=torch.float32)
        return {
            "response_mask": torch.tensor(self.response_mask, dtype=torch.int64),
            "advantages": torch.tensor(self.scale * self.advantages, dtype=torch.float32),
            "old_log_probs": log_probs,
            "rollout_log_probs": log_probs,
            "ref_log_prob": log_probs,
            "rollout_is_weights": torch.tensor(self.response_mask, dtype=torch.float32),
        }


@dataclass(frozen=True)
class ActorLayout:
    """The actor's copy of the batch."""

    added: list[AddedRow]
    order: list[int]  # indices into the real rows followed by `added`
    mini_batch: int  # rows, over all ranks
    micro_batch: int | None = None  # rows, if not as many as verl's config says

    @property
    def sizes(self) -> dict[str, int]:
        """What the workers are told in place of verl's own sizes, under its names."""
        wider = {} if self.micro_batch is None else {"micro_batch_size_per_gpu": self.micro_batch}
        return {"mini_batch_size": self.mini_batch, **wider}


class _Rows:
    """The real rows and the added ones, under one numbering."""

    def __init__(self, real_tokens: Sequence[int], fillers: Sequence[AddedRow]) -> None:
        self.added: list[AddedRow] = []
        self.tokens = list(real_tokens)
        self._fillers = cycle(fillers)
        self._longest_filler = max(filler.response.tokens for filler in fillers)

    def add(self, row: AddedRow) -> int:
        self.added.append(row)
        self.tokens.append(row.response.tokens)
        return len(self.tokens) - 1

    def add_filler(self, counted_tokens: int = 0) -> int:
        return self.add(replace(next(self._fillers), counted_tokens=counted_tokens))

    def packed(self, rows: Sequence[int], cut: Cut, limit: int) -> list[list[int]]:
        """Each rank's share of `rows`, with fillers among them so that no micro-batch has more than `limit` tokens."""
        shares = []
        for share in deal(rows, self.tokens, cut.ranks):
            parts = cut.pack(share, self.tokens, limit, self._longest_filler)
            shares.append([row for part in parts for row in self.filled(part, cut.micro_batch)])
        return shares

    def filled(self, rows: list[int], size: int) -> list[int]:
        """`rows`, and new fillers up to `size`."""
        return rows + [self.add_filler() for _ in range(size - len(rows))]

    def evened_out(self, cells: list[list[int]], cut: Cut) -> list[int]:
        """The rows of `cells` end to end, with fillers that bring all to one size."""
        size = cut.rows_of_a_rank(math.ceil(max(map(len, cells)) / cut.micro_batch))
        return [row for cell in cells for row in self.filled(cell, size)]


def lay_out(plan: StepPlan, real: RealRows, shape: BatchShape, *fillers: AddedRow) -> ActorLayout:
    """Lay out the actor's copy of the batch: the real rows that are not left out, and the plan's replays.

    The replays are dealt over the mini-batches. Where rows are left out, one filler carries their part of the loss's
    denominator. More `fillers`, taken in turn, keep each static micro-batch within the real batch's largest, and bring
    all cells to one size.

    So one replay costs every cell a whole further micro-batch. Where the shape allows it, micro-batches get more rows
    instead, if that leaves fewer of them and none with more tokens.
    """
    own = shape.update
    layout = _lay_out_in(own, plan, real, shape, fillers)
    growth = 1 + len(plan.replays) / len(real.tokens)
    if not shape.may_widen or layout.mini_batch <= shape.mini_batch * growth * (1 + _NEGLIGIBLE_FILLERS):
        return layout

    def peak(laid_out: ActorLayout, cut: Cut) -> int:
        tokens = np.array([*real.tokens, *(row.response.tokens for row in laid_out.added)])
        return cut.largest(tokens[laid_out.order])

    wide = replace(own, micro_batch=math.ceil(own.micro_batch * growth))
    widened = _lay_out_in(wide, plan, real, shape, fillers)
    has_fewer = widened.mini_batch // wide.micro_batch < layout.mini_batch // own.micro_batch
    if has_fewer and peak(widened, wide) <= max(peak(layout, own), own.largest(real.tokens)):
        return replace(widened, micro_batch=wide.micro_batch)
    return layout


def _lay_out_in(
    cut: Cut, plan: StepPlan, real: RealRows, shape: BatchShape, fillers: Sequence[AddedRow]
) -> ActorLayout:
    """The layout for the micro-batches of `cut`, which may be wider than verl's own."""
    rows = _Rows(real.tokens.tolist(), fillers)
    limit = shape.update.largest(real.tokens)
    by_rank = np.arange(len(real.tokens)).reshape(cut.ranks, -1, shape.mini_batch // cut.ranks)
    real_cells = by_rank.swapaxes(0, 1)  # (mini-batches, ranks, rows of a cell)
    denominators = real.loss_tokens[real_cells].sum(axis=(1, 2))

    mini_batches = []
    for cells, added in zip(real_cells, _deal_replays(plan, denominators, shape.divides_by_tokens), strict=True):
        replays = [rows.add(row) for row in added]
        gone = real.left_out[cells]
        if gone.any():
            stand_in = rows.add_filler(int(real.loss_tokens[cells[gone]].sum()))
            mini_batches.append(rows.packed([*cells[~gone].tolist(), *replays, stand_in], cut, limit))
        elif cut != shape.update:
            mini_batches.append(rows.packed([*cells.flatten().tolist(), *replays], cut, limit))
        else:  # verl's own micro-batches stay whole, since some losses depend on who shares one
            shares = rows.packed(replays, cut, limit)
            mini_batches.append([cell + share for cell, share in zip(cells.tolist(), shares, strict=True)])

    order = rows.evened_out([cells[rank] for rank in range(cut.ranks) for cells in mini_batches], cut)
    return ActorLayout(rows.added, order, len(order) // len(mini_batches))


def _deal_replays(plan: StepPlan, denominators: Ints, divides_by_tokens: bool) -> list[list[AddedRow]]:
    """The replays of each mini-batch. `denominators`, (mini-batches,), are the real tokens that each trains on.

    A loss that divides by them would make a replay weigh more among short responses than among long ones. So its
    advantages are scaled, to weigh as they would in a mini-batch of the mean size.
    """
    dealt: list[list[AddedRow]] = [[] for _ in denominators]
    # A mini-batch with no token to train on, such as one of verl's padding alone, has no finite loss.
    turns = np.flatnonzero(denominators).tolist() or range(len(denominators))
    scaled = divides_by_tokens and denominators.any()
    # Longest first, so that dealing them out in turn gives the mini-batches about equal work.
    for replay, number in zip(sorted(plan.replays, key=lambda replay: -replay.response.tokens), cycle(turns)):
        scale = denominators[number] / denominators[turns].mean() if scaled else 1.0
        dealt[number].append(AddedRow.of_replay(replay, scale))
    return dealt


def rows_to_score(
    responses: Sequence[KeptResponse], cut: Cut, filler: AddedRow, limit: int
) -> tuple[list[AddedRow], Ints]:
    """A batch for a forward pass, with at most `limit` tokens a static micro-batch, and each response's row in it."""
    rows = _Rows([], [filler])
    numbers = [rows.add(AddedRow.to_score(response)) for response in responses]
    order = rows.evened_out(rows.packed(numbers, cut, limit), cut)
    return [rows.added[row] for row in order], np.argsort(order)[: len(responses)]
