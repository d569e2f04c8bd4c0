"""Runs a program: host steps on the team, and each launch where and how the scheduler says."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from npu_forward.kernels.contract import Backend
from npu_forward.kernels.gemm import Launch, RowGroups
from npu_forward.kernels.program import Program
from npu_forward.kernels.team import Team
from npu_forward.kernels.weights import Weights
from npu_forward.log import logger
from npu_forward.scheduler.costs import LaunchCosts
from npu_forward.scheduler.split import Decision, Reason, Widths, blocks, decide

Shape = tuple[int, int]  # inputs, outputs


class Launcher:
    def __init__(self, team: Team, backend: Backend, forced_split: bool | None = None) -> None:
        self.team, self.backend = team, backend
        self.counts: Counter[str] = Counter()  # launches by route
        self.costs: defaultdict[Shape, LaunchCosts] = defaultdict(LaunchCosts)
        self._forced = forced_split
        self._narrow, self._wide = backend.families[0], backend.families[-1]
        self._widths = Widths(self._narrow.rows, self._wide.rows)
        self._recording = True
        self._logged: set[bool] = set()  # whether a split, and a declined one, have been logged
        self._row_groups: WeakKeyDictionary[Program, Counter[RowGroups]] = WeakKeyDictionary()

    @property
    def pays_for_padding(self) -> bool:
        return self.backend.pays_for_padding

    def run(self, program: Program) -> None:
        if not (self.backend.pays_for_padding or self._forced):
            self.team.run(program)  # nothing to decide, so Python stays out of the pass
            self._count_walked(program)
            return
        first = 0
        decisions: dict[tuple[Shape, int, bool], Decision] = {}
        for index, step in enumerate(program.steps):
            if isinstance(step, Launch):
                self.team.run(program, first, index)
                first = index + 1
                for matrix, row, rows in step.groups.table[: step.groups.count[0]].tolist():
                    group = slice(row, row + rows)
                    self._project(step.weights.matrices[matrix], step.activations[group], step.sums[group], decisions)
        self.team.run(program, first)

    @contextmanager
    def unrecorded(self) -> Iterator[None]:
        """Launches inside leave no trace in the costs, the counts or the log."""
        self._recording = False
        try:
            yield
        finally:
            self._recording = True

    def describe(self) -> dict[str, Any]:
        """The measured costs and the launch counts, as JSON values."""
        shapes = [
            {"inputs": inputs, "outputs": outputs, "narrow_ms": costs.narrow(self._narrow.rows), "wide_ms": costs.wide}
            for (inputs, outputs), costs in self.costs.items()
        ]
        return {"backend": self.backend.name, "launches": dict(self.counts), "shapes": shapes}

    def close(self) -> None:
        self.backend.close()
        self.team.close()

    def _count_walked(self, program: Program) -> None:
        if program not in self._row_groups:
            self._row_groups[program] = Counter(step.groups for step in program.steps if isinstance(step, Launch))
        if self._recording:
            launches = sum(int(groups.count[0]) * steps for groups, steps in self._row_groups[program].items())
            self.counts[self.backend.name] += launches

    def _project(
        self,
        weights: Weights,
        activations: NDArray[np.int8],
        sums: NDArray[np.int32],
        decisions: dict[tuple[Shape, int, bool], Decision],
    ) -> None:
        shape, resident = (weights.inputs, weights.outputs), self.backend.is_resident(weights)
        costs, end = self.costs[shape], 0
        for chunk in blocks(len(activations), self._widths.wide):
            decision = decisions.get((shape, chunk, resident))
            if decision is None or decision.reason in (Reason.UNMEASURED, Reason.PROBE):
                decision = decisions[shape, chunk, resident] = decide(
                    chunk,
                    self._widths,
                    costs,
                    forced=self._forced,
                    resident=resident,
                    pays_for_padding=self.backend.pays_for_padding,
                )
                self._log_once(decision, weights, costs)
            family = self._narrow if decision.split else self._wide
            for rows in blocks(chunk, family.rows):
                first, end = end, end + rows
                started = time.perf_counter()
                warm = self.backend.launch(family, weights, activations[first:end], sums[first:end])
                milliseconds = (time.perf_counter() - started) * 1e3
                if not self._recording:
                    continue
                self.counts[f"{self.backend.name}/{family.rows}"] += 1
                if warm and decision.split:
                    costs.record_narrow(rows, milliseconds)
                elif warm:
                    costs.record_wide(milliseconds)

    def _log_once(self, decision: Decision, weights: Weights, costs: LaunchCosts) -> None:
        if not self._recording or decision.split in self._logged or decision.reason in (Reason.NO_CHOICE, Reason.PROBE):
            return
        self._logged.add(decision.split)
        narrow, wide = self._widths
        chunk = f"[batch] a {decision.rows}-row chunk"
        launches = f"{len(blocks(decision.rows, narrow))} launch(es) of {narrow} rows"
        if not decision.split:
            logger().info(
                f"{chunk} keeps one {wide}-row launch, not {launches}: {decision.reason.value} ({weights.role})"
            )
        elif decision.reason is Reason.FORCED:
            logger().info(f"{chunk} runs as {launches} instead of one {wide}-row launch (NPU_PREFILL_SPLIT=1)")
        else:
            logger().info(
                f"{chunk} runs as {launches} instead of one {wide}-row launch: measured {costs.narrow(narrow):.2f} ms"
                f" per {narrow}-row launch against {costs.wide:.2f} ms per {wide}-row launch"
                f" ({weights.role}; NPU_PREFILL_SPLIT=0 keeps the wide launch)"
            )
            logger().info("[batch] costs are this process's wall times around each launch")
