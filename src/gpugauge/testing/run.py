"""The measurements of one pytest run: it fails their tests, saves them and prints their table."""

import json
import pickle
import re
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Unpack

import pytest

from gpugauge.analysis.diff import gate
from gpugauge.analysis.diff.build import diff_sides
from gpugauge.analysis.diff.measurements import Identity, by_identity, identity, measurement_changes
from gpugauge.analysis.diff.results import Diff, Failure
from gpugauge.api.diff import side_of
from gpugauge.api.measurement import Measurement, write_measurements
from gpugauge.api.measuring import MeasureOptions, measure
from gpugauge.capture.outputs import Target
from gpugauge.measuring.options import Workload
from gpugauge.model.errors import GaugeError, InputError
from gpugauge.model.measurement import title_text
from gpugauge.model.units import listed
from gpugauge.reports.document import Block, Paragraph
from gpugauge.reports.terminal import render
from gpugauge.reports.text import printable
from gpugauge.reports.views.comparison import sweep_blocks
from gpugauge.reports.views.diff import diff_document
from gpugauge.testing.naming import name_of, params_of
from gpugauge.testing.settings import read_settings

# Rests before a suspected regression is measured again. A power cap lets go, and most neighbours on the GPU
# finish, within the longer.
_RESTS_S = (0.1, 0.5)


@dataclass(frozen=True)
class _Kept:
    test: str
    measurement: Measurement
    tries: int


class GaugedRun:
    """Under pytest-xdist each worker has one, and hands its measurements to the controller's at the end."""

    def __init__(self, config: pytest.Config) -> None:
        self._config, self._settings = config, read_settings(config)
        self._worker: dict[str, Any] | None = getattr(config, "workerinput", None)
        baseline = self._settings.baseline
        self._baseline = by_identity(baseline.measurements if baseline else [])
        self._kept: dict[Identity, _Kept] = {}
        self._handed: list[_Kept] = []
        self._failures: dict[str, list[str]] = {}  # of each test that has begun
        self._diff: Diff | None = None
        self._saved: str | None = None

    def begin(self, item: pytest.Item) -> None:
        """A test that is run again starts afresh."""
        if item.nodeid in self._failures:
            self._kept = {key: kept for key, kept in self._kept.items() if kept.test != item.nodeid}
        self._failures[item.nodeid] = []

    def turn_on_gpu(self) -> AbstractContextManager[object]:
        """Workers that measured at once would time one another."""
        if self._worker is None:
            return nullcontext()
        from filelock import FileLock

        # Each worker's temporary folder lies in the controller's, unless the worker is on another host.
        own = self._config.option.basetemp
        return FileLock(Path(own).parent / "gpugauge.lock") if own else nullcontext()

    def failures_of(self, measured: Measurement) -> list[Failure]:
        if (limit := self._settings.fail_above) is None:
            return []
        old = self._baseline.get(identity(measured.figures), [])
        changes = measurement_changes(old, side_of([measured], "").measurements)
        return [failure for change in changes if change.new for failure in gate.failures_of(change, limit)]

    def keep(self, item: pytest.Item, measured: Measurement, failures: Sequence[Failure], tries: int) -> None:
        key = identity(measured.figures)
        if key in self._kept:
            raise InputError(
                f"{printable(title_text(measured.figures))} has been measured already, by "
                f"{self._kept[key].test}. Tell the two apart with name= or params=."
            )
        # As they will be stored: the user's own objects may not reach another process.
        figures = replace(measured.figures, params=json.loads(key[1]))
        self._kept[key] = _Kept(item.nodeid, replace(measured, figures=figures), tries)
        again = f" It was measured {tries} times." if tries > 1 else ""
        self._failures[item.nodeid] += [printable(failure.message) + again for failure in failures]

    def take_over(self, handed: bytes) -> None:
        self._handed += pickle.loads(handed)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, object, object]:
        result = yield
        if messages := self._failures.get(item.nodeid):
            limit = f"The gate at {self._settings.fail_above:g}% failed."
            pytest.fail("\n".join([*messages, limit]), pytrace=False)
        return result

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._worker is not None:
            self._config.workeroutput["gpugauge"] = pickle.dumps(self._all())  # type: ignore[attr-defined]
            return
        if self._config.option.collectonly or self._config.getoption("setuponly", False):
            return
        settings, measurements = self._settings, [kept.measurement for kept in self._all()]
        passed = True
        if settings.baseline is not None:
            # A run often holds only some of the tests, and pytest itself tells of those skipped or broken.
            new = side_of(measurements, "this run")
            self._diff = diff_sides(settings.baseline, new, settings.fail_above, allow_vanished=True)
            passed = self._diff.gate is None or self._diff.gate.passed
        if settings.save is not None:
            clean = passed and session.exitstatus == pytest.ExitCode.OK
            passed &= self._save(measurements, settings.save, settings.force and clean)
        if not passed and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._worker is None and (printed := render(*self._blocks()).lstrip("\n")):
            terminalreporter.section("gpugauge")
            terminalreporter.write_line(printed)

    def _all(self) -> list[_Kept]:
        # Workers finish in any order.
        return [*self._kept.values(), *sorted(self._handed, key=lambda kept: _natural(kept.test))]

    def _save(self, measurements: Sequence[Measurement], path: Path, replaces: bool) -> bool:
        """Whether it worked. A run that failed is no baseline, so it goes beside the one that is there."""
        if not measurements:
            self._saved = f"Nothing was measured, so {path} was not written."
            return True
        try:
            target = write_measurements(measurements, Target(path, "replace" if replaces else "renumber"))
        except (GaugeError, OSError) as error:
            self._saved = f"error: The measurements could not be saved: {error}"
            return False
        why = "" if target == path else f": {path.name} exists, and only a run that passes can replace it"
        self._saved = f"Saved to {target}{why}."
        return True

    def _blocks(self) -> Iterator[Block]:
        kept = self._all()
        if self._diff is not None:
            yield diff_document(self._diff)
        elif kept:
            yield from sweep_blocks([(each.measurement.figures, each.measurement.device) for each in kept])
        if again := [title_text(each.measurement.figures) for each in kept if each.tries > 1]:
            yield Paragraph(f"Suspected, and so measured again: {listed(again)}.")
        if self._saved:
            yield Paragraph(self._saved)


class Gauge:
    """What the `gauge` fixture gives a test."""

    def __init__(self, run: GaugedRun, item: pytest.Function) -> None:
        self._run, self._item = run, item
        run.begin(item)

    def __call__(self, workload: Workload, **options: Unpack[MeasureOptions]) -> Measurement:
        """Measure as `gpugauge.measure` does. A regression fails the test once its own checks have run."""
        options["name"] = options.get("name") or name_of(self._item)
        options["params"] = params_of(self._item) | dict(options.get("params") or {})
        with self._run.turn_on_gpu():
            measured = measure(workload, **options)
            failures, tries = self._run.failures_of(measured), 1
            for rest_s in _RESTS_S:
                if all(failure.reason == "conditions" for failure in failures):
                    break
                time.sleep(rest_s)
                measured = measure(workload, **options)
                failures, tries = self._run.failures_of(measured), tries + 1
        self._run.keep(self._item, measured, failures, tries)
        return measured


def _natural(test: str) -> list[tuple[int, str]]:
    """Puts [512] before [1024]."""
    return [(len(word) if word.isdecimal() else 0, word) for word in re.split(r"(\d+)", test)]
