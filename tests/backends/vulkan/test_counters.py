"""The catalogue and the collector, on the real drivers."""

import os
import struct
from collections import Counter
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest

import gpugauge as gg
from gpugauge.backends.vulkan import KhrPerformanceQuery, VulkanError, collector, khr
from tests.backends.vulkan.rig import JOB_NS, Program, count_round, device_with_job
from tests.mesa import ANV, LAVAPIPE, RADV, under

INVOCATIONS, ELAPSED = "compute_shader_invocations", "GPU Time Elapsed"


def one_then_two(collecting, job):
    return lambda commands: (job(commands), collecting.mark(), job(commands), job(commands))


@pytest.mark.parametrize(
    ("driver", "count", "passes"),
    [(ANV, 181, 25), (ANV.but(SIMULATED_I915_PCI_ID="0x1912"), 197, 22), (RADV, 17, 2)],
    ids=["Tiger Lake", "Skylake", "Navi 21"],
)
@under("driver")
def test_catalogues(driver, count, passes):
    with gg.Vulkan.create() as on:
        names, catalogue = list(KhrPerformanceQuery.counters_of(on)), on.catalogue()
        assert (len(names), catalogue.passes(names)) == (count, passes)
        assert catalogue.passes([*names, INVOCATIONS]) == passes
        assert catalogue.cycles() in names
        assert set(catalogue.presets()) == {"overview", "memory", "compute", "occupancy"}


@pytest.mark.parametrize(
    ("driver", "expected"),
    [
        (ANV, {ELAPSED: ("ns", "uint64", "sum"), "GPU Busy": ("%", "float32", "ratio")}),
        (
            ANV,
            {
                "EU AVG IPC Rate": (None, "float32", "ratio"),
                "AVG GPU Core Frequency": ("Hz", "uint64", "ratio"),
            },
        ),
        (
            RADV,
            {"VRAM read size": ("bytes", "float64", "sum"), "L2 cache hit ratio": (None, "float64", "ratio")},
        ),
    ],
)
@under("driver")
def test_units_types_and_what_adds_up(driver, expected):
    with gg.Vulkan.create() as on:
        found = [on.catalogue().find(name) for name in expected]
    assert {each.name: (each.unit, each.value_type, each.combine) for each in found} == expected


@under(LAVAPIPE)
def test_statistics_for_each_range_and_round():
    with device_with_job() as (on, job), on.collector([INVOCATIONS, "vertices_submitted"]) as collecting:
        assert set(on.catalogue().presets()) == {"overview", "compute"}
        for _ in range(2):
            readings = count_round(collecting, one_then_two(collecting, job))
            assert readings.marks.tolist() == [0, 1]
            assert readings.values[INVOCATIONS].tolist() == [640, 1280]
            assert readings.values["vertices_submitted"].tolist() == [0, 0]


@under(LAVAPIPE)
def test_setup_is_not_counted():
    with device_with_job() as (on, job), on.collector([INVOCATIONS]) as collecting:
        (commands,) = collecting.begin(0)
        job(commands)
        collecting.start()
        job(commands)
        collecting.stop()
        assert collecting.read().values[INVOCATIONS].tolist() == [640]


@under(ANV)
def test_every_counter_of_all_three_kinds_at_once():
    with device_with_job() as (on, job):
        names = [counter.name for counter in on.catalogue().counters()]
        with on.collector(names) as collecting:
            assert collecting.passes == 26
            for _ in range(2):
                values = count_round(collecting, one_then_two(collecting, job)).values
                assert set(values) == set(names)
                assert values[ELAPSED].tolist() == [JOB_NS, 2 * JOB_NS]
                assert values[INVOCATIONS].tolist() == [640, 1280]
                assert values["GPU Busy"].tolist() == pytest.approx([0.2, 0.2])
                assert [len(report) for report in values["intel_report"]] == [536, 536]
                assert [struct.unpack_from("Q", each)[0] for each in values["intel_report"]] == [
                    JOB_NS,
                    2 * JOB_NS,
                ]


@under(RADV)
def test_a_ratio_of_nothing_is_missing_with_a_reason():
    with device_with_job() as (on, job), on.collector(list(khr.list_counters(on))) as collecting:
        readings = count_round(collecting, job)
    assert readings.values["Waves"].tolist() == [0]
    assert len(readings.missing) == 5
    assert "NaN" in readings.missing["VALU Busy"]


@under(RADV)
def test_a_result_that_never_arrives():
    with (
        device_with_job(deadline=0.2) as (on, job),
        on.collector([INVOCATIONS]) as collecting,
        pytest.raises(gg.DeviceError, match="vkGetQueryPoolResults still gives VK_NOT_READY"),
    ):
        count_round(collecting, job)


@under(ANV)
def test_a_refused_lock_names_the_call_and_leaves_the_device_usable():
    with device_with_job() as (on, job):
        os.environ["SIMULATED_I915_BUSY"] = "1"
        with (
            pytest.raises(VulkanError, match="vkAcquireProfilingLockKHR gave VK_TIMEOUT") as refusal,
            on.collector([ELAPSED]) as collecting,
        ):
            count_round(collecting, job)
        assert (refusal.value.call, refusal.value.code) == ("vkAcquireProfilingLockKHR", 2)
        del os.environ["SIMULATED_I915_BUSY"]
        with on.collector([ELAPSED]) as collecting:
            assert count_round(collecting, job).values[ELAPSED].tolist() == [JOB_NS]


def descriptors():
    """What each open descriptor refers to. The listing's own is closed by the time that it is looked at."""
    return Counter(
        str(each.readlink()) for each in list(Path("/proc/self/fd").iterdir()) if each.is_symlink()
    )


@under(ANV.but(MESA_SHADER_CACHE_DISABLE="true"))  # or a thread of Mesa's opens its files at any time
def test_a_workload_that_raises_leaks_neither_the_lock_nor_a_file():
    with device_with_job() as (on, job):
        before = descriptors()
        with pytest.raises(ZeroDivisionError), on.collector([ELAPSED, INVOCATIONS]) as collecting:
            count_round(collecting, lambda _: 1 / 0)
        # The new one is the simulated kernel's end of the counter stream. Older ones may close meanwhile.
        opened = list((descriptors() - before).elements())
        assert [name.partition(":")[0] for name in opened] == ["socket"], opened
        with on.collector([ELAPSED]) as collecting:
            assert count_round(collecting, job).values[ELAPSED].tolist() == [JOB_NS]


@under(ANV)
def test_passes_that_differ_are_refused():
    with device_with_job() as (on, _), on.collector(list(khr.list_counters(on))) as collecting:
        marks = iter([2, 4])
        with pytest.raises(gg.InputError, match="one entered 1 scopes, and another 2"):
            count_round(collecting, lambda _: [collecting.mark() for _ in range(next(marks))])


@under(LAVAPIPE)
def test_the_most_scopes_work_and_one_more_is_refused():
    most = collector.MOST_RANGES - 2
    with device_with_job() as (on, _), on.collector([INVOCATIONS]) as collecting:
        readings = count_round(collecting, lambda _: [collecting.mark() for _ in range(most)])
        assert len(readings.values[INVOCATIONS]) == most + 1
        with pytest.raises(gg.InputError, match="at most 1,023 scopes"):
            count_round(collecting, lambda _: [collecting.mark() for _ in range(most + 2)])


@under(ANV)
def test_counters_of_whole_command_buffers():
    """No driver at hand has such counters, so anv's are declared to be."""
    with device_with_job() as (on, job):
        listed = {name: replace(each, scope="command_buffer") for name, each in khr.list_counters(on).items()}
        with (
            mock.patch.object(khr, "list_counters", return_value=listed),
            on.collector([ELAPSED]) as collecting,
        ):
            (commands,) = collecting.begin(0)
            job(commands)
            collecting.start()
            job(commands)
            collecting.stop()
            assert collecting.read().values[ELAPSED].tolist() == [JOB_NS]
            with pytest.raises(gg.InputError, match="only whole command buffers"):
                count_round(collecting, one_then_two(collecting, job))


@under(ANV)
def test_what_the_user_has_not_enabled_is_named():
    with Program() as program:
        on = program.gauge()
        assert on.catalogue().cycles() is None
        for name, advice in {
            INVOCATIONS: r"VkPhysicalDeviceFeatures.pipelineStatisticsQuery .* features=\['pipelineStat",
            ELAPSED: "Enable VK_KHR_performance_query, .*performanceCounterQueryPools",
            "intel_report": "Enable VK_INTEL_performance_query in vkCreateDevice.$",
        }.items():
            with pytest.raises(gg.UnavailableError, match=advice), on.collector([name]) as collecting:
                collecting.begin(0)


@under(ANV)
def test_presets_keep_to_what_the_user_has_enabled():
    with Program(statistics=True) as program:
        on = program.gauge(features=["pipelineStatisticsQuery"])
        assert on.catalogue().presets()["compute"] == [INVOCATIONS]
