"""Gives each kernel of a measurement its occupancy, its stalls by line and its causes."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from gpugauge.analysis.kernels.causes import LEAST_NS, LEAST_SHARE, faults
from gpugauge.analysis.kernels.costs import ATTAINABLE, Fault, Launch, counts_by_launch, theoretical_occupancy
from gpugauge.analysis.kernels.next_steps import next_step
from gpugauge.analysis.kernels.verdicts import busy_shares
from gpugauge.columns.arrays import Floats, Ints
from gpugauge.model.causes import Cause, Line
from gpugauge.model.counters import SAMPLED_ISSUE
from gpugauge.model.instructions import KernelProfile, Op, SmLimits
from gpugauge.model.locations import Location
from gpugauge.model.measurement import Dispatch, Estimate
from gpugauge.model.names import short_name

# Lines with less of a kernel's samples than this are left out.
_LEAST_LINE_SHARE = 0.001
# The rare paths of sinf and the like have up to 40 bytes.
_LEAST_LOCAL_BYTES = 64
# One of these causes that saves this much leaves no room for a larger one.
_SEEN_IN_SAMPLES, _MOST_OF_THE_TIME = ("spills", "atomics", "double_precision"), 2 / 3
_ALIKE = 1.1  # the ratio of times
# Among more names than these, one needs this share of the time to be explained.
_FEW_NAMES, _LEAST_TIME = 10, 0.005


def worth_explaining(dispatches: Sequence[Dispatch]) -> list[Dispatch]:
    """The kernels of the names that take the time."""
    kernels = [each for each in dispatches if each.kind == "kernel"]
    time_ns: dict[str, float] = defaultdict(float)
    for each in kernels:
        time_ns[each.name] += each.time.value * each.calls
    least_ns = _LEAST_TIME * sum(time_ns.values()) if len(time_ns) > _FEW_NAMES else 0.0
    return [each for each in kernels if time_ns[each.name] >= least_ns]


def needs_counts(kernel: Dispatch) -> bool:
    """Whether counts for each instruction could change what an explained kernel is found to suffer from."""
    at_roof = busy_shares(kernel).get("tensor cores", 0.0) >= ATTAINABLE * (1 - LEAST_SHARE)
    is_sure = any(
        cause.kind in _SEEN_IN_SAMPLES and (cause.at_stake_ns or 0) >= _MOST_OF_THE_TIME * kernel.time.value
        for cause in kernel.causes
    )
    return bool(kernel.stalls) and not (
        at_roof or is_sure or kernel.graph or kernel.time.value < 2 * LEAST_NS
    )


def explained(
    dispatches: Sequence[Dispatch],
    profiles: Mapping[int, KernelProfile],
    sm: SmLimits,
    file_name: Callable[[str], str],
) -> tuple[Dispatch, ...]:
    """The dispatches with their occupancy, stalls, lines and causes.

    `profiles` are by a dispatch's index, and several may share one. `file_name` shortens a source's path.
    """
    done = {each.index: _with_occupancy(each, sm) for each in dispatches}
    launches = defaultdict(list)
    for index, profile in profiles.items():
        launches[profile].append(replace(done[index], local_bytes=profile.local_bytes))
    for profile, kernels in launches.items():
        if profile.sampled.any():
            done |= {each.index: each for each in _with_samples(kernels, profile, sm, file_name)}
        else:
            done |= {
                each.index: replace(each, causes=_unsampled_causes(each, profile, file_name))
                for each in kernels
            }
    return tuple(done.values())


def _with_occupancy(dispatch: Dispatch, sm: SmLimits) -> Dispatch:
    found = theoretical_occupancy(dispatch, sm)
    return replace(dispatch, occupancy=found.share, occupancy_limit=found.limit) if found else dispatch


def _with_samples(
    kernels: Sequence[Dispatch], profile: KernelProfile, sm: SmLimits, file_name: Callable[[str], str]
) -> Iterator[Dispatch]:
    """Explain the launches of one kernel. Those of one shape and about the same time are judged once."""
    stalls, lines = _by_reason(profile, profile.sampled.sum(axis=0)), _lines(profile, file_name)
    own_counts = profile.counts and counts_by_launch(profile.counts, kernels)
    known = {SAMPLED_ISSUE: 100 * profile.issuing, "sm_count": sm.count}
    by_samples = {name: Estimate(value, -math.inf, math.inf, 1, False) for name, value in known.items()}
    judged: dict[object, list[tuple[Cause, float]]] = {}
    for at, each in enumerate(kernels):
        busy = busy_shares(each)
        kernel = each if busy else replace(each, counters={**each.counters, **by_samples})
        time_ns = kernel.time.value
        alike = (kernel.grid, kernel.block, kernel.shared_bytes, round(math.log(max(time_ns, 1), _ALIKE)))
        if alike not in judged and (occupancy := theoretical_occupancy(kernel, sm)):
            busy = busy or {"instruction issue": profile.issuing}
            found = faults(
                Launch(kernel, profile, occupancy, sm, own_counts(at) if own_counts else None, busy)
            )
            judged[alike] = [
                (_cause(kind, fault, kernel, profile, file_name), fault.saving)
                for kind, fault in found.items()
            ]
        causes = (
            replace(cause, at_stake_ns=round(saving * time_ns)) for cause, saving in judged.get(alike, ())
        )
        yield replace(kernel, stalls=stalls, lines=lines, causes=tuple(causes))


def _unsampled_causes(
    kernel: Dispatch, profile: KernelProfile, file_name: Callable[[str], str]
) -> tuple[Cause, ...]:
    """The causes that the code alone shows, for where the driver denies samples."""
    if (kernel.local_bytes or 0) < _LEAST_LOCAL_BYTES:
        return ()
    evidence = (
        f"Each thread has {kernel.local_bytes:,} bytes of local memory beside its {kernel.registers} "
        "registers. Without samples, it is not known how much it uses them."
    )
    location = _location(kernel, profile, (profile.ops == Op.LOCAL).astype(float), file_name)
    return (Cause("spills", evidence, next_step("spills", profile.language), None, location),)


def _cause(
    kind: str, fault: Fault, kernel: Dispatch, profile: KernelProfile, file_name: Callable[[str], str]
) -> Cause:
    step = next_step(fault.variant or kind, profile.language)
    return Cause(kind, fault.evidence, step, None, _location(kernel, profile, fault.blame, file_name))


def _location(
    kernel: Dispatch, profile: KernelProfile, blame: Floats | None, file_name: Callable[[str], str]
) -> Location | None:
    """The line with the most blame, or else the kernel's first."""
    if not profile.lines:
        return None
    path, line = profile.lines[
        0 if blame is None else int(_by_line(profile, profile.blamed_line_of, blame).argmax())
    ]
    return Location(file_name(path), line, short_name(kernel.name))


def _lines(profile: KernelProfile, file_name: Callable[[str], str]) -> tuple[Line, ...]:
    total = max(profile.sampled.sum(), 1)
    lines = []
    for (path, line), blamed, sampled in zip(
        profile.lines,
        _by_line(profile, profile.blamed_line_of, profile.blamed),
        _by_line(profile, profile.line_of, profile.sampled.sum(axis=1)) / total,
        strict=True,
    ):
        if max(blamed.sum() / total, sampled) >= _LEAST_LINE_SHARE:
            # A line that only waits has a reason all the same, or a capture would have no row for it.
            stalls = _by_reason(profile, blamed) or {"selected": 0.0}
            lines.append(Line(file_name(path), line, sum(stalls.values()), float(sampled), stalls))
    return tuple(sorted(lines, key=lambda each: -each.share))


def _by_line(profile: KernelProfile, line_of: Ints, values: Floats) -> Floats:
    totals = np.zeros((len(profile.lines) + 1, *values.shape[1:]))
    np.add.at(totals, line_of, values)
    return totals[:-1]  # the last row took the instructions without a line


def _by_reason(profile: KernelProfile, samples: Floats) -> dict[str, float]:
    shares = samples / max(profile.sampled.sum(), 1)
    return {
        profile.reasons[at]: float(shares[at]) for at in np.argsort(-shares, kind="stable") if shares[at] > 0
    }
