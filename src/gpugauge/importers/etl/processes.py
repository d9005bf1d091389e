"""Process names, from the kernel's process events. Command lines are not read: they carry secrets."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from gpugauge.importers.etl.events import times_ns
from gpugauge.importers.etl.header import Header
from gpugauge.importers.etl.records import HEADER_BYTES, IS_KERNEL, POINTER_BYTES, Memory
from gpugauge.importers.etl.rows import Events
from gpugauge.model.source import Process

_PROCESS_GROUP = 3
_STARTED, _ENDED, _LAST_OPCODE = 1, 2, 4  # 3 and 4 are the rundowns at the trace's start and end
# By version: the pointers and the other bytes that come before the user's SID.
_BEFORE_USER = {2: (1, 16), 3: (2, 16), 4: (2, 20), 5: (2, 20)}
_SID_REVISION = 1
_MAX_NAME_BYTES = 260


@dataclass
class ProcessNames:
    """Windows reuses process ids, so each has a history: (time, opcode, name)."""

    history: defaultdict[int, list[tuple[int, int, str]]] = field(default_factory=lambda: defaultdict(list))
    unknown_versions: set[int] = field(default_factory=set)

    def add(self, memory: Memory, records: Events, header: Header) -> None:
        kernel = np.flatnonzero(IS_KERNEL[records.type])
        group, opcode = np.divmod(memory.read(records.at[kernel] + 6, 2), 256)
        events = records[kernel[(group == _PROCESS_GROUP) & (opcode >= _STARTED) & (opcode <= _LAST_OPCODE)]]
        if not len(events):
            return
        columns = (events.at, events.end, events.type, times_ns(memory, events, header))
        for at, end, kind, time_ns in zip(*(column.tolist() for column in columns), strict=True):
            record = memory.data[at:end].tobytes()
            if record[0] not in _BEFORE_USER:
                self.unknown_versions.add(record[0])
            elif found := _parse(record[HEADER_BYTES[kind] :], record[0], int(POINTER_BYTES[kind])):
                self.history[found[0]].append((time_ns, record[6], found[1]))

    def processes(self, active_ns: dict[int, tuple[int, int]]) -> list[Process]:
        """Every process that is named or was active on the GPU, given its first and last time there."""
        return [
            Process(pid, _name(sorted(self.history.get(pid, [])), active_ns.get(pid)))
            for pid in sorted(self.history.keys() | active_ns.keys())
        ]


def _parse(payload: bytes, version: int, pointer_bytes: int) -> tuple[int, str] | None:
    pointers, others = _BEFORE_USER[version]
    user_at = pointers * pointer_bytes + others
    sid_at = user_at + 2 * pointer_bytes
    if sid_at + 8 <= len(payload) and payload[sid_at] == _SID_REVISION:
        name_at = sid_at + 8 + 4 * payload[sid_at + 1]
    elif payload[user_at : user_at + 4] == bytes(4):  # no user
        name_at = user_at + 4
    else:
        return None
    name, ended, _ = payload[name_at : name_at + _MAX_NAME_BYTES].partition(b"\0")
    pid = int.from_bytes(payload[pointer_bytes : pointer_bytes + 4], "little")
    return (pid, name.decode("cp1252", "replace")) if name and ended else None


def _name(history: list[tuple[int, int, str]], active_ns: tuple[int, int] | None) -> str | None:
    """The names of the processes that had this id at some time while it was active on the GPU."""
    names = [name for _, _, name in history]
    if active_ns and len(set(names)) > 1:
        first_ns, last_ns = active_ns
        alive = []
        born_ns = first_ns
        for index, (time_ns, opcode, name) in enumerate(history):
            if opcode == _STARTED:
                born_ns = time_ns
            if opcode == _ENDED or names[index + 1 : index + 2] != [name]:
                if born_ns <= last_ns and (opcode != _ENDED or time_ns >= first_ns):
                    alive.append(name)
                born_ns = time_ns
        names = alive or names
    return " / ".join(dict.fromkeys(names)) or None
