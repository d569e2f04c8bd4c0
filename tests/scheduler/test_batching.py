import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from npu_forward.scheduler.batching import WIDE_ROWS, share_rows


@pytest.mark.parametrize(
    ("pending", "streaming", "rows"),
    [
        ([], False, []),
        ([1, 1, 1], True, [1, 1, 1]),
        ([2000], False, [256]),
        ([1, 1, 2000], True, [1, 1, 126]),  # streams wait for one wide launch, and it is full
        ([2000, 17], False, [239, 17]),  # a short prompt does not wait for a long one
        ([2000, 100, 100], False, [128, 100, 28]),  # nor the oldest for short ones
        ([10, 20], False, [10, 20]),
    ],
)
def test_rows_are_shared(pending, streaming, rows):
    assert share_rows(pending, 256, streaming) == rows


@settings(max_examples=200)
@given(st.lists(st.one_of(st.just(1), st.integers(1, 600)), min_size=1, max_size=64), st.booleans())
def test_every_stream_moves_the_oldest_request_moves_and_no_row_is_wasted(pending, streaming):
    rows = share_rows(pending, 256, streaming)
    assert all(0 <= share <= tokens and (share or tokens > 1) for share, tokens in zip(rows, pending, strict=True))
    assert rows[0] > 0 and sum(rows) == min(sum(pending), WIDE_ROWS if streaming else 256)
