"""Figures to rows of the tables `measurements`, `causes` and `stalls`, and back."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import MISSING, dataclass, fields, replace
from typing import Any

import numpy as np
import pyarrow as pa
from msgspec.structs import asdict

from gpugauge.capture.reader import CaptureReader
from gpugauge.columns.arrow import label_codes
from gpugauge.model.causes import Cause, Line
from gpugauge.model.errors import InputError
from gpugauge.model.locations import Location
from gpugauge.model.measurement import Conditions, Dispatch, Estimate, Figures, Missing, ScopeFigures
from gpugauge.model.source import Source
from gpugauge.model.tables import LABEL, SCHEMAS, Batch

Row = dict[str, Any]

_DISPATCH_COLUMNS = (
    *("kind", "path", "grid", "block", "registers", "shared_bytes", "graph", "calls"),
    *("local_bytes", "occupancy", "occupancy_limit"),
)


@dataclass(frozen=True)
class Stored:
    """A measurement in a capture. Its samples are the rows with this source and `measurement` number."""

    source: Source
    number: int
    figures: Figures


def params_text(params: Mapping[str, Any]) -> str:
    """One spelling for equal parameters, since it identifies a measurement."""
    return json.dumps(dict(params), sort_keys=True, default=_plain, ensure_ascii=False)


def _plain(value: object) -> object:
    return value.item() if isinstance(value, np.integer | np.bool_ | np.float32 | np.float16) else str(value)


def to_table(figures: Figures, number: int) -> pa.Table:
    shared = vars(figures.conditions) | {
        "measurement": number,
        "name": figures.name,
        "params": params_text(figures.params),
        "flops": figures.flops,
        "bytes": figures.bytes,
        "passes": figures.passes,
    }
    return pa.Table.from_pylist([shared | row for row in _rows(figures)], SCHEMAS["measurements"])


def to_batches(figures: Figures, number: int) -> Iterator[Batch]:
    yield Batch("measurements", to_table(figures, number))
    for table, rows_of in (("causes", _cause_rows), ("stalls", _stall_rows)):
        rows = [
            {
                "measurement": number,
                "dispatch": d.index,
                "checksum": figures.checksums.get(row.get("file", "")),
            }
            | row
            for d in figures.dispatches
            for row in rows_of(d)
        ]
        if rows:
            yield Batch(table, pa.Table.from_pylist(rows, SCHEMAS[table]))


def _cause_rows(dispatch: Dispatch) -> Iterator[Row]:
    for cause in dispatch.causes:
        yield vars(cause) | (asdict(cause.location) if cause.location else {})


def _stall_rows(dispatch: Dispatch) -> Iterator[Row]:
    for place, stalls in [({}, dispatch.stalls), *((vars(line), line.stalls) for line in dispatch.lines)]:
        yield from (place | {"reason": reason, "share": share} for reason, share in stalls.items())


def _rows(figures: Figures) -> Iterator[Row]:
    times = {"time": figures.time, "span": figures.span, "host": figures.host}
    yield from _figure_rows({"level": "workload", "notes": figures.notes}, {**times, **figures.counters})
    for scope in figures.scopes.values():
        place = {"level": "scope", "path": scope.path, "calls": scope.calls}
        yield from _figure_rows(place, {"time": scope.time, "span": scope.span, **scope.counters})
    for dispatch in figures.dispatches:
        place = {"level": "dispatch", "dispatch": dispatch.index, "kernel": dispatch.name}
        place |= {name: getattr(dispatch, name) for name in _DISPATCH_COLUMNS}
        yield from _figure_rows(place, {"time": dispatch.time, **dispatch.counters})


def _figure_rows(place: Row, values: Mapping[str, Estimate | Missing]) -> Iterator[Row]:
    for counter, value in values.items():
        columns = vars(value) if isinstance(value, Estimate) else {"note": value.reason}
        yield place | columns | {"counter": counter}


def read_measurements(capture: CaptureReader) -> list[Stored]:
    """Every measurement, in the order in which they were made."""
    stored = []
    for source in capture.sources:
        try:
            measured, causes, stalls = (
                _grouped(_stored_rows(capture, table, source), "measurement")
                for table in ("measurements", "causes", "stalls")
            )
            for number, rows in measured.items():
                figures = _explained(_figures(rows), causes[number], stalls[number])
                stored.append(Stored(source, number, figures))
        except KeyError as error:
            raise InputError(
                f"{capture.name} is damaged: a measurement of the source {source.id} has no usable "
                f"{error.args[0]}. Copy the whole folder again, or measure again."
            ) from None
    return stored


def _stored_rows(capture: CaptureReader, table: str, source: Source) -> Iterator[Row]:
    for part in capture.batches(table, source=source.id):
        yield from _known_values(part)


def _grouped(rows: Iterable[Row], column: str) -> defaultdict[int, list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[row[column]].append(row)
    return groups


def _known_values(part: pa.Table) -> Iterator[Row]:
    """Rows without their nulls. They share their labels, which may be long."""
    columns = []
    for column in part.columns:
        if column.type == LABEL:
            codes, names = label_codes(column)
            columns.append(np.array([*names, None], object)[codes].tolist())
        else:
            columns.append(column.to_pylist())
    for values in zip(*columns, strict=True):
        yield {name: v for name, v in zip(part.column_names, values, strict=True) if v is not None}


def _figures(rows: list[Row]) -> Figures:
    """Raises KeyError, with the name of what is missing."""
    places: dict[tuple[str, str | None, int | None], tuple[Row, dict[str, Any]]] = {}
    for row in rows:
        if not 0 <= row.get("calls", 0) < 1 << 63:
            raise KeyError("calls")
        values = places.setdefault((row["level"], row.get("path"), row.get("dispatch")), (row, {}))[1]
        values[row["counter"]] = _estimate(row)
    scopes, dispatches = {}, []
    for (level, path, index), (row, values) in places.items():
        if level == "scope" and path is not None:
            time, span = _take_time(values, "time"), _take_time(values, "span")
            scopes[path] = ScopeFigures(path, time, span, row["calls"], values)
        elif level == "dispatch" and index is not None:
            launch = {name: _frozen(row[name]) for name in _DISPATCH_COLUMNS if name in row}
            launch |= {"kind": row["kind"], "time": _take_time(values, "time"), "counters": values}
            dispatches.append(Dispatch(index, row["kernel"], **launch))
    row, values = places.get(("workload", None, None), ({}, {}))
    return Figures(
        time=_take_time(values, "time"),
        span=_take_time(values, "span"),
        host=_take_time(values, "host"),
        name=row["name"],
        params=_params(row["params"]),
        conditions=_pick(Conditions, row),
        counters=values,
        scopes=scopes,
        dispatches=tuple(dispatches),
        passes=row.get("passes"),
        flops=row.get("flops"),
        bytes=row.get("bytes"),
        notes=tuple(filter(None, row.get("notes", ()))),
    )


def _explained(figures: Figures, causes: list[Row], stalls: list[Row]) -> Figures:
    if not causes and not stalls:
        return figures
    causes_of, stalls_of = _grouped(causes, "dispatch"), _grouped(stalls, "dispatch")
    return replace(
        figures,
        dispatches=tuple(
            replace(_with_stalls(d, stalls_of[d.index]), causes=tuple(map(_cause, causes_of[d.index])))
            for d in figures.dispatches
        ),
        checksums={row["file"]: row["checksum"] for row in causes + stalls if "checksum" in row},
    )


def _cause(row: Row) -> Cause:
    location = Location(row["file"], row.get("line"), row.get("function")) if "file" in row else None
    return Cause(row["kind"], row["evidence"], row["next_step"], row.get("at_stake_ns"), location)


def _with_stalls(dispatch: Dispatch, rows: list[Row]) -> Dispatch:
    shares: dict[tuple[str, int, float] | None, dict[str, float]] = defaultdict(dict)
    for row in rows:
        line = (row["file"], row["line"], _share(row["sampled_share"])) if "line" in row else None
        shares[line][row["reason"]] = _share(row["share"])
    lines = (Line(*key[:2], sum(own.values()), key[2], own) for key, own in shares.items() if key)
    return replace(dispatch, lines=tuple(lines), stalls=shares[None])


def _share(value: float) -> float:
    if not 0 <= value <= 1 + 1e-9:
        raise KeyError("share")
    return value


def _estimate(row: Row) -> Estimate | Missing:
    if not math.isfinite(row.get("value", math.nan)):
        return Missing(row.get("note", "the capture holds no value for it"))
    if not row.get("low", math.nan) <= row["value"] <= row.get("high", math.nan):
        row = row | {"low": -math.inf, "high": math.inf, "converged": False}
    estimate: Estimate = _pick(Estimate, row)
    return estimate


def _take_time(values: dict[str, Any], name: str) -> Estimate:
    time = values.pop(name)
    if not isinstance(time, Estimate) or not abs(time.value) < 1 << 63:
        raise KeyError(name)
    return time


def _params(text: str) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(params := json.loads(text), dict):
            return params
    raise KeyError("params")


def _pick(kind: Any, row: Row) -> Any:
    """A field that an older capture lacks takes its default, if it has one."""
    return kind(**{f.name: row[f.name] for f in fields(kind) if f.name in row or f.default is MISSING})


def _frozen(value: Any) -> Any:
    """A grid or a block as a tuple, which is unknown unless it has all three sizes."""
    if not isinstance(value, list):
        return value
    return tuple(value) if len(value) == 3 and None not in value else None
