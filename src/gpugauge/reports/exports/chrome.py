"""Chrome's JSON trace format, with a process for each group of tracks and a thread for each lane.

The file also holds its sources and the rows that are no events, so that gpugauge can open it again.
"""

import binascii
from collections.abc import Iterator
from copy import deepcopy
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpugauge.capture import layout
from gpugauge.capture.parts import read_parts
from gpugauge.columns.arrays import Bools, Ints
from gpugauge.columns.arrow import column
from gpugauge.columns.codes import Numbering, compact
from gpugauge.importing.exports import HOST_ALIAS, OTHER_ROWS, ROW, SOURCES, ExportedSource
from gpugauge.model.source import Source
from gpugauge.model.tables import TABLES, Batch
from gpugauge.query.groups import Member
from gpugauge.query.scan import NEVER, has_times, in_window, time_columns, times
from gpugauge.query.selection import Selection
from gpugauge.reports.exports.events import Events, EventStream, Lane
from gpugauge.reports.exports.pieces import Chunks, Piece, concatenate, of_cells, optional, write_encoded
from gpugauge.reports.text import to_json, to_json_each

# Every event starts with a comma, so one that says nothing has to come first.
_OPENING = b'"displayTimeUnit":"ns","traceEvents":[\n{"ph":"M","pid":0,"name":"gpugauge","args":{}}'
_FEW_NUMBERS = 256
_ROWS_PER_OBJECT = 1 << 12

# No figure depends on these.
_OF_THE_MACHINE = ("locale", "bios_version", "bios_date", "secure_boot", "developer_mode")


def write_chrome(stream: EventStream, events: Iterator[Events], out: BinaryIO) -> None:
    """Write the stream's `events`, and around them what else it takes to open the file again."""
    sources = _exported_sources(stream)
    out.write(b'{"%b":%b,\n%b' % (SOURCES.encode(), to_json(sources), _OPENING))
    write_encoded(_encode, events, out)
    out.write(b'\n],"%b":[' % OTHER_ROWS.encode())
    objects = (
        {"source": number, "table": table, "columns": batch.to_pydict()}
        for number, member in enumerate(stream.members)
        for table, rows in _other_rows(member, stream.window)
        for batch in rows.to_batches(_ROWS_PER_OBJECT)
    )
    out.writelines(b"%b\n%b" % (b"," * (at > 0), to_json(each)) for at, each in enumerate(objects))
    out.write(b"]}\n")


def _encode(events: Events) -> Chunks:
    names = (name for lane in events.places.new_lanes for name in _names(lane, events.shape == "counter"))
    return [*names, concatenate(_records(events))]


def _names(lane: Lane, is_counter: bool) -> Iterator[bytes]:
    facts: dict[str, dict[str, object]] = {}
    if lane.opens_group:
        facts["process_name"] = {"name": lane.track.group}
        facts["process_sort_index"] = {"sort_index": lane.group_id}
    if not is_counter:
        facts["thread_name"] = {"name": lane.track.name + (f" ({lane.number + 1})" if lane.number else "")}
        facts["thread_sort_index"] = {"sort_index": lane.id}
    for name, args in facts.items():
        event = {"ph": "M", "pid": lane.group_id, "tid": lane.id, "name": name, "args": args}
        yield b",\n" + to_json(event)


def _records(events: Events) -> list[Piece]:
    pieces = [b',\n{"ph":"C"' if events.shape == "counter" else b',\n{"ph":"X"']
    places = {"pid": column(events.places.group_id), "tid": column(events.places.lane_id)}
    for key, values in {**places, "cat": events.category, "name": events.name}.items():
        pieces += _member(f',"{key}":', values)
    pieces += [b',"ts":', _microseconds(events.start)]
    if events.shape != "counter":
        pieces += [b',"dur":', _microseconds(events.end - events.start)]
    if events.arrow is not None:
        direction = b'","flow_in":true' if events.arrow_ends else b'","flow_out":true'
        pieces += optional([b',"bind_id":"0x', _hexadecimal(events.arrow), direction])
    row = {
        name: values if pa.types.is_primitive(values.type) else compact(values)
        for name, values in events.row.items()
    }
    return [*pieces, *_object("args", events.details), *_object(ROW, row), b"}"]


def _object(key: str, details: dict[str, pa.Array]) -> list[Piece]:
    pieces: list[Piece] = []
    for name, values in details.items():
        # The first is always there, so that all others can start with a comma.
        pieces += _member(f',"{name}":', values) if pieces else _member(f',"{key}":{{"{name}":', values, True)
    return [*pieces, b"}"] if pieces else []


def _microseconds(time_ns: Ints) -> pa.LargeBinaryArray:
    """Nanoseconds as microseconds with three exact decimals, which a float would not keep."""
    digits = pc.ascii_lpad(pa.array(time_ns).cast(pa.large_string()), 4, "0")
    return pc.binary_replace_slice(digits.cast(pa.large_binary()), -3, -3, b".")


def _hexadecimal(ids: pa.UInt64Array) -> Piece:
    digits = binascii.hexlify(ids.fill_null(0).to_numpy().astype(">u8").tobytes())
    return of_cells(np.frombuffer(digits, np.uint8).reshape(-1, 16), ids.is_valid())


def _member(opening: str, values: pa.Array, keeps_nulls: bool = False) -> list[Piece]:
    """`opening` and each value as JSON. Unless it `keeps_nulls`, a row without a value gets neither.

    Joining costs by the piece, so labels and narrow ranges of numbers are spelled once, with their opening.
    """
    head, distinct = opening.encode(), None
    if pa.types.is_dictionary(values.type):
        distinct, codes = values.dictionary.to_pylist(), values.indices
    elif pa.types.is_signed_integer(values.type) and values.null_count < len(values):
        least, most = pc.min_max(values).as_py().values()
        if most - least < _FEW_NUMBERS:
            distinct, codes = list(range(least, most + 1)), pc.subtract(values, least)
    if distinct is None:
        texts = values.cast(pa.large_string()).cast(pa.large_binary())
        return [head, texts.fill_null(b"null")] if keeps_nulls else optional([head, texts])
    spelled = [head + text for text in to_json_each(distinct)]
    if len(spelled) == 1 and not values.null_count:
        return [spelled[0]]
    texts = pa.array(spelled, pa.large_binary()).take(codes)
    return [texts.fill_null(head + b"null") if keeps_nulls else texts]


def _exported_sources(stream: EventStream) -> list[ExportedSource]:
    """Copies of the sources, narrowed to the export's window, which do not name their machines."""
    members, window, exported = stream.members, stream.window, []
    hosts, domains = Numbering[str](), Numbering[str]()
    several_hosts = len({member.source.host for member in members}) > 1
    for member in members:
        source = deepcopy(member.source)
        alias = source.host and f"{HOST_ALIAS}{hosts.number(source.host) + 1}"
        source.host = alias if alias and several_hosts else None
        if source.clock and source.clock.domain:
            # The id keeps it apart from the clocks of other exports.
            source.clock.domain = f"{members[0].source.id} {domains.number(source.clock.domain)}"
        for name in (*_OF_THE_MACHINE, "tables", "keep_ns"):
            setattr(source, name, None)
        if window.has_window:
            _narrow(source, window.from_ns - member.shift_ns, window.to_ns - member.shift_ns)
        exported.append(ExportedSource(source, member.shift_ns + stream.lift_ns))
    return exported


def _other_rows(member: Member, window: Selection) -> Iterator[Batch]:
    """The rows in the window that no timeline shows, such as stacks, counters and frames without a start."""
    for name, table in TABLES.items():
        # A driver's opaque reports are left out.
        schema = pa.schema(field for field in table.schema if field.name not in ("source", "report"))
        for part in member.parts[name]:
            if table.span is None:
                yield Batch(name, read_parts([part], schema))
                continue
            edges = read_parts([part], pa.schema(dict.fromkeys(table.span, pa.int64())))
            if (wanted := _are_no_events(member, name, edges, window)).any():
                yield Batch(name, read_parts([part], schema).filter(column(wanted)))


def _are_no_events(member: Member, table: str, rows: pa.Table, window: Selection) -> Bools:
    start, end = (times(member, rows[edge]) for edge in time_columns(table))
    wanted = in_window(np.where(start == NEVER, end, start), end, window) | (not window.has_window)
    return wanted & ~has_times({"start": start, "end": end}) if TABLES[table].track else wanted


def _narrow(source: Source, from_ns: int, to_ns: int) -> None:
    # With other rows it is another source. The start of the id keeps the order of sources.
    source.id = f"{source.id[:9]}{layout.new_id()}"
    if source.window_start_ns is not None and source.window_end_ns is not None:
        source.window_start_ns = min(max(source.window_start_ns, from_ns), source.window_end_ns)
        source.window_end_ns = max(min(source.window_end_ns, to_ns), source.window_start_ns)
