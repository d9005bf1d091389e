"""Samples the counters of a whole GPU at a steady interval (CUPTI's PM sampling), whoever runs on it.

This module is run as a process, which sees only that GPU, and keeps the two calls into CUPTI for each sample
away from the collector's GIL. It writes a line of JSON with "started" or an "error", and then `SAMPLE`s until
its input ends.
"""

import ctypes
import json
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
from numpy.typing import NDArray

from gpugauge.backends.cuda import driver
from gpugauge.backends.cuda.counters.catalogue import Configuration, chips
from gpugauge.backends.cuda.counters.native import (
    GPU_TIME_INTERVAL,
    PM_SAMPLING,
    explaining_refusals,
    invoke,
)
from gpugauge.backends.cuda.library import CuptiError, cupti
from gpugauge.model.errors import GaugeError, UnavailableError
from gpugauge.model.tables import SAMPLED_COUNTERS

# For each column of `device_counters`, the metrics that can give it. A chip takes the first that it has, and
# drops the last columns if one pass cannot hold them all.
_METRICS = {
    "gpu_active": ["gr__cycles_active"],
    "sm_active": ["sm__cycles_active"],
    "tensor_active": ["sm__pipe_tensor_cycles_active_realtime", "sm__pipe_tensor_cycles_active"],
    "issue_active": ["sm__inst_executed_realtime"],
    "dram_active": ["dram__bytes"],
    "dram_read_bytes": ["dram__bytes_read", "dram__bytes_op_read"],
    "dram_write_bytes": ["dram__bytes_write", "dram__bytes_op_write"],
    "warps_active": ["tpc__warps_active_shader_cs_realtime", "sm__warps_active_realtime"],
    "l2_active": ["lts__t_sectors"],
    "l2_requests_active": ["lts__t_requests"],
    "l2_bytes": ["lts__t_sectors"],
    "pcie_read_bytes": ["pcie__read_bytes"],
    "pcie_write_bytes": ["pcie__write_bytes"],
    "nvlink_read_bytes": ["nvlrx__bytes"],
    "nvlink_write_bytes": ["nvltx__bytes"],
    "l1_active": ["l1tex__data_pipe_lsu_wavefronts"],
    "fp64_active": [
        "TPC.TriageCompute.sm__pipe_fp64_cycles_active_realtime",
        "sm__pipe_fp64_cycles_active",
        "sm__inst_executed_pipe_fp64",
    ],
    "special_active": ["sm__inst_executed_pipe_xu_realtime", "sm__inst_executed_pipe_xu"],
    "integer_active": [
        "TPC.TriageCompute.sm__inst_executed_pipe_alu_realtime",
        "sm__inst_executed_pipe_alu_realtime",
    ],
    # Only Turing and the A100 have this. Later chips' FP32 is as fast as their issue, and never the limit.
    "fp32_active": ["sm__inst_executed_pipe_fma_realtime"],
}
# Shares come as percentages, and L2's traffic in sectors.
_FACTORS = {name: 0.01 if name.endswith("_active") else 1 for name in _METRICS} | {"l2_bytes": 32}
# Times are on the clock of `time.perf_counter_ns`. A counter that the GPU does not give is NaN.
SAMPLE = np.dtype([("start_ns", "i8"), ("end_ns", "i8"), *((name, "f8") for name in SAMPLED_COUNTERS)])
_SEND_EVERY_S = 0.1
# The buffer is in the host's memory, and holds some seconds of samples.
_BUFFER_BYTES, _MOST_SAMPLES = 256 << 20, 8192
_SPARE_NS = 20_000_000


def one_pass(chip: str) -> tuple[Configuration, list[str]]:
    """As many of our counters as the chip can sample at once, the most useful first, and their columns."""
    chosen: dict[str, str] = {}
    best: Configuration | None = None
    for name, bases in _METRICS.items():
        suffix = ".avg.pct_of_peak_sustained_elapsed" if name.endswith("_active") else ".sum"
        for metric in (base + suffix for base in bases):
            with suppress(CuptiError):  # the chip lacks it
                tried = Configuration(chip, [*chosen.values(), metric], PM_SAMPLING)
                # With one metric too many for a unit, CUPTI changes to a shorter configuration. On an H100,
                # that takes six times as long to decode, and tears samples.
                if tried.passes == 1 and (best is None or len(tried.image) >= len(best.image)):
                    chosen[name], best = metric, tried
                    break
    if best is None:
        raise UnavailableError(f"CUPTI {cupti().release} cannot sample the counters of {chip} over time.")
    return best, list(chosen)


class Sampling:
    """The samples of this process's first GPU. Make one with `sampling`."""

    def __init__(self, handle: int, chip: str, interval_ns: int) -> None:
        self._of = {"pPmSamplingObject": handle}
        self._configuration, self._columns = one_pass(chip)
        invoke(
            "cuptiPmSamplingSetConfig",
            configSize=len(self._configuration.image),
            pConfig=self._configuration.image.ctypes.data,
            hardwareBufferSize=_BUFFER_BYTES,
            samplingInterval=interval_ns,
            triggerMode=GPU_TIME_INTERVAL,
            **self._of,
        )
        self._image, self._room = np.empty(0, np.uint8), 0
        self._interval_ns, self._taken_ns = interval_ns, time.perf_counter_ns()

    def take(self) -> NDArray[np.void]:
        """The samples that the GPU has made since the last call."""
        self._clear_image()
        image = {"pCounterDataImage": self._image.ctypes.data, "counterDataImageSize": len(self._image)}
        self._taken_ns = time.perf_counter_ns()
        invoke("cuptiPmSamplingDecodeData", **self._of, **image)
        # No sample counts as completed where one metric is absent, as NVLink's can be, yet they are good.
        count = invoke("cuptiPmSamplingGetCounterDataInfo", **image).numPopulatedSamples
        samples = np.zeros(count, SAMPLE)
        times = (
            invoke("cuptiPmSamplingCounterDataGetSampleInfo", sampleIndex=index, **self._of, **image)
            for index in range(count)
        )
        spans = np.array([(each.startTimestamp, each.endTimestamp) for each in times], np.int64)
        samples["start_ns"], samples["end_ns"] = spans.reshape(-1, 2).T + _to_our_clock_ns()
        values = dict(
            zip(self._columns, self._configuration.evaluate(self._image, count).values(), strict=True)
        )
        for name, factor in _FACTORS.items():
            samples[name] = values.get(name, np.nan) * factor
        return samples

    def _clear_image(self) -> None:
        """CUPTI drops the samples for which the image has no room, and clearing a large one takes long."""
        due = (time.perf_counter_ns() - self._taken_ns + _SPARE_NS) // self._interval_ns + 2
        if not min(due, _MOST_SAMPLES) <= self._room <= due * 1.25:
            self._room = min(due + due // 16, _MOST_SAMPLES)
            names = {"pMetricNames": self._configuration.names, "numMetrics": len(self._columns)}
            asked = invoke("cuptiPmSamplingGetCounterDataSize", maxSamples=self._room, **names, **self._of)
            self._image = np.empty(asked.counterDataSize, np.uint8)
        image = {"pCounterData": self._image.ctypes.data, "counterDataSize": len(self._image)}
        invoke("cuptiPmSamplingCounterDataImageInitialize", **image, **self._of)


@contextmanager
def sampling(interval_ns: int) -> Iterator[Sampling]:
    """Raises `UnavailableError`, with the reason, where the counters are denied or taken."""
    chips()  # refuses a CUPTI that is too old
    with explaining_refusals():
        invoke("cuptiProfilerInitialize")
        chip = invoke("cuptiDeviceGetChipName", deviceIndex=0).pChipName.decode()
        handle = invoke("cuptiPmSamplingEnable", deviceIndex=0).pPmSamplingObject
    try:
        with explaining_refusals():
            started = Sampling(handle, chip, interval_ns)
            invoke("cuptiPmSamplingStart", pPmSamplingObject=handle)
        yield started
    finally:
        with suppress(CuptiError):  # it may not have started
            invoke("cuptiPmSamplingStop", pPmSamplingObject=handle)
        invoke("cuptiPmSamplingDisable", pPmSamplingObject=handle)


def _to_our_clock_ns() -> int:
    """What to add to CUPTI's times. Of a few readings, the quickest was not interrupted."""
    theirs, readings = ctypes.c_uint64(), []
    for _ in range(3):
        before_ns = time.perf_counter_ns()
        cupti().call("cuptiGetTimestamp", ctypes.byref(theirs))
        after_ns = time.perf_counter_ns()
        readings.append((after_ns - before_ns, (before_ns + after_ns) // 2 - theirs.value))
    return min(readings)[1]


def _serve(interval_ns: int, cupti_path: str) -> None:
    def wait_for_end() -> None:
        os.read(sys.stdin.fileno(), 1)
        ended.set()

    ended, out = threading.Event(), sys.stdout.buffer
    threading.Thread(target=wait_for_end, daemon=True).start()
    if cupti_path:
        ctypes.CDLL(cupti_path)
    driver.initialise()
    greeting = b'{"started": true}\n'
    while not ended.is_set():
        try:
            with sampling(interval_ns) as samples:
                out.write(greeting)
                out.flush()
                greeting = b""
                while not ended.wait(_SEND_EVERY_S):
                    out.write(samples.take().tobytes())
                    out.flush()
        except GaugeError as error:
            if greeting:
                raise
            # After a long stall of this process the buffer has overflowed, and sampling must begin again.
            if not (isinstance(error, CuptiError) and error.result.endswith("OUT_OF_MEMORY")):
                print(f"gpugauge: counters are sampled no further. {error}", file=sys.stderr)
                return


if __name__ == "__main__":
    try:
        _serve(int(sys.argv[1]), sys.argv[2])
    except BrokenPipeError:
        pass
    except (GaugeError, OSError) as error:
        print(json.dumps({"error": str(error)}), flush=True)
    os._exit(0)  # the collector is waiting, and nothing is left to clean up
