"""The `.xplane.pb` files of JAX and TensorFlow, as `jax.profiler.trace` and `tf.profiler` write them."""

import mmap
import re
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from gpugauge.attribution.ranges import joined
from gpugauge.columns.arrow import column, integers, label_codes, same_label, triples, with_columns
from gpugauge.columns.codes import label_rows, map_rows, relabelled
from gpugauge.importers import amd
from gpugauge.importers.protocol import AMD, NVIDIA, TraceFile, gpu, mark_incomplete, wall_clock
from gpugauge.importers.records import Records
from gpugauge.importers.xplane.host import host_rows
from gpugauge.importers.xplane.operators import TEXT_STATS, Operators, Path
from gpugauge.importers.xplane.planes import Plane
from gpugauge.importers.xplane.protobuf import CutShortError, Message, WireError
from gpugauge.model.errors import InputError
from gpugauge.model.source import Source
from gpugauge.model.tables import Batch
from gpugauge.model.trees import ScopeTree, levels_of

_GPU = re.compile(r"/device:GPU:(\d{1,9})")
# The other lines of a GPU's plane are derived from these, and would count its work again.
_STREAM = re.compile(r"Stream #(\d+)")
_NUMBER_STATS = ("correlation_id", "cuda_graph_id", "program_id")
_DETAILS = ("kernel_details", "memcpy_details", "memset_details")
_DIRECTION = re.compile(r"Memcpy([HDP])2([HDP])|Copy([HD])(?:ost|evice)To([HD])")
_MOST_REGISTERS = 1024
_APIS = {"nvidia": ("CUDA", NVIDIA), "amd": ("HIP", AMD)}
_NO_WORK = "It holds no work on a GPU's streams, and TPUs are not read. Trace a program that runs on a GPU."
_REPLAYED = (
    "XLA replayed kernels from command buffers, where the trace names no operator. Kernels of libraries, and "
    "those that several layers share, lack their inner scopes. To have them all, record with: "
    "XLA_FLAGS=--xla_gpu_enable_command_buffer="
)


def is_companion(file: TraceFile) -> bool:
    """Whether the file is the JSON for trace viewers, which repeats some events of the .xplane.pb."""
    return file.head.startswith(b"{")


def read(file: TraceFile, source: Source) -> Iterator[Batch]:
    if is_companion(file):
        raise InputError(
            f"{file.name} is what JAX or TensorFlow writes for a trace viewer, and it may lack events. "
            "Open the .xplane.pb file that was written beside it, or their folder."
        )

    records = Records()
    with file.on_disk() as path, path.open("rb") as stream:
        try:
            with mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
                space = _Space(Message(data, 0, len(data)), source)
                source.records = records.add_all(space.rows())
        except WireError as error:
            raise InputError(f"{file.name} is damaged: {error}. Copy it again, as a binary file.") from None
    if space.operators.lacks_some:
        source.warnings.append(_REPLAYED)
    if source.api == "HIP":
        amd.mend(records, source)
    for table, rows in records.batches(source, _NO_WORK):
        has_work = table == "work" and len(rows)
        yield Batch(table, _with_named_scopes(rows, space.operators.paths.keys) if has_work else rows)


class _Space:
    def __init__(self, space: Message, source: Source) -> None:
        self._source, self._planes = source, list[Plane]()
        try:
            for number, value in space.fields():
                if number == 1 and isinstance(value, Message):
                    self._planes.append(Plane(value))
                elif number in (2, 3) and isinstance(value, Message):
                    source.warnings.append(f"The profiler said: {value.text()[:300]}")
                elif number == 4 and isinstance(value, Message):
                    source.host = value.text().rpartition(":")[0] or value.text()
        except CutShortError:
            mark_incomplete(source, f"{source.file} is cut short. The devices that are whole were read.")
        metadata = next((plane for plane in self._planes if plane.name == "/host:metadata"), None)
        self.operators = Operators(metadata)

    def rows(self) -> Iterator[Batch]:
        """Tables for `Records`. Reading them also describes the GPUs and the clock."""
        stats = [plane.stats() for plane in self._planes]
        facts = {name: value for own in stats for name, value in own.items() if isinstance(value, int)}
        self._source.clock = wall_clock(facts.get("profile_start_time"), self._source.host)
        for plane, own in zip(self._planes, stats, strict=True):
            if device := _GPU.match(plane.name):
                self._describe_gpu(int(device[1]), own)
                batches = self._work(plane, int(device[1]))
            else:
                batches = host_rows(plane) if plane.name == "/host:CPU" else iter(())
            for table, rows in batches:
                if "process_id" in facts:
                    rows = with_columns(rows, pid=column(np.full(len(rows), facts["process_id"])))
                yield Batch(table, rows)

    def _describe_gpu(self, index: int, stats: dict[str, int | str | Message]) -> None:
        name, size = stats.get("gpu_device_name"), stats.get("memory_size")
        api, vendor_id = _APIS.get(str(stats.get("device_vendor")).lower(), (None, None))
        self._source.api = self._source.api or api
        name, memory_bytes = name if isinstance(name, str) else None, size if isinstance(size, int) else None
        self._source.devices.append(gpu(vendor_id, index=index, name=name, memory_bytes=memory_bytes))

    def _work(self, plane: Plane, device: int) -> Iterator[Batch]:
        for line in plane.lines():
            if not (stream := _STREAM.match(line.name)):
                continue
            # Which kernels are reused shows only in a stream as a whole.
            if parts := list(plane.events(line, _NUMBER_STATS, (*TEXT_STATS, *_DETAILS))):
                events = joined(parts).unify_dictionaries().combine_chunks()
                del parts
                graph = integers(events["cuda_graph_id"], 0)
                columns = {
                    "device": column(np.full(len(events), device)),
                    "queue": same_label(f"stream {stream[1]}", len(events)),
                    "name": relabelled(events["event"], amd.kernel_name),
                    "correlation": events["correlation_id"],
                    "graph": column(graph, graph <= 0),
                    # `op` holds the number of the whole path until the host's scopes are known.
                    "op": relabelled(column(self.operators.numbers(events)), str),
                    **_details(events),
                }
                yield Batch("work", with_columns(events.select(["start_ns", "end_ns"]), **columns))


def _details(events: pa.Table) -> dict[str, pa.Array]:
    """The columns that follow from texts such as "regs:32 static_shared:0 grid:66,2,1 block:384,1,1"."""
    texts = label_rows(lambda *own: next(filter(None, own), None), *(events[name] for name in _DETAILS))
    codes, distinct = label_codes(texts)
    numbers = np.array([_numbers(text) for text in [*distinct, ""]])[codes]
    unsized = np.min(numbers[:, :6], axis=1) < 0
    registers, shared_bytes, size, pageable = numbers[:, 6:].T
    return {
        "kind": label_rows(_kind, events["event"], events["memcpy_details"], events["memset_details"]),
        "direction": relabelled(events["event"], _direction),
        "grid": triples(numbers[:, :3], unsized),
        "block": triples(numbers[:, 3:6], unsized),
        "registers": column(registers, registers < 0),
        "shared_bytes": column(shared_bytes, shared_bytes < 0),
        "bytes": column(size, size < 0),
        "pageable": column(pageable > 0, pageable < 0),
    }


def _numbers(details: str) -> list[int]:
    """Grid, block, registers, shared bytes, bytes and whether a copy is pageable, with -1 for unknown."""
    facts = dict(re.findall(r"(\w+):(\d{1,9},\d{1,9},\d{1,9}|\d{1,17})\b", details))
    sizes = [int(size) for key in ("grid", "block") for size in f"{facts.get(key, -1)},-1,-1".split(",")[:3]]
    single = {key: int(value) for key, value in facts.items() if value.isdigit()}
    shared = [single[key] for key in ("shm", "static_shared", "dynamic_shared", "group_mem") if key in single]
    pageable = 1 if ":pageable" in details else 0 if ":pinned" in details else -1
    size = single.get("size", single.get("num_bytes", -1))
    registers = single.get("regs", -1)
    if registers > _MOST_REGISTERS:  # older versions for ROCm print both from memory that was never set
        registers, shared = -1, []
    return [*sizes, registers, sum(shared) if shared else -1, size, pageable]


def _kind(name: str | None, memcpy: str | None, memset: str | None) -> str:
    if memset or (name or "").startswith("Memset"):
        return "memset"
    return "copy" if memcpy or _DIRECTION.match(name or "") else "kernel"


def _direction(name: str) -> str | None:
    found = _DIRECTION.match(name)
    return "to".join(filter(None, found.groups())) if found else None


def _with_named_scopes(work: pa.Table, paths: list[Path]) -> pa.Table:
    """Appends each operator's named scopes to the host's scope, and turns `op` from a number into a name."""
    tree = ScopeTree()

    def node(scope: str | None, scope_levels: str | None, number: str) -> int:
        return tree.add([*levels_of(scope, scope_levels), *paths[int(number)][:-1]])

    scopes = tree.columns(map_rows(node, work["scope"], work["scope_levels"], work["op"]), "scope")
    return with_columns(
        work, **scopes, op=relabelled(work["op"], lambda number: paths[int(number)][-1] or None)
    )
