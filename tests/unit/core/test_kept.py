"""The store of kept responses, in memory."""

from collections import Counter

import numpy as np
import pytest

from retain_grpo.core.bank import PromptMemoryBank
from retain_grpo.core.draw_pool import DrawPool
from retain_grpo.core.kept import KeptResponse, KeptResponses
from retain_grpo.store import checkpoint


def test_a_loss_mask_is_counted_and_stored(tmp_path):
    plain = KeptResponse.of([1], [2, 3, 4], loss_mask=[1, 1, 1])
    masked = KeptResponse.of([1], [2, 3, 4], loss_mask=[1, 0, 1])
    assert plain.loss_mask is None
    assert masked.nbytes == plain.nbytes + 3

    kept, again = KeptResponses(), KeptResponses()
    kept.keep("plain", plain)
    kept.keep("masked", masked)
    checkpoint.save(tmp_path / "global_step_1", PromptMemoryBank(), checkpoint.State(), kept)
    checkpoint.load(tmp_path / "global_step_1", again)
    assert again["plain"].policy_tokens.tolist() == [True, True, True]
    assert again["masked"].policy_tokens.tolist() == [True, False, True]


def churned():
    """A store of ten responses, which has replaced and removed others."""
    kept = KeptResponses()
    for key in np.random.default_rng(0).integers(0, 30, 200).tolist():
        kept.keep(key, KeptResponse.of([1], [2]))
        if len(kept) > 10:
            kept.remove(next(iter(kept)))
    return kept


def test_the_draw_is_uniform_over_what_is_left():
    kept, rng = churned(), np.random.default_rng(1)
    draws = [kept.draws.draw(3, rng) for _ in range(3000)]
    assert {len(set(drawn)) for drawn in draws} == {3}
    assert Counter(key for drawn in draws for key in drawn) == pytest.approx(dict.fromkeys(kept, 900), abs=90)
    assert sorted(kept.draws.draw(99, rng)) == sorted(kept)
    assert KeptResponses().draws.draw(3, rng) == []


def test_the_draw_goes_on_exactly_from_a_checkpoint(tmp_path):
    kept, again = churned(), KeptResponses()
    checkpoint.save(tmp_path / "global_step_1", PromptMemoryBank(), checkpoint.State(), kept)
    checkpoint.load(tmp_path / "global_step_1", again)
    assert again.draws.draw(10, np.random.default_rng(2)) == kept.draws.draw(10, np.random.default_rng(2))


def test_in_a_large_store_the_fallen_get_nearly_the_share_of_their_weight():
    kept, rng = KeptResponses(), np.random.default_rng(0)
    for key in range(20_000):
        kept.keep(key, KeptResponse.of([1], [2]))
        kept.draws.record_mean(key, 1.0)
        kept.draws.record_mean(key, 1.0 if key % 10 else 0.75)
    for key in range(5_000):  # others take their places
        kept.remove(key)
    draws = [kept.draws.draw(100, rng, fall_gamma=16) for _ in range(100)]
    assert {len(set(drawn)) for drawn in draws} == {100}
    assert np.mean(np.array(draws) % 10 == 0) == pytest.approx(5 / (5 + 9), abs=0.035)


def test_the_unscored_are_found_in_order_among_scored_replaced_and_removed_responses():
    kept = KeptResponses()
    for key, log_probs in [("a", None), ("b", [0]), ("c", None), ("d", None), ("e", None), ("c", [0]), ("b", None)]:
        kept.keep(key, KeptResponse.of([1], [2], log_probs))
    kept.remove("d")
    assert kept.unscored() == ["a", "e", "b"]
    kept.set_log_probs({"e": [-1.0]})
    assert kept.unscored() == ["a", "b"]


def test_a_slip_and_a_digest_do_not_outlive_their_response():
    kept = KeptResponses()
    kept.keep("a", KeptResponse.of([1], [2]))
    kept.entry("a").slip, kept.entry("a").digest = 0.5, b"name"
    kept.keep("a", KeptResponse.of([1], [3]))
    assert np.isnan(kept.entry("a").slip) and kept.entry("a").digest is None


def test_a_response_counts_4_bytes_a_token_4_more_for_a_log_probability_and_400():
    kept = KeptResponses()
    kept.keep("a", KeptResponse.of([1, 2], [3, 4, 5]))
    assert (kept["a"].tokens, kept.nbytes) == (5, 4 * 5 + 400)
    kept.set_log_probs({"a": [-1.0] * 3})
    assert kept.nbytes == kept["a"].nbytes == 4 * 5 + 4 * 3 + 400


def test_a_response_of_unknown_origin_names_no_real_step():
    assert KeptResponse.of([1], [2]).step == -1  # as it is stored


def test_scoring_a_response_outdates_its_digest():
    kept = KeptResponses()
    kept.keep("a", KeptResponse.of([1], [2]))
    kept.entry("a").digest = b"name"
    kept.set_log_probs({"a": [-1.0]})
    assert kept.entry("a").digest is None


def test_a_confirmed_response_takes_the_new_reward_and_keeps_its_turn():
    kept = KeptResponses()
    for key in "ab":
        kept.keep(key, KeptResponse.of([1], [2]))
    kept.confirm("a", 0.5, {"reward_function": "stricter"})
    assert (kept["a"].reward, kept["a"].scored_by, list(kept)) == (0.5, {"reward_function": "stricter"}, ["a", "b"])


def test_a_prompts_means_follow_it_through_removals_and_reordering():
    pool = DrawPool()
    for key, means in {"a": [0.1], "b": [0.75, 0.25], "c": [], "d": [0.25, 0.5, 0.375]}.items():
        pool.add(key)
        for mean in means:
            pool.record_mean(key, mean)
    pool.remove("a")
    assert [pool.place(key) for key in "bcd"] == [1, 2, 0]
    pool.set_places({"b": 7, "c": 3, "d": 5})
    assert [pool.place(key) for key in "bcd"] == [2, 0, 1]
    assert pool.means().tolist() == [[0, 0], [0.5, 0.375], [0.75, 0.25]]


def test_the_draw_is_uniform_unless_falls_are_given_a_weight():
    pool, rng = DrawPool(), np.random.default_rng(0)
    for key, latest in {"fallen": 0.0, "steady": 1.0}.items():
        pool.add(key)
        pool.record_mean(key, 1.0)
        pool.record_mean(key, latest)
    for weighting, share in [({}, 1 / 2), ({"fall_gamma": 2}, 3 / 4)]:
        drawn = [pool.draw(1, rng, **weighting) == ["fallen"] for _ in range(2000)]
        assert np.mean(drawn) == pytest.approx(share, abs=0.045)  # four standard deviations


def test_released_tokens_leave_memory_and_stay_in_the_stores_size():
    short, long = KeptResponse.of([1], [2]), KeptResponse.of([1], [2] * 50)
    kept = KeptResponses()
    kept.keep("short", short)
    kept.keep("long", long)
    assert kept.held_bytes == kept.nbytes == short.nbytes + long.nbytes
    kept.release("long")
    assert (kept.held(), kept.held_bytes) == (["short"], short.nbytes)
    assert kept.entry("long").held is None and kept.nbytes == short.nbytes + long.nbytes
