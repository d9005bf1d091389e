"""The GPU work, API calls and NVTX ranges of an export. Its tables and columns vary with the version."""

import os
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpugauge.attribution.ranges import from_nvtx
from gpugauge.columns.arrow import integers, same_label, triples, with_columns
from gpugauge.columns.labelling import relabelled, stream_names
from gpugauge.importers.nsys.database import Database
from gpugauge.importers.nsys.machine import GpuNumbers, describe
from gpugauge.importers.protocol import TraceFile
from gpugauge.importers.records import Records
from gpugauge.model.errors import InputError
from gpugauge.model.source import Source
from gpugauge.model.tables import Batch

Columns = dict[str, pa.Array]

_ACTIVITY = "CUPTI_ACTIVITY_KIND_"
_ON_GPU = "start end deviceId streamId correlationId globalPid"
_KERNEL = "demangledName shortName registersPerThread staticSharedMemory dynamicSharedMemory graphId"
_SHAPE = "gridX gridY gridZ blockX blockY blockZ"
# By copyKind. A CUDA array lies on the device, and unified memory moves like any other.
_DIRECTIONS = {
    **dict.fromkeys((1, 3, 11), "HtoD"),
    **dict.fromkeys((2, 4, 12), "DtoH"),
    **dict.fromkeys((5, 6, 7, 8, 13), "DtoD"),
    9: "HtoH",
    10: "PtoP",
}
# Push/pop and start/end ranges, from NVTX and from imported NVTXT files. The other types are marks and names.
_RANGE_TYPES = (59, 60, 70, 71)
_CALL_VERSION = re.compile(r"_v\d{4,5}$")
_EDGES = ("start_ns", "end_ns")
_RECORD = "nsys profile --trace=cuda,nvtx PROGRAM"


def read_export(file: TraceFile, source: Source) -> Iterator[Batch]:
    records = Records()
    with file.on_disk() as path:
        database = Database(path, file.name)
        if not any(re.match(f"{_ACTIVITY}|StringIds$|NVTX_EVENTS$", table) for table in database.tables):
            raise InputError(
                f"{file.name} is an SQLite database, but has none of the tables of an Nsight Systems export. "
                "Make one with: nsys export --type sqlite REPORT.nsys-rep. For rocprofv3, choose "
                "--output-format csv or json."
            )
        source.records = _Export(database).add_to(records)
        describe(database, source, records.devices())
    if database.damaged:
        source.complete = False
        source.warnings.append(
            f"{file.name} is cut short or damaged in {', '.join(sorted(database.damaged))}. "
            "The rows before the damage were read."
        )
    if not records.devices():
        source.no_work_reason = f"The export holds no CUDA kernels, copies or memsets. Record with: {_RECORD}"
    yield from records.batches(source)


class _Export:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._gpus = GpuNumbers(database)
        empty = pa.schema({"id": pa.int64(), "value": pa.string()}).empty_table()
        self._strings = pa.concat_tables(
            [empty, *database.parts("StringIds", "id", "value")]
        ).combine_chunks()

    def add_to(self, records: Records) -> int:
        """Returns the number of rows."""
        readers = [
            self._ranges(),
            self._calls(),
            self._work("KERNEL", "kernel", f"{_KERNEL} {_SHAPE}", self._kernels),
            self._work("MEMCPY", "copy", "bytes copyKind", _copies),
            self._work("MEMSET", "memset", "bytes", _memsets),
            self._work("GRAPH_TRACE", "graph", "graphId", _graphs),
        ]
        with ThreadPoolExecutor(min(len(readers), os.cpu_count() or 1)) as threads:
            found = [batch for batches in threads.map(list[Batch], readers) for batch in batches]
        last_ns = max((pc.max(rows[edge]).as_py() or 0 for _, rows in found for edge in _EDGES), default=0)
        for table, rows in found:
            if table in ("annotations", "ops"):
                # A range that was still open lasts to the end of the trace.
                rows = with_columns(rows, end_ns=rows["end_ns"].fill_null(last_ns))
            records.add(table, rows)
        return sum(len(rows) for _, rows in found)

    def _calls(self) -> Iterator[Batch]:
        for rows in self._database.parts(f"{_ACTIVITY}RUNTIME", "start end globalTid correlationId nameId"):
            name = relabelled(self._text(rows["nameId"]), lambda text: _CALL_VERSION.sub("", text))
            yield Batch("calls", _on_host(rows, name=name, correlation=rows["correlationId"]))

    def _work(
        self, table: str, kind: str, own: str, columns: Callable[[pa.Table], Columns]
    ) -> Iterator[Batch]:
        for rows in self._database.parts(_ACTIVITY + table, f"{_ON_GPU} {own}"):
            pid = _bits(rows["globalPid"], 24)
            common = {
                "start_ns": rows["start"],
                "end_ns": rows["end"],
                "device": self._gpus.of(pid, rows["deviceId"]),
                "queue": stream_names(rows["streamId"]),
                "pid": pid,
                "correlation": rows["correlationId"],
                "kind": same_label(kind, len(rows)),
            }
            yield Batch("work", pa.table(common | columns(rows)))

    def _kernels(self, rows: pa.Table) -> Columns:
        sizes = np.column_stack([integers(rows[column]) for column in _SHAPE.split()])
        unknown = sizes.min(axis=1) < 0
        return {
            "name": self._text(pc.coalesce(rows["demangledName"], rows["shortName"])),
            "grid": triples(sizes[:, :3], unknown),
            "block": triples(sizes[:, 3:], unknown),
            "registers": rows["registersPerThread"],
            "shared_bytes": pc.add(rows["staticSharedMemory"], rows["dynamicSharedMemory"]),
            "graph": pa.array(integers(rows["graphId"]), mask=integers(rows["graphId"]) <= 0),
        }

    def _ranges(self) -> Iterator[Batch]:
        for rows in self._database.parts("NVTX_EVENTS", "start end eventType globalTid textId", "text"):
            rows = rows.filter(np.isin(integers(rows["eventType"], _RANGE_TYPES[0]), _RANGE_TYPES))
            text = pc.coalesce(rows["text"], self._text(rows["textId"]).cast(pa.string()))
            ranges = from_nvtx(_on_host(rows, name=text))
            operator, ranges = ranges["operator"], ranges.drop_columns("operator")
            yield Batch("annotations", ranges.filter(pc.invert(operator)).drop_columns("shapes"))
            yield Batch("ops", ranges.filter(operator))

    def _text(self, ids: pa.ChunkedArray) -> pa.DictionaryArray:
        distinct = ids.combine_chunks().dictionary_encode()
        values = self._strings["value"].take(pc.index_in(distinct.dictionary, self._strings["id"]))
        return values.combine_chunks().dictionary_encode().take(distinct.indices)


def _bits(global_id: pa.ChunkedArray, shift: int) -> pa.Array:
    """A global id holds the thread in its lowest 24 bits, and the process in the next 24."""
    return pa.array(integers(global_id) >> shift & 0xFFFFFF, mask=global_id.is_null().to_numpy())


def _on_host(rows: pa.Table, **columns: pa.Array) -> pa.Table:
    where = {"pid": _bits(rows["globalTid"], 24), "thread": _bits(rows["globalTid"], 0)}
    return pa.table({**where, "start_ns": rows["start"], "end_ns": rows["end"], **columns})


def _copies(rows: pa.Table) -> Columns:
    kind = rows["copyKind"].fill_null(0)
    return {
        "name": relabelled(kind, lambda number: f"Memcpy {_DIRECTIONS.get(number, '')}".strip()),
        "direction": relabelled(kind, _DIRECTIONS.get),
        "bytes": rows["bytes"],
    }


def _memsets(rows: pa.Table) -> Columns:
    return {"name": same_label("Memset", len(rows)), "bytes": rows["bytes"]}


def _graphs(rows: pa.Table) -> Columns:
    return {"name": relabelled(rows["graphId"].fill_null(0), "Graph {}".format), "graph": rows["graphId"]}
