"""The rules that are tried on each device, and the order of findings.

A new rule is a function of `Evidence`, and a line in `RULES`.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from msgspec.structs import replace

from gpugauge.analysis.findings import busy, idle
from gpugauge.analysis.findings.evidence import Evidence
from gpugauge.analysis.results import Finding

RULES: list[Callable[[Evidence], Finding | None]] = [
    idle.slow_loader,
    idle.blocking_waits,
    idle.host_work,
    idle.tiny_launches,
    idle.allocator_churn,
    idle.garbage_collection,
    idle.recompilation,
    busy.float32_products,
    busy.exposed_communication,
    busy.blocking_copies,
    busy.throttled_clock,
]


def device_findings(seen: Evidence) -> Iterator[Finding]:
    if seen.judged_ns > 0:
        yield from filter(None, (rule(seen) for rule in RULES))


def ranked(findings: Iterable[Finding], devices: int) -> list[Finding]:
    """The worst of each kind, with the most time at stake first. Running out of memory comes before all."""
    by_kind = defaultdict(list)
    for finding in findings:
        by_kind[finding.kind].append(finding)
    worst = []
    for alike in by_kind.values():
        finding = max(alike, key=_stake)
        if len(alike) > 1:
            more = f" This affects {len(alike):,} of {devices:,} devices, and that one most."
            finding = replace(finding, evidence=finding.evidence + more)
        worst.append(finding)
    return sorted(worst, key=lambda finding: (finding.kind == "out_of_memory", _stake(finding)), reverse=True)


def _stake(finding: Finding) -> int:
    return finding.at_stake_ns or 0
