import time

import pytest

from npu_forward.runtime.device.saved_costs import SavedCosts
from npu_forward.scheduler.costs import CPU, CostBook, Shape
from npu_forward.scheduler.plans import Demand, Routes
from npu_forward.scheduler.router import Router

ROUTES = Routes((16, 128), 16, has_cpu=True)
DEMAND = Demand(Shape(64, 128), 128)


@pytest.fixture
def saved(tmp_path):
    router = Router(ROUTES)
    for route, rows, ms in [(16, 16, 1.5), (128, 128, 2.5), (CPU, 128, 9.5)] * 3:
        router.costs(DEMAND.shape).record(route, rows, ms)
    saved = SavedCosts(tmp_path, "2 threads")
    saved.save(router.book)
    return saved


def test_a_later_process_starts_with_the_right_plan(saved):
    plan = Router(ROUTES, saved.load()).plan([DEMAND])
    assert (plan.covers[DEMAND], plan.probes) == (((128, 128, 128, 0),), {})


def test_costs_of_another_setting_are_ignored(saved, tmp_path):
    other = SavedCosts(tmp_path, "4 threads")
    assert other.load() == CostBook()
    saved.path.rename(other.path)
    assert other.load() == CostBook()


def test_old_costs_are_ignored(saved, monkeypatch):
    monkeypatch.setattr(time, "time", lambda now=time.time(): now + 31 * 24 * 3600)  # noqa: B008
    assert saved.load() == CostBook()


@pytest.mark.parametrize(
    ("good", "bad"), [(b"}}", b""), (b"2.5", b"NaN"), (b"2.5", b"-1"), (b"64,", b"x,"), (b"{", b"\xff")]
)
def test_damaged_costs_are_ignored(saved, good, bad):
    saved.path.write_bytes(saved.path.read_bytes().replace(good, bad))
    assert saved.load() == CostBook()


def test_a_folder_that_cannot_be_written_is_no_error(tmp_path):
    (tmp_path / "file").touch()
    saved = SavedCosts(tmp_path / "file", "")
    saved.save(CostBook(now=1))
    assert saved.load() == CostBook()
