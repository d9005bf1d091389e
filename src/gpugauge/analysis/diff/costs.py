"""The GPU time of each kernel or scope of a trace, in columns, since there can be a million of them."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpugauge.columns.arrays import Bools, Floats, Ints
from gpugauge.columns.arrow import column, integers
from gpugauge.stats.estimates import t_value, window

_BLOCK = 1 << 16


class Keys:
    """Numbers texts as they are first met, without a Python object for each. Two traces share one."""

    def __init__(self) -> None:
        self._texts = pa.chunked_array([], pa.string())

    def __len__(self) -> int:
        return len(self._texts)

    def numbers(self, labels: pa.Array | pa.ChunkedArray) -> Ints:
        """The number of each row of a label column, or -1 for null."""
        encoded = labels.combine_chunks() if isinstance(labels, pa.ChunkedArray) else labels
        texts = encoded.dictionary
        # The known texts are looked up among the new, which keeps the hash table small.
        place = integers(pc.index_in(self._texts, value_set=texts))
        numbers = np.full(len(texts) + 1, -1)
        numbers[place[place >= 0]] = np.flatnonzero(place >= 0)
        if len(new := np.flatnonzero(numbers[:-1] < 0)):
            numbers[new] = len(self) + np.arange(len(new))
            added = texts if len(new) == len(texts) else texts.take(column(new))
            self._texts = pa.chunked_array([*self._texts.chunks, added])
        if len(texts) > _BLOCK:
            pa.default_memory_pool().release_unused()  # the hash table's, which numpy could not reuse
        return numbers[integers(encoded.indices)]

    def texts(self, numbers: Ints) -> list[str]:
        if self._texts.num_chunks > 1 and len(numbers) > 64:  # `take` joins the chunks each time
            self._texts = pa.chunked_array([self._texts.combine_chunks()])
        if self._texts.num_chunks == 1:
            return list(self._texts.take(column(numbers)).to_pylist())
        return [self._texts[number].as_py() for number in numbers.tolist()]

    def holding(self, text: str) -> Ints:
        return np.flatnonzero(integers(pc.match_substring(self._texts, text)) > 0)


@dataclass(frozen=True)
class Costs:
    """One trace's figures for each key. Errors are half-widths of 95% intervals, as shares of the figure."""

    calls: Floats  # 0 for a key that this trace lacks
    total_ns: Floats
    total_error: Floats  # from the spread of the calls
    call_ns: Floats  # of one call, in the steady steps if it has any there
    step_ns: Floats  # in one steady step
    step_error: Floats  # from eight batches of whole steps
    recurs: Bools  # through the steady steps, unlike start-up or a scope that is named for one request

    def at(self, keys: Ints) -> "Costs":
        """The figures of these keys. The other trace may have added some since these were counted."""
        known, columns = keys < len(self.calls), {}
        for name, values in vars(self).items():
            columns[name] = np.zeros(len(keys), values.dtype)
            columns[name][known] = values[keys[known]]
        return Costs(**columns)


class CostSums:
    """Sums rows of work by key: over the whole trace, and over each batch of steady steps."""

    def __init__(self) -> None:
        self._sums: dict[str | int, Floats] = {}

    def add(self, keys: Ints, durations_ns: Ints, batch: Ints) -> None:
        """`batch` is -1 outside the steady steps, and so is the key of a row that has none."""
        if not (known := keys >= 0).all():
            keys, durations_ns, batch = keys[known], durations_ns[known], batch[known]
        time_ns = durations_ns.astype(np.float64)
        self.count("rows", keys)
        self.count("total", keys, time_ns)
        self.count("squares", keys, time_ns**2)
        self.count("steady rows", keys[batch >= 0])
        for number in np.flatnonzero(np.bincount(batch + 1)[1:]).tolist():
            self.count(number, keys[batch == number], time_ns[batch == number])

    def count(self, name: str | int, keys: Ints, values: Floats | float = 1.0) -> None:
        np.add.at(self.sums(name, int(keys.max(initial=-1)) + 1), keys, values)

    def sums(self, name: str | int, size: int) -> Floats:
        if len(held := self._sums.get(name, np.zeros(0))) < size:
            self._sums[name] = grown = np.zeros(size)
            grown[: len(held)] = held
            return grown
        return held[:size]

    def roll_up(self, children: Ints, parents: Ints, size: int) -> None:
        """Add the work of each child to its parent."""
        for name in self._sums.keys() - {"calls"}:
            sums = self.sums(name, size)
            np.add.at(sums, parents, sums[children])

    def costs(self, size: int, steps_in_batch: Ints) -> Costs:
        """Empties the sums. A key whose "calls" were not counted has one for each row."""
        kinds = np.int32, float, np.float32, float, float, np.float32, bool
        costs = Costs(*(np.zeros(size, kind) for kind in kinds))
        # Last block first, so that the sums shrink as the costs grow.
        for first in reversed(range(0, size, _BLOCK)):
            block = self._costs_from(first, min(_BLOCK, size - first), steps_in_batch)
            for name, values in vars(block).items():
                getattr(costs, name)[first : first + _BLOCK] = values
            for sums in self._sums.values():
                sums.resize(min(first, len(sums)), refcheck=False)
        return costs

    def _costs_from(self, first: int, size: int, steps_in_batch: Ints) -> Costs:
        def sums(name: str | int) -> Floats:
            held = self._sums.get(name, np.zeros(0))[first:]
            return np.pad(held, (0, size - len(held)))

        rows, total_ns, steady_rows = sums("rows"), sums("total"), sums("steady rows")
        calls = np.where((sums("calls") > 0) & (rows > 0), sums("calls"), rows)
        step_ns, step_error, recurs = np.zeros(size), np.zeros(size), np.zeros(size, np.bool_)
        if len(used := np.flatnonzero(steps_in_batch)):
            batches = np.stack([sums(batch) for batch in used.tolist()])
            step_ns = batches.sum(axis=0) / steps_in_batch.sum()
            recurs = np.count_nonzero(batches, axis=0) >= min(2, len(used))
            step_error = window(batches / steps_in_batch[used, None]).half_width / np.maximum(step_ns, 1e-9)
        with np.errstate(divide="ignore", invalid="ignore"):
            spread = np.maximum(sums("squares") * rows / np.maximum(total_ns, 1) ** 2 - 1, 0)
            error = np.where(rows > 1, t_value(rows - 1) * np.sqrt(spread / (rows - 1)), np.inf)
            row_ns = np.where(steady_rows > 0, step_ns * steps_in_batch.sum() / steady_rows, total_ns / rows)
            call_ns = np.where(rows > 0, row_ns * rows / calls, 0)
        return Costs(calls, total_ns, error, call_ns, step_ns, step_error, recurs)
