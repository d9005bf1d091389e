"""Which of the host's calls into CUDA leave a record. Those records give work its submit time and thread.

cuptiActivityEnableLatencyTimestamps would give kernels a submit time for a tenth of the cost. But once it has
been on, CUPTI 13.0 leaks with each traced launch: 96 bytes while it is on, and 45 for good after that.
"""

import functools
import re
from enum import IntEnum

import numpy as np

from gpugauge.backends.cuda.layouts import Kind
from gpugauge.backends.cuda.library import cupti
from gpugauge.backends.cuda.names import api_functions
from gpugauge.backends.cuda.records import Rows
from gpugauge.columns.arrays import Bools


class Detail(IntEnum):
    """Any level above the first doubles what tracing adds to a launch: CUPTI then intercepts every call."""

    WORK = 0  # no calls
    LAUNCHES = 1  # those that submit work or wait for it
    EVERYTHING = 2


_FUNCTIONS = {
    Detail.WORK: "^$",
    Detail.LAUNCHES: "^cu(da)?(Launch|GraphLaunch|Memcpy|Memset)|Synchronize$",
    Detail.EVERYTHING: "",
}
_WAITS = re.compile("Synchronize$|^cudaMemcpy$")
_SWITCHES = {Kind.DRIVER: "cuptiActivityEnableDriverApi", Kind.RUNTIME: "cuptiActivityEnableRuntimeApi"}


@functools.cache
def _traced(kind: Kind, detail: Detail) -> frozenset[int]:
    pattern = re.compile(_FUNCTIONS[detail])
    return frozenset(number for number, name in api_functions(kind).items() if pattern.search(name))


@functools.cache
def _waiting(kind: Kind) -> list[int]:
    return [number for number, name in api_functions(kind).items() if _WAITS.search(name)]


def waits(calls: Rows) -> Bools:
    """Which of the calls hold the host until the device has caught up."""
    found = np.zeros(len(calls), np.bool_)
    for kind in _SWITCHES if len(calls) else ():
        found |= (calls["kind"] == kind) & np.isin(calls["function"], _waiting(kind))
    return found


def change_detail(old: Detail, new: Detail) -> None:
    if old == new:
        return
    library = cupti()
    for kind, switch_name in _SWITCHES.items():
        was_on = _traced(kind, old)
        if old == Detail.WORK:
            # Single functions give no records unless their kind is on, which switches on them all.
            library.call("cuptiActivityEnable", kind)
            was_on = _traced(kind, Detail.EVERYTHING)
        switch, wanted = getattr(library.functions, switch_name), _traced(kind, new)
        for number in was_on ^ wanted:
            switch(number, number in wanted)
        if new == Detail.WORK:
            library.call("cuptiActivityDisable", kind)
