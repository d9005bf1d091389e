"""Everything that can be worked out from one group of sources. This is what runs on a worker."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from gpugauge.analysis.breakdown.budget import Part, budget
from gpugauge.analysis.breakdown.busy import WorkByName
from gpugauge.analysis.breakdown.counters import Counters, DeviceCounters
from gpugauge.analysis.breakdown.lines import CodeTimes, code_times
from gpugauge.analysis.breakdown.memory import Memory
from gpugauge.analysis.breakdown.one_pass import Breakdown
from gpugauge.analysis.findings.busy import few_sms
from gpugauge.analysis.findings.evidence import Evidence
from gpugauge.analysis.findings.memory import memory_findings
from gpugauge.analysis.findings.rules import device_findings
from gpugauge.analysis.frames.counters import frame_counters
from gpugauge.analysis.frames.results import FrameCounter, FrameSummary
from gpugauge.analysis.frames.streams import Stream
from gpugauge.analysis.frames.stutters import (
    contenders_from_frames,
    contenders_from_work,
    find_growth,
    find_stutters,
)
from gpugauge.analysis.frames.times import frame_summary
from gpugauge.analysis.results import (
    BudgetPart,
    DeviceSummary,
    Finding,
    MemorySummary,
    ProcessSummary,
    QueueSummary,
    ScopeSummary,
    SteadyStep,
)
from gpugauge.analysis.summary.counters import CounterShares, counter_notes
from gpugauge.analysis.summary.flames import StackTimes, WorkWithoutStack, stack_times
from gpugauge.columns.arrays import Rows, join
from gpugauge.columns.codes import sums
from gpugauge.model.locations import Location
from gpugauge.model.source import BUSY_IS_UPPER_BOUND, Device
from gpugauge.query.catalogue import ProcessInfo
from gpugauge.query.groups import Group
from gpugauge.query.scan import FARTHEST_NS
from gpugauge.query.selection import Selection

_MOST_LINES_OF_A_RANK = 30
_MOST_NAMES_OF_A_FLAME_GRAPH = 100_000


@dataclass(frozen=True)
class GroupFigures:
    devices: list[DeviceSummary]
    queues: list[QueueSummary]
    processes: list[ProcessSummary]
    scopes: list[ScopeSummary]
    work: WorkByName
    frames: list[FrameSummary]
    frame_counters: list[FrameCounter]
    findings: list[Finding]
    budget: tuple[SteadyStep, list[BudgetPart]] | None
    code: CodeTimes
    counters: CounterShares
    memory: list[MemorySummary]  # of each source that has any
    stacks: StackTimes | None
    collectives: dict[int, Rows]  # by rank
    lines_by_rank: dict[int, dict[Location, int]]
    without_times: int
    notes: list[str]
    # These two ignore the user's choice, for the message when that leaves nothing.
    all_processes: list[ProcessInfo]
    edges_ns: list[int]


def analyse_group(selection: Selection, several_ranks: bool, by_stack: bool, group: Group) -> GroupFigures:
    breakdown = Breakdown(group, selection, several_ranks)
    stackless = WorkWithoutStack(breakdown.catalogue)
    breakdown.count(*[stackless] * by_stack)
    # With a scope for each request, a flame graph would take long and show nothing.
    by_stack &= (
        len(breakdown.catalogue.scopes) + len(breakdown.catalogue.names) < _MOST_NAMES_OF_A_FLAME_GRAPH
    )
    used = [code for code in breakdown.catalogue.users if breakdown.devices.count[code]]
    counters = Counters(breakdown)
    found = [(code, _device(breakdown, code, counters.devices.get(code))) for code in used]
    devices = dict(sorted(found, key=lambda pair: (pair[1].rank or 0, pair[1].index or 0, pair[1].label)))
    streams = breakdown.frames.streams()
    evidence = [_evidence(breakdown, *pair) for pair in devices.items()]
    memories = [
        Memory(member, breakdown.stacks, breakdown.steady, selection)
        for member in group
        if member.parts["allocations"] and selection.wants(member.source.pid, member.source.program)
    ]
    sampled = [
        (device, counters.devices[code]) for code, device in devices.items() if code in counters.devices
    ]
    return GroupFigures(
        devices=list(devices.values()),
        queues=_queues(breakdown, devices),
        processes=_processes(breakdown, streams),
        scopes=breakdown.scopes.summaries(),
        work=breakdown.work,
        frames=_frames(breakdown, streams),
        frame_counters=frame_counters(group, selection),
        findings=[
            *(finding for seen in evidence for finding in device_findings(seen)),
            *filter(None, (few_sms(seen, counters) for seen in evidence)),
            *(finding for memory in memories for finding in memory_findings(memory)),
        ],
        budget=_budget(breakdown, devices, counters),
        counters=CounterShares.of(counters),
        memory=list(filter(None, (memory.summary() for memory in memories))),
        code=code_times(
            breakdown.stacks,
            breakdown.sites,
            list(breakdown.ledger.values()),
            breakdown.catalogue,
            breakdown.steady.steps,
        ),
        stacks=stack_times(breakdown, stackless) if by_stack else None,
        collectives={rank: join(rows) for rank, rows in breakdown.collectives.items()},
        lines_by_rank=_lines_by_rank(breakdown) if several_ranks else {},
        without_times=breakdown.without_times,
        notes=[*breakdown.frames.notes, *(note for pair in sampled for note in counter_notes(*pair))],
        all_processes=breakdown.catalogue.processes.keys,
        edges_ns=_edges(breakdown, streams),
    )


def _device(breakdown: Breakdown, code: int, sampled: DeviceCounters | None) -> DeviceSummary:
    users, mix = list(breakdown.catalogue.users[code].values()), breakdown.mix
    member, index = users[0]
    device = member.device(index) or Device()
    ranks = {user.source.rank for user, _ in users}
    return DeviceSummary(
        name=device.name,
        label=breakdown.catalogue.device_label(code),
        rank=member.source.rank if len(ranks) == 1 else None,
        host=member.source.host,
        uuid=device.uuid,
        index=index,
        work_count=breakdown.devices.count[code],
        start_ns=mix.first_ns[code],
        span_ns=mix.last_ns[code] - mix.first_ns[code],
        busy_ns=breakdown.devices.busy_ns[code],
        window_ns=breakdown.active.length,
        idle_ns=breakdown.whole_devices.idle_ns(code),
        busy_share=breakdown.devices.share(code),
        comm_ns=mix.comm_ns[code],
        overlap_ns=mix.overlap_ns[code],
        copy_ns=mix.copy_ns[code],
        busy_is_upper_bound=any(BUSY_IS_UPPER_BOUND in user.source.flags for user, _ in users),
        software=device.software,
        counters=sampled.whole.figures() if sampled else None,
        sampled_ns=round(sampled.whole.time_ns) if sampled else None,
    )


def _queues(breakdown: Breakdown, devices: dict[int, DeviceSummary]) -> list[QueueSummary]:
    keys, queues, queueing = breakdown.catalogue.queues.keys, breakdown.queues, breakdown.queueing
    latencies, places = queueing.latency.quantiles(len(keys)), list(devices)
    used = [(code, device, name) for code, (device, name) in enumerate(keys) if queues.count[code]]
    used.sort(key=lambda queue: (places.index(queue[1]), -queues.busy_ns[queue[0]], queue[2] or ""))
    return [
        QueueSummary(
            name=name,
            device=devices[device].label,
            work_count=queues.count[code],
            busy_ns=queues.busy_ns[code],
            idle_ns=queues.idle_ns(code),
            busy_share=queues.share(code),
            latency=latencies[code],
            mean_depth=queueing.mean_depth(code),
            max_depth=queueing.max_depth[code] or None,
        )
        for code, device, name in used
    ]


def _processes(breakdown: Breakdown, streams: list[Stream]) -> list[ProcessSummary]:
    """In a trace of frames alone, a process's busy time is what its frames say."""
    frames: Counter[int] = Counter()
    stated_ns: Counter[int] = Counter()
    for stream in streams:
        frames[stream.process] += stream.count
        if (known := stream.rows["chosen"] & (stream.rows["gpu"] >= 0)).any():
            stated_ns[stream.process] += int(stream.rows["gpu"].sum(where=known))
    work, has_work, wanted = (
        breakdown.processes,
        bool(breakdown.bundles),
        breakdown.catalogue.wanted_processes(),
    )
    return [
        ProcessSummary(
            **vars(process),
            work_count=work.count[code],
            busy_ns=work.busy_ns[code] if has_work else stated_ns.get(code),
            idle_ns=work.idle_ns(code) if has_work else None,
            busy_share=work.share(code) if has_work else None,
            frames=frames[code] if streams else None,
        )
        for code, process in enumerate(breakdown.catalogue.processes.keys)
        if wanted[code] and (work.count[code] or frames[code])
    ]


def _frames(breakdown: Breakdown, streams: list[Stream]) -> list[FrameSummary]:
    processes, wanted = breakdown.catalogue.processes.keys, breakdown.catalogue.wanted_processes()
    judged = [(s, find_stutters(s, processes[s.process])) for s in streams if wanted[s.process]]
    stutters = [found for _, found in judged if found]
    for found in stutters:
        found.grown = find_growth(found, breakdown.group, breakdown.catalogue)
    if stutters and len(processes) > 1:
        edges_ns = _edges(breakdown, streams)
        span_ns = max(edges_ns) - min(edges_ns)
        if breakdown.bundles:
            contenders_from_work(stutters, breakdown.read_again(), breakdown.devices_of, span_ns)
        else:
            contenders_from_frames(stutters, streams, span_ns)
    return [summary for stream, found in judged if (summary := frame_summary(stream, found, processes))]


def _evidence(breakdown: Breakdown, code: int, device: DeviceSummary) -> Evidence:
    steady, tracer_ns = breakdown.steady, breakdown.ledger[code][Part.TRACER].total_ns
    first_ns, last_ns = device.start_ns, device.start_ns + device.span_ns
    steady_ns = steady.window.length if steady.steps else steady.window.between(first_ns, last_ns)
    return Evidence(device, code, breakdown, steady_ns - tracer_ns, steady.steps)


def _budget(
    breakdown: Breakdown, devices: dict[int, DeviceSummary], counters: Counters
) -> tuple[SteadyStep, list[BudgetPart]] | None:
    """That of the busiest device."""
    steady = breakdown.steady
    computing = [code for code in devices if breakdown.mix.compute_ns[code]]
    if not steady.steps or not computing:
        return None
    code = max(computing, key=lambda code: devices[code].busy_ns)
    accounts, sampled = breakdown.ledger[code], counters.devices.get(code)
    step = SteadyStep(
        device=devices[code].label,
        count=steady.steps,
        time_ns=steady.window.length // steady.steps,
        tracer_ns=accounts[Part.TRACER].total_ns // steady.steps if breakdown.launch_overhead_ns else None,
        from_ns=int(steady.window.start[0]),
        counters=sampled.steady.figures(steady.window.length / steady.steps) if sampled else None,
    )
    return step, budget(accounts, steady.window.length, steady.steps)


def _lines_by_rank(breakdown: Breakdown) -> dict[int, dict[Location, int]]:
    """Each rank's steady time on its heaviest lines, without its communication."""
    stacks, catalogue = breakdown.stacks, breakdown.catalogue
    by_rank: defaultdict[int | None, Counter[Location | None]] = defaultdict(Counter)
    for code, site in enumerate(breakdown.sites.sites.keys):
        if not catalogue.selection.is_communication(catalogue.names.keys[site.name][0]):
            line = stacks.locations.keys[stacks.line[site.stack]]
            by_rank[catalogue.processes.keys[site.process].rank][line] += breakdown.sites.steady_ns[code]
    for process, by_stack in breakdown.gaps.own_by_process.items():
        by_line = sums(stacks.line, by_stack.array(len(stacks))).tolist()
        by_rank[catalogue.processes.keys[process].rank].update(
            dict(zip(stacks.locations.keys, by_line, strict=False))
        )
    return {
        rank: {line: ns for line, ns in lines.most_common(_MOST_LINES_OF_A_RANK) if line}
        for rank, lines in by_rank.items()
        if rank is not None
    }


def _edges(breakdown: Breakdown, streams: list[Stream]) -> list[int]:
    edges = [edge for member in breakdown.group for edge in member.work_extent_ns or ()]
    for rows in (stream.rows for stream in streams):
        edges += [*rows["start"][:1].tolist(), *rows["end"][-1:].tolist()]
    return [edge for edge in edges if abs(edge) < FARTHEST_NS]
