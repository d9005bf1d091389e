"""The host's calls into CUDA that leave a record at each level of detail."""

import functools
import re
from enum import IntEnum

import numpy as np

from gpugauge.backends.cuda.layouts import Kind
from gpugauge.backends.cuda.names import CALLBACK_DOMAINS, api_functions
from gpugauge.backends.cuda.records import Rows
from gpugauge.model.arrays import Bools


class Detail(IntEnum):
    """Any level above the first about doubles what tracing adds to a kernel launch.

    CUPTI then intercepts every call, recorded or not, and goes on intercepting the driver's for good.
    """

    WORK = 0  # no calls; only kernels outside graphs have a submit time
    SUBMITS = 1  # copies, memsets, graph launches and synchronisations, so that all work has one
    LAUNCHES = 2  # kernel launches too, so that all work has a thread
    EVERYTHING = 3


_SUBMITS = "^cu(da)?(Memcpy|Memset|GraphLaunch)|Synchronize$"
_FUNCTIONS = {
    Detail.WORK: "^$",
    Detail.SUBMITS: _SUBMITS,
    Detail.LAUNCHES: f"{_SUBMITS}|^cu(da)?Launch",
    Detail.EVERYTHING: "",
}
_WAITS = re.compile("Synchronize$|^cudaMemcpy$")


@functools.cache
def traced(kind: Kind, detail: Detail) -> frozenset[int]:
    pattern = re.compile(_FUNCTIONS[detail])
    return frozenset(number for number, name in api_functions(kind).items() if pattern.search(name))


@functools.cache
def _waiting(kind: Kind) -> list[int]:
    return [number for number, name in api_functions(kind).items() if _WAITS.search(name)]


def waits(calls: Rows) -> Bools:
    """Which of the calls hold the host until the device has caught up."""
    found = np.zeros(len(calls), np.bool_)
    for kind in CALLBACK_DOMAINS if len(calls) else ():
        found |= (calls["kind"] == kind) & np.isin(calls["function"], _waiting(kind))
    return found
