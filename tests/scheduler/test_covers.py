import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from npu_forward.scheduler.costs import CPU, Shape
from npu_forward.scheduler.covers import Option, choose, count_switches, covers
from npu_forward.scheduler.plans import Routes
from npu_forward.scheduler.router import Router

COSTS = st.floats(0.1, 50)


@given(
    rows=st.integers(1, 400),
    prices=st.dictionaries(st.sampled_from([16, 32, 48, 64, 128]), COSTS, min_size=1, max_size=4),
    cpu=st.none() | st.tuples(COSTS, st.floats(0.01, 1)),
)
def test_the_cheapest_of_all_covers_is_among_those_offered(rows, prices, cpu):
    widths = sorted(prices)
    priced = Router(Routes(tuple(widths), widths[0])).prices(Shape(64, 64))
    costs = priced.costs
    for width in widths * 3:
        costs.record(width, width, prices[width])
    for fill in (1, 512) if cpu else ():
        costs.record(CPU, fill, cpu[0] + cpu[1] * fill)

    def total(counts):
        left = rows - sum(count * width for count, width in zip(counts, widths, strict=True))
        rest = 0 if left <= 0 else cpu[0] + cpu[1] * left if cpu else float("inf")
        return rest + sum(count * prices[width] for count, width in zip(counts, widths, strict=True))

    least = min(map(total, itertools.product(*(range(rows // width + 2) for width in widths))))
    offered = list(covers(rows, widths, has_cpu=bool(cpu)))
    assert all(sum(span.rows for span in cover) == rows for cover in offered)
    assert min(map(priced.of, offered)) == pytest.approx(least)


@pytest.mark.parametrize(
    ("families", "switches"),
    [([], 0), ([(16,), (), (16,)], 0), ([(16,), (128,), (16,), (128,)], 4), ([(128, 16), (), (128, 16)], 2)],
)
def test_switches_are_counted_around_a_pass(families, switches):
    assert count_switches(families) == switches


@pytest.mark.parametrize(("switch_ms", "expected"), [(0, [16, 128, 128]), (0.04, [16, 128, 128]), (2.5, [128] * 3)])
def test_neighbours_share_a_family_when_switching_is_dear(switch_ms, expected):
    def options(narrow, wide):
        return sorted([Option(narrow, (), (16,)), Option(wide, (), (128,))])

    chosen = choose([0, 1, 2] * 4, [options(1.0, 1.2), options(3, 1), options(3, 1)], switch_ms)
    assert [option.families[0] for option in chosen] == expected


def test_one_projection_switches_if_it_alone_saves_enough():
    pairs = [(1.0, 1.2), (30, 1), (1, 20), (30, 1)]
    options = [sorted([Option(narrow, (), (16,)), Option(wide, (), (128,))]) for narrow, wide in pairs]
    assert [option.families[0] for option in choose([0, 1, 2, 3] * 4, options, 2.5)] == [128, 128, 16, 128]
