"""GPU time and idle time by stack, folded to lines, functions and modules."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from gpugauge.analysis.breakdown.budget import FIRST_IDLE, LABELS, Accounts
from gpugauge.analysis.breakdown.busy import readable
from gpugauge.analysis.breakdown.stacks import Stacks
from gpugauge.analysis.results import FunctionSummary, LineSummary, ModuleSummary
from gpugauge.columns.arrays import Ints
from gpugauge.columns.codes import (
    Codes,
    Numbering,
    PairTotals,
    Totals,
    map_distinct,
    rows_of_each,
    sums,
)
from gpugauge.model.locations import Location
from gpugauge.model.stacks import Frame
from gpugauge.model.trees import ROOT
from gpugauge.query.catalogue import Role
from gpugauge.query.scan import Chunk
from gpugauge.timeline.intervals import IntervalSet

# The fields of CodeTime, in the order in which they are held in an array.
_FIGURES = ("work_count", "gpu_ns", "idle_ns", "unsteady_idle_ns", "step_gpu_ns", "step_idle_ns")
# The short name of some work, and the shapes and dtypes of its operator's inputs.
Operation = tuple[Any, ...]


class WorkByStack:
    """The work that each stack launched. Nothing is counted in a group without stacks."""

    def __init__(self, stacks: Stacks, steady: IntervalSet) -> None:
        self.count, self.gpu_ns, self.steady_ns = Totals(), Totals(), Totals()
        # Steady time without communication. It tells on which line a straggler is slow.
        self.own_by_process: defaultdict[int, Totals] = defaultdict(Totals)
        self._operations: Numbering[Operation] = Numbering([(None,) * 4])  # with the whole name, and kind
        self._by_operation = PairTotals()
        self._stacks, self._steady = stacks, steady

    def operations(self, work: pa.Table) -> Codes:
        """The code of each row's operation."""
        if "shapes" not in work.column_names:
            return np.zeros(len(work), np.int8)
        columns = work.select(["name", "kind", "shapes", "dtypes"]).columns
        return map_distinct(lambda *key: self._operations.numbers(zip(*key, strict=True)), *columns)

    def add(self, chunk: Chunk) -> None:
        if len(self._stacks) > 1:
            stack, (start, end) = chunk.rows["stack"], chunk.times()
            steady_ns = self._steady.within(start, end)
            self.count.add(np.bincount(stack[chunk.fresh]))
            self.gpu_ns.add_rows(stack, end - start)
            self.steady_ns.add_rows(stack, steady_ns)
            self._by_operation.add(stack, chunk.rows["operation"], end - start)
            own_ns = steady_ns * (chunk.rows["role"] != Role.COMMUNICATION.value)
            for process, own in rows_of_each(chunk.rows["process"]):
                self.own_by_process[process].add_rows(stack[own], own_ns[own])

    def by_operation(self) -> tuple[Ints, Ints, Ints, list[Operation]]:
        """Columns of stack, operation and GPU time, and the operations that those codes stand for."""
        stack, code, time_ns = self._by_operation.columns()
        named: Numbering[Operation] = Numbering()
        codes = named.numbers(
            (readable(name, kind), *inputs) for name, kind, *inputs in self._operations.keys
        )
        known = (stack != ROOT) & (time_ns > 0)
        return stack[known], np.array(codes)[code[known]], time_ns[known], named.keys


def idle_by_cause(devices: Iterable[Accounts], size: int) -> Iterator[tuple[str, Ints, Ints]]:
    """Each cause of these devices' idleness, with its steady and its other time for each stack."""
    for accounts in devices:
        for part, account in accounts.items():
            if part >= FIRST_IDLE:
                cause = LABELS[part].removeprefix("idle: ")
                yield cause, account.by_stack.array(size), account.unsteady_by_stack.array(size)


@dataclass
class CodeTimes:
    """The figures of lines, functions and modules, in a form that can be added up over groups."""

    lines: dict[Location, Ints] = field(default_factory=dict)
    functions: dict[tuple[str, str | None], Ints] = field(default_factory=dict)
    modules: dict[str, Ints] = field(default_factory=dict)
    # For each line: its time by short name, shapes and dtypes, and its idle time by cause.
    work: dict[Location, Counter[Operation]] = field(default_factory=dict)
    causes: dict[Location, Counter[str]] = field(default_factory=dict)
    checksums: dict[str, str] = field(default_factory=dict)
    has_steps: bool = False

    def merge(self, other: "CodeTimes") -> None:
        for name in ("lines", "functions", "modules", "work", "causes"):
            own = getattr(self, name)
            for key, figures in getattr(other, name).items():
                own[key] = own[key] + figures if key in own else figures
        self.checksums |= other.checksums
        self.has_steps |= other.has_steps

    def line_summaries(self) -> list[LineSummary]:
        found = []
        for place, figures in self._ranked(self.lines):
            name, shapes, dtypes = _most(self.work.get(place)) or (None, None, None)
            details: dict[str, Any] = {"main_work": name, "shapes": shapes, "dtypes": dtypes}
            details["idle_cause"] = _most(self.causes.get(place))
            found.append(
                LineSummary(file=place.file, line=place.line, function=place.function, **details, **figures)
            )
        return found

    def function_summaries(self) -> list[FunctionSummary]:
        ranked = self._ranked(self.functions)
        return [FunctionSummary(file=file, function=name, **figures) for (file, name), figures in ranked]

    def module_summaries(self) -> list[ModuleSummary]:
        return [ModuleSummary(module=module, **figures) for module, figures in self._ranked(self.modules)]

    def _ranked(self, totals: dict[Any, Ints]) -> list[tuple[Any, dict[str, Any]]]:
        rows = [(key, dict(zip(_FIGURES, figures.tolist(), strict=True))) for key, figures in totals.items()]
        rows.sort(key=lambda row: -row[1]["gpu_ns"] - row[1]["idle_ns"])
        rows.sort(key=lambda row: -row[1]["step_gpu_ns"] - row[1]["step_idle_ns"])
        unknown = {} if self.has_steps else {"step_gpu_ns": None, "step_idle_ns": None}
        return [(key, figures | unknown) for key, figures in rows]


def _most(totals: Counter[Any] | None) -> Any:
    return totals.most_common(1)[0][0] if totals else None


def code_times(
    stacks: Stacks, work: WorkByStack, devices: Iterable[Accounts], library: bool, steps: int
) -> CodeTimes:
    """Fold one group's time by stack. `steps` is the number of its steady steps, or 0."""
    if (size := len(stacks)) == 1:
        return CodeTimes()
    line = stacks.charged_line(library)
    places = [stacks.locations.keys[code] for code in line.tolist()]
    found = CodeTimes(work=defaultdict(Counter), causes=defaultdict(Counter), has_steps=steps > 0)

    (stack, operation, time_ns, operations), by_line = work.by_operation(), PairTotals()
    by_line.add(line[stack], operation, time_ns)
    for code, operation_code, ns in zip(*(column.tolist() for column in by_line.columns()), strict=True):
        if place := stacks.locations.keys[code]:
            found.work[place][operations[operation_code]] = ns
    idle_ns, unsteady_ns = np.zeros((2, size), np.int64)
    for cause, steady, unsteady in idle_by_cause(devices, size):
        idle_ns, unsteady_ns = idle_ns + steady, unsteady_ns + unsteady
        for place, ns in zip(stacks.locations.keys, sums(line, steady).tolist(), strict=False):
            if place and ns:
                found.causes[place][cause] += ns
    count, gpu_ns, steady_ns = (totals.array(size) for totals in (work.count, work.gpu_ns, work.steady_ns))
    own = np.array([count, gpu_ns, idle_ns, unsteady_ns, steady_ns, idle_ns])

    frames, parents = stacks.tree.names, stacks.tree.parents
    inclusive = np.array([stacks.tree.inclusive(figures) for figures in own])
    functions = [
        (frame.file, frame.function) if frame.file and (user or library) else None
        for frame, user in zip(frames, stacks.user.tolist(), strict=True)
    ]
    found.lines = _totals(places, own, steps)
    found.functions = _totals(_outermost(functions, parents), inclusive, steps)
    found.modules = _totals(_outermost(_modules(frames), parents), inclusive, steps)
    found.checksums = {frame.file: frame.checksum for frame in frames if frame.file and frame.checksum}
    return found


def _modules(frames: Sequence[Frame]) -> list[str | None]:
    """Where a trace names no modules, the class of a `forward` method stands for one."""
    if any(frame.module for frame in frames):
        return [frame.module for frame in frames]
    methods = (re.search(r"(\w+)\.forward$", frame.function or "") for frame in frames)
    return [found and found[1] for found in methods]


def _outermost(keys: Sequence[Hashable], parents: Sequence[int]) -> list[Hashable]:
    """The key of each node, or None where a caller has it too, so that recursion counts once."""
    around: list[frozenset[Hashable]] = [frozenset()] * len(keys)
    kept: list[Hashable] = [None] * len(keys)
    for node in range(ROOT + 1, len(keys)):
        around[node] = around[parents[node]]
        if (key := keys[node]) is not None and key not in around[node]:
            around[node], kept[node] = around[node] | {key}, key
    return kept


def _totals(keys: Sequence[Hashable], figures: Ints, steps: int) -> dict[Any, Ints]:
    """The sum of the nodes' figures for each key but None, with the last two as means of a step."""
    nodes, distinct = np.flatnonzero(figures.any(axis=0)), Numbering[Hashable]()
    codes = np.array(distinct.numbers(keys[node] for node in nodes.tolist()), np.int64)
    totals = np.array([sums(codes, figure[nodes]) for figure in figures])
    totals[-2:] = totals[-2:] // steps if steps else 0
    return {key: total for key, total in zip(distinct.keys, totals.T, strict=True) if key is not None}
