"""The plugin's options, checked before any test runs."""

from dataclasses import dataclass
from pathlib import Path

import pytest

from gpugauge.analysis.diff.build import Side
from gpugauge.analysis.diff.gate import gaps_in, parse_limit
from gpugauge.api.diff import opened_side
from gpugauge.capture.outputs import check_capture, target_of
from gpugauge.model.errors import GaugeError, InputError
from gpugauge.reports.text import printable


@dataclass(frozen=True)
class Settings:
    save: Path | None
    force: bool
    baseline: Side | None
    fail_above: float | None


def read_settings(config: pytest.Config) -> Settings:
    try:
        return _read(config)
    except (GaugeError, OSError) as error:
        raise pytest.UsageError(f"gpugauge: {printable(str(error), keep_lines=True)}") from None


def _read(config: pytest.Config) -> Settings:
    save, baseline = _path(config, "--gauge-save"), _path(config, "--gauge-baseline")
    force, limit = config.getoption("--gauge-force"), config.getoption("--gauge-fail-above")
    if limit is not None and baseline is None:
        raise InputError("--gauge-fail-above needs --gauge-baseline, a capture that --gauge-save wrote.")
    fail_above = None if limit is None else parse_limit(limit)
    if save is not None:
        check_capture(target_of(save, force=True, inputs=[baseline] if baseline else []))
        if save.exists() and not force:
            raise InputError(f"{save} exists. Choose another name, or replace it with --gauge-force.")
    if baseline is None:
        return Settings(save, force, None, None)
    with opened_side(baseline, "baseline") as side:
        measurements = side.measurements
        if gap := next(gaps_in(str(baseline), side.sources), None):
            raise InputError(gap)
    return Settings(save, force, Side(config.getoption("--gauge-baseline"), measurements), fail_above)


def _path(config: pytest.Config, option: str) -> Path | None:
    """Tests may change the working folder, and no shell expands the ~ of --option=~/path."""
    given: str | None = config.getoption(option)
    if given == "":
        raise InputError(f"{option} is empty. Name a capture, such as baseline.gauge.")
    return None if given is None else config.invocation_params.dir / Path(given).expanduser()
