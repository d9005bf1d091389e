"""Follows the recording of one of the program's command buffers, and writes timestamps into it."""

from typing import Any

from gpugauge.backends.vulkan import constants as c
from gpugauge.backends.vulkan import structs as s
from gpugauge.backends.vulkan.queries import STAGE
from gpugauge.layers import records as r
from gpugauge.layers.hooks import watch
from gpugauge.layers.log import labels, log
from gpugauge.layers.vulkan.counters import Counting
from gpugauge.layers.vulkan.device import BLOCK, Block, Device, Family

Span = tuple[int, int, int]  # a query pool, the first query, and their number
Piece = tuple[int, list[r.Event], Counting | None]  # the first slot, events, and whose counters they refer to


class Commands:
    """A command buffer. It keeps its timestamps from one recording to the next, until it is freed.

    After `end`, `spans` has the timestamps that it writes, with those of the secondary buffers that it
    executes, and `pieces` has its events in the order in which they happen. Their `size` slots number those
    timestamps through. The queue resets them before each run, and copies them out after it.

    It is `fresh` until its first action command. That may be the resumption of a render pass, before which
    Vulkan allows no timestamp. So events until then take none, and share the time at which the buffer begins.
    """

    def __init__(self, device: Device, family: Family | None, handle: int, secondary: bool) -> None:
        """`family` is None for a command buffer that cannot be timed at all."""
        self.device, self.family, self.handle, self._secondary = device, family, handle, secondary
        # On a transfer queue no command can reset a query, so only whole submissions are timed.
        self._can_write = self._has_queries = int(
            family is not None and not family.queue_family.transfer_only
        )
        self._write: Any = family and family.write
        self._blocks: list[Block] = []
        self.name: str | None = None
        counters = family.counters if family else None
        self.counting = Counting(counters, handle, secondary) if counters else None
        self.spans: tuple[Span, ...] = ()
        self.pieces: list[Piece] = []
        self.events: list[r.Event] = []
        self.size = self.step = 0
        self.version = next(log.numbers)  # another whenever its name or its events change
        self.last_slot = r.UNTIMED  # of the timestamp at the end of a primary buffer
        self.sees_labels = self.fresh = self.resumes = False
        self.scopes: int | None = None  # how many `gg.scope`s are open, while it is being recorded
        self.suspended: bool | None = None  # whether it ends in a suspended pass; None if as it began

    def rename(self, name: str) -> None:
        if name != self.name:
            self.name, self.version = name, next(log.numbers)

    def begin(self, info_address: int) -> None:
        self._used = self._room = 0
        self._executed: list[tuple[Commands, list[r.Event]]] = []  # each with the events before it
        self.events, self.views, self.step, self.scopes = [], 1, 0, 0
        self.suspended, self.suspending, self._is_empty, self.fresh = None, False, True, True
        watch(self.handle, True)
        self.sees_labels = labels.on
        if self.sees_labels:
            labels.hold(self)
        else:
            self.events.append((r.FORGET_LABELS, None, r.UNTIMED))
        if self.counting:
            self.counting.begin(self.device.frames.turn)
        if self._secondary:
            self._begin_secondary(s.CommandBufferBeginInfo.from_address(info_address))

    def _begin_secondary(self, info: Any) -> None:
        self.events.insert(0, (r.OPEN_COMMANDS, self.name or "secondary command buffer", r.UNTIMED))
        # Such a buffer may be executed twice in one primary, and its queries could not be reset in between.
        self._can_write = 0 if info.flags & c.COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT else self._has_queries
        if info.flags & c.COMMAND_BUFFER_USAGE_RENDER_PASS_CONTINUE_BIT:
            inherited = s.CommandBufferInheritanceInfo.from_address(info.pInheritanceInfo)
            rendering = s.find(inherited.pNext, s.CommandBufferInheritanceRenderingInfo)
            if inherited.renderPass or not rendering:
                self.views = self.device.views.get(inherited.renderPass, 1)
            else:
                self.views = rendering.viewMask.bit_count() or 1
            self.act()
            self.resume_counting()

    def act(self, resumes: bool = False) -> None:
        """To be called before an action command while it is fresh. `resumes` if that resumes a pass."""
        self.fresh, self.resumes = False, resumes
        watch(self.handle, False)
        self.allow(not resumes)
        if self._secondary:  # unlike a primary one, it has no earlier timestamp to begin at
            self.mark(*self.events[0][:2])
            self.events[0] = self.events.pop()

    def allow(self, commands: bool) -> None:
        """Says whether commands may be written from here on. A timestamp takes a query for every view."""
        self._is_empty = not commands
        self.step = self.views * self._can_write if commands else 0

    def mark(self, action: int, name: object = None) -> None:
        """Notes an event, with a timestamp where one is allowed."""
        slot, step = self._used, self.step
        if not step:
            self.events.append((action, name, r.SAME if self.fresh else r.UNTIMED))
            return
        if slot + step > self._room:
            slot = self._next_block()
        self._used = slot + step
        self._write(self.handle, STAGE, self._pool, slot + self._offset)
        self.events.append((action, name, slot))

    def _next_block(self) -> int:
        assert self.family is not None
        slot = self._room
        if slot == BLOCK * len(self._blocks):
            self._blocks.append(self.device.take_block(self.family))
        self._pool, first = self._blocks[slot // BLOCK]
        self._offset, self._room = first - slot, slot + BLOCK
        return slot

    def open_pass(self, name: object, views: int, inline: bool) -> None:
        """`name` is None for a pass that is resumed. Unless `inline`, it holds only secondary buffers."""
        if self.fresh:
            self.act(resumes=name is None)
        if name is not None:
            self.mark(r.OPEN_PASS, name)
        self.views, self.suspended = views, False
        self.step = views * self._can_write if inline else 0
        self._is_empty = not inline

    def close_pass(self) -> None:
        self.views = 1
        self.suspended = self._is_empty = self.suspending
        if self.suspending:
            self.step, self.suspending = 0, False
            self.mark(r.SUSPEND)
        else:
            self.step = self._can_write
            self.mark(r.CLOSE_PASS)

    def execute(self, secondary: "Commands") -> None:
        if self.fresh and not secondary.fresh:
            self.act(secondary.resumes)
        self._executed.append((secondary, self.events))
        self.events = []
        if secondary.suspended is not None:
            self.suspended = secondary.suspended
            self.allow(not self.suspended)

    def resume_counting(self) -> None:
        if self.counting and not self._is_empty:
            self.events.append(self.counting.resume(self.step))

    def end(self) -> None:
        for _ in range(self.scopes or 0):
            self.mark(r.CLOSE_LABEL)
        self.mark(r.CLOSE_COMMANDS)
        # The queue puts a primary buffer's last event in its place, since it may time several as one.
        last_slot = r.UNTIMED if self._secondary else self.events.pop()[2]
        self._stop()
        size, counting = self._used, self.counting
        spans = []
        for at in range(0, size, BLOCK):
            spans.append((*self._blocks[at // BLOCK], min(BLOCK, size - at)))
        pieces: list[Piece] = []
        for secondary, events in self._executed:
            pieces.append((0, events, counting))
            pieces += [(size + first, events, counting) for first, events, counting in secondary.pieces]
            spans += secondary.spans
            size += secondary.size
        pieces.append((0, self.events, counting))
        recorded = tuple(spans), pieces, last_slot
        if recorded != (self.spans, self.pieces, self.last_slot):
            (self.spans, self.pieces, self.last_slot), self.size = recorded, size
            self.version = next(log.numbers)

    def _stop(self) -> None:
        self.scopes = None
        labels.release(self)
        if self.fresh:
            watch(self.handle, False)

    def free(self) -> None:
        self._stop()
        self.device.free_blocks += self._blocks[::-1]
        if self.counting:
            self.counting.free()
