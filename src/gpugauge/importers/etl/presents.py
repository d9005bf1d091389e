"""Each program's presents, and when they reached the screen.

A present shows in up to three ways: as a call into DXGI, as the kernel's Present event, and as a flip. A
process's presents are taken from the first of these that it has, and the others add what they know.
"""

from collections.abc import Iterator, Mapping

import numpy as np

from gpugauge.columns.arrays import Ints
from gpugauge.columns.arrow import UNKNOWN
from gpugauge.importers.etl.events import failed
from gpugauge.importers.etl.rows import (
    Events,
    concatenate,
    distinct,
    earliest,
    first_known,
    latest,
    nearest,
    pair,
    pick,
    previous_in_group,
)
from gpugauge.importers.etl.scan import Scan

# The columns that tell one stream of presents from another.
STREAM = ("pid", "stream_kind", "stream")
_SWAP_CHAIN, _WINDOW, _CONTEXT, _DISPLAY = range(4)
_STREAM_NAMES = ("swap chain {:#x}", "window {:#x}", "context {:#x}", "display {}")

# The events of one present lie within this of each other: Windows resets a GPU that stalls for 2 s.
MARGIN_NS = 5_000_000_000
_OF_PRESENTS = ("call_starts", "call_ends", "presents", "flips", "flip_packets")
_OF_DISPLAYS = ("programmed", "vsyncs", "plane_syncs", "plane_flips")
_COLUMNS = ("time", "called", "cut", *STREAM, "interval", "shown", "dropped")
_IMMEDIATE = 0x2
_WAITS_FOR_SYNC = (5, 15)
_TEST_ONLY = 0x1

EventsByKind = Mapping[str, Events]


def presents_and_vsyncs(scan: Scan, lossless: bool) -> Iterator[tuple[Events, Events]]:
    """The presents and the vsyncs of each slice of time, both in time order.

    A present was `called`, and returned at `time`. What its process submitted up to `cut` belongs to it.
    """
    for piece in scan.spool.slices((*_OF_PRESENTS, *_OF_DISPLAYS), MARGIN_NS):
        presents = _presents(piece.events, scan, lossless)
        presents = presents.having(shown_for=_shown_for(presents))
        yield piece.within(presents), piece.within(_vsyncs(piece.events))


def stream_name(kind: int, value: int) -> str:
    return "flips" if value == UNKNOWN else _STREAM_NAMES[kind].format(value % 2**64)


def _vsyncs(events: EventsByKind) -> Events:
    plain, of_planes = events["vsyncs"].only("time", "adapter", "display"), events["plane_syncs"]
    of_planes = of_planes[of_planes.vertical == 1]
    # Most displays log both events for each sync.
    return concatenate(
        [plain, of_planes[nearest(of_planes, plain, "adapter", "display") < 0]]
    ).in_time_order()


def _presents(events: EventsByKind, scan: Scan, lossless: bool) -> Events:
    flips = _flips(events, lossless)
    # The compositor flips without a Present event.
    bare = flips[~np.isin(flips.pid, list(scan.presenters["presents"]))]
    bare = bare.having(called=UNKNOWN, cut=bare.time, stream_kind=_DISPLAY, stream=bare.display)
    in_kernel = concatenate(
        [bare.only(*_COLUMNS), _kernel_presents(events["presents"], flips)]
    ).in_time_order()
    if not (callers := list(scan.presenters["call_starts"] & scan.presenters["call_ends"])):
        return in_kernel
    return concatenate(
        [in_kernel[~np.isin(in_kernel.pid, callers)], _calls(events, in_kernel)]
    ).in_time_order()


def _flips(events: EventsByKind, lossless: bool) -> Events:
    """The flips, each with when it was `shown` and whether it was `dropped`."""
    packets, requests = events["flip_packets"], events["flips"]
    request = _only_once(latest(packets, requests, "thread"))
    flips = packets.having(
        display=pick(requests.display, request), interval=pick(requests.interval, request, -1)
    )
    shown = _shown(flips, events)
    # A flip that no sync names was replaced by a later one, unless that sync's event was lost.
    overtaken = earliest(flips, flips[shown != UNKNOWN], "pid", "display") >= 0
    dropped = np.where(overtaken & lossless & (flips.display != UNKNOWN), 1, UNKNOWN)
    return flips.having(shown=shown, dropped=np.where(shown != UNKNOWN, 0, dropped))


def _shown(flips: Events, events: EventsByKind) -> Ints:
    programmed, vsyncs = events["programmed"], events["vsyncs"]
    at_once = programmed.flags & _IMMEDIATE != 0
    at_once |= (programmed.status >= 0) & ~np.isin(programmed.status, _WAITS_FOR_SYNC)
    showings = concatenate([events["plane_flips"], vsyncs[vsyncs.sequence != 0], programmed[at_once]])
    # Sequences count for each context, so the display tells two that are equal apart.
    showing = earliest(flips, showings, "sequence", "display")
    if (flips.display == UNKNOWN).any():
        showing = np.where(flips.display == UNKNOWN, earliest(flips, showings, "sequence"), showing)
    shown = pick(showings.time, showing)
    return np.where(shown <= flips.time + MARGIN_NS, shown, UNKNOWN)


def _kernel_presents(presents: Events, flips: Events) -> Events:
    flip = _only_once(latest(presents, flips, "thread"))
    presents = presents.having(
        called=UNKNOWN,
        cut=presents.time,
        stream_kind=np.where(presents.window != 0, _WINDOW, _CONTEXT),
        stream=np.where(presents.window != 0, presents.window, presents.user_context),
        interval=np.where(presents.interval >= 0, presents.interval, pick(flips.interval, flip, -1)),
        shown=pick(flips.shown, flip),
        dropped=pick(flips.dropped, flip),
    )
    return presents[~failed(presents.status)]


def _calls(events: EventsByKind, in_kernel: Events) -> Events:
    """Presents from DXGI's calls, with what the matching kernel present knows of the screen."""
    starts, ends = events["call_starts"], events["call_ends"]
    pairs = pair(starts, ends, "pid", "thread")
    calls = starts[pairs.start].having(returned=ends.time[pairs.end])
    calls = calls[(calls.flags & _TEST_ONLY == 0) & ~failed(ends.status[pairs.end])].in_time_order()
    # Some drivers reach the kernel from a thread of their own, after the call has returned. So a kernel
    # present is that of its process's last call before it.
    own = _only_once(earliest(calls, in_kernel, "pid")[::-1])[::-1]
    return calls.having(
        time=calls.returned,
        called=calls.time,
        cut=first_known(pick(in_kernel.time, own), calls.returned),
        stream_kind=_SWAP_CHAIN,
        stream=calls.chain,
        shown=pick(in_kernel.shown, own),
        dropped=pick(in_kernel.dropped, own),
    )


def _shown_for(presents: Events) -> Ints:
    """How long each frame stayed on the screen. UNKNOWN if it is not known when the next was shown."""
    kept = np.flatnonzero(presents.dropped != 1)
    previous = previous_in_group(distinct(*(presents.columns[name][kept] for name in STREAM))[1])
    earlier, later = kept[previous[previous >= 0]], kept[previous >= 0]
    since, until = presents.shown[earlier], presents.shown[later]
    shown_for = np.full(len(presents), UNKNOWN)
    shown_for[earlier] = np.where((since != UNKNOWN) & (until >= since), until - since, UNKNOWN)
    return shown_for


def _only_once(index: Ints) -> Ints:
    """The row numbers with -1 in place of each repeat."""
    first = np.zeros(len(index), np.bool_)
    first[np.unique(index, return_index=True)[1]] = True
    return np.where(first, index, -1)
