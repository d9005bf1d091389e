"""Decodes CUPTI's activity buffers in bulk."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gpugauge.backends.cuda.layouts import FIELDS, STRUCT_OF, Kind, layouts
from gpugauge.columns.arrays import Bools, Ints
from gpugauge.model.errors import DeviceError

Rows = NDArray[np.void]

KERNEL, COPY, MEMSET = range(3)
_KIND_OF = {"Kernel": KERNEL, "Memcpy": COPY, "MemcpyPtoP": COPY, "Memset": MEMSET}


def _packed(*structs: str, **more: str) -> np.dtype[np.void]:
    formats = {name: field[0] for struct in structs for name, field in FIELDS[struct].items()}
    return np.dtype(list((formats | more).items()))


# Fields that a kind of work lacks are 0.
WORK = _packed(*_KIND_OF, kind="u1")
CALL = _packed("API")
MARKER = _packed("Marker")


@dataclass(frozen=True)
class Records:
    work: Rows
    calls: Rows
    markers: Rows
    lost: int = 0


def joined(parts: Sequence[Records]) -> Records:
    if len(parts) == 1:
        return parts[0]
    return Records(
        concatenated([part.work for part in parts], WORK),
        concatenated([part.calls for part in parts], CALL),
        concatenated([part.markers for part in parts], MARKER),
        sum(part.lost for part in parts),
    )


def concatenated(parts: Sequence[Rows], dtype: np.dtype[np.void]) -> Rows:
    if len(filled := [part for part in parts if len(part)]) == 1:
        return filled[0]
    # As plain bytes, since numpy would otherwise copy field by field.
    raw = np.dtype((np.void, dtype.itemsize))
    return np.concatenate([np.empty(0, raw), *(part.view(raw) for part in parts)]).view(dtype)


def chosen(rows: Rows, which: Ints | Bools) -> Rows:
    """`rows[which]`, several times as fast."""
    taken: Rows = rows.view((np.void, rows.dtype.itemsize))[which].view(rows.dtype)
    return taken


def decode(words: NDArray[np.uint64], release: str) -> Records:
    """The records in the valid part of a buffer, or of several laid end to end."""
    structs = _split(words, layouts(release))
    work = []
    for struct, kind in _KIND_OF.items():
        if struct in structs:
            work.append(_copied(structs[struct], WORK))
            work[-1]["kind"] = kind
    rows = concatenated(work, WORK)
    # A forced flush hands over work that has not ended, without its times.
    ended = (rows["start"] > 0) & (rows["end"] >= rows["start"])
    return Records(
        rows if ended.all() else chosen(rows, ended),
        _copied(structs["API"], CALL) if "API" in structs else np.empty(0, CALL),
        _copied(structs["Marker"], MARKER) if "Marker" in structs else np.empty(0, MARKER),
        len(rows) - int(ended.sum()),
    )


def _copied(records: Rows, dtype: np.dtype[np.void]) -> Rows:
    rows = np.zeros(len(records), dtype)
    rows[list(records.dtype.names or ())] = records
    return rows


def _split(words: NDArray[np.uint64], types: Mapping[str, np.dtype[np.void]]) -> dict[str, Rows]:
    kinds = words.view(np.uint32)[::2]
    kernel_words = types["Kernel"].itemsize // 8
    if len(words) % kernel_words == 0 and (kinds[::kernel_words] == Kind.CONCURRENT_KERNEL).all():
        return {"Kernel": words.view(types["Kernel"])}
    word_counts = np.zeros(max(Kind) + 1, np.int64)
    for kind, struct in STRUCT_OF.items():
        word_counts[kind] = types[struct].itemsize // 8
    starts, kinds = _record_starts(kinds, word_counts)
    found = {}
    for struct, dtype in types.items():
        places = starts[np.logical_or.reduce([kinds == k for k, name in STRUCT_OF.items() if name == struct])]
        if len(places):
            at_every_word = np.ndarray(len(words) - dtype.itemsize // 8 + 1, dtype, words, strides=8)
            found[struct] = chosen(at_every_word, places)
    return found


def _record_starts(kinds: NDArray[np.uint32], word_counts: Ints) -> tuple[Ints, NDArray[np.uint32]]:
    """Where records begin, and their kinds. Each one's kind gives its size, and so the place of the next.

    Any word that looks like a kind is a candidate. Following the chain from the first in strides that
    double takes a few array steps, where a walk would take a Python step for each record.
    """
    candidates = np.flatnonzero(kinds - np.uint32(1) < len(word_counts) - 1)
    seeming = kinds[candidates]
    known = word_counts[seeming] > 0
    candidates, seeming = candidates[known], seeming[known]
    ends = candidates + word_counts[seeming]
    nowhere = len(candidates)
    follower = np.searchsorted(candidates, ends)
    follower[np.append(candidates, -1)[follower] != ends] = nowhere
    follower = np.append(follower, nowhere)
    chain = np.array([0 if nowhere and candidates[0] == 0 else nowhere])
    while chain[-1] != nowhere:
        chain = np.concatenate([chain, follower[chain]])
        follower = follower[follower]
    chain = chain[chain != nowhere]
    reached = int(ends[chain[-1]]) if len(chain) else 0
    if reached != len(kinds):
        found = f"a record of kind {kinds[reached]}" if reached < len(kinds) else "a record that is cut short"
        raise DeviceError(
            f"CUPTI delivered {found}, which gpugauge did not ask for. Another profiler is probably "
            "using CUPTI in this process: stop it first."
        )
    return candidates[chain], seeming[chain]
