"""Fills in the source of a trace, with warnings about losses, damage and missing events."""

from collections.abc import Iterator
from dataclasses import asdict

from gpugauge.columns.arrow import UNKNOWN
from gpugauge.importers.etl.engines import Engines
from gpugauge.importers.etl.packets import PacketCounts
from gpugauge.importers.etl.scan import ALL_TIME_NS, Scan
from gpugauge.model.source import BUSY_IS_UPPER_BOUND, Clock, Source
from gpugauge.model.units import counted

_WPR = "wpr -start GPU -filemode, run the program, then wpr -stop game.etl"
_FIRST_WINDOWS_8_BUILD = 9200
# More submissions than can be waiting in software queues when a trace stops.
_MAX_WAITING = 256
_MAX_NAMED_VERSIONS = 8


def _is_cut_short(scan: Scan) -> bool:
    damage, header = scan.damage, scan.header
    missing = header.buffers_written > damage.buffers_read and not header.circular
    return damage.cut_short or (missing and not damage.broken_buffers)


def is_lossless(scan: Scan) -> bool:
    """Whether the middle of the trace has every event."""
    damage, header = scan.damage, scan.header
    losses = (header.events_lost, header.buffers_lost, damage.broken_buffers, damage.broken_events)
    return not any(losses) and not scan.decoder.unknown_versions


def covered_ns(scan: Scan) -> tuple[int, int]:
    """The time for which the file has the events of every CPU."""
    start, end = ALL_TIME_NS
    if scan.header.circular and scan.header.buffers_written > scan.damage.buffers_read:
        # Buffers are overwritten in the order that they were flushed.
        start = scan.first_flush_ns or start
    if _is_cut_short(scan):
        end = min(scan.last_ns_by_cpu.values(), default=0)
    return start, end


def describe_file(scan: Scan, source: Source) -> None:
    header, damage = scan.header, scan.damage
    source.os = "Windows {}.{}.{}".format(*header.windows_version)
    source.cores = header.cpus or None
    source.clock = Clock(origin_unix_ns=header.origin_unix_ns, frequency_hz=header.frequency_hz)
    source.records, source.lost = scan.records, header.events_lost
    if extents := scan.extents_ns:
        start, end = covered_ns(scan)
        source.window_start_ns = max(min(extents), start)
        source.window_end_ns = max(min(max(extents), end), source.window_start_ns)
    source.details |= {
        "buffers": damage.buffers_read,
        "buffers_lost": header.buffers_lost,
        "damaged_buffers": damage.broken_buffers,
        "damaged_events": damage.broken_events,
        "skipped_bytes": damage.skipped_bytes,
        "scheduler_events": scan.decoder.scheduler_events,
    }
    unread = [*_damage(scan), *_unknown_versions(scan)]
    source.complete &= not unread
    source.warnings += [*unread, *_lost_buffers(scan)]


def describe_packets(scan: Scan, engines: Engines, counts: PacketCounts, name: str, source: Source) -> None:
    source.devices = engines.devices()
    if scan.decoder.scheduler_events:
        source.details |= {f"packets_{what}": count for what, count in asdict(counts).items()}
    if not counts.paired:
        source.no_work_reason = _no_work_reason(scan, name)
        return
    if any(lane.handle != UNKNOWN for lane in engines.lanes_with_work):
        source.flags.append(BUSY_IS_UPPER_BOUND)
    source.warnings += _packet_warnings(engines, counts)


def _damage(scan: Scan) -> Iterator[str]:
    damage, whole = scan.damage, counted(scan.records, "whole record")
    if _is_cut_short(scan):
        written = max(scan.header.buffers_written, damage.buffers_read)
        yield (
            f"The trace is truncated: it ends in buffer {damage.buffers_read:,} of {written:,}, after "
            f"{whole}. Copy the file again for the rest."
        )
    if damage.broken_buffers:
        yield (
            f"The trace is damaged in {counted(damage.broken_buffers, 'place')}: {damage.skipped_bytes:,} "
            f"bytes were skipped, and {whole} read. Work and presents may be missing."
        )
    if damage.broken_events:
        yield (
            f"Skipped {counted(damage.broken_events, 'damaged GPU event')}, with too few bytes or an "
            "impossible time."
        )


def _unknown_versions(scan: Scan) -> Iterator[str]:
    if found := sorted(scan.decoder.unknown_versions.items()):
        named = ", ".join(
            f"{count:,} of {provider} event {event} version {version}"
            for (provider, event, version), count in found[:_MAX_NAMED_VERSIONS]
        )
        more = " and others" if len(found) > _MAX_NAMED_VERSIONS else ""
        yield f"Skipped events of an unknown version: {named}{more}. A newer gpugauge may read them."
    if versions := scan.names.unknown_versions:
        yield f"Some process names are missing: their events have the unknown version {min(versions)}."


def _lost_buffers(scan: Scan) -> Iterator[str]:
    # Lost events are `Source.lost`, which every report warns of. How many a lost buffer held is unknown.
    if lost := scan.header.buffers_lost:
        yield (
            f"Windows lost {counted(lost, 'buffer')} of events while recording, so work may be missing. "
            "Record fewer providers, or to a faster disk."
        )


def _packet_warnings(engines: Engines, counts: PacketCounts) -> Iterator[str]:
    if counts.unpaired_midway:
        yield (
            f"Left out {counted(counts.without_start, 'packet')} without a start and {counts.without_end:,} "
            f"without an end, {counts.unpaired_midway:,} of them from the middle of the trace."
        )
    if counts.never_handed_over > _MAX_WAITING:
        yield (
            f"{counts.never_handed_over:,} submitted packets were never seen to reach the GPU, so their time "
            f"is missing: the trace lacks some of the scheduler's events. Record them with: {_WPR}"
        )
    if counts.faulted:
        yield f"The GPU reported a fault in {counted(counts.faulted, 'packet')}."
    if unplaced := sum(lane.node == UNKNOWN for lane in engines.lanes_with_work):
        yield (
            f"The trace does not say which engine ran {counted(unplaced, 'context')}. Each is shown as a "
            f"queue of its own, whose time includes waiting for others. To have engines named: {_WPR}"
        )


def _no_work_reason(scan: Scan, name: str) -> str:
    holds = f"{name} holds {counted(scan.records, 'event')}"
    if scheduler_events := scan.decoder.scheduler_events:
        found = (
            f"{holds}, {scheduler_events:,} of them from the GPU scheduler (Microsoft-Windows-DxgKrnl), "
            "but no GPU packet with both a start and an end."
        )
    else:
        found = f"{holds}, but none from the GPU scheduler (Microsoft-Windows-DxgKrnl)."
        if 0 < scan.header.windows_version[2] < _FIRST_WINDOWS_8_BUILD:
            found += " It is from Windows 7 or earlier, whose GPU events have other layouts and are not read."
    return f"{found}\nRecord one with: {_WPR}"
