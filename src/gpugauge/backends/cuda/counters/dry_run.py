"""What one call of a workload launches. CUPTI's ranges have only numbers, so their names come from here."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import zip_longest

import numpy as np

from gpugauge.backends.cuda import driver
from gpugauge.backends.cuda.activity import Listener
from gpugauge.backends.cuda.names import demangled, text_at
from gpugauge.backends.cuda.records import KERNEL, RecordArray
from gpugauge.backends.cuda.work import call_columns
from gpugauge.columns.arrays import Ints
from gpugauge.columns.arrow import label_codes
from gpugauge.model.errors import DeviceError
from gpugauge.model.names import short_name
from gpugauge.model.scopes import ScopeLog


@dataclass(frozen=True)
class DryRun:
    names: list[str]  # of the kernels outside graphs, in launch order
    shapes: list[list[int]]  # their grids and blocks
    launches_graphs: bool
    transfers: bool
    scopes: int

    @property
    def by_kernel(self) -> bool:
        """Whether each kernel can be a range."""
        return bool(self.names) and not self.launches_graphs

    def difference(self, other: "DryRun") -> str | None:
        for ours, theirs in zip_longest(self.names, other.names, fillvalue="nothing"):
            if ours != theirs:
                return f"one call launched {short_name(ours)} where another launched {short_name(theirs)}"
        for name, shape, other_shape in zip(self.names, self.shapes, other.shapes, strict=True):
            if shape != other_shape:
                return f"the grid or block of {short_name(name)} changed from one call to another"
        return None


def dry_run(workload: Callable[[], object], listener: Listener, device: int) -> DryRun:
    driver.synchronise_all()
    listener.take(wait=True)
    log = ScopeLog(lambda _: 0)
    listener.want_kernels(True)
    try:
        with log.listening():
            workload()
        records = listener.take(wait=True)
    finally:
        listener.want_kernels(False)
    launches_graphs = len(launch_times(records.calls, "GraphLaunch")) > 0
    # Serial tracing does not time all the kernels of a graph, which are not needed here.
    if records.lost and not launches_graphs:
        raise DeviceError(f"CUPTI dropped {records.lost} records, so counters cannot be matched to kernels.")
    work = records.work[(records.work["device"] == device) & (records.work["graph"] == 0)]
    kernels = work[work["kind"] == KERNEL]
    kernels = kernels[np.argsort(kernels["correlation"], kind="stable")]
    addresses = kernels["name"].tolist()
    names = {address: demangled(text_at(address)) for address in set(addresses)}
    return DryRun(
        [names[address] for address in addresses],
        np.hstack([kernels["grid"], kernels["block"]]).tolist(),
        launches_graphs,
        transfers=len(work) > len(kernels),
        scopes=len(log.closed),
    )


def launch_times(calls: RecordArray, kind: str = "Launch") -> Ints:
    """When the calls with `kind` in their names began, in order."""
    codes, names = label_codes(call_columns(calls)["name"])
    wanted = np.array([kind in name for name in names], bool)
    return np.sort(calls["start"][wanted[codes]]).astype(np.int64)
