"""The planes, lines and events of an XSpace as columns. The field numbers are those of XLA's xplane.proto."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from gpugauge.columns.arrays import Ints
from gpugauge.columns.arrow import UNKNOWN, column, label_codes, labels_from, nullable
from gpugauge.columns.codes import Numbering, map_rows, rows_of_each
from gpugauge.importers.plumbing.arrays import PADDING, Bytes, padded, slices
from gpugauge.importers.plumbing.text import LARGEST
from gpugauge.importers.xplane.protobuf import CutShortError, Message, WireError, fields_in_turn, varints
from gpugauge.model.tables import LABEL, conform

# Tags of an event's fields, and of a stat's.
_METADATA_ID, _OFFSET_PS, _DURATION_PS, _STAT, _EVENT = 0x08, 0x10, 0x18, 0x22, 0x22
_UINT64, _INT64, _STRING, _REFERENCE = 0x18, 0x20, 0x2A, 0x38
# The arrays made from this many bytes of events still fit the processor's cache.
_BATCH_BYTES = 1 << 21
# Real events have about ten. One that has thousands would take a pass over the batch for each.
_MOST_FIELDS = 256


class Line(NamedTuple):
    """A thread or a stream."""

    id: int
    name: str
    timestamp_ns: int
    events: Message  # the fields from its first event on


class Plane:
    """A device or the host. Events and stats hold ids, and the plane has the names for them."""

    def __init__(self, message: Message) -> None:
        self._message = message
        self.name = message.string(2)
        self._event_name = cache(self._read_event_name)

    @cached_property
    def event_metadata(self) -> dict[int, Message]:
        return self._map(4)

    @cached_property
    def stat_names(self) -> dict[int, str]:
        """They are also the texts that a stat can refer to."""
        return {key: value.string(2) for key, value in self._map(5).items()}

    def stats(self, owner: Message | None = None, field: int = 6) -> dict[str, int | str | Message]:
        """The stats of the plane, or those in a field of another message."""
        found: dict[str, int | str | Message] = {}
        for stat in (owner or self._message).messages(field):
            name = self.stat_names.get(stat.integer(1), "")
            for number, value in stat.fields():
                if number == 7 and isinstance(value, int):
                    found[name] = self.stat_names.get(value, "")
                elif number != 1:
                    found[name] = value.text() if number == 5 and isinstance(value, Message) else value
        return found

    def lines(self) -> Iterator[Line]:
        return map(_line, self._message.messages(3))

    def events(self, line: Line, numbers: Collection[str], texts: Collection[str]) -> Iterator[pa.Table]:
        """A line's events: `event` (their name), `start_ns`, `end_ns` and these stats.

        Python's calls are left out. They are most of a host's events, and name no folders to tell files by.
        """
        wanted = [*numbers, *texts]
        ids = [(key, wanted.index(name)) for key, name in self.stat_names.items() if name in wanted]
        integer_types = dict.fromkeys(["start_ns", "end_ns", *numbers], pa.int64())
        schema = pa.schema(dict.fromkeys(["event", *texts], LABEL) | integer_types)
        for data, start, end in _batches(line.events):
            # An event begins with its id, which is left out if it is 0.
            key = np.where((data.take(start) == _METADATA_ID) & (end > start), varints(data, start + 1)[0], 0)
            codes, keys = label_codes(column(key))
            names = [self._event_name(int(each)) for each in keys]
            kept = np.flatnonzero(np.array([not (name or "").startswith("$") for name in names], bool)[codes])
            if not len(kept):
                continue
            own, stats = _decode(data, start[kept], end[kept], ids)
            start_ps, duration_ps = own[_OFFSET_PS], own[_DURATION_PS]
            untimed = (np.abs(start_ps) >= LARGEST // 2) | (duration_ps >= LARGEST // 2) | (duration_ps < 0)
            columns = {
                "event": labels_from(codes[kept], names),
                "start_ns": column(line.timestamp_ns + start_ps // 1000, untimed),
                "end_ns": column(line.timestamp_ns + (start_ps + duration_ps) // 1000),
            }
            for place, (rows, at) in stats.items():
                read = self._texts if wanted[place] in texts else _numbers
                columns[wanted[place]] = read(data, rows, at, len(kept))
            yield conform(pa.table(columns), schema)

    def _read_event_name(self, key: int) -> str | None:
        return self.event_metadata[key].string(2) if key in self.event_metadata else None

    def _texts(self, data: Bytes, rows: Ints, start: Ints, count: int) -> pa.DictionaryArray:
        tag, (value, after) = data.take(start), varints(data, start + 1)
        codes, texts = np.full(count, -1), Numbering[str | None]()
        refers, spelt = tag == _REFERENCE, tag == _STRING
        spelling = slices(data, after[spelt], after[spelt] + value[spelt].clip(0, len(data)))
        codes[rows[refers]] = map_rows(
            lambda key: texts.number(self.stat_names.get(key)), column(value[refers])
        )
        codes[rows[spelt]] = map_rows(lambda text: texts.number(text.decode(errors="replace")), spelling)
        return labels_from(codes, [text or None for text in texts.keys])

    def _map(self, field: int) -> dict[int, Message]:
        return {
            entry.integer(1): value for entry in self._message.messages(field) for value in entry.messages(2)
        }


def _line(message: Message) -> Line:
    """Reads the fields before a line's first event. Writers put its id, name and time there."""
    data, at, end = message
    while at < end and data[at] != _EVENT:
        at = Message(data, at, end).end_of_field()
    head = message._replace(end=at)
    if abs(head.integer(3)) >= LARGEST // 2:
        raise WireError("a line has a time that no clock gives")
    return Line(head.integer(1), head.string(2), head.integer(3), Message(data, at, end))


def _batches(events: Message) -> Iterator[tuple[Bytes, Ints, Ints]]:
    """Some events at a time: their bytes, and where the content of each begins and ends."""
    data, at, end = events
    while at < end:
        stop = max(min(at + _BATCH_BYTES, end), Message(data, at, end).end_of_field())
        block = padded(data[at:stop])
        start, ends = _guessed_events(block) or _walked_events(Message(data, at, stop))
        yield block, start, ends
        at = at + int(ends[-1]) if len(ends) else Message(data, at, end).end_of_field()


def _guessed_events(block: Bytes) -> tuple[Ints, Ints] | None:
    """Where each event begins and ends, from all bytes that look like an event's start. None if that fails.

    The guess is right if each event that was found ends just where the next begins.
    """
    tag = np.flatnonzero(block[:-PADDING] == _EVENT)
    size, start = varints(block, tag + 1)
    likely = np.flatnonzero(block.take(start) == _METADATA_ID)
    likely = likely[block.take(varints(block, start[likely] + 1)[1]) == _OFFSET_PS]
    tag, start, end = tag[likely], start[likely], start[likely] + size[likely]
    if not len(tag) or tag[0] != 0 or (tag[1:] != end[:-1]).any() or end[-1] < start[-1]:
        return None
    whole = len(end) - int(end[-1] > len(block) - PADDING)
    return start[:whole], end[:whole]


def _walked_events(block: Message) -> tuple[Ints, Ints]:
    """The same as `_guessed_events`, one event after another. It is slow but always works."""
    edges = []
    with suppress(CutShortError):
        for event in block.messages(_EVENT >> 3):
            edges.append((event.start, event.end))
    start, end = np.array(edges, np.int64).reshape(-1, 2).T - block.start
    return start, end


def _decode(
    data: Bytes, start: Ints, end: Ints, ids: list[tuple[int, int]]
) -> tuple[dict[int, Ints], dict[int, tuple[Ints, Ints]]]:
    """Each event's offset and duration by tag, and the stats that `ids` lists as (stat id, index).

    For each index it gives the events that have that stat, and where in `data` their values begin.
    """
    own = {tag: np.zeros(len(start), np.int64) for tag in (_OFFSET_PS, _DURATION_PS)}
    keys, places = np.array([*sorted(ids), (LARGEST, -1)]).T
    found = [(start[:0], start[:0], start[:0])]
    for turn, (rows, tag, value, content) in enumerate(fields_in_turn(data, start, end)):
        if turn > _MOST_FIELDS:
            raise WireError(f"an event has more than {_MOST_FIELDS} stats")
        if not (is_stat := tag == _STAT).all():
            for wanted, values in own.items():
                if (has := tag == wanted).any():
                    values[rows[has]] = value[has]
            if not is_stat.any():
                continue
            rows, value, content = rows[is_stat], value[is_stat], content[is_stat]
        # A stat is its id, which is left out if it is 0, and then its value.
        key, after = varints(data, content + 1)
        if (bare := data.take(content) != _METADATA_ID).any():
            key[bare], after[bare] = 0, content[bare]
        nearest = np.searchsorted(keys[:-1], key)
        hit = np.flatnonzero((keys[nearest] == key) & (after < content + value))
        found.append((places[nearest[hit]], rows[hit], after[hit]))
    place, rows, start = map(np.concatenate, zip(*found, strict=True))
    return own, {each: (rows[has], start[has]) for each, has in rows_of_each(place)}


def _numbers(data: Bytes, rows: Ints, start: Ints, count: int) -> pa.Array:
    tag, values = data.take(start), np.full(count, UNKNOWN)
    whole = (tag == _UINT64) | (tag == _INT64)
    values[rows[whole]] = varints(data, start[whole] + 1)[0]
    return nullable(values)
