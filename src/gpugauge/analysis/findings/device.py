"""What wastes one device's time, in plain words."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from gpugauge.analysis.results import DeviceSummary, Finding, FindingKind
from gpugauge.analysis.summary.gaps import LONG_GAP_NS, DeviceGaps, Lost
from gpugauge.analysis.summary.throttling import Throttling
from gpugauge.analysis.summary.top_work import readable
from gpugauge.model.units import counted, duration, percent
from gpugauge.query.catalogue import Catalogue

# Of the time from a device's first work to its last. Less is not worth a user's afternoon.
_WORTH_SAYING = 0.05
# Kernels that wait in a full queue still lie 1 to 2 µs apart, so small shares of short gaps prove nothing.
_WORTH_SAYING_OF_LAUNCHES, _WORTH_GUESSING_OF_LAUNCHES = 0.1, 0.3
_WORTH_SAYING_OF_CLOCK = 0.02
# Fewer launches than this show no rate.
_FEWEST_LAUNCH_GAPS = 10
# Long gaps look like start-up if nearly all of their time has passed while this share is still to come.
_NEARLY_ALL, _WORTH_A_WINDOW = 0.98, 0.15


@dataclass(frozen=True)
class Evidence:
    device: DeviceSummary
    active_ns: int  # from the first work to the last, inside the window
    steady_ns: int  # the same without a recording's first step, whose gaps are not judged
    compute_ns: int
    transfers: int
    exposed_transfer_ns: int
    gaps: DeviceGaps
    long_gaps_by_scope: Mapping[str, int]  # by the scopes that were open on the host
    throttling: Throttling | None
    catalogue: Catalogue
    without_first_step: bool = False

    def share(self, time_ns: float) -> float:
        return min(1.0, time_ns / self.active_ns)

    def part(self, time_ns: int) -> str:
        return f"{duration(time_ns)} ({percent(self.share(time_ns))})"

    def finding(
        self, kind: FindingKind, lost_ns: int | None, title: str, evidence: str, step: str
    ) -> Finding:
        share = None if lost_ns is None else self.share(lost_ns)
        evidence += " The first step is left out." * self.without_first_step
        return Finding(
            kind=kind, title=title, at_stake_ns=lost_ns, share=share, evidence=evidence, next_step=step
        )

    def launched_in(self, lost: Lost) -> str:
        paths = self.catalogue.scopes.keys
        by_path: dict[str, int] = {}
        for code, lost_ns in lost.by_scope.items():
            levels = (paths[code] or "").split("/")
            for path in ("/".join(levels[: depth + 1]) for depth in range(len(levels))):
                by_path[path] = by_path.get(path, 0) + lost_ns
        main = _main_scope(by_path, lost.total_ns)
        return f' {duration(by_path[main])} of that came before work of the scope "{main}".' if main else ""


def device_findings(seen: Evidence) -> Iterator[Finding]:
    if seen.steady_ns:
        steady = replace(seen, active_ns=seen.steady_ns, without_first_step=seen.steady_ns < seen.active_ns)
        yield from filter(None, (rule(steady) for rule in (_launch_bound, _idle_gaps, _synchronisation)))
    if seen.active_ns:
        yield from filter(None, (rule(seen) for rule in (_communication, _copies, _throttling)))


def _main_scope(by_path: Mapping[str, int], total_ns: int) -> str | None:
    """The innermost scope with half of the total or, failing that, the one with most if that is a fifth."""
    paths = sorted(path for path, lost_ns in by_path.items() if path and lost_ns >= total_ns / 5)
    halves = [path for path in paths if by_path[path] >= total_ns / 2]
    if halves:
        return max(halves, key=lambda path: (path.count("/"), by_path[path]))
    return max(paths, key=lambda path: (by_path[path], path.count("/")), default=None)


def _launch_bound(seen: Evidence) -> Finding | None:
    lost, least = seen.gaps.launch, _WORTH_SAYING_OF_LAUNCHES
    title, why = "The host cannot launch work fast enough", "with nothing queued"
    if seen.gaps.unexplained.total_ns > lost.total_ns:
        lost, least = seen.gaps.unexplained, _WORTH_GUESSING_OF_LAUNCHES
        title, why = "The host probably cannot launch work fast enough", "(the trace lacks the launch times)"
    if seen.share(lost.total_ns) < least or lost.count < _FEWEST_LAUNCH_GAPS:
        return None
    device = seen.device
    return seen.finding(
        "launch_bound",
        lost.total_ns,
        title,
        f"{device.label} was idle for {seen.part(lost.total_ns)} in {counted(lost.count, 'short gap')} "
        f"{why}. They last {duration(lost.total_ns / lost.count)} on average, and a piece of work "
        f"{duration(device.busy_ns / device.work_count)}.{seen.launched_in(lost)}",
        "Launch fewer and larger kernels: capture a CUDA or HIP graph, fuse operations (torch.compile), "
        "or raise the batch size.",
    )


def _idle_gaps(seen: Evidence) -> Finding | None:
    gaps, lost = seen.gaps, seen.gaps.long
    if seen.share(lost.total_ns) < _WORTH_SAYING:
        return None
    length_ns, at_ns, name = gaps.longest
    scope = _main_scope(seen.long_gaps_by_scope, lost.total_ns)
    where = seen.launched_in(lost)
    step = "Put gpugauge.scope or an NVTX range around the host's code to see what it does then."
    if scope:
        where = (
            f' The host was in the scope "{scope}" for {duration(seen.long_gaps_by_scope[scope])} of that.'
        )
        step = f'Speed up the host in "{scope}", or do that work ahead of time (prefetch, more workers).'
    if gaps.long_queued_ns > lost.total_ns / 2:
        where += f" For {duration(gaps.long_queued_ns)} the next work had been submitted already."
        step = (
            "Look for what that work waited on: a launch that loaded code, an event, a host callback, "
            "or another program on this GPU."
        )
    return seen.finding(
        "idle_gaps",
        lost.total_ns,
        "The GPU stands idle in long gaps" + (f', above all in the scope "{scope}"' if scope else ""),
        f"{seen.device.label} was idle for {seen.part(lost.total_ns)} in {counted(lost.count, 'gap')} of "
        f"{LONG_GAP_NS / 1e6:g} ms or more. The longest, {duration(length_ns)}, began at {duration(at_ns)} "
        f"and ended with {readable(*seen.catalogue.names.keys[name])}.{where}",
        step + _start_up_advice(seen),
    )


def _start_up_advice(seen: Evidence) -> str:
    until_ns = seen.gaps.long_until_ns(_NEARLY_ALL)
    if seen.share(seen.gaps.last_ns - until_ns) >= _WORTH_A_WINDOW:
        moment = f"{until_ns / 1e9:.2f}"
        return (
            f" Nearly all of that time lies before {moment} s. If it is start-up, leave it out with "
            f"--from {moment}s."
        )
    return "" if seen.without_first_step else " If it is start-up, leave it out with --from."


def _synchronisation(seen: Evidence) -> Finding | None:
    lost = seen.gaps.sync
    if seen.share(lost.total_ns) < _WORTH_SAYING:
        return None
    call = seen.catalogue.calls.keys[seen.gaps.sync_by_call.most_common(1)[0][0]]
    return seen.finding(
        "synchronisation",
        lost.total_ns,
        "Blocking synchronisation lets the GPU run dry",
        f"The host waited for {seen.device.label} to finish {counted(lost.count, 'time')}, mostly in {call}. "
        f"The GPU was then idle for {seen.part(lost.total_ns)} until more work came.{seen.launched_in(lost)}",
        "Keep results on the GPU and read them less often. In PyTorch, .item(), .cpu() and printing a tensor "
        'all wait; torch.cuda.set_sync_debug_mode("warn") finds them.',
    )


def _communication(seen: Evidence) -> Finding | None:
    device = seen.device
    exposed_ns = device.comm_ns - device.overlap_ns
    if seen.share(exposed_ns) < _WORTH_SAYING or not seen.compute_ns:
        return None
    return seen.finding(
        "exposed_communication",
        exposed_ns,
        "Communication is not hidden behind compute",
        f"{device.label} communicated for {duration(device.comm_ns)}, and for {seen.part(exposed_ns)} "
        "no other kernel ran. That includes waiting for other ranks.",
        "Start collectives earlier and on their own stream, or send less (gradient accumulation, lower "
        "precision). If one rank is late, a summary of all ranks together names it.",
    )


def _copies(seen: Evidence) -> Finding | None:
    if seen.share(seen.exposed_transfer_ns) < _WORTH_SAYING or not seen.compute_ns:
        return None
    return seen.finding(
        "blocking_copies",
        seen.exposed_transfer_ns,
        "Copies hold up compute",
        f"{seen.device.label} made {counted(seen.transfers, 'copy', 'copies')} to or from the host, and for "
        f"{seen.part(seen.exposed_transfer_ns)} no kernel ran beside them.",
        "Copy from pinned memory on a stream of its own, one batch ahead, or keep the data on the GPU.",
    )


def _throttling(seen: Evidence) -> Finding | None:
    held = seen.throttling
    if held is None or seen.share(held.throttled_ns) < _WORTH_SAYING:
        return None
    lost_ns, clocks = None, "" if held.clock_mhz is None else f", at {held.clock_mhz:,.0f} MHz"
    if held.clock_mhz is not None and held.free_clock_mhz:
        busy_share = seen.share(seen.device.busy_ns)
        lost_ns = int(held.throttled_ns * busy_share * (1 - held.clock_mhz / held.free_clock_mhz))
        clocks += f" where it can reach {held.free_clock_mhz:,.0f} MHz"
        if seen.share(lost_ns) < _WORTH_SAYING_OF_CLOCK:
            return None
    return seen.finding(
        "throttling",
        lost_ns,
        f"The GPU was throttled ({', '.join(held.reasons)})",
        f"{seen.device.label} held its clock down for {seen.part(held.throttled_ns)}{clocks}.",
        "Check the power limit and the cooling (nvidia-smi -q -d POWER,TEMPERATURE,PERFORMANCE), and compare "
        "timings only between runs at the same clock.",
    )
