"""Adds up CUPTI's records of single instructions into a table for each kernel."""

import ctypes
from collections import defaultdict
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpugauge.backends.cuda.code.cubin import INSTRUCTION_BYTES
from gpugauge.columns.arrays import Floats, Ints


class Function(NamedTuple):
    crc: int  # of its cubin
    name: str  # mangled


class Tally:
    def __init__(self, columns: list[str]) -> None:
        self.columns = columns
        self._parts: dict[Function, list[tuple[Ints, Ints, Floats]]] = defaultdict(list)

    def add(self, records: NDArray[np.void], owner: Ints, column: Ints, values: Floats) -> None:
        """Each value is of the instruction that the row `owner` of `records` names."""
        keys = records["cubinCrc"].astype(np.uint64) << np.uint64(32) | records["functionIndex"]
        _, firsts, function = np.unique(keys, return_index=True, return_inverse=True)
        instruction = records["pcOffset"].astype(np.int64)[owner] // INSTRUCTION_BYTES
        for number, (crc, address) in enumerate(records[["cubinCrc", "functionName"]][firsts].tolist()):
            own = function[owner] == number
            name = ctypes.string_at(address).decode(errors="replace") if address else ""
            self._parts[Function(crc, name)].append((instruction[own], column[own], values[own]))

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
