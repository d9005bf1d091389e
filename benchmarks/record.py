"""The cost of `gg.record` beside torch.profiler and Proton, on an NVIDIA GPU. Needs torch, triton and psutil.

Each case runs in a process of its own, forked before CUDA starts.
Arguments choose among the sections: cost, samples, finish, training, replays.
KERNELS sets the length of replays.
"""

import json
import multiprocessing
import os
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, nullcontext
from pathlib import Path

import numpy as np
import psutil
import torch

import gpugauge as gg
from benchmarks.harness import print_table
from gpugauge.backends.cuda import control, plan
from gpugauge.probe.channel import Channel
from gpugauge.probe.protocol import Want
from gpugauge.timeline.intervals import busy

LAUNCHES, REPLAYED_KERNELS = 200_000, int(os.environ.get("KERNELS", 50_000_000))
COST_TURNS, TRAINING_ROUNDS = 16, 5
STEPS = 40
CUDA_ONLY = [torch.profiler.ProfilerActivity.CUDA]


def apart(steps, *arguments):
    """What a generator yields in a process of its own."""
    ours, theirs = multiprocessing.Pipe()

    def child(folder):
        theirs.send(list(steps(folder, *arguments)))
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


def bytes_in(folder):
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


@contextmanager
def ours(folder, **options):
    with gg.record(f"{folder}/t.gauge", **options) as recording:
        yield
    str(recording.summary())


@contextmanager
def torch_profiler(folder, **options):
    with torch.profiler.profile(**options) as profile:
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
    "gg.record, torch=True": lambda folder: ours(folder, torch=True),
    "torch.profiler, CUDA only": lambda folder: torch_profiler(folder, activities=CUDA_ONLY),
    "torch.profiler, CPU and CUDA": torch_profiler,
    "torch.profiler, with_stack=True": lambda folder: torch_profiler(folder, with_stack=True),
    "Proton, trace": proton,
}


def launcher():
    x = torch.ones(1024, device="cuda")

    def launch(count):
        for _ in range(count):
            x.add_(1)

    return launch


def host_bound_step():
    layer = torch.nn.TransformerEncoderLayer(256, 4, batch_first=True, device="cuda")
    model = torch.nn.TransformerEncoder(layer, 6)
    optimiser, batch = torch.optim.AdamW(model.parameters()), torch.randn(4, 64, 256, device="cuda")

    def step():
        model(batch).sum().backward()
        optimiser.step()
        optimiser.zero_grad()

    step()
    return step


def take_turns(folder, name, pipe):
    """Each time that it is asked: µs for a launch from one thread and from two, ms for a step and a stall."""
    launch, step = launcher(), host_bound_step()

    def two_threads():
        threads = [threading.Thread(target=launch, args=(1000,)) for _ in range(2)]
        for each in threads:
            each.start()
        for each in threads:
            each.join()

    with TRACERS[name](folder) if name in TRACERS else nullcontext():
        while pipe.recv():
            with on_one_core():
                step_s = min(seconds(step) for _ in range(2))
                ends = np.array([launch(1) or time.perf_counter() for _ in range(3001)])
            one_s, two_s = (ends[-1] - ends[0]) / 3000, seconds(two_threads) / 2000
            pipe.send([one_s * 1e6, two_s * 1e6, step_s * 1e3, np.diff(ends).max() * 1e3])
        if not name.startswith("gg"):  # their processing takes long
            os._exit(0)
    os._exit(0)


def cost_rows(names):
    """The host's speed drifts by more than is measured. So all are alive at once, and take short turns."""
    pipes = [multiprocessing.Pipe() for _ in range(len(names) + 1)]
    with tempfile.TemporaryDirectory() as folder:
        fork, tasks = multiprocessing.get_context("fork"), zip(["untraced", *names], pipes, strict=True)
        workers = [fork.Process(target=take_turns, args=(f"{folder}/{n}", n, pipe[1])) for n, pipe in tasks]
        for worker in workers:
            worker.start()
        turns = [[ours.send(True) or ours.recv() for ours, _ in pipes] for _ in range(COST_TURNS + 1)]
        for ours, _ in pipes:
            ours.send(False)
        for worker in workers:
            worker.join()
    untraced, *traced = np.array(turns[1:]).transpose(1, 2, 0)
    yield [
        "untraced, in all",
        *(f"{each:.2f}" for each in np.median(untraced[:3], 1)),
        f"{untraced[3].max():.2f}",
    ]
    for name, figures in zip(names, traced, strict=True):
        added = (
            "{1:.2f} ({0:.2f} to {2:.2f})".format(*np.quantile(each, [0.25, 0.5, 0.75]))
            for each in figures[:3] - untraced[:3]
        )
        yield [name, *added, f"{figures[3].max():.2f}"]


def sample_cost(_folder):
    """What the sampler alone adds to a step, as it is switched on and off within one process."""
    step, times = host_bound_step(), {Want.NODES: [], Want.NODES | Want.STACKS: []}
    channel = Channel.open(plan.probe_settings(Want(0), for_collector=False))
    control.switch(channel, Want.NODES | Want.STACKS | Want.CALLS)
    step()  # a thread is sampled once it has called CUDA
    for wanted in list(times) * 60:
        control.switch(channel, wanted)
        with on_one_core():
            times[wanted].append(min(seconds(step) for _ in range(2)))
    ratios = np.divide(*reversed(times.values())) - 1
    yield [
        f"{np.median(ratios):+.2%}",
        f"{1.25 * ratios.std() / len(ratios) ** 0.5:.2%}",
        len(channel.take().rows),
    ]


def finish(folder, name):
    launch = launcher()
    with TRACERS[name](folder):
        seconds(lambda: launch(LAUNCHES))
        stopped = time.perf_counter()
    finish_s = time.perf_counter() - stopped
    if name.startswith("gg"):
        assert gg.open(f"{folder}/t.gauge").sql("select count(*) from work")[0][0].as_py() == LAUNCHES
    yield [name, f"{finish_s:.2f}", f"{bytes_in(folder) / LAUNCHES:.1f}"]


def replays(folder):
    launch, graph, program = launcher(), torch.cuda.CUDAGraph(), psutil.Process()
    launch(1)
    with torch.cuda.graph(graph):
        launch(1000)
    before_mb, memory_mb = program.memory_info().rss / 1e6, []
    with gg.record(f"{folder}/t.gauge") as recording:
        (collector,), began = program.children(), time.perf_counter()
        for _ in range(10):
            seconds(lambda: [graph.replay() for _ in range(REPLAYED_KERNELS // 10_000)])
            memory_mb.append([each.memory_info().rss / 1e6 for each in (program, collector)])
        rate = REPLAYED_KERNELS / (time.perf_counter() - began)
    kept = recording.open().sql("select count(submit_ns) from work")[0][0].as_py()
    program_mb, collector_mb = np.array(memory_mb).T
    yield [
        f"{rate:,.0f}",
        REPLAYED_KERNELS - kept,
        *(", ".join(f"{each:.0f}" for each in mb) for mb in (program_mb - before_mb, collector_mb)),
        f"{bytes_in(folder) / REPLAYED_KERNELS:.2f}",
    ]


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


if __name__ == "__main__":
    sections = sys.argv[1:] or ["cost", "samples", "finish", "training", "replays"]
    if "cost" in sections:
        added = ["added to a launch, µs", "with two threads, µs", "to a step, ms"]
        print_table(
            ["tracer", *added, "longest stall, ms"],
            cost_rows([name for name in TRACERS if not name.startswith("Proton")]),
        )
    if "samples" in sections:
        print_table(["sampling adds to a step", "standard error", "rows"], apart(sample_cost))
    if "finish" in sections:
        rows = (
            apart(finish, name)[0] for name in ("gg.record", "torch.profiler, CUDA only", "Proton, trace")
        )
        print_table(["tracer", "stop to summary, s", "bytes a kernel"], rows)
    if "training" in sections:
        rows = (apart(training, name)[0] for name in ("gg.record", "torch.profiler"))
        print_table(["tracer", "training step ms", "added", "work rows", "busy ms"], rows)
    if "replays" in sections:
        headings = ["kernels a second", "lost", "program's growth at each tenth, MB", "collector, MB"]
        print_table([*headings, "bytes a kernel"], apart(replays))
