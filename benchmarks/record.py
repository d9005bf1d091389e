"""The cost of `gg.record` beside torch.profiler and Proton, on an NVIDIA GPU. Needs torch and triton.

Each case runs in a process of its own, forked before CUDA starts.
Arguments choose among the sections: launches, training, long.
"""

import itertools
import json
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch

import gpugauge as gg
from benchmarks.harness import print_table
from gpugauge.timeline.intervals import busy

LAUNCHES = 200_000
LAUNCH_ROUNDS, TRAINING_ROUNDS = 3, 5
STEPS = 40
CUDA_ONLY = [torch.profiler.ProfilerActivity.CUDA]


def apart(steps, *arguments, most=None):
    """What a generator yields in a process of its own, which is ended after the first `most`."""
    ours, theirs = multiprocessing.Pipe()

    def child(folder):
        going = steps(folder, *arguments)
        theirs.send(list(itertools.islice(going, most)))
        os._exit(0)

    with tempfile.TemporaryDirectory() as folder:
        process = multiprocessing.get_context("fork").Process(target=child, args=(folder,))
        process.start()
        theirs.close()
        found = ours.recv()
        process.join()
    return found


@contextmanager
def on_one_core():
    """Only this thread. Moves between cores would add noise as large as what is measured."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {sorted(cores)[len(cores) // 3]})
    yield
    os.sched_setaffinity(0, cores)


def seconds(function):
    began = time.perf_counter()
    function()
    torch.cuda.synchronize()
    return time.perf_counter() - began


def peak_mb():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def bytes_in(folder):
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


@contextmanager
def ours(folder, **options):
    with gg.record(f"{folder}/t.gauge", **options) as recording:
        yield
    str(recording.summary())


@contextmanager
def torch_profiler(folder):
    with torch.profiler.profile(activities=CUDA_ONLY) as profile:
        yield
    profile.export_chrome_trace(f"{folder}/t.json")
    profile.key_averages().table()


@contextmanager
def proton(folder):
    import triton.profiler

    triton.profiler.start(f"{folder}/t", data="trace")
    yield
    triton.profiler.finalize()


TRACERS = {
    "gg.record": ours,
    "gg.record, light=True": lambda folder: ours(folder, light=True),
    "gg.record, api=True": lambda folder: ours(folder, api=True),
    "gg.record, torch=True": lambda folder: ours(folder, torch=True),
    "torch.profiler, CUDA only": torch_profiler,
    "Proton, trace": proton,
}


def launch_cost(folder, name, launches=LAUNCHES):
    x = torch.ones(1024, device="cuda")
    launch = x.add_ if launches == LAUNCHES else torch.cuda._sleep  # the quickest, for the long run

    def loop(count):
        for _ in range(count):
            launch(1)

    def each_us(count):
        with on_one_core():
            return 1e6 * seconds(lambda: loop(count)) / count

    def untraced_us():
        return np.median([each_us(10_000) for _ in range(7)])

    base_us, base_mb = untraced_us(), peak_mb()
    with TRACERS[name](folder):
        yield base_us, each_us(launches) - base_us
        stopped, traced_mb = time.perf_counter(), peak_mb()
    finish_s, size = time.perf_counter() - stopped, bytes_in(folder)
    summary_mb, left_us = peak_mb(), untraced_us() - base_us
    if name.startswith("gg"):
        assert gg.open(f"{folder}/t.gauge").sql("select count(*) from work")[0][0].as_py() == launches
    yield [
        f"{left_us:.2f}",
        f"{finish_s:.2f}",
        f"{size / launches:.1f}",
        f"{traced_mb - base_mb:.0f}, {summary_mb - base_mb:.0f}",
    ]


def launch_rows(names, rounds, launches=LAUNCHES):
    """The tracers take turns, since the host's speed drifts. Only the first round goes on to a summary."""
    turns = [
        [apart(launch_cost, name, launches, most=1 if turn else None) for name in names]
        for turn in range(rounds)
    ]
    for name, *runs in zip(names, *turns, strict=True):
        base_us, added_us = np.array([run[0] for run in runs]).T
        added = f"{np.median(added_us):.2f} ({added_us.min():.2f} to {added_us.max():.2f})"
        yield [name, f"{np.median(base_us):.2f}", added, *runs[0][1]]


def training(folder, name):
    layer = torch.nn.TransformerEncoderLayer(
        2048, 16, 8192, 0, batch_first=True, device="cuda", dtype=torch.bfloat16
    )
    model = torch.nn.TransformerEncoder(layer, 4)
    optimiser = torch.optim.AdamW(model.parameters(), lr=0, fused=True)
    batch = torch.randn(8, 1024, 2048, device="cuda", dtype=torch.bfloat16)

    def steps(count=STEPS):
        for _ in range(count):
            with gg.scope("forward"):
                loss = model(batch).square().mean()
            with gg.scope("backward"):
                loss.backward()
            optimiser.step()
            optimiser.zero_grad()
            gg.frame()

    seconds(steps)  # until the power cap has settled
    plain, traced = [seconds(steps)], []
    for _ in range(TRAINING_ROUNDS):
        if name == "gg.record":
            with gg.record(f"{folder}/t.gauge", force=True) as recording:
                traced.append(seconds(steps))
        else:
            with torch.profiler.profile(activities=CUDA_ONLY) as profile:
                traced.append(seconds(steps))
        plain.append(seconds(steps))
    if name == "gg.record":
        (device,) = recording.summary().devices
        count, busy_ns = device.work_count, device.busy_ns
        assert not recording.open().table("work")["submit_ns"].null_count
    else:
        profile.export_chrome_trace(f"{folder}/t.json")
        events = json.loads(Path(folder, "t.json").read_text())["traceEvents"]
        work = [e for e in events if e.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset")]
        start, length = (np.array([round(1e3 * e[key]) for e in work]) for key in ("ts", "dur"))
        count, busy_ns = len(work), busy(start, start + length)
    step_ms = 1e3 * np.mean(plain) / STEPS
    yield [
        name,
        f"{step_ms:.2f}",
        f"{np.mean(traced) / np.mean(plain) - 1:+.2%}",
        count,
        f"{busy_ns / 1e6:.1f}",
    ]


HEADINGS = ["tracer", "launch µs", "added µs", "left after µs", "stop to summary s", "bytes a kernel"]
HEADINGS += ["extra MB: tracing, with summary"]

if __name__ == "__main__":
    sections = sys.argv[1:] or ["launches", "training", "long"]
    if "launches" in sections:
        print_table(HEADINGS, launch_rows(TRACERS, LAUNCH_ROUNDS))
    if "training" in sections:
        rows = (apart(training, name)[0] for name in ("gg.record", "torch.profiler"))
        print_table(["tracer", "training step ms", "added", "work rows", "busy ms"], rows)
    if "long" in sections:
        print_table(HEADINGS, launch_rows(["gg.record"], 1, 10_000_000))
