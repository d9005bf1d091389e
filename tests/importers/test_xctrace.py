from xml.dom import minidom
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings

import gpugauge as gg
from gpugauge.importers.xctrace import tags
from gpugauge.model.errors import InputError
from tests.importers.profiler_files import contents, damaged, gives_rows_or_an_input_error, opened, rows
from tests.importers.xctrace_files import COUNTERS, ENCODERS, INTERVALS, export, label, process, thread

GAME, SERVER = process("Game (beta) & more", 70), process("WindowServer", 5)
WORK = [
    [1000, 100, "Vertex", 1, 40, label("frame/main:shadows", GAME), GAME, "M1", 11, 12],
    [1050, 200, "Fragment", 1, 90, label("frame/main:shadows", GAME), GAME, "M1", 11, 12],
    [2000, 100, "Compute", 2, None, label("a:b:c <d> id='3'", GAME), GAME, "M1", 13, 14],
    [3000, 50, "Fragment", 7, 10, label("Read Surface: 6 -> Write Surface: 8", SERVER), SERVER, "M1", 0, 0],
    [4000, 10, "Vertex", 0, None, label("", None), None, "M1", 0, 0],
]
ENCODED = [[1900, 20, thread(77, GAME), GAME, "a:b", "c", "Encoding", 14]]
READINGS = [[1000, 500, 3, "ALU Limiter", None, 41.5, 41.5, 1, "M1", 0, 1]]
CLEAN = export((INTERVALS, WORK))


def test_intervals_are_work_with_their_labels_channels_and_processes(tmp_path):
    capture = opened(tmp_path, CLEAN)
    assert rows(capture, "work", "name scope queue pid submit_ns start_ns end_ns submission_id frame") == [
        ("shadows", "frame/main", "Vertex", 70, 960, 1000, 1100, 11, 1),
        ("shadows", "frame/main", "Fragment", 70, 960, 1050, 1250, 11, 1),
        ("b:c <d> id='3'", "a", "Compute", 70, None, 2000, 2100, 13, 2),
        ("Read Surface: 6 -> Write Surface: 8", None, "Fragment", 5, 2990, 3000, 3050, None, 0),
        ("Vertex", None, "Vertex", None, None, 4000, 4010, None, None),
    ]
    assert rows(capture, "frames", "pid start_ns end_ns gpu_busy_ns") == [
        (70, 960, 2000, 250),
        (70, 2000, None, 100),
        (5, 2990, None, 50),
    ]
    (source,) = capture.sources
    assert [each.name for each in source.processes] == ["WindowServer", "Game (beta) & more"]
    assert (source.devices[0].name, source.devices[0].vendor) == ("M1", "Apple")


def test_frames_that_skip_numbers_last_until_the_next_and_a_compositor_does_not_stutter(tmp_path):
    starts = [20_000_000 * n + 50_000_000 * (n > 6) for n in range(11)]
    work = [
        [at, 100, "Vertex", 2 * n + 1, 0, label("", SERVER), SERVER, "M1", 0, 0]
        for n, at in enumerate(starts)
    ]
    (frames,) = opened(tmp_path, export((INTERVALS, work))).summary().frames
    assert (frames.count, frames.time.median_ns, frames.fps, frames.stutter_count) == (11, 20_000_000, 40, 0)


def test_a_folder_or_one_file_of_tables_is_one_recording(tmp_path):
    tables = [(("other-table", "start"), [[1]]), (ENCODERS, ENCODED), (COUNTERS, READINGS), (INTERVALS, WORK)]
    together = opened(tmp_path, export(*tables))
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder/toc.xml").write_text('<?xml version="1.0"?><trace-toc><run number="1"/></trace-toc>')
    for number, table in enumerate(tables):
        (tmp_path / f"folder/{number}.xml").write_text(export(table))
    apart = gg.open(tmp_path / "folder")
    assert len(apart.sources) == 1 and contents(apart) == contents(together)
    assert rows(apart, "work", "name scope thread submit_ns")[2] == ("c", "a:b", 77, 1920)
    for capture in (apart, together, opened(tmp_path, export((COUNTERS, READINGS)), "alone")):
        readings = capture.table("telemetry", ["time_ns", "name", "value"]).to_pylist()
        assert readings == [{"time_ns": 1000, "name": "ALU Limiter", "value": 41.5}]


def test_recordings_in_one_folder_keep_to_their_own_tables(tmp_path):
    for run, shift in (("a", 0), ("b", 7)):
        work = [[start + shift, *rest] for start, *rest in WORK]
        (tmp_path / f"{run}_{INTERVALS[0]}.xml").write_text(export((INTERVALS, work)))
    (tmp_path / f"b_{ENCODERS[0]}.xml").write_text(export((ENCODERS, ENCODED)))
    assert [source.api_calls for source in gg.open(tmp_path).sources] == [None, 1]


FORMS = {
    "indented": minidom.parseString(CLEAN).toprettyxml(newl="\r\n"),
    "canonical": ElementTree.canonicalize(CLEAN),
    "UTF-16": CLEAN.encode("utf-16"),
    "bare >": CLEAN.replace("&gt;", ">"),
    "comments": CLEAN.replace("<trace-q", "<!-- <row> --><trace-q").replace("<row>", "<row><!-- a -->"),
    "CDATA": CLEAN.replace(">Compute<", "><![CDATA[Compute]]><"),
}


@pytest.mark.parametrize("block_bytes", [1 << 20, 50])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_rows(tmp_path, monkeypatch, form, block_bytes):
    clean = contents(opened(tmp_path, CLEAN, "clean"))
    monkeypatch.setattr(tags, "BLOCK_BYTES", block_bytes)
    capture = opened(tmp_path, FORMS[form])
    assert contents(capture) == clean and capture.sources[0].warnings == []


def test_a_file_cut_short_gives_the_rows_that_are_whole(tmp_path):
    capture = opened(tmp_path, CLEAN[: CLEAN.index("Read Surface")])
    assert len(capture.table("work")) == 3 and "cut short" in capture.sources[0].warnings[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            CLEAN.replace("<trace-q", '<!DOCTYPE a [<!ENTITY b SYSTEM "secret.txt">]><trace-q'),
            "declares a document",
        ),
        (CLEAN.replace("<row>", "<row>" + "<a>" * 300, 1), "200 levels"),
        (CLEAN.replace('ref="3"', 'ref="999"'), "refers to one that is not there"),
        (CLEAN.replace('id="2"', 'id="1"'), "one id"),
        (CLEAN.replace("<sentinel/>", "", 1), "does not have the 10 cells"),
        (CLEAN.replace(">1050<", ">soon<"), "start of metal-gpu-intervals should hold numbers"),
        (export((ENCODERS, ENCODED)), "holds the table metal-application-encoders-list.*--xpath"),
        (export((INTERVALS, WORK), (INTERVALS, WORK)).replace("run[1]", "run[2]", 1), "several runs"),
    ],
    ids=["entities", "depth", "ref", "id", "cells", "number", "table", "runs"],
)
def test_what_cannot_be_read_is_refused_with_its_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        opened(tmp_path, text)


@pytest.mark.parametrize(
    ("name", "count", "busy_ns"), [("xctrace_desktop", 60, 3_139_375), ("xctrace_compute", 577, 12_309_004)]
)
def test_busy_time_is_apples_own_total(shared, name, count, busy_ns):
    (device,) = gg.open(shared / "field/real" / name).summary().devices
    assert (device.work_count, device.busy_ns) == (count, busy_ns)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(damaged(export((INTERVALS, WORK), (ENCODERS, ENCODED), (COUNTERS, READINGS)).encode()))
def test_damaged_bytes_give_rows_or_an_input_error(data):
    gives_rows_or_an_input_error("xctrace", data)
