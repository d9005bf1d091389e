"""A recorded process's GPU memory: the blocks of PyTorch's allocator, and its calls to CUDA's own."""

import re

import numpy as np

from gpugauge.attribution.allocations import NONE, REFUSED, Allocations, Event, event_columns, events_at
from gpugauge.backends.cuda.records import RecordArray, chosen, concatenated
from gpugauge.columns.arrays import take
from gpugauge.columns.codes import rows_of_each
from gpugauge.model.tables import Batch
from gpugauge.probe.allocator import POOLS
from gpugauge.probe.channel import ROW
from gpugauge.probe.protocol import UNKNOWN_DEVICE, Row
from gpugauge.recording.calls import Calls
from gpugauge.recording.stacks import Samples

_ALLOCATES = re.compile(r"cuMem(Alloc(?!Host|Pitch)|Create)").match
_FREES = re.compile(r"cuMem(Free(?!Host)|Release)").match
# A handle of cuMemCreate may use all 64 bits, and negative addresses have other meanings.
_ADDRESS_BITS = (1 << 63) - 1
_CALL_FIELDS = ("text", "thread", "end_ns", "error", "device", "first", "second")
_OUT_OF_MEMORY = 2  # the driver's error
# A pool that is refused memory frees its cache and asks again, which takes no longer than this.
_RETRY_NS = 2_000_000_000
# What is still held is stored this often, for live readers and `--keep`. Many blocks make it rarer.
_CUT_EVERY_NS, _CUT_FOR_A_BLOCK_NS = 2_000_000_000, 1_000_000


def held_blocks(before: RecordArray, rows: RecordArray) -> RecordArray:
    """The rows that allocated the blocks of PyTorch's that are held after `rows`, given those from before."""
    newest_first = concatenated([before, chosen(rows, rows["kind"] == Row.BLOCK)], ROW)[::-1]
    latest = newest_first[np.unique(newest_first["id"], return_index=True)[1]]
    return chosen(latest, latest["end_ns"] > 0)


class Memory:
    """Turns the probe's rows into `allocations`. Without `everything`, it keeps only those that failed."""

    def __init__(self, samples: Samples, calls: Calls, everything: bool, from_ns: int) -> None:
        self.earlier_blocks = np.empty(0, ROW)  # from `held_blocks`, as the recording begins
        self._samples, self._calls, self._everything = samples, calls, everything
        self._from_ns = self._cut_ns = from_ns
        self._pools: dict[tuple[str, int | None], Allocations] = {}  # by allocator and device
        self._device_of: dict[int, int | None] = {}  # by address, since a call that frees names no device
        self._refused: dict[int, tuple[int | None, Event]] = {}  # by thread, while it may try again

    def add(self, rows: RecordArray) -> None:
        kind, earlier, self.earlier_blocks = rows["kind"], self.earlier_blocks.copy(), np.empty(0, ROW)
        earlier["first"] = earlier["second"] = np.int64(NONE).view(np.uint64)  # their totals are outdated
        self._add_blocks(earlier)
        refused = kind == Row.REFUSAL
        of_others = refused & (rows["second"] != POOLS.index("pytorch"))
        self._add_blocks(chosen(rows, (refused & ~of_others) | ((kind == Row.BLOCK) & self._everything)))
        ended = chosen(rows, kind == Row.EXIT)
        frees = self._calls.are(ended, _FREES) & self._everything
        self._add_calls(chosen(ended, self._calls.are(ended, _ALLOCATES) | frees))
        self._add_errors(chosen(rows, of_others))

    def rows(self, until_ns: int, final: bool) -> list[Batch]:
        """The rows that have ended. All that happened before `until_ns` has been added."""
        for thread, (device, refusal) in list(self._refused.items()):
            if final or refusal.time_ns < until_ns - _RETRY_NS:
                self._pool("cuda", device).add(event_columns([self._refused.pop(thread)[1]]))
        wait_ns = max(_CUT_EVERY_NS, _CUT_FOR_A_BLOCK_NS * sum(map(len, self._pools.values())))
        if final or until_ns - self._cut_ns >= wait_ns:
            self._cut_ns = until_ns
            for pool in self._pools.values():
                pool.cut(until_ns)
        return [pool.take(self._from_ns) for pool in self._pools.values()]

    def _pool(self, allocator: str, device: int | None) -> Allocations:
        if (allocator, device) not in self._pools:
            self._pools[allocator, device] = Allocations(allocator, device)
        return self._pools[allocator, device]

    def _add_blocks(self, rows: RecordArray) -> None:
        refused = rows["kind"] == Row.REFUSAL
        address, first, second = (rows[name].astype(np.int64) for name in ("id", "first", "second"))
        events = events_at(
            rows["start_ns"],
            address=np.select([refused, address == 0], [REFUSED, NONE], address),
            size=rows["end_ns"].clip(0),
            stack=self._samples.nodes(rows),
            used_bytes=np.where(refused, NONE, first),
            reserved_bytes=np.where(refused, NONE, second),
            free_bytes=np.where(refused, first, NONE),
        )
        for device, own in rows_of_each(rows["device"].astype(np.int64)):
            self._pool("pytorch", device).add(take(events, own))

    def _add_errors(self, rows: RecordArray) -> None:
        for row, stack in zip(rows, self._samples.nodes(rows).tolist(), strict=True):
            refusal = Event(int(row["start_ns"]), REFUSED, int(row["end_ns"]), stack)
            if POOLS[row["second"]] == "jax":
                self._pool("jax", None).add(event_columns([refusal]))
            else:  # CuPy's blocks are CUDA's, and its error takes the place of any refusal by CUDA
                self._refused[int(row["thread"])] = next(reversed(self._device_of.values()), None), refusal

    def _add_calls(self, calls: RecordArray) -> None:
        events: dict[int | None, list[Event]] = {}
        columns = (calls[name].tolist() for name in _CALL_FIELDS)
        for stack, text, thread, time_ns, error, place, first, second in zip(
            self._samples.nodes(calls).tolist(), *columns, strict=True
        ):
            address, device = first & _ADDRESS_BITS, None if place == UNKNOWN_DEVICE else place
            if not _ALLOCATES(self._calls.name(text)):
                if address in self._device_of and not error:
                    events.setdefault(self._device_of.pop(address), []).append(Event(time_ns, address))
                continue
            if (refused := self._refused.pop(thread, None)) and refused[1].stack != stack:  # else it retries
                events.setdefault(refused[0], []).append(refused[1])
            if not error and self._everything:
                self._device_of[address] = device
                events.setdefault(device, []).append(Event(time_ns, address, second, stack))
            elif error == _OUT_OF_MEMORY:
                size = second if second <= _ADDRESS_BITS else NONE
                self._refused[thread] = device, Event(time_ns, REFUSED, size, stack)
        for device, own in events.items():
            self._pool("cuda", device).add(event_columns(own))
