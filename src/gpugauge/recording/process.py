"""The collector's side of one recorded process: reads its channel, and switches it on and off."""

import time
from collections import deque

import numpy as np

from gpugauge.backends.cuda.control import cannot_trace
from gpugauge.backends.cuda.library import NOT_FOUND, check_release, release_of
from gpugauge.backends.cuda.records import Decoded, RecordArray, concatenated, decode
from gpugauge.model.errors import GaugeError, UnavailableError
from gpugauge.probe.channel import Channel, Delivery
from gpugauge.probe.guest import PATIENCE_MS
from gpugauge.probe.keys import Keys
from gpugauge.probe.protocol import RECORD_BYTES, ROW, Want
from gpugauge.recording.graphs import GraphNodes
from gpugauge.recording.recorder import tell
from gpugauge.recording.settings import PAUSED
from gpugauge.recording.stretch import PART_EVERY_NS, Collection, Stretch

# A round decodes and stores what has been read. Larger ones take no less time for each row.
_ROUND_BYTES, _ROUND_EVERY_NS = 24 << 20, 240_000_000
# Past this, the process's own rings and buffers must hold what comes.
_MOST_WAITING_BYTES = 192 << 20
_BUFFER_SPAN_NS, _FEWEST_RECORDS, _QUEUE_DEPTH = 200_000_000, 16, 1024


class RecordedProcess:
    """One thread calls `read`, often, and another `advance`. A fault ends this process's recording only."""

    def __init__(self, channel: Channel, collection: Collection) -> None:
        self.channel = channel
        self.done = False
        self.replaced = False  # by another program, through exec
        self._collection = collection
        self.keys, self._nodes = Keys(), GraphNodes()
        self._stretch: Stretch | None = None
        self._waiting: deque[Delivery] = deque()
        self._read_bytes = self._used_bytes = self._reads = 0
        self._gone_ns = self._last_read = 0  # when it was seen to have ended, and the read that gets the rest
        self._settled_ns = self._round_ns = 0
        if channel.header.wanted & Want.KERNELS:
            self._begin(channel.header.opened_ns)

    @property
    def is_recording(self) -> bool:
        return self._stretch is not None

    @property
    def has_followed(self) -> bool:
        """Whether CUPTI traces what was last asked of it."""
        header = self.channel.header
        return not header.cupti_version or header.applied == header.wanted

    @property
    def has_backlog(self) -> bool:
        return self._read_bytes - self._used_bytes > _ROUND_BYTES

    def read(self) -> None:
        """Empty the channel's rings. This does no more, so that it always keeps up."""
        self.channel.header.read_ns = began_ns = time.perf_counter_ns()
        if self._read_bytes - self._used_bytes < _MOST_WAITING_BYTES:
            has_cupti = self.channel.header.cupti_version
            delivery = self.channel.take()
            self._read_bytes += _size(delivery)
            self._waiting.append(delivery if has_cupti else delivery._replace(settled_ns=began_ns))
            self._reads += 1

    def advance(self, on: bool) -> bool:
        """Follow the switch, and store what has been read. Gives whether more is waiting."""
        try:
            self._follow(on)
            self._store_if_due()
        except Exception as error:
            cause = str(error) if isinstance(error, GaugeError | OSError) else repr(error)
            tell(f"the recording has stopped, and the program goes on. {cause}")
            self.channel.header.wanted, self.done = 0, True
            if self._stretch is not None:
                self._stretch.abandon(cause)
        if self.done:
            self._waiting.clear()
            self.channel.free_rings()
        return not self.done and (self.has_backlog or bool(self._gone_ns))

    def _follow(self, on: bool) -> None:
        header, stretch = self.channel.header, self._stretch
        if not self._gone_ns and (self.replaced or self.channel.has_ended()):
            # The read that is going on now may have begun before the process ended.
            self._gone_ns, self._last_read = time.perf_counter_ns(), self._reads + 2
        if on and stretch is None and not self._gone_ns:
            self._round(None)
            header.wanted = self._collection.options.wanted
            self._begin(time.perf_counter_ns())
        elif not on and stretch is not None and stretch.stream.stop_ns is None:
            header.wanted, stretch.stream.stop_ns = PAUSED, time.perf_counter_ns()

    def _begin(self, start_ns: int) -> None:
        self._stretch = Stretch(self.channel, self.keys, self._nodes, self._collection, start_ns)

    def _store_if_due(self) -> None:
        header, stop_ns = self.channel.header, self._stretch and self._stretch.stream.stop_ns
        # A data loader's many workers have only scopes, which can wait for the next part.
        period_ns = _ROUND_EVERY_NS if header.cupti_version else PART_EVERY_NS
        if self.has_backlog:
            self._round(None)
        elif self._gone_ns and self._reads >= self._last_read:
            self._round(stop_ns or header.ended_ns or self._gone_ns)
            self.done = True
        elif stop_ns and self._has_stopped(stop_ns):
            self._round(stop_ns)
        elif time.perf_counter_ns() - self._round_ns >= period_ns:
            self._round(None)

    def _has_stopped(self, stop_ns: int) -> bool:
        """Whether the work that was launched before the switch has come, or is taking too long."""
        settled_ns = self._waiting[-1].settled_ns if self._waiting else self._settled_ns
        in_time = self.has_followed and settled_ns > max(stop_ns, self.channel.header.applied_ns)
        return in_time or time.perf_counter_ns() > stop_ns + PATIENCE_MS * 1_000_000

    def _round(self, end_ns: int | None) -> None:
        """Store what waits, up to a round's worth. With `end_ns`, store it all and close the source."""
        self._round_ns, version = time.perf_counter_ns(), self.channel.header.cupti_version
        heard, stretch = self._take(everything=end_ns is not None), self._stretch
        self._nodes.add(heard.rows)
        if len(heard.work):
            self.channel.header.most_records = _most_records(heard.work)
        if stretch is None:
            return
        if version:
            check_release(version)
        if end_ns is not None:
            end_ns = int(heard.rows["start_ns"].max(initial=end_ns))
        stretch.add(heard, self._settled_ns, end_ns)
        self.keys.forget_old_texts()
        if not self.has_backlog:
            stretch.finish_writing()
        if (error := self.keys.facts.get("cupti_error")) == "absent":
            raise UnavailableError(NOT_FOUND)
        if error:
            raise cannot_trace(int(error), release_of(self.channel.header.cupti_version))
        if end_ns is not None:
            stretch.close(end_ns)
            self._stretch = None

    def _take(self, everything: bool) -> Decoded:
        taken, size = [], 0
        for _ in range(len(self._waiting)):
            if everything or size < _ROUND_BYTES:
                taken.append(self._waiting.popleft())
                size += _size(taken[-1])
        self._used_bytes += size
        self._settled_ns = taken[-1].settled_ns if taken else self._settled_ns
        self.keys.add(b"".join(each.blobs for each in taken))
        records = np.concatenate([np.empty((0, RECORD_BYTES), np.uint8), *(each.records for each in taken)])
        rows = concatenated([each.rows for each in taken], ROW)
        return decode(Delivery(self._round_ns, records, rows, b""), self.channel.header.cupti_version)


def _most_records(work: RecordArray) -> int:
    """How many records a buffer is to hold, or 0 for any number, if work goes on like this.

    A buffer comes back only once all its work has ended, and a host can queue a thousand kernels at once.
    Where those take long, a kill would lose seconds of them. Each further buffer costs a launch about 30 µs.
    """
    fitting = _BUFFER_SPAN_NS // max(int((work["end"] - work["start"]).mean()), 1)
    return max(fitting, _FEWEST_RECORDS) if fitting < _QUEUE_DEPTH else 0


def _size(delivery: Delivery) -> int:
    return delivery.records.nbytes + delivery.rows.nbytes + len(delivery.blobs)
