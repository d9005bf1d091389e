"""Inputs for `benchmarks.paths`: python -m benchmarks.path_inputs FOLDER SCALE

They are shaped unlike those of the other benchmarks. It is a model server, in which everything grows with
the trace: kernel names (it compiles for each shape), scope paths (they name the request), and stutters.
One copy of it also has call stacks, whose number grows too, and samples of them.
"""

import json
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa

import gpugauge as gg
from gpugauge.capture.writer import SourceWriter
from gpugauge.columns.arrow import labels, same_label, triples
from gpugauge.model.source import Clock, Device, Source
from gpugauge.model.stacks import Frame, StackTree, stack_column
from gpugauge.model.tables import Batch
from tests.simulated import Simulated

# At scale 1.
WORK_ROWS, TRACE_KERNELS, RANKS, MEASUREMENTS = 100_000, 10_000, 8, 20
PROCESSES, THREADS, STREAMS = 4, 24, 12
REQUEST_ROWS, PHASES, PART_ROWS = 120, ("prefill", "decode", "sample"), 9_000


def kernel_names(count):
    return [f"void serve::fused_{n % 40}<cute::Shape<{n}, {n % 9}>, half>(Params<{n}>)" for n in range(count)]


def serve(random, rows, slowdown=1.0):
    """Submit, start and end of one process's kernels, with a stall now and then."""
    length = (slowdown * 900 * (1 + random.pareto(1.8, rows))).astype(np.int64)
    gap = random.exponential(9_000, rows) + 9e6 * (random.random(rows) < 0.0005)
    submit = 50_000 + np.cumsum(gap).astype(np.int64)
    start = submit + random.integers(3_000, 40_000, rows)
    return submit, start, start + length


def call_stacks(count):
    """A tree of this many stacks, each of which passes through the user's code and then a library's."""
    tree = StackTree()

    def frames(n):
        yield Frame("serve.py", 10 + n % 3, "main", True)
        yield Frame(f"models/model_{n // 200}.py", 20 + n % 50, f"block_{n % 50 // 5}", True, f"Block{n % 7}")
        for depth in range(8):
            yield Frame(f"torch/nn/part_{depth}.py", 100 + n % (depth + 2), f"call_{depth}", False)

    return tree, np.array([tree.add(frames(n)) for n in range(count)])


def server_batches(random, rows, slowdown, stacks):
    submit, start, end = serve(random, rows, slowdown)
    request, phase = np.divmod(np.arange(rows) // (REQUEST_ROWS // len(PHASES)), len(PHASES))
    paths = [f"request {n}/{name}" for n in range(request[-1] + 1) for name in PHASES]
    names, thread = kernel_names(rows // 100), 1 + request % THREADS
    for first in range(0, rows, PART_ROWS):
        own = slice(first, first + PART_ROWS)
        count, path = len(submit[own]), (request * len(PHASES) + phase)[own]
        scope = labels(path - path[0], paths[path[0] : path[-1] + 1])
        work = {
            "device": np.zeros(count, np.int32),
            "queue": labels(request[own] % STREAMS, [f"stream {n}" for n in range(STREAMS)]),
            "thread": thread[own],
            "name": labels(random.integers(len(names), size=count), names),
            "kind": same_label("kernel", count),
            "scope": scope,
            "frame": request[own],
            "grid": triples(random.integers(1, 64, (count, 3))),
        }
        times = {"submit_ns": submit[own], "start_ns": start[own], "end_ns": end[own]}
        opens, begins = (slice(None, None, REQUEST_ROWS // n) for n in (len(PHASES), 1))
        at, last = submit[own], submit[own][-1] + 1
        scopes = {"thread": thread[own][opens], "path": scope[opens]}
        steps = {"id": request[own][begins], "stream": same_label("steps", len(at[begins]))}
        readings = {"name": same_label("clock_mhz", len(at[begins])), "time_ns": at[begins]}
        if stacks is not None:
            work["stack"] = stack_column(random.choice(stacks, count))
            samples = {"thread": thread[own][::20], "stack": work["stack"][::20]}
            yield [Batch("stack_samples", pa.table(samples | _ranges(at[::20], last)))]
        yield [
            Batch("work", pa.table(work | times)),
            Batch("scopes", pa.table(scopes | _ranges(at[opens], last))),
            Batch("frames", pa.table(steps | _ranges(at[begins], last))),
            Batch("telemetry", pa.table(readings | {"value": random.normal(1900, 9, len(at[begins]))})),
        ]


def _ranges(start, last):
    return {"start_ns": start, "end_ns": np.append(start[1:], last)}


def write_server(root, rows, seed, slowdown=1.0, with_stacks=False):
    """Processes that share two GPUs, each in small parts as a recording leaves them."""
    for number in range(PROCESSES):
        gpu = Device(name="GPU", uuid=f"gpu-{number % 2}")
        source = Source(pid=100 + number, program="serve.py", devices=[gpu], clock=Clock(domain="host"))
        with SourceWriter(root, source) as writer:
            random, stacks = np.random.default_rng([seed, number]), None
            if with_stacks:
                tree, stacks = call_stacks(rows // 200)
                writer.write(Batch("stacks", tree.new_rows()))
            for part in server_batches(random, rows // PROCESSES, slowdown, stacks):
                for batch in part:
                    writer.write(batch)
                writer.flush()


def write_trace(path, rows, rank=None):
    """The same server, as torch.profiler writes it."""
    random, names = np.random.default_rng(rank), kernel_names(rows // 100)
    events = []
    for row, (submit, start, end) in enumerate(zip(*(t.tolist() for t in serve(random, rows)), strict=True)):
        request = row // REQUEST_ROWS
        host = {"ph": "X", "pid": 100, "tid": 1 + request % THREADS, "ts": submit / 1e3}
        ids, stream = {"correlation": row + 1, "External id": row + 1}, request % STREAMS
        name = "ncclDevKernel_AllGather_RING_LL" if row % 97 == 0 else names[random.integers(len(names))]
        if row % REQUEST_ROWS == 0:
            events.append(host | {"cat": "user_annotation", "name": f"request {request}", "dur": 900})
        device = {"ph": "X", "pid": 0, "tid": stream, "ts": start / 1e3, "dur": (end - start) / 1e3}
        events += [
            host | {"cat": "cpu_op", "name": f"serve::op_{row % 50}", "dur": 2.5, "args": ids},
            host | {"cat": "cuda_runtime", "name": "cudaLaunchKernel", "dur": 2, "args": ids},
            device | {"cat": "kernel", "name": name, "args": ids | {"device": 0, "stream": stream}},
        ]
    about = {} if rank is None else {"distributedInfo": {"rank": rank}}
    path.write_text(json.dumps({"schemaVersion": 1, **about, "traceEvents": events}))


def write_sweep(root, count, slowdown=1.0):
    gpu, random = Simulated(), np.random.default_rng(count)

    def workload():
        for name in kernel_names(6):
            gpu.launch(slowdown * random.normal(50_000, 500), name)

    for size in range(count):
        gg.measure(workload, on=gpu, iterations=50, name="fused", params={"n": size}).save(root, append=True)


def make(folder, scale):
    write_server(folder / "server.gauge", WORK_ROWS * scale, seed=1)
    write_server(folder / "slower.gauge", WORK_ROWS * scale, seed=2, slowdown=1.2)
    write_server(folder / "stacks.gauge", WORK_ROWS * scale, seed=1, with_stacks=True)
    write_server(folder / "slower-stacks.gauge", WORK_ROWS * scale, seed=2, slowdown=1.2, with_stacks=True)
    write_trace(folder / "trace.json", TRACE_KERNELS * scale, rank=0)
    (folder / "ranks").mkdir()
    for rank in range(RANKS * scale):
        write_trace(folder / "ranks" / f"rank-{rank}.json", 1_000, rank)
    write_sweep(folder / "sweep.gauge", MEASUREMENTS * scale)
    write_sweep(folder / "slower-sweep.gauge", MEASUREMENTS * scale, slowdown=1.2)


if __name__ == "__main__":
    make(Path(sys.argv[1]), int(sys.argv[2]))
