"""Captures of made-up programs: a list of steps, each a list of (name, microseconds)."""

import numpy as np
import pyarrow as pa

from gpugauge.capture.writer import SourceWriter
from gpugauge.model.source import Source
from gpugauge.model.tables import Batch

IDLE = None  # in place of a name: the GPU waits for the host


def write(root, steps, *, marked=False, before=(), after=(), gap_us=2, noise=0.0, seed=0, source=None):
    """`before` and `after` are work outside any step. `noise` moves each step, and each kernel again."""
    random, parts = np.random.default_rng(seed), [before, *steps, after]
    part = np.repeat(np.arange(len(parts)), list(map(len, parts)))
    names, us = zip(*(row for rows in parts for row in rows), strict=True)
    factor = np.exp(noise * (random.normal(size=len(parts))[part] + random.normal(size=len(part))))
    time_ns = (np.array(us) * factor * 1000).astype(np.int64)
    end_ns = np.cumsum(time_ns + round(gap_us * 1000))
    copies = {"Memcpy HtoD": "HtoD", "Memcpy DtoH": "DtoH"}
    work = {
        "name": pa.array(names, pa.string()),
        "kind": ["copy" if name in copies else "kernel" for name in names],
        "direction": pa.array([copies.get(name) for name in names], pa.string()),
        "start_ns": end_ns - time_ns,
        "end_ns": end_ns,
    }
    if marked:
        work["frame"] = pa.array(np.maximum(part - 1, 0), mask=part > len(steps))
    with SourceWriter(root, source or Source()) as writer:
        writer.write(Batch("work", pa.table(work).filter([name is not IDLE for name in names])))
        if marked:
            ends = end_ns[np.cumsum(list(map(len, parts)))[1:-1] - 1]
            frames = {"stream": ["steps"] * len(ends), "start_ns": np.append(0, ends[:-1]), "end_ns": ends}
            writer.write(Batch("frames", pa.table(frames)))
    return root
