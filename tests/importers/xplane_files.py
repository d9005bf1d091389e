"""Writes XSpace messages with the protobuf library, from the field numbers of XLA's xplane.proto."""

from google.protobuf import descriptor_pb2, message_factory

DOUBLE, INT64, UINT64, STRING, BYTES = 1, 3, 4, 9, 12
MESSAGES = {
    "XStat": {
        "metadata_id": (1, INT64),
        "double_value": (2, DOUBLE),
        "uint64_value": (3, UINT64),
        "int64_value": (4, INT64),
        "str_value": (5, STRING),
        "bytes_value": (6, BYTES),
        "ref_value": (7, UINT64),
    },
    "XEvent": {
        "metadata_id": (1, INT64),
        "offset_ps": (2, INT64),
        "duration_ps": (3, INT64),
        "stats": (4, ["XStat"]),
    },
    "XLine": {"id": (1, INT64), "name": (2, STRING), "timestamp_ns": (3, INT64), "events": (4, ["XEvent"])},
    "Metadata": {"id": (1, INT64), "name": (2, STRING), "stats": (5, ["XStat"])},
    "Entry": {"key": (1, INT64), "value": (2, "Metadata")},
    "XPlane": {
        "name": (2, STRING),
        "lines": (3, ["XLine"]),
        "event_metadata": (4, ["Entry"]),
        "stat_metadata": (5, ["Entry"]),
        "stats": (6, ["XStat"]),
    },
    "XSpace": {"planes": (1, ["XPlane"]), "hostnames": (4, [STRING])},
    "OpMetadata": {"op_name": (2, STRING)},
    "Instruction": {"name": (1, STRING), "metadata": (7, "OpMetadata")},
    "Computation": {"instructions": (2, ["Instruction"])},
    "Module": {"computations": (3, ["Computation"])},
    "Hlo": {"module": (1, "Module")},
}


def _classes():
    file = descriptor_pb2.FileDescriptorProto(name="xplane_for_tests.proto", package="xtest")
    for name, fields in MESSAGES.items():
        message = file.message_type.add(name=name)
        for field, (number, kind) in fields.items():
            label, kind = (3, kind[0]) if isinstance(kind, list) else (1, kind)
            typed = {"type": 11, "type_name": f".xtest.{kind}"} if isinstance(kind, str) else {"type": kind}
            message.field.add(name=field, number=number, label=label, **typed)
    return message_factory.GetMessages([file])


_CLASSES = _classes()
XSpace, Hlo = _CLASSES["xtest.XSpace"], _CLASSES["xtest.Hlo"]


class Ref(str):
    """A text that a stat refers to, and does not spell out."""


def space(planes):
    """`planes` maps a name to its lines and its stats. A line is (id, name, events), and an event is
    (name, start in ps, duration in ps, stats)."""
    made = XSpace(hostnames=["node1"])
    for name, (lines, stats) in planes.items():
        _fill(made.planes.add(name=name), lines, stats)
    return made.SerializeToString()


def _fill(plane, lines, plane_stats):
    ids = {"event": {}, "stat": {}}

    def id_of(kind, name):
        if name not in ids[kind]:
            ids[kind][name] = key = 50 * len(ids[kind]) + 1  # so that ids have several lengths
            getattr(plane, f"{kind}_metadata").add(key=key, value={"id": key, "name": name})
        return ids[kind][name]

    def add_stats(owner, stats):
        for name, value in stats.items():
            kinds = {Ref: "ref", str: "str", int: "int64", float: "double", bytes: "bytes"}
            stored = id_of("stat", value) if isinstance(value, Ref) else value
            owner.stats.add(metadata_id=id_of("stat", name), **{f"{kinds[type(value)]}_value": stored})

    for name, value in plane_stats.items():
        if isinstance(value, bytes):  # the HLO of a program
            id_of("event", name)
            add_stats(plane.event_metadata[-1].value, {"Hlo Proto": value})
        else:
            add_stats(plane, {name: value})
    for id, name, events in lines:
        line = plane.lines.add(id=id, name=name, timestamp_ns=1000)
        for event, start, duration, stats in events:
            add_stats(
                line.events.add(metadata_id=id_of("event", event), offset_ps=start, duration_ps=duration),
                stats,
            )
