"""Describes this machine and process as a source."""

import functools
import locale
import os
import platform
import time
from collections.abc import Mapping
from pathlib import Path

from gpugauge.model.source import Clock, Process, Source
from gpugauge.probe.guest import RANK_VARIABLES, own_facts

_SECURE_BOOT = "/sys/firmware/efi/efivars/SecureBoot-8be4df61-93ca-11d2-aa0d-00e098032b8c"


def local_source(kind: str, origin_ns: int | None = None) -> Source:
    """This process, with its origin on the clock of `time.perf_counter_ns`: by default, this moment."""
    now_ns = time.perf_counter_ns()
    origin_ns = origin_ns or now_ns
    rank, world_size = rank_and_world_size()
    host = platform.node() or None
    program = program_name(own_facts()["script"])
    secure_boot = _read(_SECURE_BOOT)
    return Source(
        kind=kind,
        program=program,
        pid=os.getpid(),
        processes=[Process(os.getpid(), program)],
        rank=rank,
        world_size=world_size,
        host=host,
        os=f"{platform.system()} {platform.release()}",
        architecture=platform.machine(),
        cores=os.cpu_count(),
        memory_bytes=_memory_bytes(),
        locale=locale.setlocale(locale.LC_CTYPE),
        bios_version=_read("/sys/class/dmi/id/bios_version"),
        bios_date=_read("/sys/class/dmi/id/bios_date"),
        secure_boot=secure_boot.endswith("\x01") if secure_boot else None,
        clock=Clock(
            domain=f"monotonic {host} {_read('/proc/sys/kernel/random/boot_id') or ''}".strip(),
            origin_ns=origin_ns,
            origin_unix_ns=time.time_ns() - (now_ns - origin_ns),
            frequency_hz=10**9,
        ),
    )


def rank_and_world_size(facts: Mapping[str, str] | None = None) -> tuple[int | None, int | None]:
    """The rank and world size in what a process has told of itself, or else those of this process."""
    facts = own_facts() if facts is None else facts
    for rank_name, size_name in RANK_VARIABLES:
        rank, size = facts.get(rank_name, ""), facts.get(size_name, "")
        if rank.isdecimal() and size.isdecimal():
            return int(rank), int(size)
    return None, None


def program_name(script: str) -> str:
    """What a capture calls the Python program with this script."""
    path = Path(script)
    if path.name == "__main__.py":
        return path.parent.name
    return path.name if path.name and not path.name.startswith("-") else "python"


def _memory_bytes() -> int | None:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else None


@functools.cache
def _read(path: str) -> str | None:
    try:
        return Path(path).read_text(errors="replace").strip() or None
    except OSError:
        return None
