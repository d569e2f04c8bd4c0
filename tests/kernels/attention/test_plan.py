"""How a pass's attention is cut for many threads."""

import pytest

from tests.support.attention import FORMATS, Rig, random_tokens


@pytest.mark.parametrize("window", [0, 300])
@pytest.mark.parametrize("cache_format", [None, FORMATS["u8"]], ids=["16 bits", "u8"])
def test_cutting_for_many_threads_changes_no_bit(team, window, cache_format):
    tokens = random_tokens(800, heads=4, kv_heads=1)
    expected = Rig(team, tokens, window=window, cache_format=cache_format).attend(tokens)
    rig = Rig(team, tokens, window=window, cache_format=cache_format, threads=16)
    for chunk in (17, 100, 256):
        assert rig.attend(tokens, chunk).tobytes() == expected.tobytes(), chunk


@pytest.mark.parametrize(("rows", "depth"), [(1, 4096), (40, 0), (64, 1024), (256, 0), (256, 2048)])
def test_a_model_with_one_kv_head_has_a_task_for_each_of_16_threads(team, rows, depth):
    tokens = random_tokens(depth + rows, heads=4, kv_heads=1)
    rig = Rig(team, tokens, pages=140, threads=16)
    cache = rig.new_cache()
    if depth:
        rig.attend(tokens.cut(0, depth), cache=cache)
    rig.attend(tokens.cut(depth, depth + rows), cache=cache)
    assert rig.attention.plan().item_count[0] >= 16
