"""Divides a device's busy time into matrix products, attention, other kernels, communication and copies."""

import re
from collections import defaultdict

import numpy as np

from gpugauge.analysis.summary.ledger import Accounts, Part
from gpugauge.columns.arrays import Ints
from gpugauge.columns.codes import Totals, rows_of_each, sums
from gpugauge.query.catalogue import Catalogue, Role
from gpugauge.query.sweep import Chunk, Rows, take
from gpugauge.timeline.intervals import IntervalSet, busy

# These are searched for in lower case, in the part of a name before its parameters.
_ATTENTION = re.compile(r"attention|attn|fmha|flash|sdpa")
# Convolutions count as matrix products. "nvjet" is cuBLAS on Hopper, and "cijk_" is rocBLAS.
_PRODUCT = re.compile(
    r"gemm|gemv|matmul|nvjet|xmma|cijk_|convol|conv[123]d|[fdw]prop|[dw]grad|winograd|cudnn_\d|splitkreduce"
    r"|marlin|triton_(tem_|b?mm)"
)
_FLOAT32_PRODUCT = re.compile(r"sgemm|scudnn|f32f32_f32f32_f32|simt_s")
# A shorter kernel is held up by its launch and by memory, and tensor cores would gain it little.
_SHORTEST_FLOAT32_NS = 20_000
_OF_ROLE = np.full(len(Role), Part.KERNELS, np.int8)
_OF_ROLE[[Role.COMMUNICATION, Role.TRANSFER]] = Part.COMMUNICATION, Part.HOST_COPIES
_OF_ROLE[[Role.DEVICE_COPY, Role.MEMSET]] = Part.DEVICE_COPIES
# The parts whose findings name a line.
_BY_STACK = (Part.FLOAT32_PRODUCTS, Part.COMMUNICATION, Part.PAGEABLE_COPIES, Part.HOST_COPIES)


def kernel_part(name: str | None) -> Part:
    """What kind of kernel this is, as far as its name tells."""
    name = (name or "").lower().replace("(anonymous namespace)", "").partition("(")[0]
    if _ATTENTION.search(name) and not name.startswith(("triton_poi", "triton_red", "triton_per")):
        return Part.ATTENTION
    if not _PRODUCT.search(name) or name.startswith(("triton_poi", "triton_red", "triton_per")):
        return Part.KERNELS
    return Part.FLOAT32_PRODUCTS if _FLOAT32_PRODUCT.search(name) else Part.PRODUCTS


class WorkParts:
    def __init__(self, ledger: defaultdict[int, Accounts], catalogue: Catalogue, steady: IntervalSet) -> None:
        self.pageable_bytes = Totals()  # for each device
        self.in_graphs, self.launched = Totals(), Totals()  # how much of each device's work a graph replayed
        self._ledger, self._catalogue, self._steady = ledger, catalogue, steady
        self._of_name = np.zeros(0, np.int8)

    def add(self, chunk: Chunk) -> None:
        """`chunk` has the work of all processes."""
        start, end = chunk.times()
        if self._steady.between(chunk.lo, chunk.hi) < chunk.hi - chunk.lo:
            start, end = self._steady.until(start), self._steady.until(end)
        rows = {name: chunk.rows[name] for name in ("device", "stack", "bytes", "graph")}
        rows |= {"start": start, "end": end, "part": self._parts(chunk.rows), "fresh": chunk.fresh}
        rows = take(rows, end > start)
        for device, own in rows_of_each(rows["device"]):
            self._add_device(device, take(rows, own))

    def _parts(self, rows: Rows) -> Ints:
        names = self._catalogue.names.keys[len(self._of_name) :]
        self._of_name = np.append(self._of_name, np.array([kernel_part(name) for name, _ in names], np.int8))
        computes = rows["role"] == Role.COMPUTE.value
        part = np.where(computes, self._of_name[rows["name"]], _OF_ROLE[rows["role"]])
        short = rows["end"] - rows["start"] < _SHORTEST_FLOAT32_NS
        part[short & (part == Part.FLOAT32_PRODUCTS.value)] = Part.PRODUCTS
        part[rows["pageable"] & (part == Part.HOST_COPIES.value)] = Part.PAGEABLE_COPIES
        if self._catalogue.selection.process is not None:
            part[~self._catalogue.wanted_processes()[rows["process"]]] = Part.OTHER_PROCESSES
        return part

    def _add_device(self, device: int, rows: Rows) -> None:
        start, end, part = rows["start"], rows["end"], rows["part"]
        length, counts = end - start, np.bincount(part[rows["fresh"]], minlength=len(Part))
        self.launched.add(counts.sum(keepdims=True), device)
        self.in_graphs.add(np.array([np.count_nonzero(rows["graph"] & rows["fresh"])]), device)
        totals, overlaps, before_ns = sums(part, length), (start[1:] < end[:-1]).any(), 0
        for code in np.flatnonzero(totals).tolist():
            account = self._ledger[device][Part(code)]
            own_ns = int(totals[code])
            if overlaps:
                own_ns = busy(start[part <= code], end[part <= code]) - before_ns
                before_ns += own_ns
            account.total_ns += own_ns
            account.count += int(counts[code])
            if code in _BY_STACK:
                account.by_stack.add_rows(rows["stack"][part == code], length[part == code])
        if counts[Part.PAGEABLE_COPIES]:
            copied = rows["bytes"][rows["fresh"] & (part == Part.PAGEABLE_COPIES.value)]
            self.pageable_bytes.add(copied.sum(keepdims=True), device)
