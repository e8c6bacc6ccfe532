"""Where replays and real rows go among verl's ranks and mini-batches."""

from dataclasses import replace
from itertools import chain

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from retain_grpo.core.kept import KeptResponse
from retain_grpo.core.plan import Replay, StepPlan
from retain_grpo.training.step.actor_batch import AddedRow, BatchShape, RealRows, lay_out, rows_to_score
from retain_grpo.training.step.micro_batches import Cut, real_rows_to_score


def response_of(number):
    return KeptResponse.of([number], [9] * (1 + number % 5))


def replay_of(number):
    length = len(response_of(number).response_ids)
    return Replay("anchor", number, response_of(number), np.ones(length), np.zeros(length))


def mini_batches_of(order, ranks, mini_batch):
    """As verl cuts them: a consecutive share for each rank, then consecutive parts of that."""
    return np.reshape(order, (ranks, -1, mini_batch // ranks)).swapaxes(0, 1).reshape(-1, mini_batch).tolist()


def shape_of(mini_batch, cut):
    return BatchShape(mini_batch, update=cut, scoring=cut)


def largest_micro_batch(tokens, rows):
    return np.reshape(tokens, (-1, rows)).sum(axis=1).max()


FILLER = AddedRow.filler(99, 3)
LENGTHS = st.integers(3, 60)


@given(ranks=st.integers(1, 3), updates=st.integers(1, 3), micro=st.sampled_from([1, 2, 4]), data=st.data())
def test_each_optimiser_step_keeps_its_real_rows_and_its_denominator(ranks, updates, micro, data):
    shape = shape_of(4 * ranks, Cut(ranks, micro))
    rows = shape.mini_batch * updates
    tokens = np.arange(1, rows + 1) ** 2
    replays = [replay_of(number) for number in range(data.draw(st.integers(0, 30)))]
    idle = data.draw(st.sets(st.integers(0, rows - 1)) | st.just(set(range(rows))))
    plan = StepPlan(replays)
    real = RealRows(tokens + 2, tokens, np.isin(np.arange(rows), list(idle)))
    layout = lay_out(plan, real, shape, FILLER)

    assert layout.mini_batch // ranks % micro == 0 and len(set(layout.order)) == len(layout.order)
    counted = np.array([*tokens, *(row.loss_mask.sum() for row in layout.added)])
    stock = mini_batches_of(range(rows), ranks, shape.mini_batch)
    ours = mini_batches_of(layout.order, ranks, layout.mini_batch)
    for before, after in zip(stock, ours, strict=True):
        staying = [row for row in after if row < rows]
        assert (sorted(staying) if idle else staying) == [row for row in before if row not in idle]
        assert counted[after].sum() == tokens[before].sum()
    assert sorted(chain(*replays_by_step(layout, rows, ranks))) == list(range(len(replays)))
    assert not any(row.advantages.any() for row in layout.added if not row.response_mask.all())

    unskipped = lay_out(plan, replace(real, left_out=np.zeros(rows, dtype=bool)), shape, FILLER)
    assert replays_by_step(layout, rows, ranks) == replays_by_step(unskipped, rows, ranks)
    assert layout.mini_batch <= unskipped.mini_batch


def replays_by_step(layout, rows, ranks):
    steps = mini_batches_of(layout.order, ranks, layout.mini_batch)
    added = [[layout.added[row - rows] for row in step if row >= rows] for step in steps]
    return [sorted(row.response.prompt_ids[0] for row in step if row.response_mask.all()) for step in added]


def test_what_is_left_of_a_mini_batch_is_shared_evenly_among_the_ranks():
    idle = np.arange(16) >= 7  # one rank keeps seven rows, and the other none
    real = RealRows(np.full(16, 10), np.full(16, 5), idle)
    layout = lay_out(StepPlan(), real, shape_of(16, Cut(ranks=2)), FILLER)
    assert (layout.mini_batch, [row.counted_tokens for row in layout.added]) == (8, [9 * 5])


@given(count=st.integers(1, 20), ranks=st.integers(1, 3), micro=st.integers(1, 4))
def test_a_forward_pass_divides_among_the_ranks_and_finds_each_response_again(count, ranks, micro):
    responses = [response_of(number) for number in range(count)]
    rows, places = rows_to_score(responses, Cut(ranks, micro), FILLER, limit=1000)
    assert len(rows) % (ranks * micro) == 0 and len(rows) < count + ranks * micro
    assert all(rows[place].response is response for place, response in zip(places, responses, strict=True))


@given(needed=st.sets(st.integers(0, 23)), ranks=st.integers(1, 3), micro=st.sampled_from([1, 2, 4]))
def test_a_spared_forward_pass_is_filled_up_with_the_shortest_rows(needed, ranks, micro):
    mask = np.isin(np.arange(24), list(needed))
    rows = real_rows_to_score(mask, np.arange(24) + 2, Cut(ranks, micro))
    assert len(rows) % (ranks * micro) == 0 and 0 < len(rows) < max(1, len(needed)) + ranks * micro
    assert sorted(rows) == sorted([*needed, *np.flatnonzero(~mask)[: len(rows) - len(needed)]])


@given(ranks=st.integers(1, 3), micro=st.sampled_from([2, 4]), stages=st.integers(1, 2), data=st.data())
def test_no_static_micro_batch_is_larger_than_the_real_batchs_largest(ranks, micro, stages, data):
    cut = Cut(ranks, micro, stages)
    rows = 16 * ranks
    tokens = np.array(data.draw(st.lists(LENGTHS, min_size=rows, max_size=rows)))
    idle = np.array(data.draw(st.lists(st.booleans(), min_size=rows, max_size=rows)))
    kept_lengths = data.draw(st.lists(st.integers(3, tokens.max()), min_size=1, max_size=30))
    kept = [KeptResponse.of([1], [9] * (length - 1)) for length in kept_lengths]
    replays = [Replay("anchor", "key", each, np.ones(each.tokens - 1), np.zeros(each.tokens - 1)) for each in kept]
    stock = largest_micro_batch(tokens, micro)

    layout = lay_out(StepPlan(replays), RealRows(tokens, tokens - 1, idle), shape_of(8 * ranks, cut), FILLER)
    lengths = np.array([*tokens, *(row.response.tokens for row in layout.added)])
    assert largest_micro_batch(lengths[layout.order], micro) <= stock
    assert layout.mini_batch % (ranks * micro * stages) == 0

    scored, places = rows_to_score(kept, cut, FILLER, stock)
    assert largest_micro_batch([row.response.tokens for row in scored], micro) <= stock
    assert all(scored[place].response is response for place, response in zip(places, kept, strict=True))

    spared = real_rows_to_score(~idle, tokens, cut)
    assert largest_micro_batch(tokens[spared], micro) <= stock
    assert set(np.flatnonzero(~idle)) <= set(spared) and len(set(spared)) == len(spared)
    assert len(scored) % (ranks * micro * stages) == len(spared) % (ranks * micro * stages) == 0


def replays_of(lengths):
    responses = [KeptResponse.of([1], [9] * (length - 1)) for length in lengths]
    return [Replay("anchor", "key", each, np.ones(each.tokens - 1), np.zeros(each.tokens - 1)) for each in responses]


@pytest.mark.parametrize(("spread", "may_widen", "ratio"), [(0.7, False, 1.5), (0.7, True, 1), (0, True, 1.5)])
def test_on_64_ranks_a_few_replays_cost_no_micro_batch_where_wider_ones_fit(spread, may_widen, ratio):
    """A cell has two micro-batches of 4 rows, and replays are 6% of the rows. Five of one length never fit."""
    tokens, kept = np.split(np.random.default_rng(0).lognormal(7.3, spread, 2048 + 123).astype(int), [2048])
    real = RealRows(tokens, tokens - 1, left_out=np.zeros(2048, dtype=bool))
    shape = replace(shape_of(512, Cut(64, micro_batch=4)), may_widen=may_widen)
    layout = lay_out(StepPlan(replays_of(kept)), real, shape, AddedRow.filler(99, 128))
    assert len(layout.order) / (layout.micro_batch or 4) == ratio * 2048 / 4


@given(ranks=st.integers(1, 4), micro=st.sampled_from([1, 2, 4]), data=st.data())
def test_wider_micro_batches_are_fewer_and_no_larger_and_each_optimiser_step_keeps_its_rows(ranks, micro, data):
    rows = 8 * ranks
    tokens = np.array(data.draw(st.lists(LENGTHS, min_size=rows, max_size=rows)))
    real = RealRows(tokens, tokens - 1, np.isin(np.arange(rows), data.draw(st.lists(st.integers(0, rows), max_size=2))))
    plan = StepPlan(replays_of(data.draw(st.lists(st.integers(3, tokens.max()), max_size=8))))
    shape = shape_of(4 * ranks, Cut(ranks, micro))
    own = lay_out(plan, real, shape, FILLER)
    wide = lay_out(plan, real, replace(shape, may_widen=True), FILLER)

    def steps(layout):
        """Of each: its real rows, the lengths of its replays, and the loss's denominator."""
        for step in mini_batches_of(layout.order, ranks, layout.mini_batch):
            staying = sorted(row for row in step if row < rows)
            added = [layout.added[row - rows] for row in step if row >= rows]
            replays = sorted(row.response.tokens for row in added if row.response_mask.any())
            yield staying, replays, real.loss_tokens[staying].sum() + sum(row.counted_tokens for row in added)

    assert list(steps(wide)) == list(steps(own))
    if wide.micro_batch is not None:
        assert wide.mini_batch % (ranks * wide.micro_batch) == 0
        assert wide.mini_batch / wide.micro_batch < own.mini_batch / micro
        lengths = np.array([*tokens, *(row.response.tokens for row in wide.added)])
        assert largest_micro_batch(lengths[wide.order], wide.micro_batch) <= largest_micro_batch(tokens, micro)


def test_a_replay_longer_than_any_real_micro_batch_has_one_to_itself():
    long = Replay("anchor", "key", KeptResponse.of([1], [9] * 99), np.ones(99), np.zeros(99))
    real = RealRows(np.full(4, 5), np.full(4, 4), left_out=np.zeros(4, dtype=bool))
    layout = lay_out(StepPlan([long, *[replay_of(4)] * 4]), real, shape_of(4, Cut(1, micro_batch=4)), FILLER)
    lengths = np.array([*real.tokens, *(row.response.tokens for row in layout.added)])
    assert lengths[layout.order].reshape(-1, 4).tolist() == [[5] * 4, [100, 3, 3, 3], [6] * 4]


def test_no_replay_goes_to_a_mini_batch_with_no_token_to_train_on():
    real = RealRows(np.full(6, 9), np.array([1, 1, 0, 0, 3, 3]), left_out=np.zeros(6, dtype=bool))
    shape = replace(shape_of(2, Cut(ranks=1)), divides_by_tokens=True)
    layout = lay_out(StepPlan([replay_of(1), replay_of(0)]), real, shape, FILLER)
    assert replays_by_step(layout, 6, ranks=1) == [[1], [], [0]]
    assert [row.response_fields()["advantages"][0] for row in layout.added[:2]] == [2 / 4, 6 / 4]
