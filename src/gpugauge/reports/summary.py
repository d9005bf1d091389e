"""A summary on the terminal: findings first, and only the head of each long table."""

from collections.abc import Iterator

from rich.console import RenderableType
from rich.padding import Padding
from rich.text import Text

from gpugauge.analysis.results import Summary
from gpugauge.model.measurement import listed_params
from gpugauge.model.units import duration
from gpugauge.reports import console, tables, trace_tables
from gpugauge.reports.console import text
from gpugauge.reports.headline import contents
from gpugauge.reports.measurement import conditions_text, time_text


def summary_parts(summary: Summary, most_rows: int = 10) -> list[RenderableType]:
    ranks = len(summary.ranks)
    # Where each rank has one process and one device, the table of ranks says it all.
    by_rank = len(summary.devices) == len(summary.processes) == ranks > most_rows
    shown = [
        _measurements(summary),
        trace_tables.ranks(summary, most_rows),
        None if by_rank else trace_tables.devices(summary, most_rows),
        trace_tables.queues(summary, most_rows),
        trace_tables.processes(summary, most_rows) if len(summary.processes) > max(1, ranks) else None,
        trace_tables.scopes(summary, most_rows, most_rows),
        trace_tables.kernels(summary, most_rows),
        trace_tables.frames(summary, most_rows),
        trace_tables.stutters(summary, most_rows),
    ]
    return [
        text(f"{summary.name}: {', '.join(contents(summary))}", "bold"),
        *(text(f"warning: {warning}", "yellow") for warning in summary.warnings),
        *_findings(summary),
        *(part for table in shown if table for part in _section(table)),
    ]


def _findings(summary: Summary) -> Iterator[RenderableType]:
    if not summary.findings and summary.processes:
        yield text("No findings.")
    for number, finding in enumerate(summary.findings, 1):
        stake = f" ({duration(finding.at_stake_ns)} at stake)" if finding.at_stake_ns is not None else ""
        yield ""
        yield Text.assemble(text(f"{number}. {finding.title}", "bold"), stake)
        yield Padding.indent(text(finding.evidence), 3)
        yield Padding.indent(Text.assemble(("Next: ", "cyan"), text(finding.next_step)), 3)


def _measurements(summary: Summary) -> tables.Table | None:
    columns = {
        "Measurement": lambda m: tables.text(m.name),
        "Params": lambda m: tables.text(listed_params(m.params) or None),
        "Time": lambda m: tables.Cell(time_text(m.time), m.time.value),
        "Converged": lambda m: tables.text("yes" if m.converged else "no"),
        "Device": lambda m: tables.text(m.device),
        "Conditions": lambda m: tables.text(conditions_text(m.conditions)),
    }
    return tables.table(summary.measurements, columns, len(summary.measurements))


def _section(table: tables.Table) -> Iterator[RenderableType]:
    kept = {at: column for at, column in enumerate(table.columns) if not column.minor}
    yield ""
    yield console.table(
        [">" * column.numeric + column.heading for column in kept.values()],
        ([row[at].text for at in kept] for row in table.rows),
    )
    if more := table.total - len(table.rows):
        yield text(f"and {more:,} more (--top N or --json)", "dim")
