from fractions import Fraction
from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from retain_grpo import RetainError
from retain_grpo.core.passk import pass_at_k


def test_pass_at_k_of_two_in_eight():
    assert [pass_at_k([8], [2], k)[0] for k in (1, 4, 8)] == pytest.approx([1 / 4, 11 / 14, 1])


@given(st.lists(st.booleans(), min_size=1, max_size=10), st.integers(1, 10))
def test_pass_at_k_is_the_share_of_subsets_with_a_success(samples, k):
    subsets = list(combinations(samples, k := min(k, len(samples))))
    assert pass_at_k([len(samples)], [sum(samples)], k)[0] == pytest.approx(
        Fraction(sum(map(any, subsets)), len(subsets))
    )


@pytest.mark.parametrize(("samples", "k"), [([8, 8], 0), ([8, 3], 4)])
def test_pass_at_k_needs_k_samples_of_every_problem(samples, k):
    with pytest.raises(RetainError, match=f"pass@{k} needs"):
        pass_at_k(samples, [1, 1], k)
