"""From a capture to its summary: analyse each group of sources, and fold the results together."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from gpugauge.analysis import caveats
from gpugauge.analysis.breakdown.busy import WorkByName
from gpugauge.analysis.breakdown.lines import CodeTimes
from gpugauge.analysis.distributed.matching import Collectives
from gpugauge.analysis.distributed.ranks import missing_ranks, rank_table
from gpugauge.analysis.findings.frames import frame_rate_finding, stutter_finding
from gpugauge.analysis.findings.rules import ranked
from gpugauge.analysis.findings.straggler import Job, find_straggler, with_straggler
from gpugauge.analysis.frames.results import FrameCounter, FrameSummary
from gpugauge.analysis.kernels.groups import kernel_groups
from gpugauge.analysis.results import (
    BudgetPart,
    DeviceSummary,
    Finding,
    MeasurementSummary,
    MemorySummary,
    ProcessSummary,
    QueueSummary,
    ScopeSummary,
    SteadyStep,
    Summary,
)
from gpugauge.analysis.summary.counters import CounterShares
from gpugauge.analysis.summary.flames import StackTimes
from gpugauge.analysis.summary.group_figures import GroupFigures, analyse_group
from gpugauge.capture.measurements import Stored, read_measurements
from gpugauge.capture.reader import CaptureReader
from gpugauge.model.errors import InputError, NoWorkError
from gpugauge.model.locations import Location
from gpugauge.model.names import process_name
from gpugauge.model.source import Device
from gpugauge.model.tables import FOREVER
from gpugauge.model.units import duration, listed
from gpugauge.parallel.local import Map
from gpugauge.query.catalogue import ProcessInfo
from gpugauge.query.groups import plan_groups
from gpugauge.query.selection import EVERYTHING, Selection

# Each of a thousand ranks can have a note on its steps.
_MOST_NOTES = 5


def summarise(
    capture: CaptureReader,
    selection: Selection = EVERYTHING,
    map: Map = map,
    stored: Sequence[Stored] | None = None,
    stacks: StackTimes | None = None,
) -> Summary:
    """The summary of the selected part of a capture.

    `map` may run the groups anywhere, but must give their results in order. `stored` are the capture's
    measurements, if the caller has read them. The time by whole stack is added to `stacks`, if that is given.
    """
    sources = capture.sources
    rank_count = len({source.rank for source in sources} - {None})
    whole = _Whole()
    analyse = partial(analyse_group, selection, rank_count > 1, stacks is not None)
    for figures in map(analyse, plan_groups(capture, selection)):
        whole.add(figures)
        if stacks is not None:
            stacks.update(figures.stacks)
    stored = read_measurements(capture) if stored is None else stored
    measurements = [
        _measurement(one) for one in stored if selection.wants(one.source.pid, one.source.program)
    ]
    if not (whole.processes or measurements or whole.memory or whole.findings):
        raise NoWorkError(_why_nothing(capture, selection, whole))

    if selection.frame_on and not any(stream.origin == "pattern" for stream in whole.frames):
        raise InputError(
            f"No kernel or scope of {capture.name} matches {selection.frame_on!r}. Leave out --frame-on to "
            "see their names, and the steps that are found without it."
        )

    lateness, missing = whole.collectives.lateness(), missing_ranks(sources)
    ranks = rank_table(sources, whole.devices, whole.processes, lateness)
    steady, budget = whole.budget or (None, [])
    job, work = Job(ranks, lateness, whole.lines_by_rank, steady), whole.work.summaries()
    findings = [
        *whole.findings,
        *filter(
            None, [stutter_finding(whole.frames, whole.findings), frame_rate_finding(whole.frames, work)]
        ),
    ]
    if straggler := find_straggler(job):
        findings = with_straggler(findings, straggler, job)
    return Summary(
        name=capture.name,
        from_ns=None if selection.from_ns == -FOREVER else selection.from_ns,
        to_ns=None if selection.to_ns == FOREVER else selection.to_ns,
        process=selection.process,
        work_count=sum(device.work_count for device in whole.devices),
        warnings=[
            *caveats.software_warnings(sources),
            *caveats.source_warnings(sources),
            *caveats.no_work_warnings(capture),
            *caveats.work_warnings(whole.devices, whole.without_times),
            *caveats.rank_warnings(missing, rank_count, whole.collectives.ranks, lateness.compared),
            *caveats.pattern_warnings(selection.communication, work),
            *list(whole.notes)[:_MOST_NOTES],
            *caveats.measurement_warnings(measurements),
        ],
        findings=ranked(findings, len(whole.devices)),
        devices=whole.devices,
        queues=whole.queues,
        processes=sorted(whole.processes, key=lambda p: (-(p.busy_ns or 0), -(p.frames or 0), p.pid or 0)),
        scopes=whole.counters.in_scopes(whole.scopes()),
        work=whole.counters.in_work(work),
        frames=sorted(whole.frames, key=lambda stream: (-stream.count, stream.pid or 0, stream.stream or "")),
        frame_counters=whole.frame_counters,
        ranks=ranks,
        missing_ranks=missing,
        collectives=lateness.collectives or None,
        collectives_matched_by=lateness.matched_by,
        straggler=straggler.rank if straggler else None,
        measurements=measurements,
        steady=steady,
        budget=budget,
        lines=whole.counters.in_lines(whole.code.line_summaries()),
        functions=whole.code.function_summaries(),
        modules=whole.code.module_summaries(),
        memory=max(whole.memory, key=lambda memory: memory.peak_bytes, default=None),
        checksums=whole.code.checksums,
    )


@dataclass
class _Whole:
    """Keeps a few rows for each group, and merges what is large."""

    devices: list[DeviceSummary] = field(default_factory=list)
    queues: list[QueueSummary] = field(default_factory=list)
    processes: list[ProcessSummary] = field(default_factory=list)
    frames: list[FrameSummary] = field(default_factory=list)
    frame_counters: list[FrameCounter] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    first_scopes: list[ScopeSummary] = field(default_factory=list)
    merged_scopes: dict[tuple[str, ...], ScopeSummary] = field(
        default_factory=dict
    )  # once two groups have some
    work: WorkByName = field(default_factory=WorkByName)
    collectives: Collectives = field(default_factory=Collectives)
    code: CodeTimes = field(default_factory=CodeTimes)
    counters: CounterShares = field(default_factory=CounterShares)
    memory: list[MemorySummary] = field(default_factory=list)
    budget: tuple[SteadyStep, list[BudgetPart]] | None = None  # of the first group that has steps
    lines_by_rank: dict[int, dict[Location, int]] = field(default_factory=dict)
    without_times: int = 0
    notes: dict[str, None] = field(default_factory=dict)
    all_processes: list[ProcessInfo] = field(default_factory=list)
    edges_ns: list[int] = field(default_factory=list)

    def add(self, group: GroupFigures) -> None:
        self.devices += group.devices
        self.queues += group.queues
        self.processes += group.processes
        self.frames += group.frames
        self.frame_counters += group.frame_counters
        self.findings += group.findings
        self._add_scopes(group.scopes)
        self.notes |= dict.fromkeys(group.notes)
        self.lines_by_rank |= group.lines_by_rank
        self.code.merge(group.code)
        self.counters.merge(group.counters)
        self.memory += group.memory
        self.budget = self.budget or group.budget
        if len(self.work.names):
            self.work.merge(group.work)
        else:
            self.work = group.work
        for rank, rows in group.collectives.items():
            self.collectives.add(rank, rows)
        self.without_times += group.without_times
        self.all_processes += group.all_processes
        self.edges_ns += group.edges_ns

    def _add_scopes(self, scopes: list[ScopeSummary]) -> None:
        if not self.first_scopes:
            self.first_scopes = scopes
        elif scopes:
            merged = self.merged_scopes = self.merged_scopes or {one.levels: one for one in self.first_scopes}
            for scope in scopes:
                merged[scope.levels] = _sum(merged[scope.levels], scope) if scope.levels in merged else scope

    def scopes(self) -> list[ScopeSummary]:
        return sorted(self.merged_scopes.values(), key=lambda scope: -scope.busy_ns) or self.first_scopes


def _sum(one: ScopeSummary, other: ScopeSummary) -> ScopeSummary:
    def known_sum(a: int | None, b: int | None) -> int | None:
        return None if a is None and b is None else (a or 0) + (b or 0)

    return ScopeSummary(
        path=one.path,
        levels=one.levels,
        calls=known_sum(one.calls, other.calls),
        host_ns=known_sum(one.host_ns, other.host_ns),
        work_count=one.work_count + other.work_count,
        busy_ns=one.busy_ns + other.busy_ns,
        idle_ns=known_sum(one.idle_ns, other.idle_ns),
    )


def _measurement(stored: Stored) -> MeasurementSummary:
    figures = stored.figures
    device = next(iter(stored.source.devices), Device())
    return MeasurementSummary(
        name=figures.name,
        params=dict(figures.params),
        device=device.name,
        software=device.software,
        time=figures.time,
        span=figures.span,
        host=figures.host,
        converged=figures.converged,
        conditions=figures.conditions,
        counters={name: counter.value for name, counter in figures.counters.items()},
        notes=list(figures.notes),
        kernels=[group for group in kernel_groups(figures) if group.verdict or group.causes],
        checksums=dict(figures.checksums),
    )


def _why_nothing(capture: CaptureReader, selection: Selection, whole: _Whole) -> str:
    known = whole.all_processes
    if known and not any(selection.wants(process.pid, process.name) for process in known):
        names = (process_name(p.name, p.pid) for p in known if p.name or p.pid is not None)
        choice = listed(list(dict.fromkeys(names)), 30) or "none that it can name"
        return f"{capture.name} has no process {selection.process!r} that used the GPU. It has: {choice}."
    of_process = f" of {selection.process}" if selection.process else ""
    if whole.edges_ns and selection.has_window:
        return (
            f"{capture.name} has no GPU work or whole frame{of_process} in that window. "
            f"It runs from {duration(min(whole.edges_ns))} to {duration(max(whole.edges_ns))}."
        )
    reasons = dict.fromkeys(source.no_work_reason for source in capture.sources if source.no_work_reason)
    caveat = [*caveats.source_warnings(capture.sources), *caveats.work_warnings([], whole.without_times)]
    said = [] if whole.edges_ns else list(reasons)[:3]
    return "\n".join(
        [f"{capture.name} holds no GPU work, frames or measurements{of_process}.", *said, *caveat]
    )
