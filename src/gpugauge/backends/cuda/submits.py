"""Has CUPTI tell when work was submitted: by a stamp in each kernel's record, or by records of the calls.

Stamps cost the host a tenth as much. But only kernels outside graphs get them, they cost the GPU 0.3 µs each,
and CUPTI never reuses the memory of one: about 100 bytes on the host, and some on the GPU.
"""

from ctypes import CFUNCTYPE, c_int, c_uint32, c_void_p

from gpugauge.backends.cuda.calls import Detail, traced
from gpugauge.backends.cuda.layouts import Kind
from gpugauge.backends.cuda.library import cupti
from gpugauge.backends.cuda.names import CALLBACK_DOMAINS

Alarm = CFUNCTYPE(None, c_void_p, c_int, c_uint32, c_void_p)

# Only this much of a process's work may have stamps, which keeps what they leave behind near 30 MB.
_STAMPED_WORK = 300_000
_SWITCHES = {Kind.DRIVER: "cuptiActivityEnableDriverApi", Kind.RUNTIME: "cuptiActivityEnableRuntimeApi"}
_NVTX_DOMAIN = 5


class Submits:
    def __init__(self) -> None:
        self._work_count = 0
        self._detail = Detail.WORK
        self._stamps = False
        self._alarmed: c_void_p | None = None

    def count(self, work: int) -> bool:
        """Whether that used up the stamps, so that it is time to `switch`."""
        self._work_count += work
        return self._stamps and self._work_count >= _STAMPED_WORK

    def switch(self, wanted: Detail | None, alarmed: c_void_p | None) -> None:
        """Trace at least `wanted`, or nothing.

        Below `Detail.LAUNCHES`, the subscriber `alarmed` is called as a copy, a memset, a graph, a wait or an
        NVTX range begins. That costs a kernel launch nothing, and is in time to switch records on for it.
        """
        if wanted is not None and self._work_count >= _STAMPED_WORK:
            wanted = max(wanted, Detail.LAUNCHES)
        stamps = wanted is not None and wanted < Detail.LAUNCHES
        alarmed = alarmed if stamps else None
        # What is new comes on before what it replaces goes off, so no launch falls between them.
        self._set_stamps(stamps or self._stamps)
        self._set_alarms(alarmed or self._alarmed)
        self._set_detail(wanted or Detail.WORK)
        self._set_alarms(alarmed)
        self._set_stamps(stamps)

    def _set_stamps(self, on: bool) -> None:
        # The header asks for this before CUDA starts, and for no change later. Release 13.0 needs neither.
        if on != self._stamps:
            cupti().call("cuptiActivityEnableLatencyTimestamps", on)
            self._stamps = on

    def _set_alarms(self, alarmed: c_void_p | None) -> None:
        on = alarmed is not None
        if on == (self._alarmed is not None):
            return
        library, subscriber = cupti(), alarmed or self._alarmed
        for kind, domain in CALLBACK_DOMAINS.items():
            # All levels are worked out now, and not while the program waits in its call.
            functions = {detail: traced(kind, detail) for detail in Detail}
            for number in functions[Detail.SUBMITS]:
                library.functions.cuptiEnableCallback(on, subscriber, domain, number)
        library.call("cuptiEnableDomain", on, subscriber, _NVTX_DOMAIN)
        self._alarmed = alarmed

    def _set_detail(self, new: Detail) -> None:
        library, old = cupti(), self._detail
        if old == new:
            return
        for kind, switch_name in _SWITCHES.items():
            was_on = traced(kind, old)
            if old == Detail.WORK:
                # Single functions give no records unless their kind is on, which switches on them all.
                library.call("cuptiActivityEnable", kind)
                was_on = traced(kind, Detail.EVERYTHING)
            switch, wanted = getattr(library.functions, switch_name), traced(kind, new)
            for number in was_on ^ wanted:
                switch(number, number in wanted)
            if new == Detail.WORK:
                library.call("cuptiActivityDisable", kind)
        self._detail = new
