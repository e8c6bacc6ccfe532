"""Rescue and anchors, as they are chosen and weighed."""

import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from retain_grpo import PromptMemoryBank
from retain_grpo.core.anchors import ROUNDING, anchor_advantages, draw_anchors, slip
from retain_grpo.core.kept import KeptResponse
from retain_grpo.core.memory import PromptMemory
from retain_grpo.core.plan import BatchSize, StepPlan, choose_replays, weigh_replays
from retain_grpo.core.protected import ProtectedPrompts
from retain_grpo.core.rewards import Rewards
from retain_grpo.core.settings import MemorySettings
from retain_grpo.core.units import EmaUnits, GroupUnits
from support.memories import N, memory_of, observe

UNIT = 1.5
GRPO = GroupUnits(lambda _key: UNIT)


def plan_step(memory, observation, size, units, score):
    chosen = choose_replays(memory, observation, size)
    responses = {key: memory.kept[key] for key in chosen.keys}
    log_probs = {key: score([response])[0] for key, response in responses.items()}
    return weigh_replays(memory, chosen, responses, log_probs, units)


def plan(memory, observation, units=None, tokens=1000, now=None):
    """`now` is the policy's probability of each token of any response. The estimator is ema_grpo unless given."""

    def score(responses):
        return [np.log(now or [0.5] * len(response.response_ids)) for response in responses]

    size = BatchSize(len(observation.rewards.keys), tokens)
    made = plan_step(memory, observation, size, units or EmaUnits(memory.bank), score)
    made.record_in(memory)
    return made


def test_watching_is_the_empty_plan_and_scores_nothing():
    memory = memory_of(2, review_max_interval=4)
    empty = plan_step(memory, observe(memory, {0: N, 1: 0}), BatchSize(8, 16), GRPO, score=None)
    assert (empty, len(memory.kept)) == (StepPlan(), 0)


@pytest.mark.parametrize(("units", "weight", "advantage"), [(None, 1, 0.75), (None, 3, 2.25), (GRPO, 3, 4.5)])
def test_rescue_uses_the_latest_success_and_leaves_the_bank_alone(units, weight, advantage):
    memory = memory_of(3, rescue=True, rescue_weight=weight)
    observe(memory, {0: 2, 1: 0, 2: 2}, response=[1])
    observe(memory, {0: 2}, response=[2, 2])
    made = plan(memory, observe(memory, {0: 0, 1: 0, 2: 1}, response=[3]), units)
    (replay,) = made.replays
    assert (replay.kind, replay.key, replay.response.response_ids.tolist()) == ("rescue", 0, [2, 2])
    assert (replay.advantages.tolist(), memory.bank.mean(0)) == ([advantage] * 2, 0.25)


def rescued_in_each(memory, steps):
    return [[replay.key for replay in plan(memory, observe(memory, right)).replays] for right in steps]


@pytest.mark.parametrize(
    ("limit", "rescued"),
    [({}, [1, 0, 0, 0]), ({"rescue_max_uses": 3}, [1, 1, 1, 0]), ({"rescue_max_uses": None}, [1, 1, 1, 1])],
)
def test_a_kept_response_rescues_only_so_often_and_a_new_success_starts_again(limit, rescued):
    memory = memory_of(1, rescue=True, **limit)
    steps = [{0: 1}, {0: 0}, {0: 0}, {0: 0}, {0: 0}] * 2
    assert list(map(len, rescued_in_each(memory, steps))) == [0, *rescued] * 2


def test_a_success_that_may_not_be_kept_leaves_the_earlier_response_and_its_count():
    memory = memory_of(1, rescue=True)
    assert rescued_in_each(memory, [{0: 1}, {0: 0}]) == [[], [0]]
    observation = memory.observe(Rewards.of([0] * N, [1] * N, may_keep=[False] * N), fetch=pytest.fail)
    assert (observation.groups.successes.tolist(), list(memory.kept)) == ([N], [0])
    assert rescued_in_each(memory, [{0: 0}]) == [[]]


def test_each_prompt_has_its_own_count_of_rescues():
    steps = [{0: 1, 1: 1}, {0: 0}, {0: 0, 1: 0}]
    assert rescued_in_each(memory_of(2, rescue=True), steps) == [[], [0], [1]]


def test_anchors_neither_use_up_a_rescue_nor_end_with_it():
    memory = memory_of(1, rescue=True, anchor_weight=1, anchor_floor=0.5)
    kinds = [[replay.kind for replay in plan(memory, observe(memory, {0: right})).replays] for right in (1, 0, 0)]
    assert kinds == [["anchor"], ["rescue", "anchor"], ["anchor"]]


def test_an_anchor_pushes_only_on_the_tokens_that_have_slipped():
    memory = memory_of(1, anchor_weight=2, anchor_floor=0.1, anchor_row_share=1)
    observation = observe(memory, {0: 1}, response=[7, 8, 9], log_probs=np.log([0.8, 0.5, 0.2]))
    made = plan(memory, observation, GRPO, now=[0.2, 0.5, 0.9])
    assert made.replays[0].advantages == pytest.approx([2 * UNIT * 0.85, 2 * UNIT * 0.1, 2 * UNIT * 0.1], rel=1e-6)
    assert made.slips == {0: memory.kept.entry(0).slip} == {0: pytest.approx(0.25)}


@pytest.mark.parametrize(
    ("dtype", "slips"),
    [
        ("float32", [0.3, 0.4, 0.01, 0.03, 0.005]),
        ("float16", [0.3, 0.4, 0.01, 0.03, 0.005]),
        ("bfloat16", [0, 0.4, 0, 0.03, 0]),
    ],
)
def test_a_fall_that_rounding_explains_is_no_slip_and_a_larger_one_counts_in_full(dtype, slips):
    # bfloat16 allows a token of probability 0.01 to lose 31.6% of it, one of 0.99 1.1%, and a certain one 0.8%.
    then = np.array([0.01, 0.01, 0.99, 0.99, 1])
    now = then * [0.7, 0.6, 0.99, 0.97, 0.995]
    assert slip(np.log(then).astype(np.float32), np.log(now), ROUNDING[dtype]) == pytest.approx(slips, abs=1e-6)


def test_a_response_with_no_log_probabilities_takes_them_at_the_first_plan_even_if_it_is_not_drawn():
    memory = memory_of(8, anchor_weight=1, anchor_row_share=0.25)
    observe(memory, dict.fromkeys(range(8), 1))
    first = plan(memory, observe(memory, {0: 0}), GRPO, now=[0.5])
    assert (first.replays, list(first.slips.values())) == ([], [pytest.approx(0, abs=1e-7)])
    assert [memory.kept[key].log_probs.tolist() for key in range(8)] == [[pytest.approx(math.log(0.5))]] * 8
    (later,) = plan(memory, observe(memory, {0: 0}), GRPO, now=[0.125]).replays
    assert later.advantages == pytest.approx([UNIT * 0.75])


def test_planning_changes_no_kept_response_until_it_is_recorded():
    memory = memory_of(2, anchor_weight=1, anchor_floor=0.5, anchor_row_share=1)
    observation = observe(memory, {0: 1, 1: 1})
    made = plan_step(memory, observation, BatchSize(8, 99), GRPO, lambda responses: [np.zeros(1)] * len(responses))
    assert sorted(replay.key for replay in made.replays) == memory.kept.unscored() == [0, 1]
    assert math.isnan(memory.kept.entry(1).slip)
    made.record_in(memory)
    assert (list(memory.kept), memory.kept.unscored(), memory.kept.entry(1).slip) == ([0, 1], [], 0)


def test_under_ema_grpo_an_anchors_unit_is_what_one_success_would_get_in_that_prompts_group():
    memory = memory_of(1, anchor_weight=1, anchor_row_share=1)
    observation = observe(memory, {0: N}, log_probs=[0.0])
    (replay,) = plan(memory, observation, now=[0.5]).replays
    # From mu = 1, a group mean of 1/4 gives alpha = 3/8, and so mu = 17/32.
    assert replay.advantages == pytest.approx([(1 - 17 / 32) * 0.5])


@given(
    lengths=st.lists(st.integers(1, 9), min_size=1, max_size=12),
    row_share=st.sampled_from([0.1, 0.5, 3]),
    tokens=st.integers(1, 60),
    now=st.floats(1e-30, 1),
)
def test_anchors_keep_to_their_bounds(lengths, row_share, tokens, now):
    memory = memory_of(len(lengths), anchor_weight=1, anchor_floor=0.5, anchor_row_share=row_share)
    for key, length in enumerate(lengths):
        observation = observe(memory, {key: 1}, response=[0] * length, log_probs=[-1.0] * length)

    def score(responses):
        return [np.full(len(response.response_ids), math.log(now)) for response in responses]

    replays = plan_step(memory, observation, BatchSize(N, tokens), GRPO, score).replays
    assert len({replay.key for replay in replays}) == len(replays) <= math.ceil(row_share * N)
    assert sum(replay.response.tokens for replay in replays) <= tokens
    if tokens >= sum(lengths) + len(lengths):
        assert len(replays) == min(len(lengths), math.ceil(row_share * N))
    assert all(0.5 * UNIT <= value <= 1.5 * UNIT for replay in replays for value in replay.advantages)


def test_anchors_are_drawn_evenly_from_all_kept_responses():
    memory = memory_of(6, anchor_weight=1, anchor_row_share=0.5)
    observe(memory, dict.fromkeys(range(6), 1), log_probs=[0.0])
    observation = observe(memory, {0: 0})
    drawn = Counter(key for _ in range(6000) for key in plan(memory, observation, GRPO).slips)
    assert drawn == pytest.approx(dict.fromkeys(range(6), 2000), abs=146)  # four standard deviations


def protecting(sources, own=50, order=list, **settings):
    """A memory that has solved its `own` prompts and, of each source, all protected ones but the last."""
    memory = memory_of(own, protect_files="old.parquet", **settings)
    protected = [f"{source}{number}" for source, count in sources.items() for number in range(count + 1)]
    memory.protect(order(protected), source_of=lambda key: key[0])
    unsolved = {f"{source}{count}" for source, count in sources.items()}
    for key in [*range(own), *protected]:
        if key not in unsolved:
            memory.kept.keep(key, KeptResponse.of([0], [0], log_probs=[0.0]))
    return memory


def plan_after_slipping(memory, rollouts, tokens=1000, slip_of=lambda _key: 0.5):
    def score(responses):
        return [np.log([1 - slip_of(response.key)]) for response in responses]

    return plan_step(memory, observe(memory, {0: 0}), BatchSize(rollouts, tokens), GRPO, score)


def by_source(keys):
    return Counter(key[0] if isinstance(key, str) else "own" for key in keys)


def anchored_by_source(memory, rollouts, tokens=1000):
    return by_source(replay.key for replay in plan_after_slipping(memory, rollouts, tokens).replays)


def test_protected_sources_share_rows_of_their_own_equally_and_pass_on_what_they_cannot_fill():
    sources = {"a": 200, "b": 10, "c": 2}
    assert anchored_by_source(protecting(sources), 256) == {"a": 7, "b": 7, "c": 2}
    with_own = protecting(sources, anchor_weight=1, anchor_row_share=0.125, protect_row_share=0.25)
    assert anchored_by_source(with_own, 256) == {"a": 52, "b": 10, "c": 2, "own": 32}
    assert anchored_by_source(with_own, 256, tokens=12) == {"a": 2, "b": 2, "c": 2}  # each has two tokens


def test_with_fewer_rows_than_sources_every_protected_prompt_still_gets_its_turn():
    memory = protecting({"a": 4, "b": 1})
    drawn = Counter(key for _ in range(4000) for key in draw_anchors(memory, 16, 2))
    assert drawn == pytest.approx({"a0": 500, "a1": 500, "a2": 500, "a3": 500, "b0": 2000}, abs=127)  # four deviations


def test_each_source_spends_its_rows_on_what_has_slipped_most_however_much_the_others_have():
    def slip_of(key):
        return int(key[1:]) / (100 if key[0] == "a" else 10_000)

    memory = protecting({"a": 60, "b": 60})
    made = plan_after_slipping(memory, 64, slip_of=slip_of)
    pushes = {replay.key: replay.advantages.item() for replay in made.replays}
    assert pushes == pytest.approx({key: 1.6 * UNIT * slip_of(key) for key in ("a59", "a58", "b59", "b58")})
    assert made.slips["a7"] == pytest.approx(0.07)  # what was not trained on is measured all the same


@pytest.mark.parametrize(
    ("rollouts", "tokens", "scored", "trained"), [(128, 9999, 128, 8), (128, 40, 20, 8), (4096, 9999, 256, 256)]
)
def test_a_step_scores_128_protected_responses_or_its_share_if_that_is_more(rollouts, tokens, scored, trained):
    made = plan_after_slipping(protecting({"a": 1000}), rollouts, tokens)
    assert (len(made.slips), made.count("anchor")) == (scored, trained)


def test_transcripts_get_their_part_of_the_rows_but_are_not_picked_for_their_slip():
    memory = protecting({"a": 60, "t": 60})
    memory.transcripts = {key for key in memory.protected if key[0] == "t"}
    made = plan_after_slipping(memory, 64)
    assert by_source(made.slips) == {"a": 60, "t": 2}
    assert by_source(replay.key for replay in made.replays) == {"a": 2, "t": 2}


def test_the_protected_responses_that_are_only_scored_take_no_tokens_from_the_runs_own():
    made = plan_after_slipping(protecting({"a": 200}, anchor_row_share=0.25), 64, tokens=50)
    assert by_source(made.slips) == {"a": 9, "own": 16}
    assert by_source(replay.key for replay in made.replays) == {"a": 4, "own": 16}


def test_a_draw_takes_as_many_random_numbers_from_a_large_source_as_from_a_small_one():
    def next_number_after_a_draw(prompts):
        rng = np.random.default_rng(0)
        assert len(set(ProtectedPrompts(dict.fromkeys(prompts, "a")).draw(128, prompts, rng))) == 128
        return rng.random()

    assert next_number_after_a_draw(range(200)) == next_number_after_a_draw(range(100_000))


def test_the_draw_of_protected_prompts_does_not_depend_on_the_order_in_which_they_were_named():
    forwards, backwards = (protecting({"a": 20, "b": 20}, order=order) for order in (list, reversed))
    assert draw_anchors(forwards, 128, 1000) == draw_anchors(backwards, 128, 1000)


def test_the_runs_own_draw_passes_over_protected_prompts_after_a_removal_and_a_resume():
    memory = protecting({"a": 3}, own=4, anchor_row_share=1)
    memory.kept.remove(0)
    assert sorted(memory.kept.draws.draw(9, memory.anchor_rng)) == [1, 2, 3]
    memory.kept.draws.set_places({key: -place for place, key in enumerate(memory.kept)})
    assert sorted(memory.kept.draws.draw(9, memory.anchor_rng)) == [1, 2, 3]


def test_a_prompt_that_has_fallen_from_its_best_mean_is_drawn_more_often():
    memory = memory_of(4, anchor_weight=1, anchor_fall_gamma=8, anchor_row_share=1 / N)
    observe(memory, {0: N, 1: 1, 2: 1, 3: 1}, log_probs=[0.0])
    observe(memory, {0: 0, 1: N, 2: N}, log_probs=[0.0])  # 0 falls from 1 to 1/4; 1 and 2 rise from 1/4 to 23/32
    observation = observe(memory, {1: 0})  # and 1 falls from there, by the factor alpha = 25/64
    weights = np.array([1 + 8 * 3 / 4, 1 + 8 * 23 / 32 * (1 - 25 / 64), 1, 1])
    drawn = Counter(key for _ in range(6000) for key in plan(memory, observation, GRPO).slips)
    assert [drawn[key] for key in range(4)] == pytest.approx(6000 * weights / weights.sum(), abs=155)  # four deviations


def test_tool_output_gets_no_advantage_and_no_part_in_the_slip():
    memory = memory_of(1, rescue=True, anchor_weight=2, anchor_floor=0.1, anchor_row_share=1)
    observe(memory, {0: 1}, response=[7, 8, 9], log_probs=np.log([0.8, 0.9, 0.2]), loss_mask=[1, 0, 1])
    made = plan(memory, observe(memory, {0: 0}), GRPO, now=[0.2, 0.01, 0.2])
    rescued, anchored = made.replays
    assert rescued.advantages.tolist() == [UNIT, 0, UNIT]
    assert anchored.advantages == pytest.approx([2 * UNIT * 0.85, 0, 2 * UNIT * 0.1], rel=1e-6)
    assert made.slips == {0: pytest.approx(0.375)}


@pytest.mark.parametrize(("tokens", "anchors"), [(7, 0), (8, 1), (15, 1), (16, 2)])
def test_anchors_may_fill_their_share_of_tokens_exactly_and_prompts_count(tokens, anchors):
    memory = memory_of(2, anchor_weight=1, anchor_floor=0.5, anchor_row_share=1, anchor_token_share=0.5)
    made = plan(memory, observe(memory, {0: 1, 1: 1}, response=[7, 8, 9]), GRPO, tokens=tokens)
    assert (made.count("anchor"), made.count("rescue")) == (anchors, 0)


def test_without_anchors_only_what_is_replayed_is_scored():
    memory = memory_of(2, rescue=True)
    observe(memory, {0: 1, 1: 1})
    made = plan(memory, observe(memory, {0: 0}))
    assert (made.count("rescue"), made.first_scores) == (1, {})
    assert [memory.kept[key].log_probs for key in (0, 1)] == [None, None]


def test_protection_alone_scores_none_of_the_runs_own_responses_and_a_later_stage_does():
    memory = memory_of(2, protect_files="old.parquet")
    memory.protect([8, 9])
    made = plan(memory, observe(memory, {8: 1, 9: 1, 0: 1, 1: 1}), GRPO)
    assert (list(made.first_scores), list(memory.kept)) == ([8, 9], [8, 9, 0, 1])
    assert plan(memory, observe(memory, {0: 1}), GRPO).first_scores == {}
    memory.protect([8, 9, 1])
    assert list(plan(memory, observe(memory, {0: 1}), GRPO).first_scores) == [1]


def test_a_chosen_response_that_could_not_be_read_is_left_out():
    memory = memory_of(2, rescue=True, anchor_weight=1, anchor_floor=0.5, anchor_row_share=1)
    observe(memory, {0: 1, 1: 1})
    chosen = choose_replays(memory, observe(memory, {0: 0, 1: 0}), BatchSize(8, 99))
    made = weigh_replays(memory, chosen, {1: memory.kept[1]}, {1: np.zeros(1)}, GRPO)
    assert [(replay.kind, replay.key) for replay in made.replays] == [("rescue", 1), ("anchor", 1)]
    assert (chosen.keys, list(made.first_scores), list(made.slips)) == ([0, 1], [1], [1])


def test_a_group_of_one_valid_rollout_is_rescued():
    memory = memory_of(1, rescue=True)
    observe(memory, {0: 1})
    assert plan(memory, memory.observe(Rewards.of([0, 0], [None, 0]), None)).count("rescue") == 1


def test_under_ema_grpo_units_are_in_reward_units_and_soft_mastery_scales_a_rescue():
    memory = PromptMemory(PromptMemoryBank(N, mastery_soft_alpha=2), [0], MemorySettings())
    units = EmaUnits(memory.bank, range_of=lambda _key: (-1, 1))
    memory.observe(Rewards.of([0] * N, [1] * N, ranges=(-1, 1)), None)
    # From mu = 1, one success would leave mu = 17/32, and none leaves 1/4. The range is 2 wide.
    assert units.of_anchors([0]) == pytest.approx([2 * (1 - 17 / 32)])
    failed = memory.observe(Rewards.of([0] * N, [-1] * N, ranges=(-1, 1)), None)
    assert units.of_rescues(failed, np.array([0])) == pytest.approx([2 * (1 - 1 / 4) * (1 - 1 / 4) ** 2])


@pytest.mark.parametrize(("dtype", "fraction_bits"), [("bfloat16", 7), ("float16", 10)])
@pytest.mark.parametrize(("probability", "epsilons"), [(1, 1), (0.5, 1 + 24), (0.25, 1 + 36)])
def test_rounding_explains_one_epsilon_and_48_more_in_log_odds(dtype, fraction_bits, probability, epsilons):
    then = np.log(np.float32([probability] * 2))
    falls = epsilons / 2**fraction_bits * np.array([0.99, 1.01])
    assert slip(then, then - falls, ROUNDING[dtype]) == pytest.approx([0, 1 - math.exp(-falls[1])])


def test_unless_rounding_is_given_the_least_fall_is_slip():
    assert slip(np.float32([0]), np.log([0.9999])) == pytest.approx([0.0001])


def test_a_transcript_gets_no_floor():
    settings = MemorySettings(anchor_weight=2, anchor_floor=0.25)
    slips = np.array([0.0, 0.5])
    assert anchor_advantages(settings, UNIT, slips).tolist() == [0.75, 2.25]
    assert anchor_advantages(settings, UNIT, slips, floored=False).tolist() == [0, 1.5]
