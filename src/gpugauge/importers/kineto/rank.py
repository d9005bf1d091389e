"""Completes one rank's tables with what takes all its events to tell: stacks, shapes, grids and devices."""

import functools
import re

import msgspec
import numpy as np
import pyarrow as pa

from gpugauge.attribution.launches import find_launches
from gpugauge.attribution.ranges import is_operator_name, joined, only
from gpugauge.columns.arrow import UNKNOWN, column, integers, with_columns
from gpugauge.columns.codes import map_rows, named, relabelled
from gpugauge.importers import amd
from gpugauge.importers.kineto.events import Tables
from gpugauge.importers.records import Records

# These take a grid in work-items, and the trace repeats it. Every other launch takes blocks.
_LAUNCH_IN_WORK_ITEMS = re.compile(r"hip(Ext|Hcc)ModuleLaunchKernel")
_OF_AUTOGRAD = ("sequence", "forward_thread")
_DTYPES = {
    "float": "float32",
    "double": "float64",
    "half": "float16",
    "complex<float>": "complex64",
    "long int": "int64",
    "long": "int64",
    "__int64": "int64",
    "int": "int32",
    "short int": "int16",
    "signed char": "int8",
    "unsigned char": "uint8",
    "complex<double>": "complex128",
}
_NOT_TENSORS = {"", "Scalar", "ScalarList", "GenericList"}


def add_rank(tables: Tables, records: Records, marks_annotations: bool) -> pa.Table | None:
    """Move the tables into `records`, and give the rows of `stacks` if the trace has Python calls."""
    whole = {name: joined(tables.pop(name)).unify_dictionaries() for name in list(tables)}
    stacks = _add_stacks(whole, records) if "python" in whole else None
    if (ops := whole.get("ops")) is not None:
        whole["ops"] = ops = ops.select([name for name in ops.column_names if name not in _OF_AUTOGRAD])
        if not marks_annotations:
            operator = map_rows(lambda name: name is None or is_operator_name(name), ops["name"]) > 0
            ranges = ops.select(["pid", "thread", "name", "start_ns", "end_ns"])
            whole["ops"], whole["annotations"] = only(ops, operator), only(ranges, ~operator)
    if "work" in whole:
        whole["work"] = _with_own_devices(_with_grid_in_blocks(whole["work"], whole.get("calls")))
    for name in list(whole):
        records.add(name, whole.pop(name))
    return stacks


def with_shapes(work: pa.Table) -> pa.Table:
    """The joined work with `shapes` and `dtypes`, from the JSON that its operators left in `shapes`."""
    if "shapes" not in work.column_names:
        return work
    shapes = relabelled(work["shapes"], lambda inputs: _tensors(inputs)[0])
    return with_columns(
        work, shapes=shapes, dtypes=relabelled(work["shapes"], lambda inputs: _tensors(inputs)[1])
    )


@functools.lru_cache(maxsize=1 << 14)
def _tensors(inputs: str) -> tuple[str | None, str | None]:
    """The shapes and the dtypes of those inputs of an operator that are tensors."""
    try:
        listed = msgspec.json.decode(inputs, type=tuple[list[list[int | list[int]]], list[str]], strict=False)
        tensors = [(shape, name) for shape, name in zip(*listed, strict=True) if name not in _NOT_TENSORS]
    except (msgspec.DecodeError, ValueError):
        return None, None
    if not tensors:
        return None, None
    names = (name.rpartition("::")[2].lower() for _, name in tensors)
    return str([shape for shape, _ in tensors]), ", ".join(_DTYPES.get(name, name) for name in names)


def _add_stacks(whole: dict[str, pa.Table], records: Records) -> pa.Table:
    from gpugauge.importers.kineto.stacks import PythonStacks

    python = whole.pop("python")
    start = integers(python["start_ns"], UNKNOWN)
    python = only(python, (start != UNKNOWN) & (start < integers(python["end_ns"])))
    stacks = PythonStacks(python, whole.get("ops", python.slice(0, 0)))
    if "calls" in whole:
        whole["calls"] = with_columns(whole["calls"], stack=stacks.of(whole["calls"]))
    records.add("stack_samples", stacks.samples())
    return stacks.tree.new_rows()


def _with_grid_in_blocks(work: pa.Table, calls: pa.Table | None) -> pa.Table:
    """Converts the grid to blocks for the kernels whose launching call counts it in work-items."""
    if calls is None or "grid" not in work.column_names:
        return work
    if not (some := named(calls, _LAUNCH_IN_WORK_ITEMS)).any():
        return work
    sized = (integers(work["grid"].is_valid()) & integers(work["block"].is_valid())) > 0
    rows = np.flatnonzero(np.append(some, False)[find_launches(work, calls)] & sized)
    sizes = (
        integers(work[name].take(rows).combine_chunks().flatten()).reshape(-1, 3)
        for name in ("grid", "block")
    )
    grids = pa.chunked_array([*work["grid"].chunks, amd.launch_shape(*sizes)["grid"]])
    chosen = np.arange(len(work))
    chosen[rows] = len(work) + np.arange(len(rows))
    return with_columns(work, grid=grids.take(chosen))


def _with_own_devices(work: pa.Table) -> pa.Table:
    """Numbers the GPUs of a merged trace, which may all be device 0 and differ only in their viewer row."""
    unused = int(integers(work["device"]).max(initial=0)) + 1
    numbers: dict[tuple[int, int | None], int] = {}
    taken: set[int] = set()

    def number(device: int, viewer_row: int | None) -> int:
        numbers[device, viewer_row] = unused + len(numbers) - len(taken) if device in taken else device
        taken.add(device)
        return len(numbers) - 1

    pair = map_rows(number, work["device"], work["viewer_row"])
    device = np.array(list(numbers.values()), np.int64)[pair]
    return with_columns(work.drop_columns("viewer_row"), device=column(device))
