"""The usual ways to get a trace's totals in Python. Usage: importer_peers.py FORMAT FILE

Each gives a row for each piece of work: its device, name, scope, start, end and time from its launch. The
totals are each device's busy time, the time of each name and scope, and the mean time from launch to start.
"""

import json
import sqlite3
import sys
from collections import Counter, defaultdict
from pathlib import Path
from xml.etree import ElementTree


def xctrace(path):
    values = {}
    for _, element in ElementTree.iterparse(path):
        if element.tag == "schema":
            columns = [mnemonic.text for mnemonic in element.iter("mnemonic")]
        elif element.tag == "row":
            cells = (values.get(cell.get("ref") or cell.get("id")) for cell in element)
            row = dict(zip(columns, cells, strict=True))
            scope, _, name = row["event-label"].partition(":")
            start, latency = int(row["start"]), row["start-latency"]
            yield row["gpu"], name, scope, start, start + int(row["duration"]), latency and int(latency)
            element.clear()
        elif key := element.get("id"):
            first = element[0] if len(element) else None
            values[key] = (
                element.text or "" if first is None else values.get(first.get("ref") or first.get("id"))
            )


def xplane(path):
    from tests.importers.xplane_files import XSpace

    planes = XSpace.FromString(Path(path).read_bytes()).planes
    launches = {}
    for plane in sorted(planes, key=lambda plane: plane.name != "/host:CPU"):
        names = {entry.key: entry.value.name for entry in plane.event_metadata}
        texts = {entry.key: entry.value.name for entry in plane.stat_metadata}
        keys = {text: key for key, text in texts.items()}
        correlation, operator = keys.get("correlation_id"), keys.get("name")
        for line in plane.lines:
            on_gpu, base = line.name.startswith("Stream #"), line.timestamp_ns
            for event in line.events if on_gpu or plane.name == "/host:CPU" else ():
                launch = scope = None
                for stat in event.stats:
                    if (key := stat.metadata_id) == correlation:
                        launch = stat.uint64_value
                    elif key == operator and on_gpu:
                        scope = stat.str_value or texts[stat.ref_value]
                if on_gpu:
                    start, end = (base + (event.offset_ps + ps) // 1000 for ps in (0, event.duration_ps))
                    yield (
                        plane.name,
                        names[event.metadata_id],
                        scope,
                        start,
                        end,
                        start - launches.get(launch, start),
                    )
                elif launch is not None:
                    launches[launch] = base + event.offset_ps // 1000


def rocpd(path):
    database = sqlite3.connect(path)
    launches = dict(database.execute("SELECT stack_id, start FROM regions"))
    for *row, start, end, launch in database.execute(
        "SELECT agent_log_index, name, region, start, end, stack_id FROM kernels"
    ):
        yield *row, start, end, start - launches.get(launch, start)


def totals(rows):
    intervals, by_name, by_scope, latencies = defaultdict(list), Counter(), Counter(), []
    for device, name, scope, start, end, latency in rows:
        intervals[device].append((start, end))
        by_name[name] += end - start
        by_scope[scope] += end - start
        latencies.append(latency or 0)
    busy = []
    for own in intervals.values():
        total = reached = 0
        for start, end in sorted(own):
            if end > reached:
                total += end - (start if start > reached else reached)
                reached = end
        busy.append(total)
    return {
        "busy_ns": busy,
        "names": len(by_name),
        "scopes": len(by_scope),
        "latency": sum(latencies) / len(latencies),
    }


if __name__ == "__main__":
    print(json.dumps(totals(globals()[sys.argv[1]](sys.argv[2]))))
