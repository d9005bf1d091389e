"""Large inputs for the importers. Each repeats the rows of a real file with later times and new ids."""

import csv
import gzip
import json
import re
import shutil
import sqlite3
from contextlib import closing

LATER = 20_000_000_000
NEW_IDS = 1_000_000
ROCPROF_STRIDES = {"Start_Timestamp": LATER, "End_Timestamp": LATER, "Correlation_Id": NEW_IDS}


def _copies(original, megabytes):
    return round(megabytes * 1e6 / original.stat().st_size)


def _repeat_csv(original, path, copies, strides):
    with original.open(encoding="utf-8-sig", newline="") as file:
        header, *rows = csv.reader(file)
    shifted = [(header.index(name), stride) for name, stride in strides.items()]
    with path.open("w", newline="") as file:
        out = csv.writer(file)
        out.writerow(header)
        for _ in range(copies):
            out.writerows(rows)
            for row in rows:
                for column, stride in shifted:
                    row[column] = int(row[column]) + stride


def _repeat_tables(original, path, megabytes, strides_by_table):
    shutil.copyfile(original, path)
    with closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA synchronous = OFF")
        inserts = []
        for table, strides in strides_by_table.items():
            columns = [row[1] for row in database.execute(f"PRAGMA table_info({table})")]
            values = (
                f'"{name}" + ?1 * {strides[name]}' if name in strides else f'"{name}"' for name in columns
            )
            (last,) = database.execute(f"SELECT max(rowid) FROM {table}").fetchone()
            inserts.append(
                f"INSERT INTO {table} SELECT {', '.join(values)} FROM {table} WHERE rowid <= {last}"
            )
        copy = 0
        while path.stat().st_size < megabytes * 1e6:
            copy += 1
            for insert in inserts:
                database.execute(insert, (copy,))
            database.commit()


def presentmon(original, path, megabytes):
    _repeat_csv(
        original, path, _copies(original, megabytes), {"TimeInQPC": 60_000_000, "CPUStartQPC": 60_000_000}
    )


def rocprof_csv(original, path, megabytes):
    calls = original.with_name(original.name.replace("kernel", "hip_api"))
    _repeat_csv(original, path, _copies(original, megabytes * 2 / 3), ROCPROF_STRIDES)
    _repeat_csv(calls, path.with_name(calls.name), _copies(calls, megabytes / 3), ROCPROF_STRIDES)


def rocprof_json(original, path, megabytes):
    text = gzip.decompress(original.read_bytes())
    document = json.loads(text)
    records = document["rocprofiler-sdk-tool"][0]["buffer_records"]
    records["kernel_dispatch"] = [
        {**record, **{key: record[key] + copy * LATER for key in ("start_timestamp", "end_timestamp")}}
        for copy in range(max(1, round(megabytes * 1e6 / len(text))))
        for record in records["kernel_dispatch"]
    ]
    path.write_text(json.dumps(document, separators=(",", ":")))


def nsys(original, path, megabytes):
    tables = ["NVTX_EVENTS", *(f"CUPTI_ACTIVITY_KIND_{kind}" for kind in ("KERNEL", "MEMCPY", "RUNTIME"))]
    strides = {"start": LATER, "end": LATER, "correlationId": NEW_IDS}
    _repeat_tables(original, path, megabytes, dict.fromkeys(tables, strides))


def rocpd(original, path, megabytes):
    """The arguments of calls are not repeated: they would be most of the file, and nobody reads them."""
    with closing(sqlite3.connect(f"file:{original}?immutable=1", uri=True)) as database:
        (suffix,) = database.execute("SELECT value FROM rocpd_metadata WHERE tag = 'uuid'").fetchone()
        # Events are numbered without gaps, as in real files.
        (events,) = database.execute("SELECT max(id) FROM rocpd_event").fetchone()
    strides = {"start": LATER, "end": LATER, **dict.fromkeys(("id", "event_id", "stack_id"), events)}
    tables = [f"rocpd_{name}{suffix}" for name in ("event", "region", "kernel_dispatch")]
    _repeat_tables(original, path, megabytes, dict.fromkeys(tables, strides))


def xctrace(original, path, megabytes):
    text = original.read_text()
    first, last = text.index("<row>"), text.rindex("</row>") + len("</row>")
    pieces = re.split(r'(?:(?<= id=")|(?<= ref=")|(?<=">)(?=\d+</start-time))(\d+)', text[first:last])
    strides = [LATER if before.endswith(">") else 10_000 for before in pieces[:-1:2]]
    numbers = list(map(int, pieces[1::2]))
    with path.open("w") as out:
        out.write(text[:first])
        for copy in range(_copies(original, megabytes)):
            pieces[1::2] = [
                str(number + copy * stride) for number, stride in zip(numbers, strides, strict=True)
            ]
            out.write("".join(pieces))
        out.write(text[last:])


def xplane(original, path, megabytes):
    from tests.importers.xplane_files import XSpace

    space = XSpace.FromString(original.read_bytes())
    lines = [(plane, line) for plane in space.planes for line in plane.lines]
    copies = round(megabytes * 1e6 / sum(line.ByteSize() for _, line in lines))
    for plane, line in lines:
        keys = [entry.key for entry in plane.stat_metadata if entry.value.name == "correlation_id"]
        once = type(line)(events=line.events)
        ids = [stat for event in once.events for stat in event.stats if stat.metadata_id in keys]
        for _ in range(copies - 1):
            for event in once.events:
                event.offset_ps += LATER * 1000
            for stat in ids:
                stat.uint64_value += 1000
            line.MergeFrom(once)
    path.write_bytes(space.SerializeToString())
