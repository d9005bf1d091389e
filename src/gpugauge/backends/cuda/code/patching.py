"""Exact counts for each instruction, from kernels that CUPTI patches for one call. Graphs are not patched."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ctypes import c_void_p

import numpy as np

from gpugauge.backends.cuda import driver
from gpugauge.backends.cuda.code.tally import Tally
from gpugauge.backends.cuda.counters.native import SASS_DATA, explaining_refusals, invoke
from gpugauge.backends.cuda.counters.session import chip_of
from gpugauge.backends.cuda.library import CuptiError
from gpugauge.model.errors import DeviceError

# CUPTI's metric for each field of `Counts`.
METRICS = {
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


def _configure(index: int) -> list[int]:
    """Gives the metrics' ids. The configuration stays, since CUPTI refuses one after one was removed."""
    chip = chip_of(index).encode()
    names = (f"smsp__sass_{name}".encode() for name in METRICS.values())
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
    """Add the counts of the work inside to `tally`, whose columns are `METRICS`."""
    driver.synchronise_all()
    with explaining_refusals():
        ids = _configure(index)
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
