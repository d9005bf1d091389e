"""GPU time and idle time by stack, folded to lines, functions and modules."""

import functools
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from gpugauge.analysis.breakdown.budget import FIRST_IDLE, LABELS, Accounts, Part
from gpugauge.analysis.breakdown.busy import readable
from gpugauge.analysis.breakdown.stacks import Stacks
from gpugauge.analysis.results import FunctionSummary, LineSummary, ModuleSummary
from gpugauge.columns.arrays import Ints, Rows
from gpugauge.columns.codes import Numbering, Totals, map_rows
from gpugauge.model.locations import Location
from gpugauge.model.stacks import Frame
from gpugauge.model.trees import ROOT
from gpugauge.query.catalogue import Catalogue
from gpugauge.query.scan import Chunk
from gpugauge.timeline.intervals import IntervalSet

# The fields of CodeTime, in the order in which they are held in an array.
_FIGURES = ("work_count", "gpu_ns", "idle_ns", "unsteady_idle_ns", "step_gpu_ns", "step_idle_ns")


class Site(NamedTuple):
    """Work of one name and inputs, from one stack of one process."""

    process: int
    stack: int
    name: int
    shapes: str | None
    dtypes: str | None


class WorkBySite:
    """Totals for each `Site`. Work from sources without stacks is not counted."""

    def __init__(self, steady: IntervalSet) -> None:
        self.sites: Numbering[Site] = Numbering()
        self.count, self.gpu_ns, self.steady_ns = Totals(), Totals(), Totals()
        self._inputs: Numbering[tuple[str | None, str | None]] = Numbering()
        self._steady = steady

    def encode(self, work: pa.Table, rows: Rows) -> Ints:
        """The site of each row of `work`, whose `rows` have been encoded."""
        inputs = map_rows(lambda *key: self._inputs.number(key), work["shapes"], work["dtypes"])
        codes = [rows["process"], rows["stack"], rows["name"], inputs]
        shape = [int(column.max(initial=0)) + 1 for column in codes]
        distinct, which = np.unique(np.ravel_multi_index(codes, shape), return_inverse=True)
        *keys, at = np.unravel_index(distinct, shape)
        keys += list(np.array(self._inputs.keys, object).reshape(-1, 2)[at].T)
        return np.array(self.sites.numbers(map(Site, *(key.tolist() for key in keys))), np.int64)[which]

    def add(self, chunk: Chunk) -> None:
        if len(self.sites):
            chunk = chunk.where(chunk.rows["site"] >= 0)
            site, (start, end) = chunk.rows["site"], chunk.times()
            self.count.add(np.bincount(site[chunk.fresh]))
            self.gpu_ns.add_rows(site, end - start)
            self.steady_ns.add_rows(site, self._steady.within(start, end))

    def timed(self, catalogue: Catalogue) -> Iterator[tuple[Site, str, int]]:
        """Each site with the short name of its work, and its GPU time."""
        name_of = functools.cache(lambda code: readable(*catalogue.names.keys[code]))
        sites, gpu_ns = self.sites.keys, self.gpu_ns.array(len(self.sites)).tolist()
        return zip(sites, (name_of(site.name) for site in sites), gpu_ns, strict=True)


def idle_by_part(ledger: Sequence[Accounts], size: int) -> Iterator[tuple[Part, Ints, Ints]]:
    """Each idle part of these devices, with its steady and its other time for each stack."""
    for accounts in ledger:
        for part, account in accounts.items():
            if part >= FIRST_IDLE:
                yield part, account.by_stack.array(size), account.unsteady_by_stack.array(size)


@dataclass
class CodeTimes:
    """The figures of lines, functions and modules, in a form that can be added up over groups."""

    lines: dict[Location, Ints] = field(default_factory=dict)
    functions: dict[tuple[str, str | None], Ints] = field(default_factory=dict)
    modules: dict[str, Ints] = field(default_factory=dict)
    # For each line: its time by short name, shapes and dtypes, and its idle time by cause.
    work: dict[Location, Counter[tuple[str, str | None, str | None]]] = field(default_factory=dict)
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
        rows.sort(
            key=lambda row: (
                -row[1]["step_gpu_ns"] - row[1]["step_idle_ns"],
                -row[1]["gpu_ns"] - row[1]["idle_ns"],
            )
        )
        unknown = {} if self.has_steps else {"step_gpu_ns": None, "step_idle_ns": None}
        return [(key, figures | unknown) for key, figures in rows]


def _most(totals: Counter[Any] | None) -> Any:
    return totals.most_common(1)[0][0] if totals else None


def code_times(
    stacks: Stacks, work: WorkBySite, ledger: Sequence[Accounts], catalogue: Catalogue, steps: int
) -> CodeTimes:
    """Fold one group's time by stack. `steps` is the number of its steady steps, or 0."""
    library, size, sites = catalogue.selection.library, len(stacks), work.sites.keys
    if size == 1:
        return CodeTimes()
    line = stacks.charged_line(library)
    places = [stacks.locations.keys[code] for code in line.tolist()]
    found = CodeTimes(work=defaultdict(Counter), causes=defaultdict(Counter), has_steps=steps > 0)

    count, gpu_ns, idle_ns, unsteady_ns, steady_gpu_ns, _ = own = np.zeros((len(_FIGURES), size), np.int64)
    of_site = np.array([site.stack for site in sites], np.int64)
    for totals, by_site in ((count, work.count), (gpu_ns, work.gpu_ns), (steady_gpu_ns, work.steady_ns)):
        np.add.at(totals, of_site, by_site.array(len(sites)))
    for site, name, ns in work.timed(catalogue):
        if ns and (place := places[site.stack]):
            found.work[place][name, site.shapes, site.dtypes] += ns
    for part, steady, unsteady in idle_by_part(ledger, size):
        idle_ns += steady
        unsteady_ns += unsteady
        for node in np.flatnonzero(steady).tolist():
            if place := places[node]:
                found.causes[place][LABELS[part].removeprefix("idle: ")] += int(steady[node])
    own[-1] = idle_ns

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
    methods = [(frame.function or "").rsplit(".", 2)[-2:] for frame in frames]
    return [names[0] if names[1:] == ["forward"] else None for names in methods]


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
    """The sum of the nodes' figures for each key, with the last two as means of a step."""
    nodes = defaultdict(list)
    for node in np.flatnonzero(figures.any(axis=0)).tolist():
        if keys[node] is not None:
            nodes[keys[node]].append(node)
    totals = {key: figures[:, own].sum(axis=1) for key, own in nodes.items()}
    for total in totals.values():
        total[-2:] = total[-2:] // steps if steps else 0
    return totals
