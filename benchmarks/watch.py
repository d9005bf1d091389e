"""`--counters` and `--memory`: what they cost, how right they are, and how long their peers take.

    python -m benchmarks.watch cost [ROUNDS]
    python -m benchmarks.watch accuracy
    python -m benchmarks.watch bounds [KERNELS]    ncu reads so many kernels, and the rest is extrapolated
    python -m benchmarks.watch memory [step | allocations] [ROUNDS]

Needs an NVIDIA GPU that runs nothing else, PyTorch, and for `bounds` also `ncu`.
"""

import contextlib
import os
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path

import torch

import gpugauge as gg
from benchmarks.harness import print_table, run
from gpugauge.backends.cuda import driver
from gpugauge.recording.counters import Sampler

FOLDER = Path(os.environ.get("KEEP_CAPTURES") or tempfile.mkdtemp())
READ, WRITTEN = "dram__bytes_read.sum", "dram__bytes_write.sum"


def training(width, layers, batch, length, dtype=torch.bfloat16):
    layer = torch.nn.TransformerEncoderLayer(width, width // 64, 4 * width, dropout=0.0, batch_first=True)
    net = torch.nn.TransformerEncoder(layer.to("cuda", dtype), layers, enable_nested_tensor=False)
    inputs = torch.randn(batch, length, width, device="cuda", dtype=dtype)

    def step():
        net(inputs).float().square().mean().backward()
        with torch.no_grad():
            for weight in net.parameters():
                weight.sub_(weight.grad, alpha=1e-4)
                weight.grad = None

    repeat(step, 2)
    return step


def repeat(step, count):
    """Seconds for each step."""
    torch.cuda.synchronize()
    began = time.perf_counter()
    for _ in range(count):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - began) / count


def recorded(name, step, count, **options):
    with gg.record(FOLDER / f"{name}.gauge", force=True, **options):
        repeat(step, count)
    return gg.open(FOLDER / f"{name}.gauge").summary()


def cpu_seconds(pid):
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def cost(rounds=2):
    """A thread runs steps throughout, since after any pause the GPU is cooler, and for a while faster."""
    step, ends, cores, done = training(1024, 4, 32, 1024), [], [], threading.Event()

    def keep_stepping():
        while not done.is_set():
            repeat(step, 1)
            ends.append(time.perf_counter())

    @contextlib.contextmanager
    def sampler_alone():
        with contextlib.closing(Sampler(driver.device_uuid(0))) as sampler:
            assert sampler.wait_until_started(), sampler.error
            began, before = time.perf_counter(), cpu_seconds(sampler.pid)
            yield
            cores.append((cpu_seconds(sampler.pid) - before) / (time.perf_counter() - began))

    ways = {
        "nothing": contextlib.nullcontext,
        "the sampler alone": sampler_alone,
        "gg.record, counters": lambda: gg.record(FOLDER / f"cost-{len(ends)}.gauge", counters=True),
    }
    (stepping := threading.Thread(target=keep_stepping)).start()
    time.sleep(1.5)
    steps_s = {name: [] for name in ways}
    for name, way in [*ways.items()] * int(rounds):
        with way():
            first = len(ends) + 2
            time.sleep(1.2)
            steps_s[name].append((ends[-1] - ends[first]) / (len(ends) - 1 - first))
    done.set()
    stepping.join()
    print_costs(steps_s)
    print_table(["The sampler's share of a core"], [[", ".join(f"{each:.0%}" for each in cores)]])


def print_costs(steps_s):
    plain = statistics.median(steps_s["nothing"])
    added = {name: statistics.median(own) - plain for name, own in steps_s.items()}
    rows = [
        [name, milliseconds(own), f"{added[name] * 1e3:.3f}", f"{added[name] / plain:+.2%}"]
        for name, own in steps_s.items()
    ]
    print_table(["Under", "A step, ms", "Added, ms", "Cost"], rows)


def milliseconds(seconds):
    return ", ".join(f"{each * 1e3:.2f}" for each in seconds)


def accuracy():
    large, half = torch.randn(1 << 26, device="cuda"), torch.randn(1 << 25, device="cuda")
    square = torch.randn(4096, 4096, device="cuda", dtype=torch.bfloat16)
    moved = recorded("negations", large.neg, 1000, counters=True).devices[0].counters["dram_bytes"]
    true = 1000 * 2 * large.nbytes
    print_table(["DRAM bytes", "True", "Off by"], [[f"{moved:,}", f"{true:,}", f"{moved / true - 1:+.2%}"]])

    def mixed():
        (
            large + large,
            square @ square,
            half[:1024].cos(),
            half.sin(),
            large.view(-1, 4096).softmax(1),
            large.sum(),
        )

    repeat(mixed, 1)
    ours = {work.name: work for work in recorded("mixed", mixed, 600, counters=True).work}
    rows = []
    for kernel in gg.measure(mixed, counters=[READ, WRITTEN], precision=0.05).dispatches:
        if kernel.kind == "kernel" and (work := ours.get(kernel.name)):
            measured = kernel.counters[READ].value + kernel.counters[WRITTEN].value
            each = work.counters and work.counters["dram_bytes"] / work.count
            off = f"{each / measured - 1:+.1%}" if each else "not resolved"
            rows.append(
                [work.short_name, f"{work.mean_ns / 1e3:.0f}", f"{measured / 1e6:.1f}", off, work.bound]
            )
    print_table(["Kernel", "µs", "MB by measure", "Sampled", "Bound"], rows)


def under_ncu():
    step = training(1024, 12, 16, 1024)
    first = torch.ones(1, device="cuda")
    torch.cuda.profiler.start()
    repeat(first.neg, 1)  # so that ncu's own start is not counted
    print("seconds", repeat(step, 1))
    torch.cuda.profiler.stop()


def bounds(most_kernels=100_000):
    step, steps = training(1024, 12, 16, 1024), 10
    began = time.perf_counter()
    summary = recorded("training", step, steps, counters=True)
    ours_s = time.perf_counter() - began
    kernels = [work for work in summary.work if work.kind == "kernel"]
    count = sum(work.count for work in kernels) // steps
    judged = sum(work.total_ns for work in kernels if work.bound) / sum(work.total_ns for work in kernels)
    options = "--profile-from-start=off", "--section=SpeedOfLight", f"--launch-count={int(most_kernels) + 1}"
    lines = run("ncu", *options, "--clock-control=none", sys.executable, "-m", __spec__.name, "ncu").out
    read_s = next(float(line.split()[1]) for line in lines.splitlines() if line.startswith("seconds"))
    read = min(count, int(most_kernels))
    ncu_s = read_s * count / read
    print_table(
        ["Kernels a step", "Time with a bound", "gpugauge, s", f"ncu, s (read {read})", "Ratio"],
        [[count, f"{judged:.0%}", f"{ours_s:.2f}", f"{ncu_s:.1f}", f"{ncu_s / ours_s:.0f}"]],
    )


@contextlib.contextmanager
def history():
    torch.cuda.memory._record_memory_history()
    yield
    torch.cuda.memory._dump_snapshot(str(FOLDER / "history.pickle"))
    torch.cuda.memory._record_memory_history(None)


def allocate(depth=20):
    """1,000 allocations and nothing else, as deep in the stack as a model's."""
    if depth:
        allocate(depth - 1)
    else:
        for _ in range(1000):
            torch.empty(1024, device="cuda")


def memory(workload="step", rounds=2):
    """Both workloads wait for the host, so all that a tool adds there shows."""
    step = training(64, 3, 2, 100, torch.float32) if workload == "step" else allocate
    count = 100 if workload == "step" else 40
    repeat(step, 1)
    ways = {
        "nothing": contextlib.nullcontext,
        "_record_memory_history": history,
        "gg.record": lambda: gg.record(FOLDER / "plain.gauge", force=True),
        "gg.record, memory": lambda: gg.record(FOLDER / "memory.gauge", force=True, memory=True),
    }
    steps_s, ends_s = {name: [] for name in ways}, {name: [] for name in ways}
    for _ in range(int(rounds)):
        for name, way in ways.items():
            torch.cuda.reset_peak_memory_stats()
            with way():
                steps_s[name].append(statistics.median(repeat(step, 1) for _ in range(count)))
                began = time.perf_counter()
            ends_s[name].append(time.perf_counter() - began)
    print_costs(steps_s)
    print_table(["Under", "To save, s"], [[name, f"{min(own):.2f}"] for name, own in ends_s.items()])
    peak = gg.open(FOLDER / "memory.gauge").summary().memory.peak_bytes
    print_table(["Peak", "max_memory_allocated"], [[peak, torch.cuda.max_memory_allocated()]])


if __name__ == "__main__":
    parts = {"cost": cost, "accuracy": accuracy, "bounds": bounds, "ncu": under_ncu, "memory": memory}
    parts[sys.argv[1]](*sys.argv[2:])
