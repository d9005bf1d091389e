"""The CUPTI calls that counters, sampling and patching use: their structs, and why they are refused.

Each has the fields of CUPTI 12.6. Later releases only add fields, and tell from `structSize` which are there.
"""

import ctypes
import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes import c_char_p, c_int, c_size_t, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from enum import IntEnum
from typing import Any

import numpy as np

from gpugauge.backends.cuda.library import CuptiError, cupti
from gpugauge.model.errors import UnavailableError

RANGE_PROFILER, PM_SAMPLING = range(2)  # CUpti_ProfilerType
COUNTER, RATIO, THROUGHPUT = range(3)  # CUpti_MetricType
AUTO_RANGE = 1  # CUPTI_AutoRange: a range for each kernel
USER_RANGE = 2  # CUPTI_UserRange: ranges are pushed and popped
USER_REPLAY = 3  # CUPTI_UserReplay: the caller runs the work again for each pass
GPU_TIME_INTERVAL = 1  # CUpti_PmSampling_TriggerMode: the interval is in nanoseconds


_DENIED = (
    "The driver lets only administrators read the GPU's counters (ERR_NVGPUCTRPERM). Ask yours to set "
    "`options nvidia NVreg_RestrictProfilingToAdminUsers=0` in /etc/modprobe.d and reboot, or to start your "
    "container with --cap-add=SYS_ADMIN. On Windows it is under Developer in the NVIDIA Control Panel."
)
_BUSY = (
    "Something else holds the GPU's counters, and they serve one process at a time. Stop Nsight, `gpugauge "
    "top` or the other profiling process, or pause DCGM with `dcgmi profile --pause`."
)
_REASONS = {
    "INSUFFICIENT_PRIVILEGES": _DENIED,
    "VIRTUALIZED_DEVICE_INSUFFICIENT_PRIVILEGES": (
        "This virtual GPU may not read counters (ERR_NVGPUCTRPERM). Ask the host's administrator to enable "
        "profiling for it."
    ),
    "HARDWARE_BUSY": _BUSY,
    "OUT_OF_MEMORY": "Counters need up to 300 MB of free GPU memory, and 1 MB more for each kernel.",
}
# Drivers give these codes, too, for counters that are denied or taken.
_VAGUE = ("UNKNOWN", "NOT_INITIALIZED", "HARDWARE")


class Setting(IntEnum):
    """Values of CUpti_PCSamplingConfigurationAttributeType."""

    SAMPLING_PERIOD = 1
    HARDWARE_BUFFER_SIZE = 4
    COLLECTION_MODE = 5
    ENABLE_START_STOP_CONTROL = 6
    SAMPLING_DATA_BUFFER = 8
    WORKER_THREAD_PERIODIC_SLEEP_SPAN = 9


def _record(**fields: str) -> np.dtype[np.void]:
    return np.dtype(list(fields.items()), align=True)


ATTRIBUTE = _record(attributeType="u4", attributeStatus="u4", attributeData="3u8")
PC_DATA = _record(
    size="u8", cubinCrc="u8", pcOffset="u8", functionIndex="u4", pad="u4", functionName="u8",
    stallReasonCount="u8", stallReason="u8", correlationId="u4",
)  # fmt: skip
PC_SAMPLES = _record(
    size="u8", collectNumPcs="u8", totalSamples="u8", droppedSamples="u8", totalNumPcs="u8",
    remainingNumPcs="u8", rangeId="u8", pPcData="u8", nonUsrKernelsTotalSamples="u8", hardwareBufferFull="u1",
)  # fmt: skip
SASS_DATA = _record(
    structSize="u8", pPriv="u8", cubinCrc="u4", functionIndex="u4", functionName="u8", pcOffset="u4",
    pInstanceValues="u8",
)  # fmt: skip

_CONTEXT = {"ctx": c_void_p}
_TEXTS = ctypes.POINTER(c_char_p)
_HOST = {"pHostObject": c_void_p}
_PROFILER = {"pRangeProfilerObject": c_void_p}
_SAMPLER = {"pPmSamplingObject": c_void_p}
_CHIP = {"profilerType": c_int, "pChipName": c_char_p, "pCounterAvailabilityImage": c_void_p}
_METRICS = {"ppMetricNames": _TEXTS, "numMetrics": c_size_t}
_CONFIG = {"configImageSize": c_size_t, "pConfigImage": c_void_p}
_PATCHED = {"numOfPatchedInstructionRecords": c_size_t, "numOfInstances": c_size_t}
_DATA = {"pCounterDataImage": c_void_p, "counterDataImageSize": c_size_t}

# The fields that follow structSize and pPriv, by the name of the call.
FIELDS: dict[str, dict[str, Any]] = {
    "cuptiProfilerInitialize": {},
    "cuptiDeviceGetChipName": {"deviceIndex": c_size_t, "pChipName": c_char_p},
    "cuptiProfilerHostGetSupportedChips": {"numChips": c_size_t, "ppChipNames": _TEXTS},
    "cuptiProfilerHostInitialize": _CHIP | _HOST,
    "cuptiProfilerHostDeinitialize": _HOST,
    "cuptiProfilerHostGetMaxNumHardwareMetricsPerPass": _CHIP | {"maxMetricsPerPass": c_size_t},
    "cuptiProfilerHostGetBaseMetrics": _HOST | {"metricType": c_int} | _METRICS,
    "cuptiProfilerHostGetMetricProperties": {
        **_HOST,
        "pMetricName": c_char_p,
        "pDescription": c_char_p,
        "pHwUnit": c_char_p,
        "pDimUnit": c_char_p,
        "metricType": c_int,
    },
    "cuptiProfilerHostGetSubMetrics": {
        **_HOST,
        "metricType": c_int,
        "pMetricName": c_char_p,
        "numOfSubmetrics": c_size_t,
        "ppSubMetrics": _TEXTS,
    },
    "cuptiProfilerHostConfigAddMetrics": _HOST | _METRICS,
    "cuptiProfilerHostGetConfigImageSize": _HOST | {"configImageSize": c_size_t},
    "cuptiProfilerHostGetConfigImage": _HOST | _CONFIG,
    "cuptiProfilerHostGetNumOfPasses": _CONFIG | {"numOfPasses": c_size_t},
    "cuptiProfilerHostEvaluateToGpuValues": {
        **_HOST,
        **_DATA,
        "rangeIndex": c_size_t,
        **_METRICS,
        "pMetricValues": c_void_p,
    },
    "cuptiRangeProfilerEnable": _CONTEXT | _PROFILER,
    "cuptiRangeProfilerDisable": _PROFILER,
    "cuptiRangeProfilerGetCounterDataSize": {
        **_PROFILER,
        "pMetricNames": _TEXTS,
        "numMetrics": c_size_t,
        "maxNumOfRanges": c_size_t,
        "maxNumRangeTreeNodes": c_uint32,
        "counterDataSize": c_size_t,
    },
    "cuptiRangeProfilerCounterDataImageInitialize": {
        **_PROFILER,
        "counterDataSize": c_size_t,
        "pCounterData": c_void_p,
    },
    "cuptiRangeProfilerSetConfig": {
        **_PROFILER,
        "configSize": c_size_t,
        "pConfig": c_void_p,
        "counterDataImageSize": c_size_t,
        "pCounterDataImage": c_void_p,
        "range": c_int,
        "replayMode": c_int,
        "maxRangesPerPass": c_size_t,
        "numNestingLevels": c_uint16,
        "minNestingLevel": c_uint16,
        "passIndex": c_size_t,
        "targetNestingLevel": c_uint16,
    },
    "cuptiRangeProfilerStart": _PROFILER,
    "cuptiRangeProfilerPushRange": _PROFILER | {"pRangeName": c_char_p},
    "cuptiRangeProfilerPopRange": _PROFILER,
    "cuptiRangeProfilerStop": {
        **_PROFILER,
        "passIndex": c_size_t,
        "targetNestingLevel": c_size_t,
        "isAllPassSubmitted": c_uint8,
    },
    "cuptiRangeProfilerDecodeData": _PROFILER | {"numOfRangeDropped": c_size_t},
    "cuptiRangeProfilerGetCounterDataInfo": _DATA | {"numTotalRanges": c_size_t},
    "cuptiPmSamplingEnable": {"deviceIndex": c_size_t} | _SAMPLER,
    **{f"cuptiPmSampling{name}": _SAMPLER for name in ("Disable", "Start", "Stop")},
    "cuptiPmSamplingSetConfig": {
        **_SAMPLER,
        "configSize": c_size_t,
        "pConfig": c_void_p,
        "hardwareBufferSize": c_size_t,
        "samplingInterval": c_uint64,
        "triggerMode": c_int,
    },
    "cuptiPmSamplingGetCounterDataSize": {
        **_SAMPLER,
        "pMetricNames": _TEXTS,
        "numMetrics": c_size_t,
        "maxSamples": c_uint32,
        "counterDataSize": c_size_t,
    },
    "cuptiPmSamplingCounterDataImageInitialize": {
        **_SAMPLER,
        "counterDataSize": c_size_t,
        "pCounterData": c_void_p,
    },
    "cuptiPmSamplingDecodeData": _SAMPLER | _DATA | {"decodeStopReason": c_int, "overflow": c_uint8},
    "cuptiPmSamplingGetCounterDataInfo": {
        **_DATA,
        **dict.fromkeys(("numTotalSamples", "numPopulatedSamples", "numCompletedSamples"), c_size_t),
    },
    "cuptiPmSamplingCounterDataGetSampleInfo": {
        **_SAMPLER,
        **_DATA,
        "sampleIndex": c_size_t,
        "startTimestamp": c_uint64,
        "endTimestamp": c_uint64,
    },
    **{f"cuptiPCSampling{name}": _CONTEXT for name in ("Enable", "Disable", "Start", "Stop")},
    "cuptiPCSamplingGetNumStallReasons": _CONTEXT | {"numStallReasons": c_void_p},
    "cuptiPCSamplingGetStallReasons": {
        **_CONTEXT,
        "numStallReasons": c_size_t,
        "stallReasonIndex": c_void_p,
        "stallReasons": c_void_p,
    },
    "cuptiPCSamplingSetConfigurationAttribute": {
        **_CONTEXT,
        "numAttributes": c_size_t,
        "pPCSamplingConfigurationInfo": c_void_p,
    },
    "cuptiPCSamplingGetData": _CONTEXT | {"pcSamplingData": c_void_p},
    "cuptiSassMetricsGetProperties": {"pChipName": c_char_p, "pMetricName": c_char_p, "metric": c_uint64 * 3},
    "cuptiSassMetricsSetConfig": {
        "numOfMetricConfig": c_size_t,
        "pConfigs": c_void_p,
        "deviceIndex": c_uint32,
    },
    "cuptiSassMetricsEnable": _CONTEXT | {"enableLazyPatching": c_uint8},
    "cuptiSassMetricsDisable": _CONTEXT | {"numOfDroppedRecords": c_size_t},
    "cuptiSassMetricsGetDataProperties": _CONTEXT | _PATCHED,
    "cuptiSassMetricsFlushData": _CONTEXT | _PATCHED | {"pMetricsData": c_void_p},
}
# CUPTI's header stops short of this call's last field, and CUPTI insists on that size.
_LAST_COUNTED = {"cuptiSassMetricsFlushData": "numOfInstances"}


@functools.cache
def struct_of(call: str) -> tuple[type[ctypes.Structure], int]:
    """The struct and its `structSize`, which is the end of the last field, without padding."""
    fields = {"structSize": c_size_t, "pPriv": c_void_p, **FIELDS[call]}
    struct = type(call, (ctypes.Structure,), {"_fields_": list(fields.items())})
    last = getattr(struct, _LAST_COUNTED.get(call, list(fields)[-1]))
    return struct, last.offset + last.size


def invoke(call: str, **fields: object) -> Any:
    """Make a call, and give back its struct with the outputs filled in."""
    struct, size = struct_of(call)
    parameters = struct(structSize=size, **fields)
    cupti().call(call, ctypes.byref(parameters))
    return parameters


def to_texts(names: Sequence[str]) -> ctypes.Array[c_char_p]:
    return (c_char_p * len(names))(*(name.encode() for name in names))


def from_texts(pointer: Any, count: int) -> list[str]:
    return [text.decode() for text in pointer[:count]]


@contextmanager
def explaining_refusals() -> Iterator[None]:
    """For the calls that acquire the counters."""
    try:
        yield
    except CuptiError as error:
        result = error.result.removeprefix("CUPTI_ERROR_")
        if result in _VAGUE:
            reason = f"There are two usual causes. {_BUSY} Or: {_DENIED}"
        else:
            reason = _REASONS.get(result, "This GPU or its set-up does not offer counters.")
        raise UnavailableError(f"{error} {reason} Timing works without that.") from None
