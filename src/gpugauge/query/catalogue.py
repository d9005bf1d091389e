"""Numbers the devices, queues, processes, names and scopes of a group, and puts its work in those terms."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from enum import IntEnum
from functools import partial

import numpy as np
import pyarrow as pa

from gpugauge.columns.arrays import Bools, Ints, Rows
from gpugauge.columns.arrow import integers, searched
from gpugauge.columns.codes import Numbering, map_distinct, map_rows
from gpugauge.model.names import COMMUNICATION
from gpugauge.model.trees import ROOT, ScopeTree
from gpugauge.query.groups import Member
from gpugauge.query.selection import FOREVER, Selection

TIMES = ("start_ns", "end_ns")
SCOPE_COLUMNS = ("scope", "scope_levels")
WORK_COLUMNS = (
    "device",
    "queue",
    "pid",
    "name",
    "kind",
    "direction",
    "frame",
    "submit_ns",
    *SCOPE_COLUMNS,
    *TIMES,
)
NO_SCOPE = ROOT
# Stands for a null time.
NEVER = -FOREVER
FARTHEST_NS = FOREVER // 2  # 73 years


class Role(IntEnum):
    """What a piece of work does, as far as the analysis tells kinds of work apart."""

    COMPUTE = 0
    COMMUNICATION = 1
    TRANSFER = 2  # a copy to or from the host
    DEVICE_COPY = 3
    MEMSET = 4
    SCHEDULED = 5  # a packet or a job of the operating system's scheduler
    RANGE = 6  # the time between two timestamps; these nest
    SUBMISSION = 7  # of a graphics program, which holds its ranges


_ROLES = {
    "memset": Role.MEMSET,
    "packet": Role.SCHEDULED,
    "job": Role.SCHEDULED,
    "submission": Role.SUBMISSION,
    "commands": Role.RANGE,
    "pass": Role.RANGE,
    "range": Role.RANGE,
}


@dataclass(frozen=True)
class ProcessInfo:
    pid: int | None
    name: str | None
    host: str | None
    rank: int | None


class Catalogue:
    """Gives each device, queue, process, name and scope a number that holds for a whole group."""

    def __init__(self, selection: Selection) -> None:
        self.selection = selection
        self.devices: Numbering[Hashable] = Numbering()
        self.queues: Numbering[tuple[int, str | None]] = Numbering()
        self.processes: Numbering[ProcessInfo] = Numbering()
        self.names: Numbering[tuple[str | None, str | None]] = Numbering()
        self.scopes = ScopeTree()
        self._communicates = np.zeros(0, np.bool_)  # for each name
        self.calls: Numbering[str] = Numbering()
        # For each device, the sources with work on it by id, and the index that each has for it.
        self.users: defaultdict[int, dict[str, tuple[Member, int | None]]] = defaultdict(dict)

    def encode_work(self, member: Member, work: pa.Table) -> Rows:
        """WORK_COLUMNS of one source as rows of this catalogue's numbers, with times on the group's axis."""
        queue = map_rows(partial(self._queue, member), work["device"], work["queue"])
        name = map_distinct(
            lambda *key: self.names.numbers(zip(*key, strict=True)), work["name"], work["kind"]
        )
        role = map_rows(_role, work["kind"], work["direction"]).astype(np.int8)
        role[(role == Role.COMPUTE.value) & self._communicating()[name]] = Role.COMMUNICATION
        return {
            **intervals(member, work),
            "submit": times(member, work["submit_ns"]),
            "queue": queue,
            "device": np.array([device for device, _ in self.queues.keys], np.int32)[queue],
            "process": map_rows(partial(self.process, member), work["pid"]),
            "name": name,
            "role": role,
            "scope": self.scopes.nodes(work, "scope"),
        }

    def device(self, member: Member, index: int | None) -> int:
        return self.devices.number(member.device_key(member.device_index(index)))

    def device_label(self, device: int) -> str:
        (member, index), *others = self.users[device].values()
        label = member.device_label(index)
        return f"{label} and {len(others)} more" if others else label

    def process(self, member: Member, pid: int | None) -> int:
        source = member.source
        pid = source.pid if pid is None else pid
        return self.processes.number(ProcessInfo(pid, member.process_name(pid), source.host, source.rank))

    def wanted_processes(self) -> Bools:
        return np.array([self.selection.wants(p.pid, p.name) for p in self.processes.keys], np.bool_)

    def _queue(self, member: Member, index: int | None, name: str | None) -> int:
        device = self.device(member, index)
        self.users[device].setdefault(member.source.id, (member, member.device_index(index)))
        return self.queues.number((device, name))

    def _communicating(self) -> Bools:
        names = [name or "" for name, _ in self.names.keys[len(self._communicates) :]]
        found = np.zeros(len(names), np.bool_)
        if self.selection.communication:
            found[:] = list(map(self.selection.is_communication, names))
        else:
            found[searched(COMMUNICATION, names)] = True
        self._communicates = np.append(self._communicates, found)
        return self._communicates


def _role(kind: str | None, direction: str | None) -> Role:
    if kind == "copy":
        return Role.DEVICE_COPY if direction in ("DtoD", "PtoP") else Role.TRANSFER
    return _ROLES.get(kind or "", Role.COMPUTE)


def times(member: Member, column: pa.ChunkedArray) -> Ints:
    """A column of times on the group's axis. Null becomes NEVER, as does a time that could overflow."""
    values = integers(column, NEVER)
    if values.min(initial=0) > -FARTHEST_NS and values.max(initial=0) < FARTHEST_NS:
        return values + member.shift_ns if member.shift_ns else values
    return np.where((values > -FARTHEST_NS) & (values < FARTHEST_NS), values + member.shift_ns, NEVER)


def intervals(member: Member, table: pa.Table) -> Rows:
    return {"start": times(member, table["start_ns"]), "end": times(member, table["end_ns"])}


def has_times(rows: Rows) -> Bools:
    usable: Bools = (rows["start"] > NEVER) & (rows["start"] <= rows["end"])
    return usable
