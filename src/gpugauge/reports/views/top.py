"""One screen of `gpugauge top`."""

from collections.abc import Sequence

from gpugauge.analysis.summary.recent import Recent
from gpugauge.model.names import process_name
from gpugauge.model.units import duration, size
from gpugauge.recording.gpus import GpuState
from gpugauge.reports.document import Block, Cell, Column, Paragraph, Table, number, share, text, time
from gpugauge.reports.views.summary import advice
from gpugauge.reports.views.summary_hardware import bytes_cell, device_counters, rate_cell, share_columns

_MOST_FINDINGS = 3
_RATES = {"DRAM traffic": "dram_bytes_per_s", "PCIe": "pcie_bytes_per_s", "NVLink": "nvlink_bytes_per_s"}


def top_blocks(gpus: Sequence[GpuState], recent: Recent | None, note: str | None = None) -> list[Block]:
    def rate(heading: str, name: str) -> Column:
        return Column(heading, lambda gpu: rate_cell(gpu.counters[name]))

    label = Column("GPU", lambda gpu: text(gpu.index))
    state = [
        label,
        Column("Name", lambda gpu: text(gpu.name)),
        Column("Busy", lambda gpu: share(gpu.busy_share)),
        Column("Memory", _memory),
        Column("MHz", lambda gpu: number(gpu.clock_mhz)),
        Column("Watts", lambda gpu: number(gpu.power_w)),
        Column("°C", lambda gpu: number(gpu.temperature_c)),
        Column("Held back by", lambda gpu: Cell(", ".join(gpu.throttle), tone="warn")),
    ]
    counters = [label, *share_columns(lambda gpu: gpu.counters), *(rate(*pair) for pair in _RATES.items())]
    users = [
        Column("Process", lambda pair: text(process_name(pair[1].name, pair[1].pid))),
        Column("GPU", lambda pair: text(pair[0].index)),
        Column("Memory", lambda pair: bytes_cell(pair[1].memory_bytes)),
    ]
    errors = dict.fromkeys(gpu.counters_error for gpu in gpus if gpu.counters_error)
    return [
        Table("GPUs", gpus, state, whole=True),
        Table("Counters", [gpu for gpu in gpus if gpu.counters], counters, whole=True),
        *(
            Paragraph(warning, "faint")
            for warning in [note, *(f"No counters. {e}" for e in errors)]
            if warning
        ),
        Table("Processes", [(gpu, each) for gpu in gpus for each in gpu.processes], users, rest_in="--json"),
        *(_recent(recent) if recent else ()),
    ]


def _memory(gpu: GpuState) -> Cell:
    if gpu.memory_bytes is None:
        return text(None)
    return Cell(f"{size(gpu.memory_bytes)} of {size(gpu.memory_total_bytes)}", gpu.memory_bytes)


def _recent(recent: Recent) -> list[Block]:
    step = f": a step takes {duration(recent.step_ns)}" if recent.step_ns else ""
    about = f"the last {duration(recent.window_ns)}" + " before it ended" * (not recent.recording)
    kernels = [
        Column("Work", lambda work: text(work.short_name)),
        Column("Count", lambda work: number(work.count)),
        Column("Share", lambda work: share(work.share)),
        Column("Median", lambda work: time(work.median_ns)),
        Column("Bound", lambda work: text(work.bound)),
    ]
    return [
        Paragraph(f"{recent.name}, {about}{step if recent.work else ': no GPU work'}", "heading"),
        *map(advice, recent.findings[:_MOST_FINDINGS]),
        device_counters(recent.devices),
        Table("Kernels", recent.work, kernels, rest_in="--json"),
    ]
