"""versions/ keeps small captures as they were written: one of each format version, and more for new tables.

Never write one again.
"""

import json
from pathlib import Path

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gpugauge as gg
from gpugauge.capture.layout import FORMAT_VERSION
from gpugauge.capture.measurements import read_measurements
from gpugauge.model.tables import TABLES
from tests.capture.odd_captures import WITH_STACKS

ROWS = {"work": 5, "scopes": 3, "calls": 3, "frames": 2, "telemetry": 5, "samples": 6, "counters": 1}
ROWS |= {"measurements": 10}


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def capture(request):
    opened = gg.open(Path(__file__).with_name("versions") / f"{request.param}.gauge")
    assert opened.reader.header.version == request.param
    return opened


def test_every_stored_column_still_comes_back(capture):
    for table, count in ROWS.items():
        stored = pa.concat_tables(map(pq.read_table, capture.reader.parts(table)))
        columns = ", ".join(f'"{name}"' for name in stored.column_names)
        assert len(stored) == count and all(column.null_count < count for column in stored.columns)
        assert capture.table(table, stored.column_names).to_pylist() == stored.to_pylist()
        assert capture.sql(f"select {columns} from {table}").to_pylist() == stored.to_pylist()


def test_every_table_comes_back_from_the_capture_that_has_them_all():
    capture = gg.open(WITH_STACKS)
    assert {folder.name for folder in WITH_STACKS.iterdir()} == {*TABLES, "header.json", "sources"}
    assert all(source.complete for source in capture.sources)
    for table in TABLES:
        stored = pa.concat_tables(map(pq.read_table, (WITH_STACKS / table).iterdir()))
        columns = ", ".join(f'"{name}"' for name in stored.column_names)
        for read in (
            capture.table(table, stored.column_names),
            capture.sql(f"select {columns} from {table}"),
        ):
            assert sorted(map(repr, read.to_pylist())) == sorted(map(repr, stored.to_pylist()))


def test_stacks_levels_and_causes_still_mean_the_same():
    capture = gg.open(WITH_STACKS)
    summary = capture.summary()
    assert {line.line: line.gpu_ns for line in summary.lines if line.gpu_ns} == {12: 8_000_000, 14: 4_000_000}
    assert [scope.path for scope in summary.scopes] == ["sky/clouds", "train", "train/fwd/bwd"]
    assert any("2 rows of work" in warning for warning in summary.warnings)
    (kernel,) = read_measurements(capture.reader)[0].figures.dispatches
    assert [(cause.kind, str(cause.location)) for cause in kernel.causes] == [("uncoalesced", "kernels.cu:7")]
    assert [(line.line, line.share) for line in kernel.lines] == [(7, 0.75)]


@pytest.mark.parametrize("root", sorted(WITH_STACKS.parent.iterdir()), ids=lambda root: root.name)
def test_every_stored_field_of_a_source_still_comes_back(root):
    capture = gg.open(root)

    def holds(read, stored):
        if isinstance(stored, dict):
            return all(holds(read[key], value) for key, value in stored.items())
        if isinstance(stored, list):
            return all(holds(*pair) for pair in zip(read, stored, strict=True))
        return read == stored

    assert len(capture.sources) == 3
    for source in capture.sources:
        stored = json.loads((capture.reader.root / "sources" / f"{source.id}.json").read_bytes())
        del source.warnings[len(stored["warnings"]) :]  # the reader says what was dropped
        assert holds(msgspec.to_builtins(source), stored)


def test_its_figures_still_mean_the_same(capture):
    summary = capture.summary()
    assert [(p.name, p.busy_ns) for p in summary.processes] == [("train.py", 2100), ("game", 140)]
    assert [(s.path, s.busy_ns) for s in summary.scopes] == [("step", 2100), ("step/forward", 1000)]
    (figures,) = [stored.figures for stored in read_measurements(capture.reader)]
    assert (figures.name, figures.params, figures.time.value) == ("matmul", {"n": 64}, 1000)
    assert (figures.dispatches[0].grid, figures.scopes["forward"].span.value) == ((8, 2, 1), 1100)
    assert (figures.counters["blocks"].value, figures.counters["l2_hits"].reason) == (
        16,
        "this chip lacks it",
    )
