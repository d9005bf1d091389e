"""Streams a feed into a capture from a thread of its own."""

import os
import threading
import time
from collections.abc import Iterable
from typing import Protocol, Self

from gpugauge.model.source import Source
from gpugauge.model.tables import Batch
from gpugauge.recording.writer import LiveWriter

# Short at first, so that a short recording has readings of the clocks and the power too.
_FIRST_PERIOD_S = 0.02
_PERIOD_S = 0.25
_PART_EVERY_S = 0.9
# The program has more use for its memory than the capture has for large parts.
_PART_ROWS = 30_000


class Feed(Protocol):
    """Where a recording's rows come from. Times are on the clock of `time.perf_counter_ns`."""

    def start(self) -> None:
        """Begins to listen. Called on the user's thread. If it raises, it has released everything."""

    def stop(self) -> None:
        """Stops listening. Called on the user's thread, before the final `collect`."""

    def collect(self, source: Source, final: bool) -> Iterable[Batch]:
        """Gives the rows that are ready, and updates `source`. Called on the recorder's thread."""

    def covered_ns(self) -> int:
        """The time up to which the rows so far are complete. At first, that at which it started."""

    def release(self) -> None:
        """Frees what it holds. Called last, on the recorder's thread, even if a fault has skipped `stop`."""


class Recorder:
    """Takes over a feed that has started.

    A fault, such as a full disk, ends the recording with a message. It never reaches the program.
    """

    def __init__(self, feed: Feed, sink: LiveWriter) -> None:
        self._feed = feed
        self._sink = sink
        # Held while the thread is at work, so that a fork can wait until it holds no library's lock.
        self.working = threading.RLock()
        self._pid = os.getpid()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="gpugauge", daemon=True)

    def __enter__(self) -> Self:
        source = self._sink.source
        source.window_start_ns, source.lost = max(self._feed.covered_ns() - self._sink.origin_ns, 0), 0
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self, patience_s: float | None = None) -> None:
        """Wait for the launched work, and close the source. Past `patience_s` it stays incomplete."""
        if os.getpid() != self._pid:
            return
        try:
            self._feed.stop()
        finally:
            self._stopping.set()
            self._thread.join(patience_s)

    def _run(self) -> None:
        try:
            self._stream()
            self._collect(final=True)
            self._sink.close(time.perf_counter_ns(), complete=True)
        except Exception as error:
            self._sink.abandon(error, self._feed.covered_ns())
        finally:
            self._feed.release()

    def _stream(self) -> None:
        period_s, flushed_at, flushed_rows = _FIRST_PERIOD_S, time.perf_counter(), 0
        while not self._stopping.wait(period_s):
            period_s = min(4 * period_s, _PERIOD_S)
            with self.working:
                self._collect(final=False)
                rows = self._sink.rows.total()
                if time.perf_counter() - flushed_at >= _PART_EVERY_S or rows - flushed_rows >= _PART_ROWS:
                    flushed_at, flushed_rows = time.perf_counter(), rows
                    self._sink.flush(self._feed.covered_ns())

    def _collect(self, final: bool) -> None:
        for batch in self._feed.collect(self._sink.source, final):
            self._sink.write(batch)
