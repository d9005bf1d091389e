"""What the Vulkan and OpenGL layers share: the process's records, queues and frames, and label sampling."""

import itertools
import os
import sys
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from time import perf_counter_ns, process_time_ns
from typing import TYPE_CHECKING, Any

import msgspec

from gpugauge.capture.host import rank_and_world_size
from gpugauge.layers import records as r
from gpugauge.layers.hooks import shared
from gpugauge.model.counters import PRESETS, Counter
from gpugauge.model.errors import GaugeError
from gpugauge.model.source import Device
from gpugauge.timeline.clocks import read_pair

if TYPE_CHECKING:
    from gpugauge.backends.counting import Catalogue

ASKED_COUNTERS = os.environ.get(r.variable("COUNTERS"), "").splitlines()  # presets and names

# A shorter wait only asked whether the work was done.
_SHORTEST_WAIT_NS = 10_000
_CALIBRATE_EVERY_NS = 1_000_000_000
# With up to this many labels in a frame, all are timed whatever it costs.
_FEW_LABELS = 128
# Beyond that, this share of the program's time goes into timing them, at no less than this for each.
_LABELS_SHARE, _LABEL_NS = 0.0075, 3000
_LONGEST_REST_NS = 10_000_000_000
# A frame's extra work on the GPU can still hold up the frames that are in flight behind it.
_FRAMES_SLOWED = 3
# Reading back costs less for several frames at once. A program's first frames are read one by one, since what
# is unread when it exits may be out of reach.
_FRAMES_READ_TOGETHER, _LONGEST_UNREAD_NS, _FIRST_FRAMES = 8, 50_000_000, 100
_MOST_FRAMES_HELD, _MOST_RECORDS_HELD = 256, 1024
_MOST_WARNINGS = 20


class _Thread(threading.local):
    def __init__(self) -> None:
        self.id = threading.get_native_id()
        self.waited_ns = 0


class Log:
    """The records of this process. Any thread may `add` to it, and they leave at the next `flush`."""

    def __init__(self) -> None:
        self.folder = Path(os.environ[r.variable("FOLDER")])
        # Freeing a ring would close a descriptor that may be the program's by then.
        self._rings: list[r.Ring] = []
        self.reset()

    def reset(self) -> None:
        """Starts afresh. The child of a fork calls it, and then writes to a ring of its own."""
        self.thread, self.numbers, self.lost = _Thread(), itertools.count(), 0
        self._records: list[r.Record] = []
        self.add = self._records.append
        self.queues: list[Queue] = []
        self.ring: r.Ring | None = None
        self._has_flushed = False
        self._lock = threading.Lock()
        self._devices: list[Device] = []
        self._counts: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)
        self._warnings: set[str] = set()
        shared.calls = 0

    def flush(self) -> None:
        with self._lock:
            oldest_ns = min(filter(None, map(Queue.oldest_ns, self.queues)), default=0)
            records = self._records[:]
            del self._records[: len(records)]
            if not self._has_flushed:
                self._has_flushed = True
                self._open_ring()
            if not self.ring:
                return
            totals = (r.TOTALS, shared.calls, self.lost, labels.timed, labels.skipped)
            if not self.ring.write([*records, totals]):
                # The collector lags or has gone. Only what later records depend on is kept for another try.
                kept = [record for record in records if record[0] in (r.FACTS, r.DEVICE, r.QUEUE, r.COUNTERS)]
                self._records[:0] = kept[:256]
                self.lost += len(records) - len(kept)
            self.ring.settle(oldest_ns)

    def _open_ring(self) -> None:
        try:
            self.ring = r.Ring(self.folder / f"{os.getpid()}-{perf_counter_ns()}{r.RING_SUFFIX}", create=True)
        except OSError as error:
            with suppress(OSError), Path(os.environ[r.variable("FAILURES")]).open("a") as file:
                print(os.getpid(), f"it has no room for its records ({error.strerror})", file=file)
        else:
            self._rings.append(self.ring)
            self.ring.write([(r.FACTS, _process_facts())])

    def announce(self, time_ns: int) -> None:
        if self.ring:
            self.ring.announce(time_ns)

    def facts(self, **fields: Any) -> None:
        """Sets fields of the source."""
        self.add((r.FACTS, fields))

    def device(self, device: Device, api: tuple[str, str]) -> int:
        """Notes a GPU and an API with its version. Gives the GPU's index, which all its contexts share."""
        self.facts(api=api[0], api_version=api[1])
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
            if now_ns - began_ns < _SHORTEST_WAIT_NS:
                return
        self.add((r.CALL, name, kind, thread.id, began_ns, now_ns))
        if len(self._records) > _MOST_RECORDS_HELD:  # as in a program that only waits
            self.flush()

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
    if " " in program:  # it may have written a title over its name, with its arguments in it
        program = str(Path("/proc/self/exe").readlink())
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
        self.timed = self.skipped = 0  # frames, or in a program without frames submissions
        self.slowed = 0  # for how many more frames the program is slower than usual
        self._holders: set[Hashable] = set()
        self.by_frames = False  # set by the first present of any device or context
        self._turned_ns = perf_counter_ns()
        self._timed_ns = self._cost_ns = 0  # when many labels were last timed, and what that cost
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
        now_ns = perf_counter_ns()
        frame_ns = now_ns - self._turned_ns
        extra_ns = max(frame_ns - self._untimed_frame_ns, 0)
        if self.opened > _FEW_LABELS:
            self._timed_ns, self._cost_ns = self._turned_ns, max(self.opened * _LABEL_NS, extra_ns)
            self.slowed = _FRAMES_SLOWED * (self._cost_ns > frame_ns * _LABELS_SHARE)
        elif self.slowed:  # the GPU's share of the cost shows only now
            self._cost_ns, self.slowed = self._cost_ns + extra_ns, self.slowed - 1
        elif not self.on:
            self._untimed_frame_ns = frame_ns
        rest_ns = min(self._cost_ns / _LABELS_SHARE, _LONGEST_REST_NS)
        self.timed, self.skipped = self.timed + self.on, self.skipped + (not self.on)
        self.on, self.opened, self._turned_ns = now_ns >= self._timed_ns + rest_ns, 0, now_ns
        shared.labels_on = self.on or bool(self._holders)


class Frames:
    """The frames of one Vulkan device or OpenGL context.

    Work belongs to the frame that is `current` when it is submitted, and the next present ends that. A frame
    is logged only after its work, so that the collector never sees one whose GPU time is still to come.
    """

    def __init__(self) -> None:
        self.current: int | None = None  # None until the first present
        self.turn = 0  # counts the frames, or the submissions until there is one
        self._read_at = 0, 0  # the turn and the time by which to read back again
        self.queues: list[Queue] = []
        self.ended: deque[r.Record] = deque()
        self._presented: dict[str, tuple[int, ...]] = {}  # by stream: time, thread, its waits, and CPU time

    def submitted(self) -> None:
        """Until the first present, labels and sets of counters take turns by submission."""
        if self.current is None:
            self.turn += 1
            if not labels.by_frames:
                labels.turn()

    def end(self, streams: Iterable[tuple[str, int | None]]) -> None:
        """Ends a frame on each of the streams of one present, which come with their sync intervals."""
        now_ns, cpu_ns, thread = perf_counter_ns(), process_time_ns(), log.thread
        self.turn, labels.by_frames = self.turn + 1, True
        labels.turn()
        for stream, interval in streams:
            start_ns, presenter, waited_ns, ran_ns = self._presented.get(stream, (None, None, 0, 0))
            wait_ns = thread.waited_ns - waited_ns if presenter == thread.id else None
            pace = wait_ns, cpu_ns - ran_ns, interval, labels.slowed > 0
            self.ended.append((r.FRAME, self.current, stream, start_ns, now_ns, *pace))
            self._presented[stream] = now_ns, thread.id, thread.waited_ns, cpu_ns
            self.current = next(log.numbers)
        log.announce(now_ns)

    def is_due(self) -> bool:
        """Whether to read back now. If so, it is not due again for a few frames."""
        if self.turn < _FIRST_FRAMES or ASKED_COUNTERS:
            return True
        now_ns, (turn, time_ns) = perf_counter_ns(), self._read_at
        if due := self.turn >= turn or now_ns >= time_ns:
            self._read_at = self.turn + _FRAMES_READ_TOGETHER, now_ns + _LONGEST_UNREAD_NS
        return due

    def flush(self) -> None:
        """Logs the frames whose submissions have all been read, and flushes the log."""
        ended, unread = self.ended, [queue.unread[0][1] for queue in self.queues if queue.unread]
        while ended and (ended[0][1] not in unread or len(ended) > _MOST_FRAMES_HELD):
            log.add(ended.popleft())
        log.flush()


class Queue:
    """A Vulkan queue or an OpenGL context: its clock, and the submissions that have not been read back.

    `clock` is the number of bits in a timestamp, and the length of a tick in nanoseconds.
    """

    def __init__(self, frames: Frames, device: int, name: str, clock: tuple[int, float]) -> None:
        self.frames, self.number = frames, next(log.numbers)
        self.unread: deque[Any] = deque()  # each begins with its submit time and its frame
        self._device, self._clock, self._calibrated_ns = device, clock, 0
        frames.queues.append(self)
        log.queues.append(self)
        self.rename(name)
        log.flush()

    def rename(self, name: str) -> None:
        log.add((r.QUEUE, self.number, self._device, name, *self._clock))

    def expect(self, submission: Any) -> None:
        """Notes a submission that is to be read back."""
        self.unread.append(submission)
        log.announce(submission[0])

    def oldest_ns(self) -> int:
        """The time of its oldest submission or present that has not been logged, or 0."""
        unread, ended = self.unread, self.frames.ended
        return int(unread[0][0] if unread else ended[0][4] if ended else 0)

    def calibrate(self, read_tick: Callable[[], int], now_ns: int) -> bool:
        """Compares the device's clock with the host's if that is due. Gives whether it was."""
        if due := now_ns - self._calibrated_ns >= _CALIBRATE_EVERY_NS:
            self._calibrated_ns, pair = now_ns, read_pair(read_tick, tries=3)
            log.add((r.CLOCK, self.number, pair.host_ns, pair.device_ns, pair.error_ns))
        return due

    def finish(self, call_driver: bool) -> None:
        """Gives up what is still unread, when the queue is destroyed or the program exits."""
        while self.unread:
            log.add((r.UNREAD, self.unread.popleft()[0]))
        if self in log.queues:
            log.queues.remove(self)
        log.flush()


log, labels = Log(), LabelSampler()
