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
from retain_grpo.training.config.verl_config import value_of
from retain_grpo.util.types import Bools, Floats, Ints

# The length of verl's own padding rows, which every model and parallel layout accepts.
_LONGEST_FILLER = 128


@dataclass(frozen=True)
class BatchShape:
    """How verl divides the actor's work."""

    ranks: int
    mini_batch: int  # rows, over all ranks
    update_multiple: int  # a cell's rows must be a multiple of this
    scoring_multiple: int  # likewise, a rank's rows in a forward pass

    @classmethod
    def of(cls, config: DictConfig, ranks: int) -> "BatchShape":
        """The shape under `config`, for an actor with this many data-parallel `ranks`."""
        actor = config.actor_rollout_ref.actor
        rollout = config.actor_rollout_ref.rollout
        dynamic = actor.use_dynamic_bsz
        # An interleaved pipeline needs a whole number of micro-batches for each of its stages.
        interleaved = value_of(actor, "megatron.virtual_pipeline_model_parallel_size")
        stages = actor.megatron.pipeline_model_parallel_size if interleaved else 1
        return cls(
            ranks=ranks,
            mini_batch=actor.ppo_mini_batch_size * rollout.n,
            update_multiple=stages * (1 if dynamic else actor.ppo_micro_batch_size_per_gpu),
            scoring_multiple=stages * (1 if dynamic else rollout.log_prob_micro_batch_size_per_gpu),
        )


@dataclass(frozen=True)
class RealRows:
    """The rows of verl's batch. Arrays are (rows,)."""

    tokens: Ints  # of prompt and response
    loss_tokens: Ints  # what each adds to the loss's denominator
    left_out: Bools  # those with no advantage, in a run that skips them


@dataclass(frozen=True)
class AddedRow:
    """A row that only the actor sees: a replay, or a filler that evens out a batch. Arrays are (response tokens,)."""

    response: KeptResponse
    response_mask: Ints  # 0 at tool output, and all 0 for a row that only fills a place
    advantages: Floats
    log_probs: Floats
    # verl takes the loss's numerator from `response_mask`, and its denominator from the sum of `loss_mask`.
    counted_tokens: int = 0

    @classmethod
    def to_score(cls, response: KeptResponse) -> "AddedRow":
        """A row for a forward pass, which reads only its tokens."""
        length = len(response.response_ids)
        return cls(response, np.ones(length, dtype=np.int64), np.zeros(length), np.zeros(length))

    @classmethod
    def of_replay(cls, replay: Replay) -> "AddedRow":
        """A row that trains on `replay`, and adds nothing to the loss's denominator."""
        mask = replay.response.policy_tokens.astype(np.int64)
        return cls(replay.response, mask, replay.advantages, replay.log_probs)

    @classmethod
    def filler(cls, token: int, tokens: int) -> "AddedRow":
        """A filler: `token` repeated at most `tokens` times, with the last as its masked response."""
        response = KeptResponse.of([token] * (min(tokens, _LONGEST_FILLER) - 1), [token])
        return cls(response, np.zeros(1, dtype=np.int64), np.zeros(1), np.zeros(1))

    @classmethod
    def unmasked_filler(cls, plan: StepPlan) -> "AddedRow":
        """A filler for a loss that rejects a micro-batch of masked rows: the shortest replay, with no advantage."""
        shortest = cls.of_replay(min(plan.replays, key=lambda replay: replay.response.tokens))
        return replace(shortest, advantages=np.zeros_like(shortest.advantages))

    @classmethod
    def masked_copies(cls, plan: StepPlan) -> list["AddedRow"]:
        """Fillers of ordinary text: the plan's replays again, shortest first, with every token masked."""
        copies = []
        for replay in sorted(plan.replays, key=lambda replay: replay.response.tokens):
            zeros = np.zeros_like(replay.advantages)
            copies.append(cls(replay.response, zeros.astype(np.int64), zeros, replay.log_probs))
        return copies

    def on_prompt_of(self, other: KeptResponse) -> "AddedRow":
        """This row's response after the prompt of `other`, and so with that prompt's images."""
        return replace(self, response=replace(self.response, prompt_ids=other.prompt_ids, key=other.key))

    @property
    def loss_mask(self) -> Ints:
        """verl's `loss_mask` for this row. Only its sum matters, so `counted_tokens` stands at the first token."""
        mask = np.zeros_like(self.response_mask)
        mask[0] = self.counted_tokens
        return mask

    def response_fields(self) -> dict[str, torch.Tensor]:
        """The per-token fields that verl's losses read, under verl's names.

        The current policy stands in for the sampler and the reference. So rollout correction gives the row weight 1,
        however unlikely it has become, and a KL loss does not pull it toward the reference.
        """
        log_probs = torch.from_numpy(self.log_probs).float()
        return {
            "response_mask": torch.from_numpy(self.response_mask),
            "advantages": torch.from_numpy(self.advantages).float(),
            "old_log_probs": log_probs,
            "rollout_log_probs": log_probs,
            "ref_log_prob": log_probs,
            "rollout_is_weights": torch.from_numpy(self.response_mask).float(),
        }


@dataclass(frozen=True)
class ActorLayout:
    """The actor's copy of the batch."""

    added: list[AddedRow]
    order: list[int]  # indices into the real rows followed by `added`
    mini_batch: int  # rows, over all ranks


class _Rows:
    """The real rows and the added ones, under one numbering."""

    def __init__(self, real: RealRows, fillers: Sequence[AddedRow]) -> None:
        self.added: list[AddedRow] = []
        self.tokens: list[int] = real.tokens.tolist()
        self._fillers = cycle(fillers)

    def add(self, row: AddedRow) -> int:
        self.added.append(row)
        self.tokens.append(row.response.tokens)
        return len(self.tokens) - 1

    def add_filler(self, counted_tokens: int = 0) -> int:
        return self.add(replace(next(self._fillers), counted_tokens=counted_tokens))


def lay_out(plan: StepPlan, real: RealRows, shape: BatchShape, *fillers: AddedRow) -> ActorLayout:
    """Lay out the actor's copy of the batch: the real rows that are not left out, and the plan's replays.

    The replays are dealt over the mini-batches. Where rows are left out, one filler carries their part of the loss's
    denominator. More `fillers`, taken in turn, bring all cells to one size.
    """
    rows = _Rows(real, fillers)
    left_out = set(np.flatnonzero(real.left_out).tolist())
    by_rank = np.arange(len(real.tokens)).reshape(shape.ranks, -1, shape.mini_batch // shape.ranks)
    by_mini_batch = by_rank.swapaxes(0, 1).tolist()  # (mini-batches, ranks, rows of a cell)
    # Longest first, so that dealing them out in turn gives the mini-batches about equal work.
    extra = sorted(plan.replays, key=lambda replay: -replay.response.tokens)

    mini_batches: list[list[list[int]]] = []
    for number, cells in enumerate(by_mini_batch):
        replays = [rows.add(AddedRow.of_replay(replay)) for replay in extra[number :: len(by_mini_batch)]]
        members = [row for cell in cells for row in cell]
        if gone := [row for row in members if row in left_out]:
            stand_in = rows.add_filler(int(real.loss_tokens[gone].sum()))
            staying = [row for row in members if row not in left_out]
            mini_batches.append(deal([*staying, *replays, stand_in], rows.tokens, shape.ranks))
        else:
            shares = deal(replays, rows.tokens, shape.ranks)
            mini_batches.append([cell + share for cell, share in zip(cells, shares, strict=True)])

    size = _round_up(max(len(cell) for cells in mini_batches for cell in cells), shape.update_multiple)
    order = []
    for rank in range(shape.ranks):
        for cells in mini_batches:
            order += cells[rank] + [rows.add_filler() for _ in range(size - len(cells[rank]))]
    return ActorLayout(rows.added, order, size * shape.ranks)


def deal(rows: Sequence[int], tokens: Sequence[int], ranks: int) -> list[list[int]]:
    """Share `rows` among the ranks, so that their counts differ by one at most, and their `tokens` little.

    A share keeps the rows' order: sorted by length, a static micro-batch of its longest rows might not fit in memory.
    """
    shares: list[list[int]] = [[] for _ in range(ranks)]
    for turn, row in enumerate(sorted(rows, key=lambda row: -tokens[row])):
        round_, rank = divmod(turn, ranks)  # every other round goes backward, so no rank always gets the longest
        shares[-1 - rank if round_ % 2 else rank].append(row)
    return [sorted(share) for share in shares]


def rows_to_score(
    responses: Sequence[KeptResponse], shape: BatchShape, filler: AddedRow
) -> tuple[list[AddedRow], Ints]:
    """A batch for a forward pass that divides evenly among the ranks, and each response's row in it."""
    rows = [AddedRow.to_score(response) for response in responses]
    rows += [filler] * (-len(rows) % (shape.ranks * shape.scoring_multiple))
    shares = deal(range(len(rows)), [row.response.tokens for row in rows], shape.ranks)
    order = [row for share in shares for row in share]
    return [rows[row] for row in order], np.argsort(order)[: len(responses)]


def real_rows_to_score(needed: Bools, tokens: Ints, shape: BatchShape) -> list[int]:
    """The row numbers of a forward pass over part of verl's batch, rank after rank.

    They are the `needed` rows, and as few of the shortest others as divide evenly. Both arrays are (rows,).
    """
    size = _round_up(max(1, int(needed.sum())), shape.ranks * shape.scoring_multiple)
    chosen = np.lexsort((tokens, ~needed))[:size].tolist()
    return [row for share in deal(chosen, tokens.tolist(), shape.ranks) for row in share]


def _round_up(number: int, multiple: int) -> int:
    return math.ceil(number / multiple) * multiple
