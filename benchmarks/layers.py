"""What `gpugauge run` adds to an unmodified Vulkan or OpenGL program, beside Mesa's overlay and MangoHud.

python -m benchmarks.layers [accuracy] [frame] [labels] [memory] [start]

With DISPLAY set, as under xvfb-run, Vulkan frames are presented, and the two peers are measured too.
"""

import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gpugauge as gg
from benchmarks.harness import print_table
from gpugauge.capture import layout
from gpugauge.recording.launching import run_program
from gpugauge.recording.settings import Options, Window
from tests.layers.programs import opengl, vulkan

ROUNDS = int(os.environ.get("ROUNDS", 5))
WINDOW = bool(os.environ.get("DISPLAY"))
PEERS = {
    "Mesa's overlay": {
        "VK_INSTANCE_LAYERS": "VK_LAYER_MESA_overlay",
        "VK_LAYER_MESA_OVERLAY_CONFIG": "gpu_timing,no_display",
    },
    "MangoHud": {"MANGOHUD": "1", "MANGOHUD_CONFIG": "no_display"},
}
LABELLED = """
    select count(distinct submit_ns) from work where kind = 'range'
    and submit_ns > (select quantile_disc(submit_ns, 0.1) from work where kind = 'submission')
"""


def run(command, folder, tool="gpugauge"):
    """The numbers that the program prints. Its capture is a.gauge in the folder."""
    printed = Path(folder, "printed")
    command = ["sh", "-c", f'exec "$@" >{printed}', "sh", *map(str, command)]
    if tool == "gpugauge":
        layout.create_or_join(root := Path(folder, "a.gauge"))
        assert run_program(command, root, Options(), Window()) == 0
    else:
        subprocess.run(command, env=os.environ | PEERS.get(tool, {}), check=True)
    return list(map(float, printed.read_text().split()))


def figures(command, tool):
    """The numbers that the program prints, how many submissions after its first tenth have labels, and the
    collector's CPU time and the wall time in seconds."""
    with tempfile.TemporaryDirectory() as folder:
        began, began_cpu = time.perf_counter(), time.process_time()
        printed = run(command, folder, tool)
        times = time.process_time() - began_cpu, time.perf_counter() - began
        recorded = tool == "gpugauge" and any(Path(folder, "a.gauge").glob("sources/*"))
        return [
            *printed,
            gg.open(Path(folder, "a.gauge")).sql(LABELLED)[0][0].as_py() if recorded else 0,
            *times,
        ]


def best(command, tools):
    """Each tool's lowest of each figure. The tools take turns."""
    rounds = [{tool: figures(command, tool) for tool in tools} for _ in range(ROUNDS)]
    return {tool: list(map(min, zip(*(each[tool] for each in rounds), strict=True))) for tool in tools}


def accuracy():
    """Vulkan's job spins for 1 ms by the GPU's clock, and OpenGL's prints its time by the host's."""
    rows = []
    for api, command in {"Vulkan": vulkan("spin", 1_000_000), "OpenGL": opengl("compute", 1000)}.items():
        with tempfile.TemporaryDirectory() as folder:
            [true_us] = run(command, folder) or [1000]
            chosen = "true" if api == "Vulkan" else "name = 'spin'"
            medians = gg.open(Path(folder, "a.gauge")).sql(
                f"select kind, median(end_ns - start_ns) / 1e3 from work where {chosen} group by all"
            )
        rows += [
            [api, kind, f"{true_us:.1f}", f"{us:.1f}"]
            for kind, us in zip(*medians.to_pydict().values(), strict=True)
        ]
    print_table(["API", "Work", "True (µs)", "Read (µs)"], rows)


def frame(count=3000, pause_us=300):
    """The program computes while the GPU works, or a driver that spins in a wait would count as ours."""
    cases = {
        "Vulkan": (vulkan("frames", count, 1, 20, 0, 0, 0, pause_us, window=WINDOW), list(PEERS) * WINDOW),
        "OpenGL": (opengl("frames", count, 20, pause_us), []),
    }
    rows = []
    for api, (command, peers) in cases.items():
        found = best(command, ["none", "gpugauge", *peers])
        bare_us, bare_cpu_us, *_ = found.pop("none")
        for tool, (time_us, cpu_us, *_, collector_s, _) in found.items():
            outside = f"{1e6 * collector_s / count:.0f}" if tool == "gpugauge" else ""
            rows.append(
                [api, tool, f"{cpu_us - bare_cpu_us:.0f}", outside, f"{bare_us:.0f}", f"{time_us:.0f}"]
            )
    print_table(
        ["20 passes", "Tool", "CPU added (µs)", "Collector (µs)", "Frame without", "Frame with"], rows
    )


def labels(count=2000, threads=4, each=1000, host_us=4000):
    """Labels are timed in one frame every few seconds, so the run must be long to show their cost."""
    command = vulkan("frames", count, threads, 5, each, 1, host_us)
    (bare_us, bare_cpu_us, *_), (time_us, cpu_us, *_, timed, _, _) = best(
        command, ["none", "gpugauge"]
    ).values()
    changes = [f"{time_us / bare_us - 1:+.1%}", f"{cpu_us / bare_cpu_us - 1:+.1%}"]
    print_table(
        ["Labels in a frame", "Threads", "Frame (µs)", "Frames", "With timed labels", "Time", "CPU time"],
        [[threads * each, threads, f"{bare_us:.0f}", count - count // 10, timed, *changes]],
    )


def memory():
    """The collector peaks when it merges parts of the capture, which it has done by the first count."""
    rows = []
    for count in (50_000, 100_000, 200_000):
        with tempfile.TemporaryDirectory() as folder:
            program_kib = run(vulkan("frames", count, 1, 3, 2, 1, 0, window=WINDOW), folder)[2]
        collector_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        rows.append([f"{count:,}", f"{program_kib / 1024:.1f}", f"{collector_kib / 1024:.1f}"])
    print_table(["Frames", "Program at its end (MiB)", "Collector's peak (MiB)"], rows)


def start():
    cases = {"Vulkan": vulkan("nested", 1), "OpenGL": opengl("nested", 1), "No graphics": ["true"]}
    found = {name: best(command, ["none", "gpugauge"]) for name, command in cases.items()}
    rows = [[name, f"{1e3 * (own['gpugauge'][-1] - own['none'][-1]):.0f}"] for name, own in found.items()]
    print_table(["Program", "Added to a run (ms)"], rows)


if __name__ == "__main__":
    for name in sys.argv[1:] or ["accuracy", "frame", "labels", "memory", "start"]:
        globals()[name]()
