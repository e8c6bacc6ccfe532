"""How verl cuts a batch into ranks and micro-batches, and how to order our rows so that no micro-batch grows.

verl gives each rank a consecutive share of the batch. With static micro-batches, it then takes a fixed number of
consecutive rows at a time, however long they are. So the order of the rows decides a GPU's peak memory. With dynamic
ones, verl fills each up to a budget of tokens itself, and here every row counts as a micro-batch.

Rows are numbers, and `tokens[row]` is the length of a row's prompt and response together.
"""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from omegaconf import DictConfig

from retain_grpo.training.config.verl_config import value_of
from retain_grpo.util.types import Bools, Ints

MicroBatch = list[int]


@dataclass(frozen=True)
class Cut:
    """How verl divides the rows of one pass: the update, or a forward pass."""

    ranks: int
    micro_batch: int = 1  # rows
    stages: int = 1  # a rank's number of micro-batches must be a multiple of this

    @classmethod
    def of(cls, model: DictConfig, ranks: int, static_rows: int | None) -> "Cut":
        """The cut of the actor or the reference, given its `model` config. `static_rows` is None if dynamic."""
        # An interleaved pipeline needs a whole number of micro-batches for each of its stages.
        interleaved = value_of(model, "megatron.virtual_pipeline_model_parallel_size")
        stages = model.megatron.pipeline_model_parallel_size if interleaved else 1
        return cls(ranks, static_rows or 1, stages)

    def largest(self, tokens: Ints) -> int:
        """The tokens of the largest micro-batch that verl makes of rows in this order."""
        return int(np.add.reduceat(tokens, np.arange(0, len(tokens), self.micro_batch)).max())

    def rows_of_a_rank(self, micro_batches: int) -> int:
        """The fewest rows that a rank can be given, if it needs this many micro-batches."""
        return math.ceil(micro_batches / self.stages) * self.stages * self.micro_batch

    def pack(self, rows: Sequence[int], tokens: Sequence[int], limit: int, filler: int) -> list[MicroBatch]:
        """Put one rank's `rows` into few micro-batches, of at most `limit` tokens each. Some may have places left.

        A free place counts as `filler` tokens. A row that exceeds the limit even among fillers sets the limit itself.
        """
        beyond_filler = {row: max(0, tokens[row] - filler) for row in rows}
        room = max([0, limit - self.micro_batch * filler, *beyond_filler.values()])
        # In their own order if that fits: a group's rows are alike in length, and may share the work on their prompt.
        parts = [list(rows[first : first + self.micro_batch]) for first in range(0, len(rows), self.micro_batch)]
        count = len(parts)
        while any(sum(beyond_filler[row] for row in part) > room for part in parts):
            count = max(count, math.ceil(sum(beyond_filler.values()) / room))
            parts = _spread(beyond_filler, count, self.micro_batch)
            count += 1
        return parts


def _spread(tokens: dict[int, int], count: int, places: int) -> list[MicroBatch]:
    """Share rows among `count` micro-batches: longest first, each to the lightest that has one of its `places` left."""
    parts: list[MicroBatch] = [[] for _ in range(count)]
    lightest = [(0, number) for number in range(count)]
    for row in sorted(tokens, key=lambda row: -tokens[row]):
        load, number = heapq.heappop(lightest)
        parts[number].append(row)
        if len(parts[number]) < places:
            heapq.heappush(lightest, (load + tokens[row], number))
    return parts


def deal(rows: Sequence[int], tokens: Sequence[int], ranks: int) -> list[list[int]]:
    """Share `rows` among the ranks, so that their counts differ by one at most, and their `tokens` little.

    A share keeps the rows' order.
    """
    shares: list[list[int]] = [[] for _ in range(ranks)]
    for turn, row in enumerate(sorted(rows, key=lambda row: -tokens[row])):
        round_, rank = divmod(turn, ranks)  # every other round goes backward, so no rank always gets the longest
        shares[-1 - rank if round_ % 2 else rank].append(row)
    return [sorted(share) for share in shares]


def real_rows_to_score(needed: Bools, tokens: Ints, cut: Cut) -> list[int]:
    """The row numbers of a forward pass over part of verl's batch, rank after rank. Both arrays are (rows,).

    They are the `needed` rows, and as few of the shortest others as divide evenly and keep every micro-batch within
    the largest of the whole batch.
    """
    lengths = tokens.tolist()
    limit = cut.largest(tokens)
    by_need = np.lexsort((tokens, ~needed)).tolist()
    multiple = cut.ranks * cut.rows_of_a_rank(1)
    fewest = math.ceil(max(1, needed.sum()) / multiple) * multiple
    for size in range(fewest, len(tokens), multiple):
        order = []
        for share in deal(by_need[:size], lengths, cut.ranks):
            if cut.largest(tokens[share]) <= limit:
                order += share
                continue
            for part in _spread({row: lengths[row] for row in share}, len(share) // cut.micro_batch, cut.micro_batch):
                order += part
        if cut.largest(tokens[order]) <= limit:
            return order
    return list(range(len(tokens)))
