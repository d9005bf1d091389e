"""Which of the host's calls into CUDA leave a record."""

import functools
import re
from ctypes import CFUNCTYPE, c_int, c_uint32, c_void_p
from enum import IntEnum

import numpy as np

from gpugauge.backends.cuda.layouts import Kind
from gpugauge.backends.cuda.library import cupti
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
_SWITCHES = {Kind.DRIVER: "cuptiActivityEnableDriverApi", Kind.RUNTIME: "cuptiActivityEnableRuntimeApi"}
_NVTX_DOMAIN = 5

Alarm = CFUNCTYPE(None, c_void_p, c_int, c_uint32, c_void_p)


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


def set_alarms(subscriber: c_void_p, on: bool) -> None:
    """Have CUPTI call the subscriber as a copy, a memset, a graph, a wait or an NVTX range begins.

    Unlike records of those calls, this adds nothing to a kernel launch.
    """
    library = cupti()
    for kind, domain in CALLBACK_DOMAINS.items():
        # All levels are worked out now, and not while the program waits in its call.
        traced = {detail: _traced(kind, detail) for detail in Detail}
        for number in traced[Detail.SUBMITS]:
            library.functions.cuptiEnableCallback(on, subscriber, domain, number)
    library.call("cuptiEnableDomain", on, subscriber, _NVTX_DOMAIN)
