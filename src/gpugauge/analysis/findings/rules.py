"""The rules that are tried on each device. A new one is a function of `Evidence`, and a line here."""

from collections.abc import Callable, Iterator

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
