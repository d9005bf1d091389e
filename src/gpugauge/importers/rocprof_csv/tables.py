"""The rows of rocprof's CSV files."""

import re
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from gpugauge.columns.arrays import Ints
from gpugauge.columns.arrow import integers, label_codes, same_label
from gpugauge.columns.codes import relabelled
from gpugauge.importers import amd
from gpugauge.importers.plumbing.csv_cells import Cells, Header
from gpugauge.importers.plumbing.csv_table import read_cells
from gpugauge.importers.protocol import TraceFile
from gpugauge.importers.records import Records
from gpugauge.importers.rocprof_csv.kinds import Kind, companions, kind_of
from gpugauge.model.errors import InputError
from gpugauge.model.source import Source
from gpugauge.model.tables import Batch

# Each field's column in version 3, then in the older versions.
_START, _END = ("starttimestamp", "beginns"), ("endtimestamp", "endns")
_PID, _THREAD = ("processid", "pid"), ("threadid", "tid")
_AGENT = ("agentid", "gpuid")
_VECTOR_REGISTERS = ("vgprcount", "archvgpr", "vgpr")
_SHARED = ("ldsblocksize", "groupsegmentsize", "ldsperworkgroup", "lds")
_GRID, _BLOCK = ("gridsizex", "gridsize", "grd"), ("workgroupsizex", "workgroupsize", "wgr")
_WANTED = {
    *(*_START, *_END, *_PID, *_THREAD, *_AGENT, *_VECTOR_REGISTERS, *_SHARED, *_GRID, *_BLOCK),
    *("gridsizey", "gridsizez", "workgroupsizey", "workgroupsizez"),
    *("kernelname", "queueid", "correlationid", "dispatchns", "domain", "function"),
    *("direction", "sourceagentid", "destinationagentid", "logicalnodeid", "nodeid", "productname"),
}
_HOW_TO_RECORD = "rocprofv3 --kernel-trace --output-format csv -- PROGRAM"


def read_run(file: TraceFile, source: Source) -> Iterator[Batch]:
    kind, header = kind_of(file.head) or (None, None)
    assert kind is not None and header is not None
    if kind is not Kind.KERNELS:
        raise InputError(
            f"{file.name} holds rocprof's {kind.value}, and no timeline of kernels. Open the run's "
            f"kernel_trace.csv, which brings in the files beside it, or record one with: {_HOW_TO_RECORD}"
        )
    records = Records()
    source.records = 0
    names: dict[int, str | None] = {}
    # Only version 3 writes several files, and only it has correlation ids to join them by.
    others = companions(file, header) if "agentid" in header.keys else []
    for part, holds, columns in [(file, kind, header), *others]:
        _check_columns(part.name, holds, columns)
        for cells in read_cells(part, columns, _WANTED, source) if holds is not Kind.OTHER else ():
            if holds is Kind.AGENTS:
                nodes = cells.integers(cells.first_of("logicalnodeid", "nodeid")).to_pylist()
                names.update(zip(nodes, cells.labels("productname").to_pylist(), strict=True))
            else:
                source.records += len(cells)
                _ADD[holds](cells, records)
    source.devices = [amd.Agent(names.get(index)).device(index) for index in records.devices()]
    yield from amd.batches(records, source)


def _check_columns(name: str, kind: Kind, header: Header) -> None:
    needed: dict[str, tuple[str, ...]] = (
        {"Start_Timestamp (or BeginNs)": _START, "End_Timestamp (or EndNs)": _END} if kind in _ADD else {}
    )
    if kind is Kind.KERNELS:
        needed["Agent_Id (or gpu-id)"] = _AGENT
    if kind is Kind.COPIES:
        needed["Destination_Agent_Id"] = ("destinationagentid",)
    for column, keys in needed.items():
        if not set(keys) & set(header.keys):
            raise InputError(
                f"{name} looks like rocprof's output, but has no column {column}. Record with "
                f"{_HOW_TO_RECORD}, or with: rocprof --timestamp on PROGRAM"
            )


def _common(cells: Cells) -> dict[str, pa.Array]:
    return {
        "pid": cells.integers(cells.first_of(*_PID)),
        "thread": cells.integers(cells.first_of(*_THREAD)),
        "start_ns": _times(cells, *_START),
        "end_ns": _times(cells, *_END),
        "correlation": cells.integers("correlationid"),
    }


def _times(cells: Cells, *keys: str) -> pa.Array:
    """A column of times, which is null where rocprof wrote 0 for one that it did not take."""
    times = integers(cells.timestamps(cells.first_of(*keys)), 0)
    return pa.array(times, mask=times == 0)


def _agents(cells: Cells, key: str) -> Ints:
    """The number in "Agent 2", or in a plain "2"."""
    codes, names = label_codes(cells.text(key))
    numbers = [re.search(r"[0-9]{1,9}", name) for name in names]
    agents = np.array([int(number[0]) if number else -1 for number in numbers] + [-1])[codes]
    if len(unnamed := np.flatnonzero(agents < 0)):
        raise cells.refusal(key, int(unnamed[0]), "the number of an agent")
    return agents


def _sizes(cells: Cells, keys: tuple[str, ...]) -> Ints:
    """An array of shape (rows, 3). Older versions give only the product, which then counts as x."""
    x = cells.first_of(*keys)
    others = (integers(cells.integers(keys[0][:-1] + axis), 1) for axis in "yz")
    return np.column_stack([integers(cells.integers(x)), *others])


def _add_kernels(cells: Cells, records: Records) -> None:
    columns = {
        **_common(cells),
        **amd.launch_shape(_sizes(cells, _GRID), _sizes(cells, _BLOCK)),
        "device": _agents(cells, cells.first_of(*_AGENT)),
        "queue": amd.queue_names(cells.integers("queueid")),
        "name": cells.labels("kernelname", amd.kernel_name),
        "kind": same_label("kernel", len(cells)),
        "submit_ns": _times(cells, "dispatchns"),
        "registers": cells.integers(cells.first_of(*_VECTOR_REGISTERS)),
        "shared_bytes": cells.integers(cells.first_of(*_SHARED)),
    }
    records.add("work", pa.table(columns))


def _add_copies(cells: Cells, records: Records) -> None:
    copies = amd.copy_columns(cells.text("direction"))
    device = amd.copying_agent(copies, _agents(cells, "sourceagentid"), _agents(cells, "destinationagentid"))
    rows = pa.table({**_common(cells), **copies, "device": device})
    records.add("work", rows.filter(device >= 0))


def _add_calls(cells: Cells, records: Records) -> None:
    rows = pa.table({**_common(cells), "name": cells.labels("function")})
    domain = relabelled(cells.text("domain"), lambda text: "marker" if "MARKER" in text.upper() else None)
    is_marker = np.asarray(domain.is_valid())
    records.add("calls", rows.filter(~is_marker))
    records.add("annotations", rows.filter(is_marker).drop_columns("correlation"))


_ADD = {Kind.KERNELS: _add_kernels, Kind.COPIES: _add_copies, Kind.CALLS: _add_calls}
