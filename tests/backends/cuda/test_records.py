"""The decoder, on buffers that an H100 filled (see record_buffers.py)."""

import json
import re
import subprocess
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpugauge as gg
from gpugauge.backends.cuda import layouts, library
from gpugauge.backends.cuda.records import decode
from gpugauge.backends.cuda.work import launches, work_columns
from tests.backends.cuda import simulated_cupti

RECORDED = json.loads(Path(__file__).with_name("buffers.json").read_text())
WHEELS = Path(__file__).parents[3] / ".cache" / "cupti"


def words(name):
    return np.frombuffer(bytes.fromhex("".join(RECORDED[name])), np.uint64).copy()


def rows(name):
    records = decode(words(name), RECORDED["release"])
    work = records.work[np.argsort(records.work["start"])]
    columns = work_columns(
        work, *launches(work, records.calls), lambda address: RECORDED["texts"][str(address)]
    )
    return pa.table(columns).to_pylist()


def test_kernels_alone():
    found = rows("kernels")
    assert {row["name"] for row in found} == {"at::cuda::(anonymous namespace)::spin_kernel(long)"}
    assert [row["end_ns"] - row["start_ns"] for row in found] == pytest.approx(
        [cycles / 1.98 for cycles in (20_000, 40_000, 60_000)], abs=1500
    )
    assert all(row["submit_ns"] is None and row["grid"] == row["block"] == [1, 1, 1] for row in found)


def test_kernels_graphs_copies_memsets_and_calls_in_one_buffer():
    found = rows("mixed")
    assert [(row["kind"], row["graph"] is not None, row["bytes"], row["direction"]) for row in found] == [
        ("kernel", False, None, None),
        *[("kernel", True, None, None)] * 2,
        ("copy", False, 16384, "DtoD"),
        ("memset", False, 64, None),
        ("copy", False, 4, "DtoH"),
    ]
    eager, first, second, *transfers = (row["submit_ns"] for row in found)
    assert eager < first == second < transfers[0] < transfers[1] < transfers[2]
    assert all(row["submit_ns"] < row["start_ns"] for row in found)


def test_work_that_had_not_ended_is_counted_as_lost():
    records = decode(simulated_cupti.kernels(3, start=[5, 5, 0], end=[9, 0, 0]), simulated_cupti.RELEASE)
    assert (len(records.work), records.lost) == (1, 2)


def test_a_kind_that_we_did_not_ask_for_is_named():
    with pytest.raises(gg.DeviceError, match="kind 38"):
        decode(np.append(words("mixed"), np.array([38, 0], np.uint64)), RECORDED["release"])


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.sampled_from(list(layouts.Kind)), st.integers(1, 22)), max_size=40))
def test_fields_that_look_like_kinds_do_not_mislead(made):
    parts = [
        simulated_cupti.records(
            kind, **({"time": n} if kind == layouts.Kind.MARKER else {"start": n, "end": n})
        )
        for kind, n in made
    ]
    found = decode(np.concatenate([np.empty(0, np.uint64), *parts]), simulated_cupti.RELEASE)
    assert sorted([*found.work["start"], *found.calls["start"], *found.markers["time"]]) == sorted(
        n for _, n in made
    )


def test_an_unknown_release_is_refused_by_name():
    with pytest.raises(gg.UnavailableError, match=r"CUPTI 14\.0 is not"):
        layouts.layouts("14.0")


@pytest.mark.parametrize("release", layouts.SIZES)
def test_layouts_match_nvidias_headers(release, tmp_path):
    if not WHEELS.exists():
        pytest.skip("needs NVIDIA's headers, which scripts/fetch-cupti.sh fetches")
    includes = list(WHEELS.glob(f"{release}.*/nvidia/*/include"))
    (folder,) = (each for each in includes if (each / "cupti_activity.h").exists())
    header = (folder / "cupti_activity.h").read_text(errors="replace")
    facts = [f"CUPTI_ACTIVITY_KIND_{kind.name} == {kind}" for kind in layouts.Kind]
    for struct, dtype in layouts.layouts(release).items():
        native = re.search(rf"^}} (CUpti_Activity{struct}\d*);", header, re.MULTILINE)[1]
        facts.append(f"sizeof({native}) == {dtype.itemsize}")
        for name, (_, offset, field) in layouts.FIELDS[struct].items():
            size = dtype[name].base.itemsize
            facts.append(
                f"offsetof({native}, {field}) == {offset} && sizeof((({native}*)0)->{field}) == {size}"
            )
    source = tmp_path / "check.c"
    source.write_text(
        "#include <stddef.h>\n#include <cupti_activity.h>\n"
        + "".join(f'_Static_assert({f}, "{f}");\n' for f in facts)
    )
    subprocess.run(["cc", "-fsyntax-only", "-w", *(f"-I{each}" for each in includes), source], check=True)
    version = re.search(r"define CUPTI_API_VERSION (\d+)", (folder / "cupti_version.h").read_text())[1]
    assert library.release_of(int(version)) == release


def test_without_a_driver_the_error_says_so(monkeypatch):
    monkeypatch.setattr(library.driver, "_LIBRARY", "libabsent.so.1")
    library.driver.load_driver_library.cache_clear()
    with pytest.raises(gg.UnavailableError, match="driver"):
        gg.CUDA(0)
