"""Vulkan: what a scope costs the host, and whether a compute job's time agrees with the host's clock.

python -m benchmarks.vulkan [scopes] [agreement]
"""

import sys
import tempfile
from pathlib import Path
from time import perf_counter_ns

import gpugauge as gg
from benchmarks.harness import print_table
from gpugauge.backends.vulkan import Timestamps
from gpugauge.backends.vulkan.demo import Scramble
from gpugauge.backends.vulkan.device import CommandBuffer

SCOPES, ROUNDS = 1000, 40
LONG_RUN_JOBS = 1000


def scopes():
    import vulkan as vk

    def ours(commands, named):
        began = perf_counter_ns()
        if named:
            for _ in range(SCOPES):
                with gg.scope("draw", commands=commands):
                    pass
        else:
            for _ in range(SCOPES):
                with gg.scope("draw"):
                    pass
        return (perf_counter_ns() - began) / SCOPES

    def theirs(commands):
        write, stage = vk.vkCmdWriteTimestamp, vk.VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT
        pool = vk.ffi.cast("VkQueryPool", timestamps.handle)
        timestamps.record_reset(commands)
        began = perf_counter_ns()
        for query in range(0, 2 * SCOPES, 2):
            write(commands, stage, pool, query)
            write(commands, stage, pool, query + 1)
        return (perf_counter_ns() - began) / SCOPES

    peer, measuring, recording = [], [], []
    with gg.Vulkan.create(handles="vulkan") as on, Timestamps(on, 2 * SCOPES) as timestamps:
        for _ in range(ROUNDS // 10):
            for _ in range(10):
                on.execute(lambda commands: peer.append(theirs(commands)))
            gg.measure(lambda commands: measuring.append(ours(commands, False)), on=on, iterations=10)
            with tempfile.TemporaryDirectory() as folder, gg.record(Path(folder) / "scopes.gauge", on=on):
                for _ in range(10):
                    on.execute(lambda commands: recording.append(ours(commands, True)))
                    gg.frame()
        print(on.describe().name)
    print_table(
        ["A scope under", "gpugauge", "Two timestamps through the vulkan package", "Ratio"],
        [
            [name, f"{min(costs) / 1e3:.2f} µs", f"{min(peer) / 1e3:.2f} µs", f"{min(costs) / min(peer):.2f}"]
            for name, costs in (("measure", measuring), ("record", recording))
        ],
    )


def long_run_ns(on, job, count):
    """The host's time for each of `count` jobs that run one after another in one submission."""
    with on.holding() as owned:
        commands = CommandBuffer(on, owned)
        commands.begin()
        for _ in range(count):
            job(commands.handle)
            commands.barrier()
        began = perf_counter_ns()
        commands.submit()
        commands.wait()
        return (perf_counter_ns() - began) / count


def millisecond_job(on, owned):
    job = Scramble(on, owned, groups=64 if on.describe().software else 32768, steps=200)
    for _ in range(4):
        job.steps = max(1, round(job.steps * 1e6 / long_run_ns(on, job, 20)))
    return job


def agreement():
    with gg.Vulkan.create() as on, on.holding() as owned:
        job = millisecond_job(on, owned)
        measured_ns = gg.measure(job, on=on).time.value
        host_ns = long_run_ns(on, job, LONG_RUN_JOBS)
        row = [f"{measured_ns / 1e3:.1f} µs", f"{host_ns / 1e3:.1f} µs", f"{measured_ns / host_ns - 1:+.2%}"]
        print_table(
            ["Device", "gg.measure", f"Host's clock, mean of {LONG_RUN_JOBS:,}", "Difference"],
            [[on.describe().name, *row]],
        )


if __name__ == "__main__":
    for part in (scopes, agreement):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()
