"""Arguments and options that several commands share."""

import re
from decimal import Decimal
from pathlib import Path
from typing import Annotated

import typer

from gpugauge.model.errors import InputError

TracePath = Annotated[
    Path, typer.Argument(metavar="PATH", help="A capture, or any trace that gpugauge imports.")
]
TracePaths = Annotated[
    list[Path], typer.Argument(metavar="PATH...", help="Captures, traces, or folders or zips of them.")
]
Communication = Annotated[
    list[str] | None,
    typer.Option(
        "--communication",
        metavar="PATTERN",
        help="Count these kernels as communication too: part of a name, a glob or a regular expression.",
    ),
]
Cluster = Annotated[
    str | None,
    typer.Option("--cluster", metavar="ADDRESS", help="Run on this Dask scheduler, over shared storage."),
]
Jobs = Annotated[
    int | None,
    typer.Option("--jobs", "-j", min=1, help="Local processes to use at most. Default: one for each core."),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Force = Annotated[bool, typer.Option("--force", help="Replace the output if it exists.")]


_UNIT_NS = {"ns": 1, "us": 10**3, "µs": 10**3, "μs": 10**3, "ms": 10**6, "s": 10**9, "min": 60 * 10**9}
_TIME = re.compile(r"(-?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d{1,2})?)\s*(\w*)")
_LATEST_NS = 1 << 62

From = Annotated[
    str | None, typer.Option("--from", metavar="TIME", help="Leave out what is earlier, as in 1.5s or 200ms.")
]
To = Annotated[str | None, typer.Option("--to", metavar="TIME", help="Leave out what is later.")]


def parse_window(start: str | None, end: str | None) -> tuple[int | None, int | None]:
    """The two options in nanoseconds on the capture's axis, with None for one that was left out."""
    from_ns, to_ns = _parse_time("--from", start), _parse_time("--to", end)
    if from_ns is not None and to_ns is not None and from_ns >= to_ns:
        raise InputError(f"--from {start} is not before --to {end}.")
    return from_ns, to_ns


def _parse_time(option: str, text: str | None) -> int | None:
    if text is None:
        return None
    match = _TIME.fullmatch(text.strip().lower())
    # Only 0 means the same in every unit.
    if not match or (match[2] not in _UNIT_NS and (match[2] or Decimal(match[1]))):
        raise InputError(
            f"{option} {text} is not a time. Give a number and a unit (ns, us, ms, s or min), as in 1.5s."
        )
    time_ns = int(Decimal(match[1]) * _UNIT_NS.get(match[2], 0))
    if abs(time_ns) > _LATEST_NS:
        raise InputError(f"{option} {text} lies outside any trace. Times count from the trace's start.")
    return time_ns
