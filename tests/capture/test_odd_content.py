"""A well-formed capture that no writer of ours would make gives a sound result or a clear error."""

import json
import math

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import gpugauge as gg
from gpugauge.capture.measurements import params_text, read_measurements
from gpugauge.model.tables import SCHEMAS, plain
from tests.capture.odd_captures import STORED, WITH_STACKS, copy, part_of, set_column, set_fields


@pytest.fixture
def root(tmp_path):
    return copy(tmp_path)


def odd_values(kind):
    if pa.types.is_signed_integer(kind):
        return [None, 0, -1, 77, np.iinfo(str(kind)).min, np.iinfo(str(kind)).max]
    if pa.types.is_list(kind):
        return [None, [], [None]]
    if pa.types.is_floating(kind):
        return [None, 0, -1, math.nan, math.inf]
    return {pa.string(): [None, ""], pa.bool_(): [None, True]}.get(kind, [None])


CHANGES = [
    (table, field.name, value)
    for table, schema in SCHEMAS.items()
    for field in plain(schema)
    for value in odd_values(field.type)
]


@settings(derandomize=True, max_examples=12, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.randoms(use_true_random=True))
def test_no_command_ends_in_a_traceback(cli, tmp_path_factory, random):
    folder = tmp_path_factory.mktemp("odd")
    root = copy(folder, WITH_STACKS)
    for change in random.sample(CHANGES, 6):
        set_column(root, *change)
    exports = [
        ("export", root, "-o", folder / f"out.{suffix}") for suffix in ("pftrace", "json", "csv", "folded")
    ]
    report = ("report", root, "-o", folder / "out.html")
    for command in (("info", root), ("summary", root), ("diff", WITH_STACKS, root), report, *exports):
        done = cli(*command)
        assert done.status == 0 or (done.status == 2 and "error: " in done.err)


@pytest.mark.parametrize(("column", "value"), [("start_ns", None), ("end_ns", None), ("end_ns", 0)])
def test_work_without_usable_times_is_left_out_with_a_warning(root, column, value):
    set_column(root, "work", column, value)
    summary = gg.open(root).summary()
    assert summary.work_count == 2
    assert len(summary.warnings) > 1 and any("3 " in warning for warning in summary.warnings)


@pytest.mark.parametrize(("column", "slices"), [("start_ns", 2), ("submit_ns", 5)])
def test_a_time_before_any_clock_is_not_exported(root, tmp_path, column, slices):
    set_column(root, "work", column, -(2**63))
    events = json.loads(gg.open(root).export(tmp_path / "out.json").read_bytes())["traceEvents"]
    work = [event for event in events if event.get("cat") in ("kernel", "copy", "job")]
    assert len(work) == slices and all(0 <= event["ts"] < 1e6 for event in work)


def test_a_device_that_no_source_lists_has_its_work_and_no_name(root):
    set_column(root, "work", "device", 77)
    assert [device.busy_ns for device in gg.open(root).summary().devices] == [140, 2100]


@pytest.mark.parametrize(
    ("column", "value", "lacking"),
    [
        ("level", "scope", "span"),
        ("value", None, "time"),
        ("value", math.inf, "time"),
        ("value", pa.array([1e300] + [None] * 9), "time"),
        ("calls", math.nan, "calls"),
        ("params", "[1]", "params"),
        ("params", "[" * 5000, "params"),
        *(
            (column, None, column)
            for column in ("name", "counter", "count", "basis", "kernel", "measurement")
        ),
    ],
    ids=lambda value: "huge" if isinstance(value, pa.Array) else str(value)[:12],
)
def test_a_measurement_that_lacks_something_says_what(root, column, value, lacking):
    set_column(root, "measurements", column, value)
    with pytest.raises(gg.InputError, match=f"is damaged: a measurement .* has no usable {lacking}"):
        gg.open(root).summary()


@pytest.mark.parametrize("low", [None, math.nan, 1e9])
def test_an_interval_that_cannot_be_right_is_unknown(root, low):
    set_column(root, "measurements", "low", low)
    time = gg.open(root).summary().measurements[0].time
    assert (time.value, time.low, time.high, time.converged) == (1000, -math.inf, math.inf, False)


def test_a_grid_without_its_sizes_is_unknown(root):
    set_column(root, "measurements", "grid", [None])
    assert read_measurements(gg.open(root).reader)[0].figures.dispatches[0].grid is None


def test_numpy_parameters_are_spelt_as_plain_ones():
    numbers = {"n": np.int64(1024), "p": np.float32(0.5), "on": np.True_}
    assert params_text(numbers) == params_text({"n": 1024, "p": 0.5, "on": True})


@pytest.mark.parametrize("fields", [{"rank": 2**70}, {"resolution": [1, 2**63]}, {"window_end_ns": 2**62}])
def test_a_source_with_an_impossible_number_is_refused(root, fields):
    set_fields(root, **fields)
    with pytest.raises(gg.InputError, match="beyond any real time, size or id"):
        gg.open(root)


def test_sources_that_cannot_share_their_clock_are_refused(root):
    set_fields(root, "0000000000000002", clock={"domain": "example", "origin_ns": -(2**63)})
    with pytest.raises(gg.InputError, match="decades apart"):
        gg.open(root)


@pytest.mark.parametrize(
    ("column", "values", "message"),
    [
        ("name", pa.array([[1]] * 3), "column name holds list"),
        ("start_ns", pa.array(["5"] * 3), "column start_ns holds string"),
        ("end_ns", pa.array([5] * 3, pa.timestamp("ns")), "column end_ns holds timestamp"),
        ("name", pa.array([b"\xff"] * 3).view(pa.string()), "UTF8"),
    ],
)
def test_a_column_of_another_kind_is_refused(root, column, values, message):
    set_column(root, "work", column, values)
    with pytest.raises(gg.InputError, match=f"is damaged.*{message}"):
        gg.open(root).table("work")


def test_a_column_that_stands_twice_is_refused(root):
    rows = pq.read_table(part_of(root, "work"))
    pq.write_table(rows.append_column("name", rows["name"]), part_of(root, "work"))
    with pytest.raises(gg.InputError, match="two columns have one name"):
        gg.open(root).summary()


def test_a_part_as_other_tools_save_it_reads_the_same(root):
    rows = pq.read_table(part_of(root, "work"))
    for name, kind in {"name": pa.large_string(), "bytes": pa.float64(), "device": pa.int64()}.items():
        set_column(root, "work", name, rows[name].cast(kind).combine_chunks())
    assert gg.open(root).table("work") == gg.open(STORED).table("work")
    assert gg.open(root).sql("from work") == gg.open(STORED).sql("from work")
