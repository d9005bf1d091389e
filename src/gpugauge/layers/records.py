"""What a layer and the collector say to each other: variables, a ring of bytes, and the records in it.

A record is a tuple that begins with its kind. Times are on the clock of `time.perf_counter_ns`.
"""

import errno
import marshal
import mmap
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from time import perf_counter_ns
from typing import IO, Any, NamedTuple

RING_SUFFIX = ".ring"
# In a run's folder: the link through which every loader reaches the probe, and the probe's EGL manifests.
LINK, EGL_MANIFESTS = "lib/libGLX_gpugauge.so.0", "egl"
EGL_FILES, EGL_FOLDERS = "__EGL_VENDOR_LIBRARY_FILENAMES", "__EGL_VENDOR_LIBRARY_DIRS"
# Where libglvnd looks for vendors on most systems, and on NixOS.
USUAL_EGL_FOLDERS = "/etc/glvnd/egl_vendor.d:/usr/share/glvnd/egl_vendor.d"
USUAL_EGL_FOLDERS += ":/run/opengl-driver/share/glvnd/egl_vendor.d"

Record = tuple[Any, ...]
FACTS = 0  # a dict of fields of the source
DEVICE = 1  # a dict of the fields of a Device
QUEUE = 2  # its number, its device's index, its name, the bits of its clock, and the length of a tick
CLOCK = 3  # a queue's number, and the fields of a ClockPair whose `device_ns` is a tick
CALL = 4  # name, kind, thread, start and end
RUN = 5  # the fields of a Run
FRAME = 6  # frame, stream, start or None, end, time in waits, CPU time, sync interval, `slowed`
COUNTERS = 7  # the name, group, unit, description and `combine` of each counter that is read
UNREAD = 8  # the submit time of a submission whose timestamps never came
WARNING = 9  # its text
TOTALS = 10  # calls, lost records, frames whose labels were timed, and frames in which they were not

# An action, a name, and the slot of its timestamp. For a slot it may have UNTIMED, where no timestamp could
# be written, or SAME, where no work lies between it and the event before.
Event = tuple[int, Any, int]
UNTIMED, SAME = -1, -2
OPEN_SUBMISSION, OPEN_COMMANDS, OPEN_PASS, OPEN_LABEL = range(4)
CLOSE_SUBMISSION, CLOSE_COMMANDS, CLOSE_PASS, CLOSE_LABEL = range(4, 8)
FORGET_LABELS = 8  # labels went unwatched, so those that were open may have closed
COUNT = 9  # counters ran from here to the next event; its slot is a key of the piece's counter values
SUSPEND = 10  # a render pass goes on in a later command buffer


class Run(NamedTuple):
    """One submission that has run."""

    queue: int
    thread: int
    frame: int | None
    submit_ns: int
    labels: tuple[bytes, ...]  # those that were open on the queue itself
    events: bytes  # from `pack_events`
    counters: Sequence[Mapping[int, Mapping[str, Any]] | None]  # for each piece, the values of its stretches
    ticks: bytes  # 8 for each slot, which are 0 if its timestamp did not arrive
    read_ns: int


_HEADER, _CAPACITY = 64, 8 << 20
_WRITTEN, _READ, _OLDEST_UNWRITTEN = range(3)  # the words of the header
# A layer notes a submission only once the driver has taken it.
_LONGEST_SUBMIT_NS = 100_000_000


def variable(setting: str) -> str:
    """The name of the environment variable that holds one of the layers' settings."""
    return f"GPUGAUGE_LAYER_{setting}"


def forget_use(link: Path) -> None:
    """Clears a link's time of access. It is set again when a loader next tries to open the library."""
    os.utime(link, (0, 1), follow_symlinks=False)


def pack_events(pieces: list[tuple[int, Sequence[Event]]]) -> bytes:
    """Each piece is the slot that its events count from, and those events. Equal pieces give equal bytes."""
    return marshal.dumps(pieces, 2)


def _reserve(file: IO[bytes], size: int) -> None:
    """Raises OSError where a signal would end the program: on a full disk, and beyond its `ulimit -f`."""
    import resource

    if 0 <= resource.getrlimit(resource.RLIMIT_FSIZE)[0] < size:
        raise OSError(errno.EFBIG, os.strerror(errno.EFBIG))
    os.posix_fallocate(file.fileno(), 0, size)


def _lock(file: IO[bytes]) -> None:
    import fcntl  # Windows has none, and no rings either

    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


class Ring:
    """A file that one process writes records into and another reads them from, without locks or waiting."""

    def __init__(self, path: Path, create: bool = False) -> None:
        """A new ring appears at `path` only once it is whole."""
        self._path, opened = path, path.with_suffix(".partial") if create else path
        with opened.open("x+b" if create else "r+b") as file:
            if create:
                _reserve(file, _HEADER + _CAPACITY)
                _lock(file)  # it lasts as long as the mapping, even if the program closes all descriptors
            self._memory = mmap.mmap(file.fileno(), _HEADER + _CAPACITY)
        self._positions = memoryview(self._memory)[:_HEADER].cast("Q")
        opened.replace(path)

    def write(self, records: list[Record]) -> bool:
        """Gives False, and writes nothing, if there is no room."""
        data = marshal.dumps(records)
        data = len(data).to_bytes(4) + data
        written = self._positions[_WRITTEN]
        if written + len(data) - self._positions[_READ] > _CAPACITY:
            return False
        at = written % _CAPACITY
        head = data[: _CAPACITY - at]
        self._memory[_HEADER + at : _HEADER + at + len(head)] = head
        if len(head) < len(data):
            self._memory[_HEADER : _HEADER + len(data) - len(head)] = data[len(head) :]
        self._positions[_WRITTEN] = written + len(data)
        return True

    def announce(self, time_ns: int) -> None:
        """Tells the reader that a submission or present of this time is still to be written."""
        if not self._positions[_OLDEST_UNWRITTEN]:
            self._positions[_OLDEST_UNWRITTEN] = time_ns

    def settle(self, oldest_ns: int) -> None:
        """Replaces what was announced with the oldest time that is still to be written, or 0 for none."""
        self._positions[_OLDEST_UNWRITTEN] = oldest_ns

    def settled_ns(self) -> int:
        """The next `read` completes all submissions and presents before this time."""
        latest_ns = perf_counter_ns() - _LONGEST_SUBMIT_NS
        return min(self._positions[_OLDEST_UNWRITTEN] or latest_ns, latest_ns)

    def read(self) -> list[Record]:
        """Takes out all records that have been written since the last call."""
        read, written = self._positions[_READ], self._positions[_WRITTEN]
        at = _HEADER + read % _CAPACITY
        data = self._memory[at : at + written - read]
        data += self._memory[_HEADER : _HEADER + written - read - len(data)]
        self._positions[_READ] = written
        records, view, at = [], memoryview(data), 0
        while at < len(data):
            end = at + 4 + int.from_bytes(view[at : at + 4])
            records += marshal.loads(view[at + 4 : end])
            at = end
        return records

    def has_writer(self) -> bool:
        try:
            with self._path.open("rb") as file:
                _lock(file)
        except BlockingIOError:
            return True
        return False

    def close(self) -> None:
        self._positions.release()
        self._memory.close()
