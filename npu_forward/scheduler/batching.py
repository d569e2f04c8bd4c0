"""Which requests' rows go into the next pass."""

from collections.abc import Sequence

WIDE_ROWS = 128


def share_rows(pending: Sequence[int], max_rows: int, streaming: bool) -> list[int]:
    """Rows for each running request, given the tokens that each has yet to put through the model, oldest first.

    Every decode row goes. Prompts then fill the pass: up to one wide launch while any request is streaming, so
    that it waits no longer than that, and up to `max_rows` otherwise. The oldest prompt is sure of half of that
    room, and the shortest ones take the rest, so that neither kind waits for the other.
    """
    rows = [int(tokens == 1) for tokens in pending]
    prompts = [index for index, tokens in enumerate(pending) if tokens > 1]
    if not prompts:
        return rows
    decoding = sum(rows)
    room = min(max_rows, (decoding // WIDE_ROWS + 1) * WIDE_ROWS if streaming else max_rows) - decoding
    rows[prompts[0]] = min(pending[prompts[0]], room // 2)
    room -= rows[prompts[0]]
    for index in sorted(prompts, key=lambda index: pending[index]):
        more = min(pending[index] - rows[index], room)
        rows[index] += more
        room -= more
    return rows
