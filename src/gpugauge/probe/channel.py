"""Reads what the probe writes, in this process or in another."""

import ctypes
import functools
import mmap
import os
import re
import shutil
import socket
import struct
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ctypes import c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpugauge.model.errors import UnavailableError
from gpugauge.probe import library
from gpugauge.probe.protocol import RECORD_BYTES, ROW, VERSION, Header, Ring, Settings

_LONGEST_SOCKET_PATH = 107


class Delivery(NamedTuple):
    """What was in a channel. The blobs define every key in the rows and records, unless a ring was full."""

    settled_ns: int  # every record made before this is here or came earlier
    records: NDArray[np.uint8]  # one in each row of RECORD_BYTES
    rows: NDArray[np.void]
    blobs: bytes


@functools.cache
def functions() -> ctypes.CDLL:
    """The probe, with the types of the functions that take or give more than a C int."""
    probe = library()
    probe.gg_open.argtypes, probe.gg_open.restype = (c_char_p, c_void_p), c_void_p
    probe.gg_read.argtypes, probe.gg_read.restype = (c_void_p, c_int, c_void_p, c_size_t), c_size_t
    probe.gg_close.argtypes = (c_void_p,)
    probe.gg_define.argtypes = (c_int, ctypes.c_uint64, c_char_p, c_size_t)
    probe.gg_flush.restype = c_int64
    return probe


class Channel:
    """One process's shared memory. Only one thread at a time may take from it."""

    def __init__(self, header: Header, pid: int, memory: mmap.mmap | None = None) -> None:
        self.header = header
        self.pid = pid
        self._memory = memory
        self._address = ctypes.addressof(header)

    @classmethod
    def open(cls, settings: Settings, folder: Path | None = None) -> "Channel":
        """Make this process write to the collector that listens in `folder`, or else to the caller."""
        address = functions().gg_open(folder and os.fsencode(folder), ctypes.byref(settings))
        if not address:
            raise UnavailableError(
                "gpugauge's probe could not set up its shared memory. The process may be out of memory or "
                "of file descriptors, or be in more than two recordings at once."
            )
        return cls(Header.from_address(address), os.getpid())

    def close(self) -> None:
        """For the process that opened it."""
        functions().gg_close(self._address)

    def has_ended(self) -> bool:
        """For the collector: whether the process has closed the channel, or is no more."""
        return bool(self.header.closed or self.header.abandoned) or not _is_alive(self.pid)

    def mapped_cupti(self) -> str | None:
        """The path of the CUPTI that the process has loaded, where the system tells."""
        with suppress(OSError):
            found = re.search(rb"/.*/libcupti\.so.*", Path(f"/proc/{self.pid}/maps").read_bytes())
            return found and os.fsdecode(found[0])
        return None

    def free_rings(self) -> None:
        """For the collector. The process keeps the header mapped, which would keep all the memory in use."""
        if self._memory is not None and hasattr(mmap, "MADV_REMOVE"):
            with suppress(OSError):
                self._memory.madvise(mmap.MADV_REMOVE, self.header.rings[0].offset)

    def take(self) -> Delivery:
        # Whatever a row or record refers to was written before it, hence the order.
        settled_ns = self.header.settled_ns
        records = self._read(Ring.RECORDS).reshape(-1, RECORD_BYTES)
        rows = self._read(Ring.ROWS).view(ROW)
        return Delivery(settled_ns, records, rows, self._read(Ring.BLOBS).tobytes())

    def _read(self, ring: Ring) -> NDArray[np.uint8]:
        read = functions().gg_read
        content = np.empty(read(self._address, ring, None, 0), np.uint8)
        if len(content):
            read(self._address, ring, content.ctypes.data, len(content))
        return content


def _is_alive(pid: int) -> bool:
    if sys.platform == "win32":
        import _winapi

        with suppress(OSError):
            handle = _winapi.OpenProcess(_winapi.SYNCHRONIZE, False, pid)
            running = _winapi.WaitForSingleObject(handle, 0) == _winapi.WAIT_TIMEOUT
            _winapi.CloseHandle(handle)
            return running
        return False
    try:
        # One that has ended stays in the list until its parent asks how. Its other threads do not.
        state = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].split()
    except OSError:
        return False
    return state[:1] != [b"Z"] or int(state[17]) > 1


@contextmanager
def private_folder() -> Iterator[Path]:
    """For a collector's socket and settings. Only this user can enter it."""
    too_long = sys.platform != "win32" and len(os.fsencode(tempfile.gettempdir())) > _LONGEST_SOCKET_PATH - 32
    folder = tempfile.mkdtemp(prefix="gpugauge-", dir="/tmp" if too_long else None)
    owner = os.getpid()
    try:
        yield Path(folder)
    finally:
        if os.getpid() == owner:  # and not a child that the program forked
            shutil.rmtree(folder, ignore_errors=True)


class Inbox:
    """Where processes hand their channels to a collector: a folder that only this user can enter.

    On Linux they send the descriptor of nameless memory through a socket there. On Windows they map a file.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._known: set[Path] = set()
        self._lines: list[socket.socket] = []
        self._socket = None
        if sys.platform != "win32":
            self._socket = socket.socket(socket.AF_UNIX)
            self._socket.bind(os.fspath(folder / "socket"))
            self._socket.listen(socket.SOMAXCONN)
            self._socket.setblocking(False)

    def close(self) -> None:
        for each in filter(None, (self._socket, *self._lines)):
            each.close()

    def arrivals(self) -> list[Channel]:
        """The channels that have been opened since the last call."""
        found = self._mapped_files() if self._socket is None else self._received(self._socket)
        channels = [Channel(Header.from_buffer(memory), pid, memory) for memory, pid in found]
        return [channel for channel in channels if channel.header.version == VERSION]

    def _received(self, listening: socket.socket) -> Iterator[tuple[mmap.mmap, int]]:
        with suppress(BlockingIOError):
            while True:
                self._lines.append(listening.accept()[0])
                self._lines[-1].setblocking(False)
        for line in list(self._lines):
            try:
                descriptors = socket.recv_fds(line, 1, 1)[1]
            except BlockingIOError:
                continue
            self._lines.remove(line)
            with line:
                # The kernel gives the pid as we know it, even of a process in a namespace of its own.
                (pid,) = struct.unpack("i8x", line.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
            for descriptor in descriptors:
                memory = mmap.mmap(descriptor, 0)
                os.close(descriptor)
                yield memory, pid

    def _mapped_files(self) -> Iterator[tuple[mmap.mmap, int]]:
        for path in set(self._folder.glob("*.channel")) - self._known:
            with suppress(OSError, ValueError), path.open("r+b") as file:
                memory = mmap.mmap(file.fileno(), 0)
                if any(memory[:4]):  # else its header is still being written
                    self._known.add(path)
                    yield memory, int(path.name.partition("-")[0])
