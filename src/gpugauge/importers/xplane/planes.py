"""The planes, lines and events of an XSpace as columns. The field numbers are those of XLA's xplane.proto."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
import pyarrow as pa

from gpugauge.columns.arrays import Ints
from gpugauge.columns.arrow import UNKNOWN, column, integers, label_codes, labels_from, nullable
from gpugauge.columns.codes import Numbering
from gpugauge.importers.plumbing.byte_arrays import Bytes, as_strings, padded, slices
from gpugauge.importers.plumbing.decimals import LARGEST
from gpugauge.importers.plumbing.protobuf import Message, WireError, fields_in_turn, varint, varints

# Tags of an event's fields, and of a stat's.
_METADATA_ID, _OFFSET_PS, _DURATION_PS, _STAT, _EVENT = 0x08, 0x10, 0x18, 0x22, 0x22
_UINT64, _INT64, _STRING, _REFERENCE = 0x18, 0x20, 0x2A, 0x38
# The arrays made from this many bytes of events still fit the processor's cache.
_BATCH_BYTES = 1 << 21
# Real events have about ten. One that has thousands would take a pass over the batch for each.
_MOST_FIELDS = 256


@dataclass(frozen=True)
class Line:
    """A thread or a stream. Its events are only located, in runs of whole fields."""

    id: int
    name: str
    timestamp_ns: int
    runs: list[tuple[Message, Ints]]  # each with the place of every event in it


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
        """A line's events: `event` (their name), `start_ns`, `end_ns` and these stats."""
        wanted = [*numbers, *texts]
        ids = [(key, wanted.index(name)) for key, name in self.stat_names.items() if name in wanted]
        for run, at in line.runs:
            data = padded(run.data[run.start : run.end])
            own, stats = _decode(data, at, ids)
            start_ps, duration_ps = own[_OFFSET_PS], own[_DURATION_PS]
            untimed = (np.abs(start_ps) >= LARGEST // 2) | (duration_ps >= LARGEST // 2) | (duration_ps < 0)
            columns = {
                "event": self._event_names(own[_METADATA_ID]),
                "start_ns": column(line.timestamp_ns + start_ps // 1000, untimed),
                "end_ns": column(line.timestamp_ns + (start_ps + duration_ps) // 1000),
            }
            for place, name in enumerate(wanted):
                rows, start = stats.get(place, (at[:0], at[:0]))
                values = self._texts if name in texts else _numbers
                columns[name] = values(data, rows, start, len(at))
            yield pa.table(columns)

    def _event_names(self, ids: Ints) -> pa.DictionaryArray:
        codes, distinct = label_codes(column(ids))
        return labels_from(codes, map(self._event_name, map(int, distinct)))

    def _read_event_name(self, key: int) -> str | None:
        return self.event_metadata[key].string(2) if key in self.event_metadata else None

    def _texts(self, data: Bytes, rows: Ints, start: Ints, count: int) -> pa.DictionaryArray:
        tag, (value, after) = data.take(start), varints(data, start + 1)
        codes, texts = np.full(count, -1), Numbering[str | None]()
        refers, spelt = tag == _REFERENCE, tag == _STRING
        found, keys = label_codes(column(value[refers]))
        numbers = [texts.number(self.stat_names.get(int(key)) or None) for key in keys]
        codes[rows[refers]] = np.array(numbers, np.int64)[found]
        stored = slices(
            data, after[spelt], after[spelt] + value[spelt].clip(0, len(data))
        ).dictionary_encode()
        found, strings = integers(stored.indices), as_strings(stored.dictionary).to_pylist()
        numbers = [texts.number(text or None) for text in strings]
        codes[rows[spelt]] = np.array(numbers, np.int64)[found]
        return labels_from(codes, texts.keys)

    def _map(self, field: int) -> dict[int, Message]:
        return {
            entry.integer(1): value for entry in self._message.messages(field) for value in entry.messages(2)
        }


def _line(message: Message) -> Line:
    """Finding where each event begins is the one step that takes Python for each, so it is kept bare."""
    data, at, end = message
    runs, facts = [], dict[int, int | Message]()
    while at < end:
        if data[at] != _EVENT:
            rest = Message(data, at, end)
            number, value = next(rest.fields(), (0, 0))
            facts[number] = value
            at = value.end if isinstance(value, Message) else varint(data, varint(data, at)[1])[1]
            continue
        block, place, places = data[at : min(end, at + _BATCH_BYTES)], 0, []
        with suppress(IndexError):
            while block[place] == _EVENT:
                if (size := block[place + 1]) < 0x80:
                    size += 2
                elif (high := block[place + 2]) < 0x80:
                    size += (high << 7) - 0x80 + 3
                else:
                    size, after = varint(data, at + place + 1)
                    size = size % (1 << 64) + after - at - place
                places.append(place)
                place += size
        if not place or at + place > end:
            raise WireError(f"an event near byte {at + place:,} runs past the end of its line")
        runs.append((Message(data, at, at := at + place), np.array(places)))
    identity, name, timestamp_ns = facts.get(1, 0), facts.get(2), facts.get(3, 0)
    if (
        isinstance(identity, Message)
        or isinstance(timestamp_ns, Message)
        or abs(timestamp_ns) >= LARGEST // 2
    ):
        raise WireError("a line has no valid id and time")
    return Line(identity, name.text() if isinstance(name, Message) else "", timestamp_ns, runs)


def _decode(
    data: Bytes, at: Ints, ids: list[tuple[int, int]]
) -> tuple[dict[int, Ints], dict[int, tuple[Ints, Ints]]]:
    """The events' own fields by tag, and for each place in `ids`, which events have that stat and where."""
    size, start = varints(data, at + 1)
    own = {tag: np.zeros(len(at), np.int64) for tag in (_METADATA_ID, _OFFSET_PS, _DURATION_PS)}
    keys, places = np.array([*sorted(ids), (LARGEST, -1)]).T
    found: list[tuple[Ints, Ints, Ints]] = []
    for turn, (rows, tag, value, content) in enumerate(fields_in_turn(data, start, start + size)):
        if turn > _MOST_FIELDS:
            raise WireError(f"an event has more than {_MOST_FIELDS} stats")
        if not (is_stat := tag == _STAT).all():
            for wanted, values in own.items():
                if (has := tag == wanted).any():
                    values[rows[has]] = value[has]
            rows, value, content = rows[is_stat], value[is_stat], content[is_stat]
        # A stat is its id, which is left out if it is 0, and then its value.
        key, after = varints(data, content + 1)
        if (bare := data.take(content) != _METADATA_ID).any():
            key[bare], after[bare] = 0, content[bare]
        nearest = np.searchsorted(keys[:-1], key)
        hit = np.flatnonzero((keys[nearest] == key) & (after < content + value))
        found.append((places[nearest[hit]], rows[hit], after[hit]))
    place, rows, start = (
        (np.concatenate(each) for each in zip(*found, strict=True)) if found else (at[:0],) * 3
    )
    return own, {
        each: (rows[has], start[has]) for each in set(places[:-1].tolist()) for has in [place == each]
    }


def _numbers(data: Bytes, rows: Ints, start: Ints, count: int) -> pa.Array:
    tag, values = data.take(start), np.full(count, UNKNOWN)
    whole = (tag == _UINT64) | (tag == _INT64)
    values[rows[whole]] = varints(data, start[whole] + 1)[0]
    return nullable(values)
