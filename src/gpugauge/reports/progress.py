"""One line on the terminal while a measurement takes long."""

import shutil
import sys
import time
from collections.abc import Callable
from typing import Self

from gpugauge.columns.arrays import Floats
from gpugauge.model.units import duration
from gpugauge.reports.text import printable
from gpugauge.stats.estimates import estimate

_QUIET_FOR_S = 0.7
_EVERY_S = 0.25


class ProgressLine:
    """Draws the line between rounds. A thread of its own could disturb the times on the host."""

    def __init__(self, name: str) -> None:
        self._name = printable(name)
        self._began = time.perf_counter()
        self._due = self._began + _QUIET_FOR_S if sys.stderr and sys.stderr.isatty() else float("inf")
        self._drawn = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._drawn:
            self._write("")

    def sampled(self, count: int, times: Callable[[int], Floats]) -> None:
        if time.perf_counter() >= self._due:
            found = estimate(times(0))
            self._draw(f"{duration(found.value)} ± {duration(found.half_width)} after {count:,} samples")

    def counted(self, rounds: int) -> None:
        if time.perf_counter() >= self._due:
            self._draw(f"round {rounds:,} of counters")

    def _draw(self, state: str) -> None:
        now = time.perf_counter()
        self._write(f"measuring {self._name}: {state}, {now - self._began:.0f} s")
        self._due, self._drawn = now + _EVERY_S, True

    @staticmethod
    def _write(line: str) -> None:
        sys.stderr.write(f"\r\x1b[K{line[: shutil.get_terminal_size().columns - 1]}")
        sys.stderr.flush()
