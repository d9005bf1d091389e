"""What the Vulkan and OpenGL layers share: the process's records, its frames, and the sampling of labels."""

import itertools
import os
import sys
import threading
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator
from pathlib import Path
from time import perf_counter_ns
from typing import TYPE_CHECKING, Any

import msgspec

from gpugauge.capture.host import rank_and_world_size
from gpugauge.layers import records as r
from gpugauge.layers.hooks import shared
from gpugauge.model.counters import PRESETS, Counter
from gpugauge.model.errors import GaugeError
from gpugauge.model.source import Device

if TYPE_CHECKING:
    from gpugauge.backends.counting import Catalogue

# A shorter wait only asked whether the work was done.
SHORTEST_WAIT_NS = 10_000
CALIBRATE_EVERY_NS = 1_000_000_000
ASKED_COUNTERS = os.environ.get(r.COUNTERS_VARIABLE, "").splitlines()

# With up to this many labels in a frame, all are timed whatever it costs.
_FEW_LABELS = 128
# Beyond that, this share of the program's time goes into timing them.
_LABELS_SHARE = 0.015
_LONGEST_REST_NS = 10_000_000_000
# A frame's extra work on the GPU can still hold up the frames that are in flight behind it.
_FRAMES_SLOWED = 3
_MOST_FRAMES_HELD = 256
_MOST_WARNINGS = 20


class _Thread(threading.local):
    def __init__(self) -> None:
        self.id = threading.get_native_id()
        self.waited_ns = 0


class Log:
    """The records of this process. Any thread may `add` to it, and they leave at the next `flush`."""

    def __init__(self) -> None:
        # Freeing a ring would close a descriptor that may be the program's by then.
        self._rings: list[r.Ring] = []
        self.reset()

    def reset(self) -> None:
        """Starts afresh. The child of a fork calls it, and then writes to a ring of its own."""
        self.thread, self.numbers, self.lost = _Thread(), itertools.count(), 0
        self._records: list[r.Record] = []
        self.add = self._records.append
        self._ring: r.Ring | None = None
        self._lock = threading.Lock()
        self._devices: list[Device] = []
        self._counts: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)
        self._warnings: set[str] = set()
        shared.calls = 0

    def flush(self) -> None:
        with self._lock:
            records = self._records[:]
            del self._records[: len(records)]
            if self._ring is None:
                name = f"{os.getpid()}-{perf_counter_ns()}{r.RING_SUFFIX}"
                self._ring = r.Ring(Path(os.environ[r.FOLDER_VARIABLE], name), create=True)
                self._rings.append(self._ring)
                records.insert(0, (r.FACTS, _process_facts()))
            totals = (r.TOTALS, shared.calls, self.lost, labels.timed, labels.skipped)
            if not self._ring.write([*records, totals]):
                # The collector lags or has gone. Only what later records depend on is kept for another try.
                kept = [record for record in records if record[0] in (r.FACTS, r.DEVICE, r.QUEUE, r.COUNTERS)]
                self._records[:0] = kept[:256]
                self.lost += len(records) - len(kept)

    def facts(self, **fields: Any) -> None:
        """Sets fields of the source."""
        self.add((r.FACTS, fields))

    def device(self, device: Device) -> int:
        """Gives the index of a GPU, which is the same for all of its contexts."""
        with self._lock:
            if device not in self._devices:
                self.add((r.DEVICE, msgspec.to_builtins(device) | {"index": len(self._devices)}))
                self._devices.append(device)
            return self._devices.index(device)

    def new_name(self, noun: str) -> str:
        """A name for another window or context, as in "window 0"."""
        return f"{noun} {next(self._counts[noun])}"

    def call(self, name: str, kind: str, began_ns: int) -> None:
        """Notes a call that is just returning. `kind` is as in the table `calls`."""
        thread, now_ns = self.thread, perf_counter_ns()
        if kind == "wait":
            thread.waited_ns += now_ns - began_ns
            if now_ns - began_ns < SHORTEST_WAIT_NS:
                return
        self.add((r.CALL, name, kind, thread.id, began_ns, now_ns))

    def warn(self, text: str) -> None:
        """Stores a warning in the source, unless the same text is already there."""
        if text not in self._warnings and len(self._warnings) < _MOST_WARNINGS:
            self._warnings.add(text)
            self.add((r.WARNING, text))
            self.flush()

    def fail(self, what: str, error: BaseException) -> None:
        self.warn(f"{what}: {error if isinstance(error, GaugeError | OSError) else repr(error)}")

    def choose_counters(self, catalogue: "Catalogue", device_name: str) -> list[Counter]:
        """The counters that the user asked for and that a device has. Tells of those that it lacks."""
        presets, chosen = catalogue.presets(), dict[str, Counter]()
        for asked in ASKED_COUNTERS:
            found = [catalogue.find(str(name)) for name in presets.get(asked, [asked])]
            chosen |= {counter.name: counter for counter in found if counter}
            if not any(found):
                what = "counters for the preset" if asked in PRESETS else "counter"
                self.warn(f"{device_name} has no {what} {asked!r}. `gpugauge counters` lists what it has.")
        self.add((r.COUNTERS, [(c.name, c.group, c.unit, c.description, c.combine) for c in chosen.values()]))
        return list(chosen.values())


def _process_facts() -> dict[str, Any]:
    program, *arguments = Path("/proc/self/cmdline").read_text("utf-8", errors="replace").split("\0")
    if Path(program).name.startswith("python"):
        program = next((argument for argument in arguments[:2] if argument.endswith(".py")), "python")
    rank, world_size = rank_and_world_size()
    return {"pid": os.getpid(), "program": Path(program).name, "rank": rank, "world_size": world_size}


class LabelSampler:
    """Leaves labels untimed in some frames, where timing them all would slow the program.

    While they are off, their calls never reach Python. A command buffer that begins while they are on
    `hold`s them on until it ends, so that it sees all of its labels or none.
    """

    def __init__(self) -> None:
        self.on, self.opened = True, 0  # the hooks count the labels that they open
        self.timed = self.skipped = 0
        self.slowed = 0  # for how many more frames the program is slower than usual
        self._holders: set[Hashable] = set()
        self._turned_ns, self._spent_ns, self._rest_until_ns = perf_counter_ns(), 0, 0
        self._untimed_frame_ns = sys.maxsize
        shared.labels_on = 1

    def hold(self, holder: Hashable) -> None:
        self._holders.add(holder)

    def release(self, holder: Hashable) -> None:
        self._holders.discard(holder)
        if not self.on:
            shared.labels_on = bool(self._holders)

    def turn(self) -> None:
        """Decides for the next frame, or in a program without frames for the next submission."""
        if self.on and not self.opened and not self.skipped:
            self.timed, self._turned_ns = self.timed + 1, perf_counter_ns()
            return
        now_ns, spent_ns = perf_counter_ns(), shared.label_ns
        frame_ns, self.slowed = now_ns - self._turned_ns, max(self.slowed - 1, 0)
        if self.opened > _FEW_LABELS:
            # The driver's share of the cost shows only in the length of the frame.
            cost_ns = max(spent_ns - self._spent_ns, frame_ns - self._untimed_frame_ns)
            self._rest_until_ns = self._turned_ns + min(int(cost_ns / _LABELS_SHARE), _LONGEST_REST_NS)
            self.slowed = _FRAMES_SLOWED * (self._rest_until_ns > now_ns)
        elif not self.on:
            self._untimed_frame_ns = frame_ns
        self.timed, self.skipped = self.timed + self.on, self.skipped + (not self.on)
        self.on, self.opened = now_ns >= self._rest_until_ns, 0
        self._turned_ns, self._spent_ns = now_ns, spent_ns
        shared.labels_on = self.on or bool(self._holders)


class Frames:
    """The frames of one Vulkan device or OpenGL context.

    Work belongs to the frame that is `current` when it is submitted, and the next present ends that. A frame
    is logged only after its work, so that the collector never sees one whose GPU time is still to come.
    """

    def __init__(self) -> None:
        self.current: int | None = None  # None until the first present
        self.ended: deque[r.Record] = deque()
        self._presented: dict[str, tuple[int, int, int]] = {}  # by stream: time, thread, and its waits

    def end(self, streams: Iterable[tuple[str, int | None]]) -> None:
        """Ends a frame on each of the streams of one present, which come with their sync intervals."""
        now_ns, thread = perf_counter_ns(), log.thread
        labels.turn()
        for stream, sync_interval in streams:
            start_ns, presenter, waited_ns = self._presented.get(stream, (None, None, 0))
            wait_ns = thread.waited_ns - waited_ns if presenter == thread.id else None
            slowed = labels.slowed > 0
            self.ended.append(
                (r.FRAME, self.current, stream, start_ns, now_ns, wait_ns, sync_interval, slowed)
            )
            self._presented[stream] = now_ns, thread.id, thread.waited_ns
            self.current = next(log.numbers)

    def log_settled(self, unread: Iterable[int | None]) -> None:
        """Logs the frames before the first that has an unread submission. `unread` are those frames."""
        ended, waiting = self.ended, set(unread)
        while ended and (ended[0][1] not in waiting or len(ended) > _MOST_FRAMES_HELD):
            log.add(ended.popleft())


log, labels = Log(), LabelSampler()
