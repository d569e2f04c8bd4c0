import os
import threading

import numpy as np
import pytest

from npu_forward.kernels.program import team as team_module
from npu_forward.kernels.program.compiler import compiled
from npu_forward.kernels.program.steps import Program, Step, count
from npu_forward.kernels.program.team import Team
from npu_forward.kernels.vector.atomics import fetch_add, read, yield_core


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


@compiled
def meet(task, _scratch, arrived, met):
    """Each of two tasks waits a while for the other, so they meet only on two threads."""
    fetch_add(arrived, 1)
    for _ in range(2_000_000):
        if read(arrived) == 2:
            met[task] = 1
            return
        yield_core()


def two_threads_take_part(team, tries=5):
    """On a busy machine, a helper may go back to sleep before the walk opens."""
    for _ in range(tries):
        met = np.zeros(2, np.int64)
        team.run_steps(Step(meet, count(), met, times=2))
        if met.all():
            return True
    return False


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_team_has_helpers_again_after_a_fork(team):
    assert two_threads_take_part(team) and not two_threads_take_part(Team(1), tries=1)
    if not (child := os.fork()):
        os._exit(0 if two_threads_take_part(team) else 1)
    assert os.waitpid(child, 0)[1] == 0


@compiled
def set_count(_task, _scratch, cell, value):
    cell[0] = value


@compiled
def tally(task, _scratch, runs):
    fetch_add(runs + task, 1)


def test_a_late_thread_sees_the_count_that_the_step_had():
    team, tasks, runs = Team(1), count(2), np.zeros(8, np.int64)
    team.run_steps(*(steps := [Step(tally, runs, over=tasks), Step(set_count, tasks, 8)]))
    # A helper that arrives only now finds the counters of the finished walk, and a count that has grown.
    program = Program(steps)
    team._board.state[team_module._RECORDS] = program.address
    late = threading.Thread(target=team_module._Member(Step(team_module._walk, team._board), 0), daemon=True)
    late.start()
    late.join(60)
    assert runs.tolist() == [1, 1, 0, 0, 0, 0, 0, 0] and not late.is_alive()
