"""What each fuzzer starts from: the files that the tests write, and cuts of real traces if they are here."""

import gzip
import json
import tempfile
import zipfile
from pathlib import Path

import gpugauge as gg
from tests.importers import (
    test_ftrace_dat,
    test_ftrace_text,
    test_gpa,
    test_kineto,
    test_kineto_stacks,
    test_nsys,
    test_presentmon,
    test_rocpd,
    test_rocprof,
    test_torch_snapshot,
    test_xctrace,
    test_xplane,
    xctrace_files,
)
from tests.importers.etl.writer import busy_game
from tests.importers.plumbing.test_files import zipped
from tests.importers.profiler_files import kineto as kineto_text
from tests.importers.profiler_files import opened, sqlite

CAPTURE = Path(__file__).parents[1] / "capture" / "versions" / "1.gauge"
CAPTURE_FILES = sorted(path.relative_to(CAPTURE) for path in CAPTURE.rglob("*.*"))
# An input holds several files of one folder, with this between them.
NEXT_FILE = b"\n=next file=\n"
RUN_FILES = list(test_rocprof.RUN)
_OVERFLOWING = "UPDATE StringIds SET value = printf('%1500s', value) WHERE id = 1"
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
    merged = test_kineto.CLEAN.replace('"pid": 10', '"pid": "[TP01] 10"').replace('"gemm"', '"ge"mm"')
    seeds = [test_kineto.CLEAN, merged, kineto_text(test_kineto_stacks.EVENTS)]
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
    return _as_bytes(
        [
            test_presentmon.VERSION_1,
            *test_presentmon.FORMS.values(),
            *_lines("presentmon/*", 8),
            *_lines("../field/small/*.csv", 8),
        ]
    )


def nsys():
    return [test_nsys.export(), sqlite(test_nsys.NVPROF), test_nsys.export(_OVERFLOWING)]


def rocpd():
    return [sqlite(test_rocpd.VERSION_3), sqlite(test_rocpd.VERSION_4)]


def torch_snapshot():
    return [test_torch_snapshot.CLEAN]


def xplane():
    short = {
        **test_xplane.PLANES,
        "/host:CPU": ([(1, "python3", test_xplane.HOST[3:] + test_xplane.HOST[:2])], {}),
    }
    return [test_xplane.space(short)]


def xctrace():
    tables = [
        (xctrace_files.INTERVALS, test_xctrace.WORK),
        (xctrace_files.ENCODERS, test_xctrace.ENCODED),
        (xctrace_files.COUNTERS, test_xctrace.READINGS),
    ]
    return _as_bytes([xctrace_files.export(*tables), *test_xctrace.FORMS.values()])


def archive():
    trace = test_kineto.CLEAN.encode()
    packed = gzip.compress(trace)
    capture = {f"a.gauge/{name.as_posix()}": (CAPTURE / name).read_bytes() for name in CAPTURE_FILES}
    zips = [
        zipped({"a/0.json": trace, "a/1.json.gz": packed}),
        zipped(test_rocprof.RUN, zipfile.ZIP_STORED),
    ]
    return [packed, gzip.compress(packed), packed + gzip.compress(b" "), *zips, zipped(capture)]


def export():
    with tempfile.TemporaryDirectory() as folder:
        trace = opened(Path(folder), kineto_text(test_kineto_stacks.EVENTS))
        captures = enumerate([trace, gg.open(CAPTURE)])
        return [capture.export(Path(folder, f"{number}.json")).read_bytes() for number, capture in captures]


def capture():
    """The first byte says which of the capture's files the rest replaces."""
    return [bytes([number]) + (CAPTURE / name).read_bytes() for number, name in enumerate(CAPTURE_FILES)]
