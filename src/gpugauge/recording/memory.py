"""A recorded process's GPU memory: PyTorch's snapshots, and its calls to CUDA's own allocator."""

import marshal
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from gpugauge.attribution.allocations import NONE, Allocations
from gpugauge.attribution.torch_memory import TorchMemory
from gpugauge.backends.cuda.records import RecordArray, chosen
from gpugauge.columns.arrow import integers, with_columns
from gpugauge.model.stacks import stack_column
from gpugauge.model.tables import Batch
from gpugauge.model.trees import ROOT
from gpugauge.probe import protocol
from gpugauge.probe.allocator import MOST_EVENTS, SNAPSHOT
from gpugauge.recording.calls import Calls
from gpugauge.recording.samples import Samples
from gpugauge.recording.stacks import Stacks

_ALLOCATES = re.compile(r"cuMem(Alloc(?!Host|Pitch)|Create)").match
_FREES = re.compile(r"cuMem(Free(?!Host)|Release)").match
# A pool that is refused memory frees its cache and asks again, which takes no longer than this.
_RETRY_NS = 2_000_000_000
# What is still held is stored this often, for live readers and `--keep`. Many blocks make it rarer.
_CUT_EVERY_NS, _CUT_FOR_A_BLOCK_NS = 2_000_000_000, 1_000_000
_OWN_HISTORY = (
    "The program keeps PyTorch's memory history itself, so its tensors were recorded only until "
    "then. Open its snapshot with `gpugauge summary`, or leave out _record_memory_history."
)
_OVERFLOW = "PyTorch allocated faster than its history was read, so the peak of memory may be too low."


def take_snapshots(folder: Path, pid: int) -> Iterator[Path]:
    """The files that this process has left, in order. Each is deleted once it has been given."""
    for path in sorted(folder.glob(f"{SNAPSHOT}-{pid}-*"), key=lambda path: int(path.name.split("-")[-1])):
        yield path
        path.unlink()


class Memory:
    """Of one stretch of recording. Without `everything`, it keeps only the allocations that failed."""

    def __init__(
        self, stacks: Stacks, samples: Samples, calls: Calls, everything: bool, from_ns: int
    ) -> None:
        self.warnings: set[str] = set()
        self._samples, self._calls, self._everything = samples, calls, everything
        self._from_ns = self._torch_ns = self._cut_ns = from_ns
        self._torch = TorchMemory(stacks.tree, stacks.file)
        self._cuda = Allocations("cuda", None)  # the driver's calls do not say on which device
        self._refused: dict[int, tuple[int, int, int]] = {}  # by thread: time, size and stack

    def add(self, ended: RecordArray, snapshots: Iterable[Path]) -> None:
        """`ended` are the probe's rows for calls that have returned."""
        self._add_calls(ended)
        for path in snapshots:
            self._add_snapshot(path)

    def _add_snapshot(self, path: Path) -> None:
        snapshot = marshal.loads(path.read_bytes())  # only this user can write in the collector's folder
        if snapshot.get("declined"):
            self.warnings.add(_OWN_HISTORY)
            for held in self._torch.devices.values():
                held.cut(snapshot["taken_ns"])
                held.live.clear()
        if any(len(trace) >= MOST_EVENTS for trace in snapshot.get("device_traces", ())):
            self.warnings.add(_OVERFLOW)
        self._torch.add(snapshot, snapshot["from_ns"], snapshot["clock_offset_ns"])
        self._torch_ns = snapshot["taken_ns"]

    def _add_calls(self, ended: RecordArray) -> None:
        allocates = self._calls.are(ended, _ALLOCATES)
        calls = chosen(ended, allocates | (self._calls.are(ended, _FREES) & self._everything))
        columns = (calls[name].tolist() for name in ("text", "thread", "end_ns", "first", "second"))
        for stack, text, thread, time_ns, first, second in zip(
            self._samples.nodes(calls).tolist(), *columns, strict=True
        ):
            if not _ALLOCATES(self._calls.name(text)):
                self._cuda.free(time_ns, _signed(first))
                continue
            refused = self._refused.pop(thread, None)
            if refused and refused[2] != stack:  # else this is another try
                self._cuda.fail(*refused)
            if second != protocol.FAILED:
                if self._everything and second:
                    self._cuda.allocate(time_ns, _signed(first), second, stack)
            elif first:  # else the call failed for another reason
                self._refused[thread] = time_ns, max(_signed(first), NONE), stack

    def rows(self, until_ns: int, final: bool) -> list[Batch]:
        """What has ended. Calls are known until `until_ns`, and PyTorch until its last snapshot."""
        for thread, refused in list(self._refused.items()):
            if final or refused[0] < until_ns - _RETRY_NS:
                self._cuda.fail(*self._refused.pop(thread))
        known = [(self._cuda, until_ns), *((held, self._torch_ns) for held in self._torch.devices.values())]
        wait_ns = max(_CUT_EVERY_NS, _CUT_FOR_A_BLOCK_NS * sum(len(held.live) for held, _ in known))
        if final or until_ns - self._cut_ns >= wait_ns:
            self._cut_ns = until_ns
            for held, known_ns in known:
                held.cut(known_ns)
        of_torch = (held.take(self._from_ns) for held in self._torch.devices.values())
        return [self._cuda.take(self._from_ns), *map(self._with_backward, of_torch)]

    def _with_backward(self, batch: Batch) -> Batch:
        """Autograd's threads have no Python stack, and allocate for the `backward` that waits for them."""
        stack, time_ns = integers(batch.rows["stack"], ROOT), integers(batch.rows["allocated_ns"])
        stack = np.where((stack == ROOT) & (time_ns >= 0), self._samples.backward_at(time_ns), stack)
        return Batch(batch.table, with_columns(batch.rows, stack=stack_column(stack)))


def _signed(address: int) -> int:
    """A handle of cuMemCreate may use all 64 bits."""
    return address - (address >> 63 << 64)
