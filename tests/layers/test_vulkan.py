"""Unmodified Vulkan programs under the layer, with the validation layer below it.

On the simulated Intel device every dispatch takes the same known time.
"""

import re

import pytest

from tests.layers.programs import vulkan
from tests.mesa import ANV, INTEL_JOB_NS, LAVAPIPE, RADV

INVOCATIONS = "compute_shader_invocations"
on_mesa_and_a_gpu = pytest.mark.parametrize(
    "driver", [pytest.param(LAVAPIPE, id="lavapipe"), pytest.param(None, id="gpu", marks=pytest.mark.gpu)]
)


def jobs(recorded):
    """How many dispatches each range lasted, by its kind and its path or name."""
    rows = recorded.sql("select distinct kind, if(kind = 'range', scope, name), end_ns - start_ns from work")
    assert all(abs(ns / INTEL_JOB_NS - round(ns / INTEL_JOB_NS)) < 1e-3 for *_, ns in rows)
    return {(kind, name, round(ns / INTEL_JOB_NS)) for kind, name, ns in rows}


def test_a_program_without_frames_has_submissions_buffers_and_labels(record):
    recorded = record(ANV, vulkan("nested"))
    assert jobs(recorded) == {
        ("submission", "submission", 6),
        ("commands", "simulate", 6),
        ("range", "step", 4),
        ("range", "step/light", 1),
        ("range", "step/fwd/heavy", 3),
    }
    assert recorded.sql("select distinct queue, frame from work") == [("main", None)]
    assert recorded.sql("select distinct scope_levels from work where name = 'fwd/heavy'") == [
        ('["step", "fwd/heavy"]',)
    ]
    source = recorded.source
    assert (source.program, source.api, source.lost, source.warnings) == ("vulkan", "Vulkan", 0, [])
    assert re.fullmatch(r"1\.\d\.\d+", source.api_version)
    assert (source.devices[0].vendor, source.devices[0].driver) == ("Intel", "Mesa 22.3.6")
    assert source.complete
    assert source.api_calls >= 3 * (6 + 6 + 4)  # dispatches, labels, and the buffer's and queue's own calls
    assert recorded.sql("select count(*) from calls where kind = 'launch'") == [(3,)]


@on_mesa_and_a_gpu
def test_work_lies_between_its_submission_and_the_wait_for_it(record, driver):
    recorded = record(driver, vulkan("nested", 5, 3))
    error_ns = 2 * max(pair.error_ns for pair in recorded.source.clock.calibration)
    work = recorded.sql("select submit_ns, start_ns, end_ns from work where kind = 'submission' order by 1")
    assert len(work) == 5
    assert all(submit_ns - error_ns <= start_ns < end_ns for submit_ns, start_ns, end_ns in work)
    assert all(one[2] <= following[0] + error_ns for one, following in zip(work, work[1:], strict=False))  # noqa: RUF007


@on_mesa_and_a_gpu
def test_a_reused_buffer_has_a_row_for_each_run_even_within_one_submission(record, driver):
    recorded = record(driver, vulkan("reused"))
    assert recorded.counts("commands") == {"again": 81}
    assert recorded.sql("select count(distinct start_ns) from work where name = 'job'") == [(81,)]
    assert recorded.source.lost == 0


def test_secondary_buffers_lie_inside_the_labels_of_their_primary(record):
    found = jobs(record(ANV, vulkan("secondaries")))
    assert found >= {
        ("range", "outer", 3),
        ("commands", "physics", 2),
        ("range", "outer/solve", 2),
        ("commands", "terrain", 0),
        ("range", "world/tiles", 0),
        ("range", "shared", 2),
    }
    assert [name for kind, name, _ in found if kind == "pass"] == ["opaque"]


@on_mesa_and_a_gpu
def test_multiview_dynamic_and_suspended_passes(record, driver):
    recorded = record(driver, vulkan("passes"))
    unnamed = {f"render pass {place} (8×4)": 1 for place in (1, 2, 3)}
    assert recorded.counts("pass") == {"three views": 1, **unnamed}
    assert recorded.counts("range", "scope") == {
        "queue": 1,
        "queue/eye": 15,
        "queue/dynamic eye": 1,
        "queue/across": 1,
    }
    assert recorded.counts("commands") == {"first": 1}  # nothing may stand between the two
    assert recorded.source.lost == 0


@pytest.mark.parametrize("counters", [[], ["compute"]])
def test_nothing_is_written_before_a_resumed_pass_whichever_buffer_is_recorded_first(record, counters):
    """Debian 12's validation layer does not check this. A label that had a timestamp would have a row."""
    recorded = record(ANV, vulkan("resumed_first"), counters)
    labels = {(name, count) for kind, name, count in jobs(recorded) if kind == "range"}
    assert labels == {("before", 1), ("after", 2), ("compute", 3)}
    assert (recorded.counts("commands"), recorded.source.lost) == ({"first": 1, "later": 1}, 0)
    if counters:
        assert recorded.counters(INVOCATIONS).keys() >= {"before", "after", "compute"}
        assert "nothing" not in recorded.counters(INVOCATIONS)


@on_mesa_and_a_gpu
def test_every_queue_family_is_timed(record, driver):
    recorded = record(driver, vulkan("every_queue"))
    families = re.findall(r"^\d+$", recorded.output, re.MULTILINE)
    found = recorded.counts("commands", "queue")
    assert {name.split()[-1]: count for name, count in found.items()} == {f"{n}.0": 40 for n in families}


def test_two_devices_of_one_gpu_are_one_device(record):
    recorded = record(LAVAPIPE, vulkan("two_devices"))
    assert (len(recorded.source.devices), recorded.counts("commands")) == (1, {"simulate": 6})


@on_mesa_and_a_gpu
def test_threads_record_at_once(record, driver):
    recorded = record(driver, vulkan("frames", 40, 4, 2, 3, 1, 0))
    assert recorded.counts("range") == {"object": 40 * 4 * 3}
    assert recorded.counts("pass") == {f"render pass {place} (8×4)": 40 for place in range(1, 9)}
    assert recorded.source.lost == 0


def test_thousands_of_labels_are_timed_in_some_submissions_and_the_summary_says_so(record):
    recorded = record(ANV.but(VK_INSTANCE_LAYERS=""), vulkan("frames", 30, 2, 1, 500, 1, 0))
    (warning,) = recorded.source.warnings
    timed = int(re.match(r"Labels were timed in (\d+) of 30 submissions", warning)[1])
    assert 0 < timed < 30
    assert recorded.counts("range") == {"object": 1000 * timed}
    assert sum(recorded.counts("pass").values()) == 60
    assert {ns for kind, _, ns in jobs(recorded) if kind == "range"} == {1}
    assert warning in recorded.capture.summary().warnings


@pytest.mark.gpu
def test_a_job_of_one_millisecond_reads_within_one_percent(record):
    recorded = record(None, vulkan("spin", 1_000_000))
    medians = dict(recorded.sql("select kind, median(end_ns - start_ns) from work group by all"))
    assert medians == dict.fromkeys(("submission", "commands", "range"), pytest.approx(1e6, rel=0.01))


@on_mesa_and_a_gpu
def test_statistics_add_up_over_labels(record, driver):
    recorded = record(driver, vulkan("nested"), ["overview"])
    assert recorded.counters(INVOCATIONS) == {
        None: [384],
        "step": [256],
        "step/light": [64],
        "step/fwd/heavy": [192],
    }


@on_mesa_and_a_gpu
def test_the_programs_own_queries_stay_right_and_ours_give_way(record, driver):
    recorded = record(driver, vulkan("own_queries"), ["compute"])
    assert re.search(r"^128 [1-9]", recorded.output, re.MULTILINE)
    assert recorded.counters(INVOCATIONS) == {"before": [64]}
    assert recorded.counts("range") == {"before": 1, "counted": 1}


def test_hardware_counters_stop_around_secondary_buffers_and_count_inside(record):
    recorded = record(ANV, vulkan("secondaries"), ["CS Threads Dispatched", "GPU Time Elapsed"])
    threads = recorded.counters("CS Threads Dispatched")
    assert threads["outer"][0] == 1.5 * threads["outer/solve"][0] > 0
    assert not {"shared", None} & threads.keys()  # a buffer for simultaneous use cannot be counted


def test_hardware_counters_in_every_kind_of_pass_are_valid(record):
    assert "three views" in record(ANV, vulkan("passes"), ["overview"]).counters("vertices_submitted")


def test_counters_of_several_passes_take_turns(record):
    wanted = ["GTI Read Throughput", "Sampler Texels", "Slice0 L3 Bank0 Input Available", "no such"]
    recorded = record(ANV, vulkan("nested", 12), wanted)
    counts = dict(
        recorded.sql("select counter, count(*) from frame_counters where scope = 'step' group by all")
    )
    assert len(counts) >= 3
    assert 2 <= min(counts.values()) < 12
    assert any("no counter 'no such'" in warning for warning in recorded.source.warnings)


def test_intels_reports_are_kept(record):
    recorded = record(ANV, vulkan("nested"), ["intel_report"])
    query = "select count(*), max(octet_length(report)) from frame_counters where scope = 'step/light'"
    assert recorded.sql(query) == [(3, 536)]


def test_a_refused_profiling_lock_leaves_times_and_statistics(record):
    recorded = record(ANV.but(SIMULATED_I915_BUSY="1"), vulkan("nested"), ["overview"])
    assert "profiling lock was refused" in recorded.source.warnings[0]
    assert ("range", "step", 4) in jobs(recorded)
    assert recorded.counters("vertices_submitted")


def test_on_amds_driver_the_counters_are_valid_and_dropped_work_is_lost(record):
    # drm-shim's waits return at once, so a program that reuses or frees its commands crashes RADV's thread.
    recorded = record(RADV, vulkan("without_cleanup", 1), ["overview", "memory"], status=7)
    assert (recorded.source.lost, recorded.source.warnings) == (1, [])
    assert "no usable timestamps" in recorded.source.no_work_reason
