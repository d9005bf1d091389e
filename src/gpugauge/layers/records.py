"""What a layer and the collector say to each other: variables, a ring of bytes, and the records in it.

A record is a tuple that begins with its kind. Times are on the clock of `time.perf_counter_ns`.
"""

import marshal
import mmap
import os
import struct
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

FOLDER_VARIABLE = "GPUGAUGE_LAYER_FOLDER"
PROBE_VARIABLE = "GPUGAUGE_LAYER_PROBE"
COUNTERS_VARIABLE = "GPUGAUGE_LAYER_COUNTERS"  # presets and names, one on each line
RING_SUFFIX = ".ring"

Record = tuple[Any, ...]
FACTS = 0  # a dict of fields of the source
DEVICE = 1  # a dict of the fields of a Device
QUEUE = 2  # its number, its device's index, its name, the bits of its clock, and the length of a tick
CLOCK = 3  # a queue's number, and the fields of a ClockPair whose `device_ns` is a tick
CALL = 4  # name, kind, thread, start and end
RUN = 5  # the fields of a Run
FRAME = 6  # frame, stream, start (None for the first), end, time in waits, sync interval and `slowed`
COUNTERS = 7  # the name, group, unit, description and `combine` of each counter that is read
UNREAD = 8  # the submit time of a submission whose timestamps never came
WARNING = 9  # its text
TOTALS = 10  # calls, lost records, frames whose labels were timed, and frames in which they were not

# An action, a name, and the slot of its timestamp, or UNTIMED where none could be written.
Event = tuple[int, Any, int]
UNTIMED = -1
OPEN_SUBMISSION, OPEN_COMMANDS, OPEN_PASS, OPEN_LABEL = range(4)
CLOSE_SUBMISSION, CLOSE_COMMANDS, CLOSE_PASS, CLOSE_LABEL = range(4, 8)
FORGET_LABELS = 8  # labels went unwatched, so those that were open may have closed
COUNT = 9  # counters ran from here to the next event; its slot is a key of the piece's counter values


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
_WRITTEN, _READ = 0, 1


def pack_events(pieces: list[tuple[int, Sequence[Event]]]) -> bytes:
    """Each piece is the slot that its events count from, and those events. Equal pieces give equal bytes."""
    return marshal.dumps(pieces, 2)


def pack_ticks(ticks: list[int]) -> bytes:
    return struct.pack(f"{len(ticks)}Q", *ticks)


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
                os.posix_fallocate(file.fileno(), 0, _HEADER + _CAPACITY)  # or a full disk would be fatal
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
        head, tail = data[: _CAPACITY - at], data[_CAPACITY - at :]
        self._memory[_HEADER + at : _HEADER + at + len(head)] = head
        if tail:
            self._memory[_HEADER : _HEADER + len(tail)] = tail
        self._positions[_WRITTEN] = written + len(data)
        return True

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
