"""The stream-info header that opens the metadata file of an Intel GPA stream.

Written from Intel's published declarations, as a 64-bit little-endian compiler lays them out. No real
stream is public, and which record type goes with which version is partly inferred.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from gpugauge.importers.protocol import TraceFile
from gpugauge.model.errors import InputError
from gpugauge.model.source import VENDORS, Clock, Device, Source
from gpugauge.model.tables import Batch

_FRAME_FILE = b"IGPA"
_FIELDS = [
    ("type", "<u8"),
    ("watermark", "S8"),
    *((name, "<u4") for name in ("file_version", "width", "height")),
    ("api_calls", "<u8"),
    ("frames", "<u4"),
    ("memory_bytes", "<u8"),
    *((name, "S128") for name in ("host", "gpu", "vendor")),
    *((name, "S16") for name in ("driver_date", "driver", "os", "architecture", "api_version")),
    ("api", "u1"),
    ("locale", "S16"),
    ("developer_mode", "u1"),
    ("secure_boot", "u1"),
    ("cores", "<u8"),
    ("bios_version", "S16"),
    ("bios_date", "S16"),
    *((name, "<u4") for name in ("product_id", "vendor_id", "stepping", "color_depth")),
    *((name, "<u4") for name in ("year", "quarter", "sprint", "build")),
]
# Each version adds one field to the last.
_ADDED = [("tsc_hz", "<u8"), ("flags", "<u8"), ("build_name", "S16")]
_VERSION_OF_TYPE = {1: 0, 4: 1, 7: 2, 10: 3}
_FLAG_NAMES = {0: "d3d12_execute_indirect_args_downloaded"}


def read(file: TraceFile, source: Source) -> Iterator[Batch]:
    header = _parse(file.head, file.name)
    _describe_machine(header, source)
    _describe_stream(header, source)
    source.no_work_reason = (
        "It is an Intel GPA stream, which holds API calls to replay and no GPU times. `gpugauge info` shows "
        "its header.\nRecord a timeline with: wpr -start GPU -filemode, the program, then wpr -stop game.etl"
    )
    return iter(())


def _parse(head: bytes, name: str) -> dict[str, Any]:
    if head.startswith(_FRAME_FILE):
        raise InputError(f"{name} is an Intel GPA frame file. gpugauge reads only the headers of streams.")
    record_type = int.from_bytes(head[:8], "little")
    if (version := _VERSION_OF_TYPE.get(record_type)) is None:
        raise InputError(
            f"{name} has Intel GPA's watermark, but its header is of type {record_type}. "
            f"gpugauge knows the types {', '.join(map(str, _VERSION_OF_TYPE))}. Upgrade gpugauge."
        )
    layout = np.dtype(_FIELDS + _ADDED[:version], align=True)
    if len(head) < layout.itemsize:
        raise InputError(
            f"{name} was cut short: it has {len(head)} bytes, and an Intel GPA header of type {record_type} "
            f"has {layout.itemsize}. Copy the stream again."
        )
    values = map(_decoded, np.frombuffer(head, layout, count=1)[0].item())
    return dict(zip(layout.names or (), values, strict=True)) | {"version": version}


def _decoded(value: int | bytes) -> int | str | None:
    if isinstance(value, int):
        return value
    # What follows the terminator is whatever was in memory.
    return value.partition(b"\0")[0].decode(errors="replace") or None


def _describe_machine(header: dict[str, Any], source: Source) -> None:
    source.host, source.os, source.architecture = header["host"], header["os"], header["architecture"]
    source.cores, source.memory_bytes = _size(header["cores"]), _size(header["memory_bytes"])
    source.locale = header["locale"]
    source.bios_version, source.bios_date = header["bios_version"], header["bios_date"]
    source.secure_boot, source.developer_mode = bool(header["secure_boot"]), bool(header["developer_mode"])
    source.devices = [
        Device(
            name=header["gpu"],
            vendor=header["vendor"] or VENDORS.get(header["vendor_id"]),
            vendor_id=header["vendor_id"] or None,
            product_id=header["product_id"] or None,
            stepping=header["stepping"],
            driver=header["driver"],
            driver_date=header["driver_date"],
        )
    ]
    if frequency_hz := _size(header.get("tsc_hz", 0)):
        source.clock = Clock(frequency_hz=frequency_hz)


def _describe_stream(header: dict[str, Any], source: Source) -> None:
    source.api_version = header["api_version"]
    source.resolution = (header["width"], header["height"]) if header["width"] else None
    source.color_depth = header["color_depth"] or None
    source.api_calls = header["api_calls"] if header["api_calls"] < 1 << 63 else None
    source.frames = header["frames"]
    flags = header.get("flags")
    source.flags = [_FLAG_NAMES.get(bit, f"bit_{bit}") for bit in range(64) if (flags or 0) >> bit & 1]
    source.details = {
        "header_version": header["version"],
        "file_version": header["file_version"],
        # Two of Intel's enumerations could be meant, and they disagree.
        "graphics_api_number": header["api"],
        "gpa_release": "{year}.{quarter}.{sprint}.{build}".format_map(header),
        "gpa_build_name": header.get("build_name"),
        "stream_flags": flags,
    }


def _size(value: int) -> int | None:
    """The size, or None for 0, which GPA writes if it does not know, and for an impossible value."""
    return value if 0 < value < 1 << 63 else None
