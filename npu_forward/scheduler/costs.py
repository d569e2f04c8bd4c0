"""What launches of one projection shape have cost, in milliseconds."""

from collections import deque

WIDE_SAMPLES = 3
_NEW_SAMPLE_WEIGHT = 0.25


class LaunchCosts:
    def __init__(self) -> None:
        self._narrow_by_fill: dict[int, float] = {}
        self._wide: deque[float] = deque(maxlen=WIDE_SAMPLES)

    def record_narrow(self, rows: int, milliseconds: float) -> None:
        """Averages are kept by fill, because decode's one-row launches can be much cheaper than full ones."""
        average = self._narrow_by_fill.get(rows, milliseconds)
        self._narrow_by_fill[rows] = average + _NEW_SAMPLE_WEIGHT * (milliseconds - average)

    def record_wide(self, milliseconds: float) -> None:
        self._wide.append(milliseconds)

    def narrow(self, rows: int) -> float | None:
        return self._narrow_by_fill.get(rows)

    @property
    def wide(self) -> float | None:
        """The least of the last three. A split stops the sampling, so a start-up or noise must not count."""
        return min(self._wide) if len(self._wide) == WIDE_SAMPLES else None
