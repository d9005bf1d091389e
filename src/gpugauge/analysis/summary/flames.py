"""GPU time and idle time for each whole stack, which is what a flame graph draws."""

from collections import Counter
from functools import partial
from typing import NamedTuple

import numpy as np

from gpugauge.analysis.tallies.ledger import LABELS
from gpugauge.analysis.tallies.lines import idle_by_part
from gpugauge.analysis.tallies.one_pass import Tallies
from gpugauge.analysis.tallies.top_work import readable
from gpugauge.capture.reader import CaptureReader
from gpugauge.model.stacks import Frame
from gpugauge.parallel.local import Map
from gpugauge.query.groups import Group, plan_groups
from gpugauge.query.selection import EVERYTHING, Selection

_Key = tuple[tuple[Frame, ...], str | None, str | None]


class StackTime(NamedTuple):
    """The time of one kind of `work`, or of one `cause` of idleness, under one stack."""

    frames: tuple[Frame, ...]  # the outermost first; empty where the stack is unknown
    work: str | None
    cause: str | None
    gpu_ns: int
    idle_ns: int


class StackTimes(Counter[_Key]):
    """Time by stack and by work or cause, in a form that can be added up over groups."""

    def listed(self) -> list[StackTime]:
        return [StackTime(*key, ns if key[1] else 0, 0 if key[1] else ns) for key, ns in self.items() if ns]


def time_by_stack(
    capture: CaptureReader, selection: Selection = EVERYTHING, map: Map = map
) -> list[StackTime]:
    """As in a summary's lines, GPU time is that of all work, and idle time that of the steady steps."""
    totals = StackTimes()
    for found in map(partial(_of_group, selection), plan_groups(capture, selection)):
        totals.update(found)
    return totals.listed()


def _of_group(selection: Selection, group: Group) -> StackTimes:
    tallies = Tallies(group, selection, several_ranks=False)
    tallies.count()
    return stack_times(tallies)


def stack_times(tallies: Tallies) -> StackTimes:
    chain, names = tallies.stacks.tree.chain, tallies.catalogue.names.keys
    without_stack_ns = tallies.work.total_ns.array(len(names)).copy()
    totals = StackTimes()
    for code, site in enumerate(tallies.sites.sites.keys):
        totals[chain(site.stack), readable(*names[site.name]), None] += tallies.sites.gpu_ns[code]
        without_stack_ns[site.name] -= tallies.sites.gpu_ns[code]
    for name, ns in zip(names, without_stack_ns.tolist(), strict=True):
        totals[(), readable(*name), None] += ns
    for part, steady_ns, _ in idle_by_part(list(tallies.ledger.values()), len(tallies.stacks)):
        for node in np.flatnonzero(steady_ns).tolist():
            totals[chain(node), None, LABELS[part].removeprefix("idle: ")] += int(steady_ns[node])
    return totals
