"""What `gpugauge doctor` found."""

import platform
from collections.abc import Iterator, Mapping, Sequence

from gpugauge.backends.protocols import Check
from gpugauge.model.version import VERSION
from gpugauge.reports.document import Cell, Paragraph


def doctor_blocks(found: Mapping[str, Sequence[Check]], working: Sequence[str]) -> Iterator[Paragraph]:
    yield Paragraph(f"gpugauge {VERSION}, Python {platform.python_version()}, {platform.platform()}")
    for name, checks in found.items():
        yield Paragraph(name, "heading")
        for check in checks:
            mark = Cell("ok", tone="good") if check.ok else Cell("no", tone="bad")
            yield Paragraph(f"{check.subject}: {check.found}", "item", mark)
            if check.remedy:
                yield Paragraph(f"      {check.remedy}", "faint")
    yield Paragraph("")
    yield Paragraph(f"Ready to measure on: {', '.join(working) or 'nothing'}. Reading traces needs no GPU.")
