import csv

import pytest

import gpugauge as gg
from gpugauge.model.errors import InputError
from gpugauge.model.source import Clock, Source
from tests.analysis.captures import add_source, between, kernel
from tests.reports.captures import HOSTILE, figures, measurements


def exported(root, **options):
    path = gg.open(root).export(root.with_suffix(".csv"), force=True, **options)
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_rows_keep_their_values_and_unknown_is_empty(tmp_path):
    work = [
        kernel(-1, 2, grid=[8, 2, 1], context=2**64 - 1),
        kernel(3, 4, name='a,"b"\nc'),
        kernel(5, 6, name=HOSTILE),
    ]
    first, second, third = exported(add_source(tmp_path / "a.gauge", Source(rank=3), part_rows=1, work=work))
    expected = {"start_ns": "-1000", "duration_ns": "3000", "grid": "8x2x1", "rank": "3", "bytes": ""}
    assert first.items() >= (expected | {"context": str(2**64 - 1)}).items()
    assert (second["name"], second["grid"], third["name"]) == ('a,"b"\nc', "", HOSTILE)


@pytest.mark.parametrize("text", ["=cmd|' /C calc'!A0", "+1", "-1+2", "@SUM(A1)", "\t=1", "\r=1", "  =1"])
def test_no_text_is_a_formula(tmp_path, text):
    [row] = exported(add_source(tmp_path / "a.gauge", work=[kernel(0, 1, name=text, queue=text, scope=text)]))
    assert row["name"] == row["queue"] == row["scope"] == "'" + text


def test_the_window_is_on_the_axis_that_sources_share(tmp_path):
    for origin_ns, name in ((0, "early"), (100_000, "late")):
        source = Source(clock=Clock(domain="host", origin_ns=origin_ns))
        add_source(tmp_path / "a.gauge", source, work=[kernel(0, 10, name=name)])
    assert [row["name"] for row in exported(tmp_path / "a.gauge", from_ns=50_000)] == ["late"]


def test_the_default_table_is_one_that_has_rows(tmp_path):
    [frame] = exported(add_source(tmp_path / "frames.gauge", frames=[between(0, 16, dropped=True)]))
    assert (frame["duration_ns"], frame["dropped"]) == ("16000", "true")
    rows = exported(root := measurements(tmp_path / "m.gauge", figures("=name")))
    assert (rows[0]["name"], rows[0]["counter"], float(rows[0]["value"])) == ("'=name", "time", 300e3)
    assert len(exported(root, table="samples")) == 600
    with pytest.raises(InputError, match="has no times"):
        exported(root, to_ns=5)


def test_opaque_reports_are_hexadecimal(tmp_path):
    root = add_source(tmp_path / "a.gauge", samples=[{"report": b"=\xff"}, {"value": 1.0}])
    assert [row["report"] for row in exported(root, table="samples")] == ["0x3dff", ""]
