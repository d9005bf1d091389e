"""Our parameter structs against the headers and the libraries of every supported CUPTI."""

import ctypes
import ctypes.util
import re
import subprocess
from pathlib import Path

import pytest

from gpugauge.backends.cuda.counters import native

WHEELS = sorted((Path(__file__).resolve().parents[4] / ".cache" / "cupti").glob("*[0-9]"))
WHEELS = [wheel for wheel in WHEELS if wheel.name >= "12.6"]  # earlier ones have no range profiler
HEADERS = [
    f"cupti_{name}.h"
    for name in ("target", "profiler_target", "profiler_host", "range_profiler", "pcsampling", "sass_metrics")
] + ["cupti_pmsampling.h"]
CONSTANTS = {
    "CUPTI_PROFILER_TYPE_RANGE_PROFILER": native.RANGE_PROFILER,
    "CUPTI_PROFILER_TYPE_PM_SAMPLING": native.PM_SAMPLING,
    "CUPTI_PM_SAMPLING_TRIGGER_MODE_GPU_TIME_INTERVAL": native.GPU_TIME_INTERVAL,
    "CUPTI_METRIC_TYPE_COUNTER": native.COUNTER,
    "CUPTI_METRIC_TYPE_RATIO": native.RATIO,
    "CUPTI_METRIC_TYPE_THROUGHPUT": native.THROUGHPUT,
    "CUPTI_AutoRange": native.AUTO_RANGE,
    "CUPTI_UserRange": native.USER_RANGE,
    "CUPTI_UserReplay": native.USER_REPLAY,
    **{f"CUPTI_PC_SAMPLING_CONFIGURATION_ATTR_TYPE_{each.name}": each.value for each in native.Setting},
}
RECORDS = {
    "CUpti_PCSamplingConfigurationInfo": native.ATTRIBUTE,
    "CUpti_PCSamplingPCData": native.PC_DATA,
    "CUpti_PCSamplingData": native.PC_SAMPLES,
    "CUpti_SassMetrics_Data": native.SASS_DATA,
}
each_wheel = pytest.mark.parametrize("wheel", WHEELS, ids=lambda wheel: wheel.name)


def claims(declarations):
    for name, value in CONSTANTS.items():
        yield f"{name} == {value}"
    for theirs, ours in RECORDS.items():
        yield f"sizeof({theirs}) == {ours.itemsize}"
        yield from (f"offsetof({theirs}, {field}) == {offset}" for field, (_, offset) in ours.fields.items())
    for call in native.FIELDS:
        theirs = re.search(rf"CUPTIAPI {call}\((\w+)\s*\*", declarations)[1]
        ours, size = native.struct_of(call)
        is_sampling = "PCSampling" in call  # these name their size otherwise
        yield f"{size} {'==' if 'Sass' in call else '<='} {theirs}{'Size' if is_sampling else '_STRUCT_SIZE'}"
        for field, kind in ours._fields_[is_sampling:]:
            yield f"offsetof({theirs}, {field}) == {getattr(ours, field).offset}"
            yield f"sizeof((({theirs}*)0)->{field}) == {ctypes.sizeof(kind)}"


@each_wheel
def test_structs_match_the_headers(wheel, tmp_path):
    home = next(wheel.rglob(HEADERS[0])).parent
    declarations = "".join((home / header).read_text(errors="replace") for header in HEADERS)
    lines = [f"#include <{header}>" for header in ("stdbool.h", *HEADERS)]
    lines += [f'_Static_assert({claim}, "{claim}");' for claim in claims(declarations)]
    (tmp_path / "check.c").write_text("\n".join(lines))
    (tmp_path / "string").touch()  # older headers include this C++ header and use nothing of it
    includes = [f"-I{folder}" for folder in (tmp_path, *wheel.glob("nvidia/*/include"))]
    done = subprocess.run(
        ["cc", "-fsyntax-only", *includes, tmp_path / "check.c"], capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr


RESOLVE_EVERY_PRESET = """
import ctypes, sys
ctypes.CDLL(sys.argv[1])
from gpugauge.backends.cuda.counters.catalogue import catalogue_of, chips
from gpugauge.backends.cuda.library import cupti
from gpugauge.measuring.counters.request import resolve
from gpugauge.model.counters import PRESETS

assert cupti().path == sys.argv[1], cupti().path
for chip in sys.argv[2:] or chips():
    if not chip.startswith("GV"):
        catalogue = catalogue_of(chip)
        for preset in PRESETS:
            request = resolve(catalogue, preset)
            assert len(request.shown) >= 6, (chip, preset)
            assert all(counter.combine != "none" for counter in request.native.values()), (chip, preset)
            assert 1 <= catalogue.passes(list(request.native)) <= 24, (chip, preset)
        print(chip)
"""


@each_wheel
def test_every_preset_resolves_on_every_chip_from_turing_on(wheel, python):
    # One chip shows that a release loads; all are tried on the last of CUDA 12 and on one of CUDA 13.
    chips = [] if wheel.name in ("12.9.79", "13.0.85") else ["GH100"]
    done = python("-c", RESOLVE_EVERY_PRESET, next(wheel.rglob("libcupti.so.*")), *chips)
    if wheel.name >= "13.2" and not ctypes.util.find_library("cuda"):
        assert "nvidia-cuda-cupti<13.2" in done.err
        return
    assert done.status == 0, done.err
    assert set(done.out.split()) >= set(chips or ["TU102", "GA100", "AD102", "GH100", "GB100", "GB202"])
