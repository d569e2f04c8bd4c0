import os
import threading

import numpy as np
import pytest

from npu_forward.kernels.compiler import compiled
from npu_forward.kernels.program import Program, Step, count
from npu_forward.kernels.team import Team


@compiled
def add_neighbour(task, _scratch, before, after, size):
    after[task] += before[(task + 1) % size] + 1


def chain(steps, size=37):
    """Cell [s, t] ends as s only if every task ran once, and after all of the step before."""
    cells = np.zeros((steps + 1, size), np.int64)
    return cells, Program([Step(add_neighbour, cells[s], cells[s + 1], size, over=count(size)) for s in range(steps)])


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_every_task_runs_once_and_in_step_order(threads):
    team, (cells, program) = Team(threads), chain(50)
    for _ in range(200):
        cells[:] = 0
        team.run(program)
        assert (np.arange(51) == cells.T).all()


def test_a_long_program_is_walked_whole(team):
    cells, program = chain(4200, size=2)
    team.run(program)
    assert (cells[-1] == 4200).all()


def test_closing_ends_the_helpers():
    before = set(threading.enumerate())
    team = Team(3)
    helpers = set(threading.enumerate()) - before
    team.run(chain(2)[1])
    team.close()
    assert len(helpers) == 2
    assert not any(thread.is_alive() for thread in helpers)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_team_works_after_a_fork(team):
    cells, program = chain(5)
    team.run(chain(5)[1])
    if not (child := os.fork()):
        team.run(program)
        os._exit(int((cells[-1] != 5).any()))
    assert os.waitpid(child, 0)[1] == 0
