"""The two-family rule, as tables."""

import inspect

import pytest

from npu_forward.scheduler import costs as costs_module
from npu_forward.scheduler import split
from npu_forward.scheduler.costs import LaunchCosts
from npu_forward.scheduler.split import Reason, Widths, blocks, decide

WIDTHS = Widths(16, 128)
SPLIT, KEPT = (True, Reason.NARROW_CHEAPER), (False, Reason.WIDE_CHEAPER)
LEVEL, UNMEASURED = (False, Reason.LEVEL), (False, Reason.UNMEASURED)
ONE_NARROW, PROBE = (True, Reason.NO_CHOICE), (True, Reason.PROBE)
# Full narrow samples, wide samples, rows, and the decision.
TABLE = [
    *[([7.6], [56.3] * 3, rows, SPLIT) for rows in (17, 96)],
    ([7.6], [56.3] * 3, 16, ONE_NARROW),
    ([7.6], [56.3] * 3, 97, LEVEL),
    ([7.6], [56.3] * 3, 128, KEPT),
    *[([0.59], [1.2] * 3, rows, LEVEL) for rows in (17, 32)],
    *[([0.59], [1.2] * 3, rows, KEPT) for rows in (33, 64, 128)],
    *[([0.5], [1.2] * 3, rows, SPLIT) for rows in (17, 32)],
    ([0.5], [1.2] * 3, 33, KEPT),
    ([1], [10] * 3, 128, SPLIT),
    ([4.5], [10] * 3, 17, LEVEL),  # exactly on the margin
    ([5], [10] * 3, 17, LEVEL),  # exactly equal
    *[([10], [1] * 3, rows, KEPT) for rows in (17, 128)],  # inverted
    ([10], [1] * 3, 16, ONE_NARROW),
    *[([0.1], [10] * samples, 17, UNMEASURED) for samples in (0, 1, 2)],
    ([], [10] * 3, 17, PROBE),
    ([], [], 17, UNMEASURED),
    ([0.59], [4.17, 1.23, 1.25], 17, LEVEL),  # a start-up
    ([0.59], [1.23, 1.25, 9.0], 17, LEVEL),  # noise
    ([0.59], [1.23, 9.0, 9.0, 9.0], 17, SPLIT),  # only the last three count
]


def measured(narrow, wide, widths=WIDTHS, costs_class=LaunchCosts):
    costs = costs_class(widths.narrow)
    for route, samples in zip(widths, (narrow, wide), strict=True):
        for ms in samples:
            costs.record(route, route, ms)
    return costs


@pytest.mark.parametrize(("narrow", "wide", "rows", "expected"), TABLE)
def test_the_rule(narrow, wide, rows, expected):
    assert decide(rows, WIDTHS, measured(narrow, wide))[1:] == expected


@pytest.mark.parametrize(
    ("module", "original", "mutant"),
    [
        (split, "total < MARGIN * wide", "total < wide"),
        (split, "total < MARGIN * wide", "total <= MARGIN * wide"),
        (split, "total <= wide", "total < wide"),
        (split, "rows <= widths.narrow", "rows < widths.narrow"),
        (split, "math.ceil(rows / widths.narrow)", "(rows // widths.narrow)"),
        (costs_module, "SAMPLES = 3", "SAMPLES = 2"),
        (costs_module, "SAMPLES = 3", "SAMPLES = 4"),
        (costs_module, "self.ms = min(self.samples)", "self.ms = self.samples[-1]"),
    ],
)
def test_the_table_notices_a_changed_rule(module, original, mutant):
    source = inspect.getsource(module)
    assert source.count(original) == 1
    changed = {"__name__": module.__name__, "decide": decide, "LaunchCosts": LaunchCosts}
    exec(source.replace(original, mutant), changed)
    decisions = [
        changed["decide"](rows, WIDTHS, measured(narrow, wide, costs_class=changed["LaunchCosts"]))
        for narrow, wide, rows, _ in TABLE
    ]
    assert [(each.split, each.reason.name) for each in decisions] != [
        (is_split, why.name) for *_, (is_split, why) in TABLE
    ]


def test_cheap_one_row_launches_cause_no_split():
    costs = measured([0.7], [1.23] * 3)
    for _ in range(100):
        costs.record(16, 1, 0.5)
    assert not any(decide(rows, WIDTHS, costs).split for rows in range(17, 129))


def test_one_row_launches_do_not_stand_for_a_full_one():
    costs = measured([], [1.23] * 3)
    costs.record(16, 1, 0.5)
    costs.record(16, 15, 0.5)
    assert decide(17, WIDTHS, costs)[1:] == PROBE


def test_narrow_is_a_moving_average_that_forgets_a_start_up():
    assert measured([4.0, 1.0, 1.0], []).cost(16, 16) == 1.0
    assert measured([1.0] * 3 + [2.0], []).cost(16, 16) == 1.25
    assert measured([1.0] * 3 + [2.0] * 30, []).cost(16, 16) == pytest.approx(2.0, abs=0.01)


def test_another_wide_family_has_its_own_boundary():
    widths = Widths(16, 32)
    assert decide(32, widths, measured([1], [2.3] * 3, widths))[1:] == SPLIT
    assert decide(17, widths, measured([1], [2.2] * 3, widths))[1:] == LEVEL


def test_one_family_leaves_no_decision():
    assert decide(100, Widths(128, 128), LaunchCosts(128)).reason is Reason.NO_CHOICE


@pytest.mark.parametrize(
    ("circumstances", "expected"),
    [
        ({"forced": False}, (False, Reason.FORCED)),
        ({"resident": False}, (False, Reason.NOT_RESIDENT)),
        ({"resident": False, "forced": True}, (False, Reason.NOT_RESIDENT)),
        ({"pays_for_padding": False}, (False, Reason.LIVE_ROWS)),
        ({"pays_for_padding": False, "forced": True}, (True, Reason.FORCED)),
    ],
)
def test_what_overrides_the_costs(circumstances, expected):
    assert decide(17, WIDTHS, measured([1], [10] * 3), **circumstances)[1:] == expected


def test_a_forced_split_needs_no_measurement():
    assert decide(17, WIDTHS, LaunchCosts(16), forced=True)[1:] == (True, Reason.FORCED)


def test_long_chunks_are_walked_in_blocks():
    assert blocks(273, 128) == [128, 128, 17]
    assert blocks(256, 128) == [128, 128]
