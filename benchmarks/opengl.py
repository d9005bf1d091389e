"""OpenGL: a scope's cost, listing and planning counters, and a compute job's time beside the host's clock.

    python -m benchmarks.opengl [scopes] [catalogue] [agreement]

`scopes` and `agreement` use this machine's best device. `catalogue` runs radeonsi on Mesa's drm-shim, which
`make test` sets up.
"""

import os
import random
import sys
import tempfile
from pathlib import Path
from time import perf_counter_ns

import gpugauge as gg
from benchmarks.harness import print_table
from gpugauge.backends.opengl import OpenGL, native
from tests.backends.opengl.scenes import Scene

os.environ["PYOPENGL_PLATFORM"] = "egl"

SCOPES, ROUNDS = 500, 40
PLANNED, LISTINGS = 500, 5
LONG_RUN_JOBS = 1000


def scopes():
    from OpenGL import GL

    def ours():
        began = perf_counter_ns()
        for _ in range(SCOPES):
            with gg.scope("draw"):
                pass
        return (perf_counter_ns() - began) / SCOPES

    def theirs():
        write, timestamp = GL.glQueryCounter, GL.GL_TIMESTAMP
        began = perf_counter_ns()
        for first, second in pairs:
            write(first, timestamp)
            write(second, timestamp)
        cost_ns = (perf_counter_ns() - began) / SCOPES
        GL.glFinish()
        return cost_ns

    def bare():
        """The least that a scope can cost from Python: a `with` that nothing listens to, and two calls."""
        write, timestamp = on.context.gl.unconverted("glQueryCounter"), native.GL_TIMESTAMP
        began = perf_counter_ns()
        for first, second in pairs:
            with gg.scope("draw"):
                write(first, timestamp)
                write(second, timestamp)
        cost_ns = (perf_counter_ns() - began) / SCOPES
        GL.glFinish()
        return cost_ns

    peer, least, measuring, recording = [], [], [], []
    with OpenGL.headless() as on:
        pairs = GL.glGenQueries(2 * SCOPES).reshape(-1, 2).tolist()
        for _ in range(ROUNDS // 10):
            peer += [theirs() for _ in range(10)]
            least += [bare() for _ in range(10)]
            gg.measure(lambda: measuring.append(ours()), on=on, iterations=10)
            with tempfile.TemporaryDirectory() as folder, gg.record(Path(folder) / "scopes.gauge", on=on):
                for _ in range(10):
                    recording.append(ours())
                    gg.frame()
    rows = []
    for name, costs in (
        ("measure", measuring),
        ("record", recording),
        ("nothing, with two bare calls", least),
    ):
        cost, peer_cost = min(costs) / 1e3, min(peer) / 1e3
        rows.append(
            [on.context.renderer, name, f"{cost:.2f} µs", f"{peer_cost:.2f} µs", f"{cost / peer_cost:.2f}"]
        )
    print_table(["Device", "A scope under", "gpugauge", "Two timestamps through PyOpenGL", "Ratio"], rows)


def our_listing(on):
    catalogue = on.catalogue()
    counters = [counter for counter in catalogue.counters() if counter.group != "pipeline statistics"]
    passes = catalogue.passes([counter.name for counter in random.Random(0).sample(counters, PLANNED)])
    return len(counters), passes


def pyopengl_listing(_):
    """Names, types and ranges, into buffers that are made once: the quickest use of PyOpenGL's wrappers."""
    import ctypes

    from OpenGL.GL.AMD import performance_monitor as amd

    count, active, kind = ctypes.c_int(), ctypes.c_int(), (ctypes.c_uint * 1)()
    text, limits, listed = ctypes.create_string_buffer(256), (ctypes.c_uint64 * 2)(), []
    amd.glGetPerfMonitorGroupsAMD(count, 0, None)
    groups = (ctypes.c_uint * count.value)()
    amd.glGetPerfMonitorGroupsAMD(count, len(groups), groups)
    for group in groups:
        amd.glGetPerfMonitorGroupStringAMD(group, len(text), count, text)
        group_name = text.value.decode()
        amd.glGetPerfMonitorCountersAMD(group, count, active, 0, None)
        counters = (ctypes.c_uint * count.value)()
        amd.glGetPerfMonitorCountersAMD(group, count, active, len(counters), counters)
        for counter in counters:
            amd.glGetPerfMonitorCounterStringAMD(group, counter, len(text), count, text)
            amd.glGetPerfMonitorCounterInfoAMD(group, counter, amd.GL_COUNTER_TYPE_AMD, kind)
            amd.glGetPerfMonitorCounterInfoAMD(group, counter, amd.GL_COUNTER_RANGE_AMD, limits)
            listed.append((group_name, text.value.decode(), kind[0], limits[:], active.value))
    return len(listed), None


def listings():
    """Runs under radeonsi. Each listing has a new context, so each pays for the driver's own tables."""
    times_ms, found = {our_listing: [], pyopengl_listing: []}, {}
    for _ in range(LISTINGS):
        for listing, times in times_ms.items():
            with OpenGL.headless() as on:
                began = perf_counter_ns()
                found[listing] = listing(on)
                times.append((perf_counter_ns() - began) / 1e6)
    ours, theirs = map(min, times_ms.values())
    count, passes = found[our_listing]
    assert count == found[pyopengl_listing][0]
    print_table(
        ["Counters", f"gpugauge: list, and plan {PLANNED}", "Passes", "PyOpenGL: list", "Ratio"],
        [[f"{count:,}", f"{ours:.0f} ms", passes, f"{theirs:.0f} ms", f"{ours / theirs:.2f}"]],
    )


def catalogue():
    from tests.mesa import RADEONSI, run_python

    run_python(RADEONSI, "-c", "from benchmarks.opengl import listings; listings()")


def long_run_ns(scene, groups, count):
    """The host's time for each of `count` jobs that run one after another."""
    scene.gl.glFinish()
    began = perf_counter_ns()
    for _ in range(count):
        scene.compute(groups)
        scene.gl.glMemoryBarrier(native.GL_ALL_BARRIER_BITS)
    scene.gl.glFinish()
    return (perf_counter_ns() - began) / count


def millisecond_job(scene):
    groups = 16
    for _ in range(6):
        groups = min(max(1, round(groups * 1e6 / long_run_ns(scene, groups, 20))), 65535)
    return groups


def agreement():
    with OpenGL.headless() as on:
        scene = Scene(on.context, most_groups=65535)
        groups = millisecond_job(scene)
        measured_ns = gg.measure(lambda: scene.compute(groups), on=on).time.value
        host_ns = long_run_ns(scene, groups, LONG_RUN_JOBS)
    row = [f"{measured_ns / 1e3:.1f} µs", f"{host_ns / 1e3:.1f} µs", f"{measured_ns / host_ns - 1:+.2%}"]
    print_table(
        ["Device", "gg.measure", f"Host's clock, mean of {LONG_RUN_JOBS:,}", "Difference"],
        [[on.context.renderer, *row]],
    )


if __name__ == "__main__":
    for part in (scopes, catalogue, agreement):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()
