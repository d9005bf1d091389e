"""Records the records that test_records.py decodes.

On a GPU: python -m tests.backends.cuda.record_buffers OUT
"""

import ctypes
import json
import sys
from pathlib import Path

import torch

from gpugauge.backends.cuda import activity, records
from gpugauge.backends.cuda.control import Detail
from gpugauge.backends.cuda.library import cupti
from gpugauge.backends.cuda.names import text_at

x = torch.ones(4096, device="cuda")
y = x.clone()
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    x.add_(1)
    x.mul_(2)


def kernels():
    for cycles in (20_000, 40_000, 60_000):
        torch.cuda._sleep(cycles)


def mixed():
    x.add_(1)
    graph.replay()
    y.copy_(x)
    ctypes.CDLL("libcuda.so.1").cuMemsetD8Async(ctypes.c_void_p(y.data_ptr()), 0, ctypes.c_size_t(64), None)
    x[0].item()


def keeping(delivery, version):
    buffers.extend(record.tobytes().hex() for record in delivery.records)
    return records.decode(delivery, version)


# It keeps CUPTI's callbacks from then on, so that calls come as records too.
with torch.profiler.profile():
    x.add_(1)
activity.decode = keeping
saved = {"version": cupti().version, "texts": {}}
for workload, detail in ((kernels, Detail.WORK), (mixed, Detail.LAUNCHES)):
    workload()
    buffers = saved[workload.__name__] = []
    with activity.listen(detail) as listener:
        workload()
        torch.cuda.synchronize()
        for key in set(listener.take(wait=True).work["name"].tolist()) - {0}:
            saved["texts"][key] = text_at(key)
Path(sys.argv[1]).write_text(json.dumps(saved, indent=1) + "\n")
