"""The collector's side of one recorded process: when to store its rows, and to open and close its sources."""

import time

from gpugauge.probe.channel import Channel
from gpugauge.recording.graphics.reader import LayerReader
from gpugauge.recording.probe_reader import ProbeReader
from gpugauge.recording.source import ProcessSource, Shared
from gpugauge.recording.writer import PART_EVERY_NS, report_fault

_ROUND_EVERY_NS = 240_000_000


class RecordedProcess:
    """A process is heard through its probe, its graphics layers, or both. Either may begin at any time.

    Each window in which the recording is on becomes a source, so that a pause is not idle time.
    """

    def __init__(self, pid: int, shared: Shared) -> None:
        self.pid, self._shared = pid, shared
        self.probe: ProbeReader | None = None
        self.layer: LayerReader | None = None
        self.replaced = False  # by another program, through exec
        self._source: ProcessSource | None = None
        self._gone_ns = 0  # when it was seen to have ended
        self._round_ns = time.perf_counter_ns()

    @property
    def has_backlog(self) -> bool:
        return bool(self.probe and self.probe.has_backlog)

    def has_followed(self, on: bool) -> bool:
        """Whether it is being recorded, or with `on` false, whether its last source has been closed."""
        return (self._source is not None) == on and not (on and self.probe and not self.probe.has_followed)

    def fits_probe(self, channel: Channel) -> bool:
        """Whether a new channel is this program's, and not that of one which took its id through exec."""
        left = self.layer and self.layer.has_ended() and not channel.has_ended()
        return channel.pid == self.pid and not self.probe and not left

    def fits_layer(self, layer: LayerReader) -> bool:
        left = self.replaced or (self.probe and 0 < self.probe.channel.header.ended_ns < layer.opened_ns)
        return layer.pid == self.pid and not self.layer and not left

    def add_probe(self, channel: Channel) -> None:
        probe = ProbeReader(channel, self._shared.options)
        if probe.is_on:
            self._open(channel.header.opened_ns)
        self.probe = probe

    def add_layer(self, layer: LayerReader, on_since_ns: int | None) -> None:
        self.layer = layer
        if on_since_ns is not None:
            self._open(on_since_ns)

    def advance(self, on: bool) -> bool:
        """Follow the switch, and store what is due. Gives whether more is waiting.

        After a fault, graphics work is tried alone, since CUDA's may be what cannot be traced.
        """
        try:
            self._follow(on)
            self._store_if_due()
        except Exception as error:
            if self._source:
                self._source.abandon(error)
            else:
                report_fault(error)
            self._source = None
            self.release(keep_layer=bool(self.probe))
        return bool(self.probe or self.layer) and (self.has_backlog or bool(self._gone_ns))

    def release(self, keep_layer: bool = False) -> None:
        """Stop hearing of the process."""
        if self.probe:
            self.probe.release()
        if self.layer and not keep_layer:
            self.layer.release()
        self.probe, self.layer = None, self.layer if keep_layer else None

    def _open(self, start_ns: int) -> None:
        self._source = self._source or ProcessSource(self.pid, self._shared, start_ns)

    def _follow(self, on: bool) -> None:
        probe, layer = self.probe, self.layer
        if self.replaced or (probe and probe.channel.has_ended()) or (layer and layer.has_ended()):
            self._gone_ns = self._gone_ns or time.perf_counter_ns()
        if on and not self._gone_ns:
            self._open(time.perf_counter_ns())
        if self._source:
            self._source.follow(probe, layer, on)

    def _store_if_due(self) -> None:
        probe, stop_ns = self.probe, self._source and self._source.stop_ns
        # A data loader's many workers have only scopes, which can wait for the next part.
        has_work = self.layer or (probe and probe.channel.header.cupti_version)
        if self.has_backlog:
            self._round(None)
        elif self._gone_ns and (not probe or probe.read_ns > self._gone_ns):
            self._round(stop_ns or (probe and probe.channel.header.ended_ns) or self._gone_ns)
            self.release()
        elif stop_ns and (not probe or probe.has_stopped(stop_ns)):
            self._round(stop_ns)
        elif time.perf_counter_ns() - self._round_ns >= (_ROUND_EVERY_NS if has_work else PART_EVERY_NS):
            self._round(None)

    def _round(self, end_ns: int | None) -> None:
        self._round_ns = time.perf_counter_ns()
        if self._source:
            self._source.store(end_ns)
            self._source = self._source if end_ns is None else None
            return
        # What comes during a pause makes no rows, but later rows refer to it.
        if self.probe:
            self.probe.take(everything=False)
        if self.layer:
            self.layer.skip()
