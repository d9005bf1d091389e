"""A summary's sampled counters, and its GPU memory by line."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from gpugauge.analysis.results import DeviceSummary, MemoryLine, SteadyStep, Summary
from gpugauge.model.units import duration, quantity, size
from gpugauge.reports.document import (
    Block,
    Cell,
    Column,
    Paragraph,
    Place,
    Table,
    number,
    share,
    source_line,
    text,
)
from gpugauge.reports.text import clipped

Figures = Mapping[str, float | None]
# Heading, help, and whether only the page has room for it.
_SHARES = {
    "sm_active": ("SMs", "The share of the SMs that had work.", False),
    "warps_active": ("Warps", "The share of all warp slots that were filled.", False),
    "issue_active": ("Issue", "Instructions issued, as a share of the peak.", False),
    "tensor_active": ("Tensor", "The share of their cycles in which the tensor cores worked.", False),
    "fp64_active": ("FP64", "The share of the double-precision pipe's peak.", True),
    "special_active": ("Special", "The share of the peak of the pipe for roots and logarithms.", True),
    "l1_active": ("L1", "The share of L1's peak bandwidth.", True),
    "l2_active": ("L2", "The share of L2's peak bandwidth.", False),
    "dram_active": ("DRAM", "The share of DRAM's peak bandwidth.", False),
}
_TRAFFIC = {"dram_bytes": "DRAM traffic", "pcie_bytes": "PCIe", "nvlink_bytes": "NVLink"}


class Counted(NamedTuple):
    label: str
    figures: Figures
    time_ns: float  # in which its bytes were moved
    link: Place | None = None
    detail: str | None = None
    bound: str | None = None


def share_columns(figures_of: Callable[[Any], Figures]) -> list[Column]:
    def column(name: str, heading: str, help: str, minor: bool) -> Column:
        return Column(heading, lambda item: share(figures_of(item).get(name)), help=help, minor=minor)

    return [column(name, *about) for name, about in _SHARES.items()]


def bytes_cell(count: float | None) -> Cell:
    return Cell(size(count), count)


def rate_cell(bytes_per_s: float | None) -> Cell:
    return Cell(quantity(bytes_per_s, "B/s"), bytes_per_s)


def device_counters(devices: Sequence[DeviceSummary], steady: SteadyStep | None = None) -> Table:
    rows = [Counted(d.label, d.counters, d.sampled_ns or 0) for d in devices if d.counters]
    if steady and steady.counters:
        rows.insert(0, Counted("a steady step", steady.counters, steady.time_ns))
    return _table("Counters of", rows, of_work=False)


def counters(summary: Summary) -> list[Block]:
    if not any(device.counters for device in summary.devices):
        return []
    kernels = [
        Counted(
            work.short_name,
            work.counters,
            work.total_ns,
            Place(work=work.name),
            work.name and clipped(work.name),
            work.bound
            and (f"{work.bound} ({work.unit})" if work.bound in ("memory", "compute") else work.bound),
        )
        for work in summary.work
        if work.counters
    ]
    lines = [
        Counted(str(line.location), line.counters, line.gpu_ns, Place(location=line.location), line.function)
        for line in summary.lines
        if line.counters
    ]
    scopes = [
        Counted(scope.path, scope.counters, scope.busy_ns, Place(scope=scope.path))
        for scope in summary.scopes
        if scope.counters
    ]
    tables = [
        device_counters(summary.devices, summary.steady),
        _table("Kernel", kernels),
        _table("Line", lines),
    ]
    unresolved = "Kernels, lines and scopes that are too short or too rare to resolve have no counters."
    return [
        *tables,
        _table("Scope", scopes),
        *[Paragraph(unresolved, "faint")] * (len(kernels) < len(summary.work)),
    ]


def _table(heading: str, rows: list[Counted], of_work: bool = True) -> Table:
    def traffic(name: str) -> Column:
        def cell(row: Counted) -> Cell:
            moved = row.figures.get(name)
            return rate_cell(moved * 1e9 / row.time_ns if moved is not None and row.time_ns else None)

        minor = of_work and name != "dram_bytes"
        return Column(_TRAFFIC[name], cell, help="Bytes read and written, in each second.", minor=minor)

    columns = [
        Column(heading, lambda row: text(row.label, row.detail), help="What the counters are of."),
        Column("Bound", lambda row: text(row.bound)),
        *share_columns(lambda row: row.figures),
        *map(traffic, _TRAFFIC),
    ]
    title = f"Counters by {heading.lower()}" if of_work else "Counters"
    return Table(title, rows, columns, link=lambda row: row.link)


def memory(summary: Summary) -> list[Block]:
    if (peak := summary.memory) is None:
        return []
    whose = "PyTorch's tensors" if peak.allocator == "pytorch" else "CUDA's allocations"
    if len(summary.processes) > 1:
        whose += f" in process {peak.pid}" if peak.rank is None else f" in rank {peak.rank}"
    of = f" of {size(peak.capacity_bytes)}" if peak.capacity_bytes else ""
    lead = f"{whose} peaked at {size(peak.peak_bytes)}{of} on {peak.device}, at {duration(peak.peak_ns)}."
    reserved = f"{size(peak.reserved_bytes)} then, and {size(peak.peak_reserved_bytes)} at most"
    more = [
        f"PyTorch had reserved {reserved}." if peak.reserved_bytes is not None else "",
        f"Other libraries held {size(peak.other_bytes)}." if peak.other_bytes else "",
    ]
    columns = [
        Column("Allocated at", _place, help="Your innermost line in the stack of the allocation."),
        Column(
            "At the peak", lambda line: bytes_cell(line.bytes), help="What it had made that was still held."
        ),
        Column("Share", lambda line: share(line.bytes / peak.peak_bytes)),
        Column("Blocks", lambda line: number(line.blocks), help="In how many allocations."),
        Column("Source", lambda line: source_line(line.location), help="The line's text."),
    ]
    table = Table(
        "Memory at its peak",
        peak.lines,
        columns,
        link=lambda line: line.location and Place(location=line.location),
    )
    return [Paragraph(lead, "heading"), *map(Paragraph, filter(None, more)), table]


def _place(line: MemoryLine) -> Cell:
    return text(line.location or "before the recording, or without a stack", line.function)
