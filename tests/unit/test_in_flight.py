"""Pre-init's window of chunks."""

from hypothesis import given
from hypothesis import strategies as st

from retain_grpo.training.launch.in_flight import in_flight


@given(chunks=st.integers(0, 12), at_once=st.integers(1, 5))
def test_results_come_in_order_while_the_window_stays_full(chunks, at_once):
    submitted = []

    def submit(chunk):
        submitted.append(chunk)
        return lambda: (chunk, len(submitted))

    expected = [(chunk, min(chunk + at_once, chunks)) for chunk in range(chunks)]
    assert list(in_flight(submit, range(chunks), at_once)) == expected
