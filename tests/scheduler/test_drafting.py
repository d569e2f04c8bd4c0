import pytest

from npu_forward.scheduler.drafting import Acceptance, PassCosts, choose_lengths, is_worth_drafting


def costs(table):
    measured = PassCosts()
    for rows, seconds in table.items():
        measured.record(rows, seconds)
    return measured


FLAT_TO_EIGHT = {1: 1.0, 8: 1.05, 16: 2.0}


@pytest.mark.parametrize(
    ("chances", "table", "lengths"),
    [
        ([[0.9] * 15], FLAT_TO_EIGHT, [7]),
        ([[1.0] * 15], {1: 1.0, 16: 1.5}, [15]),
        ([[0.9] * 15], {1: 1.0, 16: 16.0}, [0]),
        ([[0.001] * 15], FLAT_TO_EIGHT, [0]),
        ([[0.9, 0.9, 0.0, 0.9]], FLAT_TO_EIGHT, [2]),
        ([[]], FLAT_TO_EIGHT, [0]),
        ([[0.9] * 15] * 2, FLAT_TO_EIGHT, [3, 3]),
        ([[0.9] * 15, [0.01] * 15], FLAT_TO_EIGHT, [6, 0]),
        ([[1.0] * 15] * 64, {1: 1.0, 256: 1.0}, [1] * 64),
    ],
)
def test_guesses_get_the_rows_that_pay(chances, table, lengths):
    assert choose_lengths(chances, costs(table))[0] == lengths


@pytest.mark.parametrize(("chance", "step", "pays"), [(0.7, 0.1, True), (0.7, 0.8, False), (0.05, 0.1, False)])
def test_a_draft_model_runs_only_while_it_pays(chance, step, pays):
    assert is_worth_drafting([[]], [chance], costs(FLAT_TO_EIGHT), 0, step) is pays


def test_one_slow_pass_does_not_lock_a_row_count_out():
    measured = costs({1: 1.0, 4: 50.0})
    assert choose_lengths([[0.9] * 3], measured)[0] == [0]
    for _ in range(300):
        measured.record(1, 1.0)
    assert choose_lengths([[0.9] * 3], measured)[0] == [3]


def test_acceptance_follows_recent_outcomes():
    acceptance = Acceptance()
    assert acceptance.rate("kind", prior=0.5) == 0.5
    for was_right, low, high in ((True, 0.9, 1), (False, 0, 0.1)):
        for _ in range(100):
            acceptance.record("kind", was_right)
        assert low < acceptance.rate("kind", prior=0.5) < high
