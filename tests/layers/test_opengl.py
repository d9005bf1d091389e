"""Unmodified OpenGL and OpenGL ES programs under the layer. Each ends with status 9 after a GL error."""

import pytest

from tests.layers.programs import opengl
from tests.mesa import INTEL_JOB_NS, IRIS, LLVMPIPE, RADEONSI

on_mesa_and_a_gpu = pytest.mark.parametrize(
    "driver", [pytest.param(LLVMPIPE, id="llvmpipe"), pytest.param(None, id="gpu", marks=pytest.mark.gpu)]
)


def draws(recorded):
    """How many draws each range lasted on the simulated Intel device, by its path."""
    rows = recorded.sql("select distinct scope, end_ns - start_ns from work")
    return {(scope, round(ns / INTEL_JOB_NS)) for scope, ns in rows}


@pytest.mark.parametrize(("es", "api", "version"), [(False, "OpenGL", "4.6"), (True, "OpenGL ES", "3.2")])
def test_a_headless_program_has_submissions_and_groups(record, es, api, version):
    recorded = record(IRIS, opengl("nested", es=es))
    assert draws(recorded) == {(None, 6), ("step", 4), ("step/light", 1), ("step/heavy", 3)}
    assert recorded.counts("submission") == {"submission": 3}
    source = recorded.source
    assert (source.api, source.api_version, source.resolution, source.color_depth) == (
        api,
        version,
        (16, 8),
        32,
    )
    assert (source.devices[0].vendor, source.lost, source.warnings) == ("Intel", 0, [])
    assert source.api_calls >= 3 * (6 + 6 + 1)


@on_mesa_and_a_gpu
def test_frames_end_at_swaps_and_hold_their_work(record, driver):
    recorded = record(driver, opengl("swaps", 12))
    assert recorded.sql("select distinct stream, sync_interval from frames") == [("window 0", 0)]
    assert recorded.source.frames == 11  # the first swap only begins one
    inside = """
        select count(*) from work join frames on work.frame = frames.id
        where submit_ns between frames.start_ns and frames.end_ns
    """
    assert recorded.sql(inside) == [(33,)]
    assert recorded.sql("select bool_and(cpu_run_ns > 0) from frames") == [(True,)]
    assert recorded.sql("select bool_and(cpu_busy_ns + cpu_wait_ns = end_ns - start_ns) from frames") == [
        (True,)
    ]


def test_later_frames_are_read_back_together_and_none_is_lost(record):
    recorded = record(IRIS, opengl("swaps", 205))
    assert recorded.sql("select count(*), count(distinct frame) from work") == [(3 * 205, 204)]
    assert (draws(recorded), recorded.source.lost) == ({(None, 4), ("light", 1), ("heavy", 3)}, 0)


def test_a_group_across_flushes_leaves_out_the_pauses_between_them(record):
    recorded = record(IRIS, opengl("across_flushes"))
    assert (draws(recorded), recorded.counts("range")) == ({(None, 1), ("all", 1)}, {"all": 3})


@on_mesa_and_a_gpu
def test_each_thread_has_its_own_context(record, driver):
    recorded = record(driver, opengl("threads"))
    assert recorded.counts("range", "queue") == {f"context {n}": 9 for n in range(3)}
    assert recorded.sql("select count(distinct thread), count(distinct device) from work") == [(3, 1)]


def test_a_display_list_gets_none_of_our_commands(record):
    recorded = record(IRIS, opengl("display_list"))
    assert (draws(recorded), recorded.counts("submission")) == ({(None, 1)}, {"submission": 3})


def test_intels_dispatches_are_timed_but_leave_its_hardware_counters_unknown(record):
    recorded = record(IRIS, opengl("compute"), ["GPU Busy", "vertices_submitted"])
    assert draws(recorded) == {(None, 1), ("spin", 1)}
    assert recorded.counters("vertices_submitted").keys() == {None, "spin"}
    assert recorded.counters("GPU Busy") == {}


@pytest.mark.gpu
def test_a_job_of_one_millisecond_reads_within_one_percent(record):
    recorded = record(None, opengl("compute", 1000))
    [(shortest_ns,)] = recorded.sql("select min(end_ns - start_ns) from work where name = 'spin'")
    assert shortest_ns == pytest.approx(1e3 * float(recorded.output.split()[0]), rel=0.01)


@on_mesa_and_a_gpu
def test_statistics_give_way_to_the_programs_own_and_leave_its_error(record, driver):
    recorded = record(driver, opengl("own_queries"), ["overview"])
    assert "15 0x500" in recorded.output
    assert recorded.counters("vertices_submitted") == {
        None: [18],
        "step": [12],
        "step/light": [3],
        "step/heavy": [9],
    }
    assert "The program runs such queries itself" in recorded.source.warnings[0]


def test_metric_sets_take_turns_over_frames(record):
    recorded = record(
        IRIS, opengl("swaps", 13), ["Sampler Texels", "Slice0 L3 Bank0 Input Available", "vertices_submitted"]
    )
    query = "select counter, count(frame) from frame_counters where scope = 'heavy' group by all"
    assert dict(recorded.sql(query)) == {
        "Sampler Texels": 6,
        "Slice0 L3 Bank0 Input Available": 6,
        "vertices_submitted": 12,
    }
    texels = recorded.counters("Sampler Texels")
    assert texels["heavy"] == [3 * texels["light"][0]] != [0]
    assert recorded.source.warnings == []


def test_amds_monitors_are_read(record):
    recorded = record(RADEONSI, opengl("nested"), ["GPIN_001", "overview"])
    assert recorded.counters("GPIN_001").keys() == {None, "step", "step/light", "step/heavy"}
    assert recorded.counters("GPIN_001")[None][0] > 0  # a constant of the chip


def test_without_timer_queries_there_are_still_frames(record):
    driver = LLVMPIPE.but(MESA_EXTENSION_OVERRIDE="-GL_EXT_disjoint_timer_query")
    source = record(driver, opengl("swaps", 5, es=True)).source
    assert source.frames == 4
    assert "lacks GL_EXT_disjoint_timer_query" in source.warnings[0]
