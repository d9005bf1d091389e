"""Adds up CUPTI's records of single instructions, and joins them to each kernel's code and lines."""

import ctypes
from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpugauge.backends.cuda.code.cubin import INSTRUCTION_BYTES, Cubin, SourceLine
from gpugauge.backends.cuda.code.sass import Program
from gpugauge.backends.cuda.code.sources import language_of, source_lines
from gpugauge.columns.arrays import Floats, Ints
from gpugauge.columns.codes import Numbering
from gpugauge.model.instructions import Counts, KernelProfile, Op


class Function(NamedTuple):
    crc: int  # of its cubin
    name: str  # mangled


class Tally:
    """Samples or counts, by kernel, instruction and column."""

    def __init__(self, columns: list[str]) -> None:
        self.columns = columns
        self._parts: dict[Function, list[tuple[Ints, Ints, Floats]]] = defaultdict(list)

    def add(self, records: NDArray[np.void], owner: Ints, column: Ints, values: Floats) -> None:
        """Add `values[i]` in `column[i]` for the instruction of the record `records[owner[i]]`."""
        # A record's `functionIndex` does not tell the kernels of one cubin apart, so they go by their names.
        names = (ctypes.c_char_p * len(records)).from_buffer(records["functionName"].copy().data)[:]
        numbering = Numbering[tuple[int, bytes | None]]()
        function = np.array(numbering.numbers(zip(records["cubinCrc"].tolist(), names, strict=True)))[owner]
        instruction = records["pcOffset"].astype(np.int64)[owner] // INSTRUCTION_BYTES
        for number, (crc, name) in enumerate(numbering.keys):
            own = function == number
            key = Function(crc, (name or b"").decode(errors="replace"))
            self._parts[key].append((instruction[own], column[own], values[own]))

    def functions(self) -> list[Function]:
        return list(self._parts)

    def table(self, function: Function, instructions: int = 0) -> Floats:
        """A row for each instruction, and at least that many. All zero for a function that was not seen."""
        parts = self._parts.get(function, [])
        rows = max([instructions, *(int(at.max(initial=-1)) + 1 for at, _, _ in parts)])
        table = np.zeros((rows, len(self.columns)))
        for at, column, values in parts:
            np.add.at(table, (at, column), values)
        return table


_STALLED, _NOT_ISSUED = "smsp__pcsamp_warps_issue_stalled_", "_not_issued"


def kernel_profile(function: Function, cubin: Cubin | None, samples: Tally, counted: Tally) -> KernelProfile:
    """One kernel's profile. Without a cubin it has no lines, and only counts tell what an instruction is."""
    size = max(len(counted.table(function)), len(samples.table(function)))
    if cubin is not None and len(cubin.code(function.name)) >= max(size, 1):
        size = len(cubin.code(function.name))
    else:
        cubin = None
    # CUPTI counts each reason twice: in all samples, and in those of cycles in which nothing was issued.
    table, names = samples.table(function, size), samples.columns
    idle = [at for at, name in enumerate(names) if name.endswith(_NOT_ISSUED)]
    stalls = [at for at, name in enumerate(names) if name.startswith(_STALLED) and at not in idle]
    reasons, sampled = [names[at].removeprefix(_STALLED) for at in stalls], table[:, stalls]
    counts = None
    if function in counted.functions():
        counts = Counts(**dict(zip(counted.columns, counted.table(function, size).T, strict=True)))
    profile = KernelProfile(
        language=language_of(function.name, None),
        ops=_ops_by_counts(counts) if counts else np.zeros(size, np.int64),
        lines=[],
        line_of=np.full(size, -1),
        blamed_line_of=np.full(size, -1),
        reasons=reasons,
        sampled=sampled,
        blamed=sampled,
        issuing=1 - table[:, idle].sum() / max(sampled.sum(), 1),
        counts=counts,
        local_bytes=None,
    )
    return profile if cubin is None else _with_code(profile, cubin, function.name)


def _with_code(profile: KernelProfile, cubin: Cubin, kernel: str) -> KernelProfile:
    program = Program(cubin.code(kernel), cubin.architecture)
    weights = _weights(profile.counts, profile.sampled[:, np.isin(profile.reasons, "selected")].sum(axis=1))
    numbering = Numbering[SourceLine]()
    line_of = np.array([numbering.number(line) if line else -1 for line in source_lines(cubin, kernel)])
    return replace(
        profile,
        language=language_of(kernel, next((line.path for line in cubin.lines(kernel) if line), None)),
        ops=program.ops,
        lines=[(line.path, line.line) for line in numbering.keys],
        line_of=line_of,
        blamed_line_of=program.with_callers(line_of, weights),
        blamed=program.blame(profile.sampled, profile.reasons, weights),
        local_bytes=cubin.local_bytes(kernel),
    )


def _ops_by_counts(counts: Counts) -> Ints:
    touched = [counts.local_sectors > 0, counts.sectors > 0, counts.wavefronts > 0]
    return np.select(touched, [Op.LOCAL, Op.GLOBAL_LOAD, Op.SHARED_LOAD], Op.OTHER)


def _weights(counts: Counts | None, selected: Floats) -> Floats:
    """How much of a wait each instruction is likely to cause: its traffic, or else how often it runs."""
    if counts is not None:
        traffic: Floats = counts.executed + counts.sectors + counts.local_sectors + counts.wavefronts
        return traffic + 1e-9
    # A single instruction has few samples, and its neighbours mostly run as often.
    return np.convolve(selected, np.ones(9))[4:-4] + 0.1
