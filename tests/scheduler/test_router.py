import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.routing import BURST, CHANGES, MACHINES, NARROW, WIDE, Machine, excess_after
from benchmarks.virtual_clock import START_UP, Simulation
from npu_forward.scheduler import pricing
from npu_forward.scheduler.costs import CPU, STALE_MS, Shape
from npu_forward.scheduler.plans import Demand, Piece, Routes
from npu_forward.scheduler.router import Router
from npu_forward.scheduler.sharing import Timing

SHAPE = Shape(1000, 1000)
TWO_FAMILIES = Routes((16, 128), 16)
BESIDE_CPU = TWO_FAMILIES._replace(has_cpu=True)


def router_with(routes, prices, cpu_per_row=None, upload_ms=0.0):
    router = Router(routes)
    router.book.record_upload(SHAPE, upload_ms)
    for width in list(prices) * 3:
        router.costs(SHAPE).record(width, width, prices[width])
    for power in range(10) if cpu_per_row else ():
        router.costs(SHAPE).record(CPU, 2**power, cpu_per_row * 2**power)
    return router


def run(router, pieces, time):
    for piece in pieces:
        first = Timing(time())
        router.record(SHAPE, piece, [first, *(Timing(time()) for _ in range(router.retakes(SHAPE, piece, first)))])


def launches(router, rows, resident=True):
    """The (route, rows) of each launch of a pass with one projection. None of them is timed."""
    demand = Demand(SHAPE, rows)
    router.loaded = max(router.routes.widths)
    plan = router.plan([demand])
    seen = [piece[:3] for piece in router.pieces(demand, plan.covers.get(demand), resident)]
    router.finish(plan, 1)
    assert [first for _, first, _ in seen] == [sum(each[2] for each in seen[:index]) for index in range(len(seen))]
    return [(route, count) for route, _, count in seen]


@given(narrow=st.floats(0.1, 10), wide=st.floats(0.1, 80), rows=st.integers(1, 128))
def test_the_two_family_rule_is_the_special_case(narrow, wide, rows):
    router = router_with(TWO_FAMILIES, {16: narrow, 128: wide})
    demand = Demand(SHAPE, rows)
    assert router.plan([demand]).covers[demand] == tuple(router.prices(SHAPE).by_rule(rows))


@pytest.mark.parametrize(
    ("prices", "cpu_per_row", "rows", "expected"),
    [
        ({16: 1, 128: 2.7}, 0.2, 140, [(128, 128), (16, 12)]),
        ({16: 1, 128: 2.7}, 0.2, 131, [(128, 128), (CPU, 3)]),
        ({16: 1, 128: 2.7}, 0.2, 1, [(CPU, 1)]),
        ({16: 1, 128: 2.7}, 0.01, 300, [(CPU, 300)]),
        ({16: 1, 128: 6.5}, None, 273, [(128, 128), (128, 128), (16, 16), (16, 1)]),
        ({16: 1, 32: 1.3, 128: 4}, 0.5, 177, [(128, 128), (32, 32), (16, 16), (CPU, 1)]),
        ({32: 1}, None, 70, [(32, 32), (32, 32), (32, 6)]),
    ],
)
def test_rows_take_the_cheapest_cover(prices, cpu_per_row, rows, expected):
    routes = Routes(tuple(prices), min(prices), has_cpu=bool(cpu_per_row))
    assert launches(router_with(routes, prices, cpu_per_row), rows) == expected


@pytest.mark.parametrize(
    ("forced", "rows", "expected"),
    [
        (None, 17, [(64, 17)]),
        (None, 64, [(64, 64)]),
        (None, 65, [(64, 64), (64, 1)]),
        (False, 64, [(64, 64)]),
        (False, 65, [(128, 65)]),
        (True, 40, [(64, 16), (64, 16), (64, 8)]),
    ],
)
def test_a_padded_family_carries_its_physical_rows_unless_a_split_is_forced(forced, rows, expected):
    assert launches(router_with(Routes((64, 128), 16, forced_split=forced), {64: 1, 128: 5}), rows) == expected


@pytest.mark.parametrize(
    ("forced", "cpu_per_row", "expected"),
    [
        (True, 1, [(16, 16), (16, 4)]),
        (True, 0.01, [(CPU, 16), (CPU, 4)]),
        (False, 1, [(128, 20)]),
        (False, 0.01, [(CPU, 20)]),
    ],
)
def test_beside_a_cpu_forcing_fixes_the_width_and_not_the_device(forced, cpu_per_row, expected):
    router = router_with(BESIDE_CPU._replace(forced_split=forced), {16: 1, 128: 2.1}, cpu_per_row)
    assert launches(router, 20) == expected


@pytest.mark.parametrize("forced", [None, True])
def test_weights_that_are_not_resident_are_neither_split_nor_timed(forced):
    router = router_with(TWO_FAMILIES._replace(forced_split=forced), {16: 1, 128: 10})
    assert launches(router, 145, resident=False) == [(128, 128), (128, 17)]
    for _ in range(3):
        run(router, router.pieces(Demand(SHAPE, 17), None, resident=False), lambda: 0.001)
    assert router.costs(SHAPE).cost(128, 17) == 10


def test_weights_are_uploaded_once_the_saving_has_paid_for_it():
    router = router_with(BESIDE_CPU, {16: 1, 128: 2}, cpu_per_row=0.1, upload_ms=35)  # 128 rows save 10.8 ms
    assert [launches(router, 128)[0][0] for _ in range(5)] == [CPU, CPU, CPU, 128, 128]
    assert launches(router, 16) == [(16, 16)]


def test_an_expert_gets_a_cover_for_its_own_rows_within_the_planned_families():
    router, planned = router_with(BESIDE_CPU, {16: 1, 128: 2}, cpu_per_row=0.1), Demand(SHAPE, 128)
    plan = router.plan([planned])
    assert [router.cover_for(plan, planned, rows)[0].route for rows in (100, 16, 2)] == [128, CPU, CPU]


def test_a_switch_is_measured_apart_from_the_launch():
    simulation = Simulation(Machine(2.7, 2.5, "slower"))
    simulation.excess(measured=1)
    shape = Shape(2048, 2048)
    assert simulation.router.switch_ms == pytest.approx(2.5, rel=0.2)
    assert simulation.router.costs(shape).cost(16, 16) == pytest.approx(simulation.machine.cost(shape, 16, 16), rel=0.2)


def test_neighbouring_projections_do_not_ping_pong():
    def switches_in_a_pass(switch_ms):
        simulation = Simulation(Machine(2.7, switch_ms, "slower"))
        for _ in range(50):
            simulation.run_pass(140)
        return simulation.switches / 50

    assert switches_in_a_pass(2.5) < 4 < 20 < switches_in_a_pass(0)


def test_noise_does_not_flap_a_route(monkeypatch):
    def changes_between_level_routes():
        router, noise, demand, routes = Router(BESIDE_CPU), random.Random(0), Demand(SHAPE, 16), []
        router.book.record_upload(SHAPE, 0)
        for _ in range(2000):
            plan = router.plan([demand])
            if demand in plan.probes:
                run(router, plan.probes.pop(demand), lambda: noise.gauss(1, 0.1))
            run(router, router.pieces(demand, plan.covers[demand]), lambda: noise.gauss(1, 0.1))
            router.finish(plan, 10)
            routes.append(plan.covers[demand][0].route)
        return sum(map(int.__ne__, routes, routes[1:]))

    with_hysteresis = changes_between_level_routes()
    monkeypatch.setattr(pricing, "HYSTERESIS", 1)
    assert with_hysteresis <= 20 < changes_between_level_routes()


@pytest.mark.parametrize(("cpu_kind", "abandoned"), [("faster", [NARROW, WIDE]), ("slower", [CPU, NARROW])])
def test_an_abandoned_route_is_probed_again_within_two_percent_of_the_time(cpu_kind, abandoned):
    simulation = Simulation(Machine(2.0, 2.5, cpu_kind))
    for _ in range(20):
        simulation.run_pass(128)
    started, switches = simulation.ms, simulation.switches
    simulation.ms_by_route.clear()
    while simulation.ms - started < 30 * STALE_MS:
        simulation.run_pass(128)
    assert all(simulation.ms_by_route[route] for route in abandoned)
    assert simulation.switches > switches
    assert sum(simulation.ms_by_route[route] for route in abandoned) < 0.02 * (simulation.ms - started)


@pytest.mark.parametrize("number", range(len(MACHINES)), ids=lambda number: str(MACHINES[number]))
def test_on_a_virtual_clock_the_total_is_near_the_best_before_and_after_a_change(number):
    simulation = Simulation(MACHINES[number])
    assert simulation.excess(measured=150) < 0.05
    assert excess_after(simulation, 150, **list(CHANGES.values())[number % len(CHANGES)]) < 0.05


@pytest.mark.parametrize("policy", ["wide", "rule"])
def test_the_simpler_policies_are_not_near_the_best(policy):
    assert Simulation(Machine(2.7, 2.5, "faster for few rows"), policy).excess(measured=150) > 0.05


@pytest.mark.parametrize("policy", ["router", "rule"])
@pytest.mark.parametrize("burst_ms", [700, 3000, 9000])
def test_under_a_load_that_comes_and_goes_estimates_stay_near_what_launches_take(policy, burst_ms):
    simulation = Simulation(Machine(2.7, 0.0, "faster for few rows", burst_ms=burst_ms), policy)
    simulation.excess(warm_up=0, measured=600)
    ratios = [
        estimate.ms / simulation.machine.cost(shape, route, estimate.rows)
        for shape, costs in simulation.router.book.shapes.items()
        for route, fills in costs.routes.items()
        for estimate in fills.values()
    ]
    assert min(ratios) > 0.4  # noise alone can make a launch a third faster
    assert max(ratios) < 2 * BURST * START_UP


@pytest.mark.parametrize("cpu_kind", ["faster", "faster for few rows", "slower"])
def test_a_burst_of_load_does_not_send_launches_to_routes_that_only_look_cheaper(cpu_kind):
    assert Simulation(Machine(2.0, 0.0, cpu_kind, burst_ms=9000)).excess() < 0.1


def test_a_change_of_load_is_believed_from_three_shapes_and_then_applied_to_all():
    router, shapes = Router(TWO_FAMILIES), [Shape(64, 64 * number) for number in range(1, 6)]

    def record(shape, ms):
        router.record(shape, Piece(16, 0, 16), [Timing(ms)])

    for shape in shapes * 3:
        record(shape, 1.0)
    for shape, ms in [(shapes[0], 4.0), (shapes[1], 4.0), (shapes[2], 1.0), (shapes[0], 4.0)]:
        record(shape, ms)
    assert router.costs(shapes[4]).cost(16, 16) == 1.0
    for shape in shapes[2:4]:
        record(shape, 4.0)
    assert router.costs(shapes[4]).cost(16, 16) == 4.0
    for shape in shapes[1:4]:
        record(shape, 0.9)
    assert router.costs(shapes[4]).cost(16, 16) == 1.0  # never below what it has been seen to take


def test_a_third_family_is_chosen_by_cost_and_leaves_the_rule_alone():
    routes, prices = Routes((64, 128, 256), 16), {64: 1.5, 128: 2, 256: 3}
    assert launches(router_with(routes, prices), 256) == [(256, 256)]
    assert launches(router_with(routes, prices), 100) == [(128, 100)]
    assert launches(router_with(routes, prices | {256: 5}), 256) == [(128, 128)] * 2
    assert launches(router_with(routes._replace(forced_split=False), prices), 256) == [(128, 128)] * 2
