"""The draw of the idle rows that carry a KL loss or an entropy bonus."""

import numpy as np
import pytest

from retain_grpo.core.idle import regulariser_weights

IDLE = np.arange(40) // 8 != 1  # five groups of eight, of which the second has an advantage


@pytest.mark.parametrize("share", [0.1, 0.25, 0.6])
def test_every_row_weighs_one_on_average(share):
    weights = np.array([regulariser_weights(IDLE, share, seed=3, step=step) for step in range(4000)])
    assert (weights[:, ~IDLE] == 1).all()
    assert set(weights[:, IDLE].ravel()) == {0, 1 / share}
    standard_error = np.sqrt((1 / share - 1) / len(weights))
    assert np.abs(weights.mean(axis=0) - 1).max() < 4 * standard_error


def test_a_quarter_is_two_rows_of_each_idle_group():
    for step in range(20):
        weights = regulariser_weights(IDLE, 0.25, seed=0, step=step)
        assert np.count_nonzero(weights.reshape(5, 8), axis=1).tolist() == [2, 8, 2, 2, 2]


def test_a_share_of_one_keeps_every_row_and_zero_no_idle_one():
    assert regulariser_weights(IDLE, 1.0, seed=0, step=1).tolist() == [1] * 40
    assert regulariser_weights(IDLE, 0.0, seed=0, step=1).tolist() == (~IDLE).tolist()


def test_the_draw_follows_from_the_seed_and_the_step_whichever_other_rows_are_idle():
    def draws(idle, seed):
        return [regulariser_weights(idle, 0.25, seed, step)[IDLE].tolist() for step in range(10)]

    assert draws(IDLE, seed=0) == draws(np.ones(40, dtype=bool), seed=0) != draws(IDLE, seed=1)
