"""CUPTI's two ways to watch single instructions.

In PC sampling, each SM notes at a fixed period where one of its warps is, and why that is not running.
For exact counts, CUPTI patches the kernels of one call. It does not patch those of a graph.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ctypes import addressof, c_size_t, c_uint32, c_void_p
from typing import Any

import numpy as np

from gpugauge.backends.cuda import driver
from gpugauge.backends.cuda.code.profiles import Tally
from gpugauge.backends.cuda.counters.native import (
    ATTRIBUTE,
    PC_DATA,
    PC_SAMPLES,
    SASS_DATA,
    Setting,
    explaining_refusals,
    invoke,
)
from gpugauge.backends.cuda.counters.session import chip_of
from gpugauge.backends.cuda.library import CuptiError, cupti
from gpugauge.model.errors import DeviceError

_CONTINUOUS = 1  # kernels overlap as they would unsampled, and a launch costs nothing
_HARDWARE_BUFFER_BYTES = 16 << 20
_RECORDS_AT_ONCE = 4096
_REASON_BYTES = 128


class Sampler:
    """PC sampling of one context. An SM takes a sample every `2 ** period_exponent` cycles.

    Until it is closed, neither the range profiler nor concurrent tracing can start.
    """

    def __init__(self, context: c_void_p, period_exponent: int) -> None:
        self._context, self._context_id = context, driver.context_id(context)
        # Counts of samples: all, those that the GPU had no room for, and those of no known kernel.
        self.total = self.dropped = self.unplaced = 0
        with explaining_refusals():
            self._call("Enable")
        try:
            self._configure(period_exponent)
        except BaseException:
            self.close()
            raise

    def _configure(self, period_exponent: int) -> None:
        count = c_size_t()
        self._call("GetNumStallReasons", numStallReasons=addressof(count))
        numbers = (c_uint32 * count.value)()
        texts = [ctypes.create_string_buffer(_REASON_BYTES) for _ in numbers]
        addresses = (c_void_p * count.value)(*map(addressof, texts))
        self._call(
            "GetStallReasons",
            numStallReasons=count,
            stallReasonIndex=addressof(numbers),
            stallReasons=addressof(addresses),
        )
        named = {number: text.value.decode() for number, text in zip(numbers, texts, strict=True)}
        self.reasons = [named.get(number, "") for number in range(max(named) + 1)]

        self._pairs = np.zeros((_RECORDS_AT_ONCE, count.value, 2), np.uint32)  # a reason and its samples
        self._records = np.zeros(_RECORDS_AT_ONCE, PC_DATA)
        self._records["size"] = PC_DATA.itemsize
        self._records["stallReason"] = self._pairs.ctypes.data + self._pairs.strides[0] * np.arange(
            _RECORDS_AT_ONCE
        )
        self._data = np.zeros(1, PC_SAMPLES)
        self._data[["size", "collectNumPcs", "pPcData"]] = (
            PC_SAMPLES.itemsize,
            _RECORDS_AT_ONCE,
            self._records.ctypes.data,
        )
        settings = {
            Setting.SAMPLING_PERIOD: period_exponent,
            Setting.HARDWARE_BUFFER_SIZE: _HARDWARE_BUFFER_BYTES,
            Setting.COLLECTION_MODE: _CONTINUOUS,
            Setting.ENABLE_START_STOP_CONTROL: 1,
            Setting.SAMPLING_DATA_BUFFER: self._data.ctypes.data,
            Setting.WORKER_THREAD_PERIODIC_SLEEP_SPAN: 1,  # in ms
        }
        attributes = np.zeros(len(settings), ATTRIBUTE)
        attributes["attributeType"], attributes["attributeData"][:, 0] = (
            list(settings),
            list(settings.values()),
        )
        with explaining_refusals():
            self._call(
                "SetConfigurationAttribute",
                numAttributes=len(attributes),
                pPCSamplingConfigurationInfo=attributes.ctypes.data,
            )

    @contextmanager
    def sampling(self, tally: Tally) -> Iterator[None]:
        """Add the samples of the work inside to `tally`."""
        driver.synchronise_all()
        with explaining_refusals():
            self._call("Start")
        yield
        driver.synchronise_all()
        # Stopping fills the buffer once, and asking for data fills it with the rest.
        self._call("Stop")
        data = self._data[0]
        while True:
            count = int(data["totalNumPcs"])
            self.total += int(data["totalSamples"])
            self.dropped += int(data["droppedSamples"])
            self.unplaced += int(data["nonUsrKernelsTotalSamples"])
            records = self._records[:count]
            owner, place = np.nonzero(np.arange(self._pairs.shape[1]) < records["stallReasonCount"][:, None])
            reason, samples = self._pairs[owner, place].T
            tally.add(records, owner, reason, samples)
            self._call("GetData", pcSamplingData=self._data.ctypes.data)
            if not data["totalNumPcs"]:
                break

    def close(self) -> None:
        # The program may have destroyed the context, or a fault may have made every call on it fail.
        with suppress(DeviceError):
            if driver.context_id(self._context) == self._context_id:
                self._call("Disable")

    def _call(self, name: str, **fields: object) -> Any:
        with driver.made_current(self._context):
            return invoke(f"cuptiPCSampling{name}", ctx=self._context, **fields)


def cubin_crc(image: bytes) -> int:
    """The number by which samples name a cubin."""
    parameters = np.array([32, len(image), np.frombuffer(image, np.uint8).ctypes.data, 0], np.uint64)
    cupti().call("cuptiGetCubinCrc", c_void_p(parameters.ctypes.data))
    return int(parameters[-1])


# CUPTI's metric for each field of `Counts`.
COUNTED = {
    "executed": "inst_executed",
    "threads": "thread_inst_executed",
    "divergent": "branch_targets_threads_divergent",
    "sectors": "sectors_mem_global",
    "ideal_sectors": "sectors_mem_global_ideal",
    "local_sectors": "sectors_mem_local",
    "cache_lines": "l1tex_tags_mem_global",
    "wavefronts": "l1tex_pipe_lsu_wavefronts_mem_shared",
    "ideal_wavefronts": "l1tex_pipe_lsu_wavefronts_mem_shared_ideal",
}


def _configure_counts(index: int) -> list[int]:
    """Gives the metrics' ids. The configuration stays, since CUPTI refuses one after one was removed."""
    chip = chip_of(index).encode()
    names = (f"smsp__sass_{name}".encode() for name in COUNTED.values())
    ids = [
        invoke("cuptiSassMetricsGetProperties", pChipName=chip, pMetricName=name).metric[0] for name in names
    ]
    configs = np.array([(each, 0) for each in ids], np.uint64)  # 0 adds up the whole GPU
    try:
        invoke(
            "cuptiSassMetricsSetConfig",
            numOfMetricConfig=len(ids),
            pConfigs=configs.ctypes.data,
            deviceIndex=index,
        )
    except CuptiError as error:
        if error.result != "CUPTI_ERROR_INVALID_OPERATION":  # it is set already
            raise
    return ids


@contextmanager
def counting(index: int, context: c_void_p, tally: Tally) -> Iterator[None]:
    """Add the counts of the work inside to `tally`, whose columns are `COUNTED`."""
    driver.synchronise_all()
    with explaining_refusals():
        ids = _configure_counts(index)
        invoke("cuptiSassMetricsEnable", ctx=context, enableLazyPatching=1)
    try:
        yield
        driver.synchronise_all()
        found = invoke("cuptiSassMetricsGetDataProperties", ctx=context)
        records = np.zeros(found.numOfPatchedInstructionRecords, SASS_DATA)
        pairs = np.zeros((len(records), found.numOfInstances, 2), np.uint64)  # a metric's id and its value
        if len(records):
            records["structSize"] = SASS_DATA.itemsize
            records["pInstanceValues"] = pairs.ctypes.data + pairs.strides[0] * np.arange(len(records))
            invoke(
                "cuptiSassMetricsFlushData",
                ctx=context,
                numOfPatchedInstructionRecords=len(records),
                numOfInstances=found.numOfInstances,
                pMetricsData=records.ctypes.data,
            )
            owner, place, column = np.nonzero(pairs[:, :, :1] == np.array(ids, np.uint64))
            tally.add(records, owner, column, pairs[owner, place, 1].astype(float))
    finally:
        with suppress(DeviceError):
            invoke("cuptiSassMetricsDisable", ctx=context)
