"""Which requests' rows go into the next pass."""

from collections.abc import Sequence

from npu_forward.scheduler.split import WIDE_ROWS


def share_rows(pending: Sequence[int], max_rows: int, streaming: bool) -> list[int]:
    """Rows for each running request, given the tokens that each has yet to put through the model, oldest first.

    Every decode row goes. Prompts then fill the pass: up to one wide launch while any request is streaming, so
    that it waits no longer than that, and up to `max_rows` otherwise. The oldest prompt is sure of half of that
    room, and the shortest ones take the rest, so that neither kind waits for the other.
    """
    rows = [1 if tokens == 1 else 0 for tokens in pending]
    prompts = [index for index, tokens in enumerate(pending) if tokens > 1]
    if not prompts:
        return rows
    decoding = sum(rows)
    if streaming:
        wide_launches = decoding // WIDE_ROWS + 1  # the fewest that leave room beside the decode rows
        max_rows = min(max_rows, wide_launches * WIDE_ROWS)
    room, oldest = max_rows - decoding, prompts[0]
    rows[oldest] = min(pending[oldest], room // 2)
    room -= rows[oldest]
    for index in sorted(prompts, key=lambda index: pending[index]):
        more = min(pending[index] - rows[index], room)
        rows[index] += more
        room -= more
    return rows
