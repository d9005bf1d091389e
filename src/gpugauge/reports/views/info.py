"""What `gpugauge info` shows of a capture, and `gpugauge doctor` of this machine."""

import platform
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from itertools import zip_longest

from gpugauge.analysis.caveats import source_warnings
from gpugauge.backends.protocols import Check
from gpugauge.capture.reader import Info
from gpugauge.model.names import process_name
from gpugauge.model.source import Clock, Device, Source
from gpugauge.model.units import counted, duration, listed, quantity
from gpugauge.model.version import VERSION
from gpugauge.reports.document import Block, Cell, Column, Document, Facts, Paragraph, Table, number, text

_SOURCES_IN_FULL = 3
SOURCES_LISTED = 40


def info_document(info: Info) -> Document:
    count = len(info.sources)
    rows = ", ".join(f"{name} {rows:,}" for name, rows in info.rows.items() if rows) or "none"
    blocks: list[Block] = [
        Paragraph(f"{info.format} format {info.version}, {counted(count, 'source')}. Rows: {rows}."),
        *(map(_in_full, info.sources) if count <= _SOURCES_IN_FULL else [_listed(info.sources)]),
    ]
    if warnings := source_warnings(info.sources):
        blocks += [Paragraph(""), *(Paragraph(line, "warning") for line in warnings)]
    return Document(info.name, blocks)


def _listed(sources: list[Source]) -> Table:
    columns = [
        Column("source", lambda s: text(s.file or s.program or s.id)),
        Column("rank", lambda s: number(s.rank)),
        Column("host", lambda s: text(s.host)),
        Column("GPU", lambda s: text(_joined(*dict.fromkeys(device.name for device in s.devices)) or None)),
        Column("records", lambda s: number(s.records)),
        Column("lost", lambda s: number(s.lost)),
        Column("complete", lambda s: text(_yes_no(s.complete))),
    ]
    return Table("Sources", sources, columns, rest_in="--json")


def _in_full(source: Source) -> Facts:
    known = {label: str(value) for label, value in _facts(source) if value is not None and value != ""}
    return Facts(known, listed=True)


def _facts(source: Source) -> Iterator[tuple[str, object]]:
    yield "source", _joined(source.file or source.program, source.format or source.kind) or source.id
    yield "process id", source.pid
    yield "rank", _with("", source.rank, f" of {source.world_size}" if source.world_size else "")
    yield "host", source.host
    yield "OS", _joined(source.os, source.architecture, source.locale)
    yield "machine", _joined(_with("", source.cores, " cores"), _memory(source.memory_bytes))
    yield "BIOS", _joined(source.bios_version, source.bios_date)
    yield "secure boot", _yes_no(source.secure_boot)
    yield "developer mode", _yes_no(source.developer_mode)
    for device in source.devices:
        yield f"GPU {device.index}", _device(device)
    # A process that uses several APIs lists their names, and their versions in the same order.
    apis = zip_longest(*((text or "").split(", ") for text in (source.api, source.api_version)), fillvalue="")
    yield "API", ", ".join(" ".join(pair).strip() for pair in apis)
    size = source.resolution and "{} × {}".format(*source.resolution)
    yield "display", _joined(size, _with("", source.color_depth, " bits"))
    yield "clock", source.clock and _clock(source.clock)
    if source.window_start_ns is not None and source.window_end_ns is not None:
        length_ns = source.window_end_ns - source.window_start_ns
        yield "covers", f"{duration(length_ns)}, from {duration(source.window_start_ns)}"
    yield "processes", listed([process_name(p.name, p.pid) if p.name else p.pid for p in source.processes])
    yield "API calls", _count(source.api_calls)
    yield "frames", _count(source.frames)
    yield "records", _count(source.records)
    yield "lost", _count(source.lost)
    yield "flags", ", ".join(source.flags)
    for name, value in source.details.items():
        yield name.replace("_", " "), _brief(value)
    yield "complete", _yes_no(source.complete)


def _device(device: Device) -> str:
    ids = None if device.vendor_id is None else f"{device.vendor_id:04x}"
    if ids and device.product_id is not None:
        ids += f":{device.product_id:04x}"
    facts = _joined(
        device.name,
        device.vendor,
        _with("id ", ids),
        _with("stepping ", device.stepping),
        _memory(device.memory_bytes),
        _with("driver ", device.driver, f" of {device.driver_date}" if device.driver_date else ""),
        device.uuid,
        "software" if device.software else None,
    )
    return facts or "unnamed"


def _clock(clock: Clock) -> str:
    began = None
    if clock.origin_unix_ns is not None and abs(clock.origin_unix_ns) < 1 << 63:
        moment = datetime(1970, 1, 1, tzinfo=UTC) + timedelta(microseconds=clock.origin_unix_ns // 1000)
        began = f"began {moment:%Y-%m-%d %H:%M:%S} UTC"
    return _joined(began, quantity(clock.frequency_hz, "Hz") if clock.frequency_hz else None, clock.domain)


def _brief(value: object) -> object:
    if isinstance(value, dict):
        value = [f"{key}: {_brief(item)}" for key, item in value.items()]
    if isinstance(value, list):
        return listed(value)
    return _yes_no(value) if isinstance(value, bool) else value


def _joined(*facts: str | None) -> str:
    return ", ".join(filter(None, facts))


def _with(before: str, value: object, after: str = "") -> str | None:
    return None if value is None else f"{before}{value}{after}"


def _memory(size_bytes: int | None) -> str | None:
    return None if size_bytes is None else f"{size_bytes / 2**30:.1f} GiB"


def _count(count: int | None) -> str | None:
    return None if count is None else f"{count:,}"


def _yes_no(flag: bool | None) -> str | None:
    return None if flag is None else "yes" if flag else "no"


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
