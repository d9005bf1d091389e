"""What each fuzzer starts from: the files that the tests write, and cuts of real traces if they are here."""

import gzip
import json
import zipfile
from pathlib import Path

from tests.importers.test_files import zipped

from tests.importers import (
    test_ftrace_dat,
    test_ftrace_text,
    test_gpa,
    test_kineto,
    test_nsys,
    test_presentmon,
    test_rocprof,
)
from tests.importers.etl.writer import busy_game

CAPTURE = Path(__file__).parents[1] / "capture" / "versions" / "1.gauge"
CAPTURE_FILES = sorted(path.relative_to(CAPTURE) for path in CAPTURE.rglob("*.*"))
# An input holds several files of one folder, with this between them.
NEXT_FILE = b"\n=next file=\n"
RUN_FILES = list(test_rocprof.RUN)
_REAL = Path(__file__).parents[3] / "shared" / "traces"


def _real(pattern):
    paths = sorted(_REAL.glob(pattern))
    return [gzip.decompress(p.read_bytes()) if p.suffix == ".gz" else p.read_bytes() for p in paths]


def _lines(pattern, count):
    return [b"".join(data.splitlines(keepends=True)[:count]) for data in _real(pattern)]


def _as_bytes(texts):
    return [text.encode() if isinstance(text, str) else text for text in texts]


def etl():
    forms = [{}, {"compression": 3}, {"wide": False}, {"circular": True}, {"clock": 2}, {"clock": 3}]
    made = [busy_game(frames=3, buffer_bytes=2048, cpus=2, **form).bytes() for form in forms]
    return made + _real("etl/perfview_S*.etl") + _real("etl/perfview_small*.etl")


def ftrace_dat():
    return list(test_ftrace_dat.SAMPLES)


def ftrace_text():
    return [test_ftrace_text.CLEAN, *_lines("ftrace/*.txt.gz", 60)]


def gpa():
    return [test_gpa.header(record_type) for record_type in test_gpa.SIZE_OF_TYPE]


def kineto():
    seeds = [test_kineto.CLEAN]
    for trace in map(json.loads, _real("kineto/[ag]*.gz") + _real("kineto/*sync*.gz")):
        one_of_each = {(event.get("cat"), event.get("ph")): event for event in trace["traceEvents"]}
        seeds.append(json.dumps(trace | {"traceEvents": list(one_of_each.values())}))
    return _as_bytes(seeds)


def rocprof_json():
    return _as_bytes([test_rocprof.DOCUMENT])


def rocprof_csv():
    run = NEXT_FILE.join(_as_bytes(test_rocprof.RUN.values()))
    real = NEXT_FILE.join(_lines("rocprof/*kernel_trace.csv", 5) + _lines("rocprof/*api_trace.csv", 9))
    return _as_bytes([run, real, test_rocprof.VERSION_1, *test_rocprof.FORMS.values()])


def presentmon():
    return _as_bytes([test_presentmon.VERSION_1, *test_presentmon.FORMS.values(), *_lines("presentmon/*", 8)])


def nsys():
    return [test_nsys.export()]


def archive():
    trace = test_kineto.CLEAN.encode()
    packed = gzip.compress(trace)
    capture = {f"a.gauge/{name.as_posix()}": (CAPTURE / name).read_bytes() for name in CAPTURE_FILES}
    zips = [
        zipped({"a/0.json": trace, "a/1.json.gz": packed}),
        zipped(test_rocprof.RUN, zipfile.ZIP_STORED),
    ]
    return [packed, gzip.compress(packed), packed + gzip.compress(b" "), *zips, zipped(capture)]


def capture():
    """The first byte says which of the capture's files the rest replaces."""
    return [bytes([number]) + (CAPTURE / name).read_bytes() for number, name in enumerate(CAPTURE_FILES)]
