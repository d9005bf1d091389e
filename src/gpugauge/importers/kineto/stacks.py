"""Python stacks, from the events that PyTorch writes for each Python call under `with_stack=True`."""

import re
import sys

import numpy as np
import pyarrow as pa

from gpugauge.attribution.ranges import innermost_of, joined, only, thread_keys
from gpugauge.columns.arrays import Ints
from gpugauge.columns.arrow import column, integers, integers_of, label_codes
from gpugauge.columns.codes import Numbering, named, rows_by_key
from gpugauge.model.locations import stored_name
from gpugauge.model.stacks import Frame, StackTree, stack_column
from gpugauge.model.trees import ROOT
from gpugauge.timeline.nesting import enclosing, innermost, innermost_by_key, nest

# In `stack_samples`, the time of a shorter Python call counts for its caller.
_SHORTEST_SAMPLE_NS = 10_000
_DEEPEST = 512

_FUNCTION = re.compile(r"(?P<file>.*)\((?P<line>\d{1,9})\): (?P<function>.*)", re.DOTALL)
_CALL_SITE = re.compile(r"(?P<file>.*):(?P<line>\d{1,9})", re.DOTALL)
# Code that dataclasses, named tuples and PyTorch itself make from text.
_GENERATED = re.compile(r"<string>\(\d+\): (<lambda>|__\w+__|launcher)")
_MODULE = "nn.Module: "
_BACKWARD_NODE = re.compile(r"autograd::engine::evaluate_function.*", re.DOTALL)
_RUNS_BACKWARD = re.compile(
    r".*(run_backward|torch.(autograd.__init__|_tensor)\.py\(\d+\): (backward|grad)$).*"
)
# PyTorch cuts each entry of sys.path off the front of a file's name. An empty entry cuts only the slash.
_WAS_ABSOLUTE = re.compile(r"(.*/)?(home|Users|root)/|(tmp|usr|opt|var|mnt)/")
# So nothing but a package's name tells a library from the user's own code.
_PACKAGES = """
    torch torchvision torchaudio torchao torchrec torchmetrics torch_geometric functorch triton numpy scipy
    pandas PIL cv2 sklearn cupy numba einops tqdm typing_extensions transformers tokenizers diffusers datasets
    accelerate peft trl timm safetensors huggingface_hub lightning lightning_fabric pytorch_lightning
    deepspeed megatron fairscale apex transformer_engine flash_attn flashinfer xformers bitsandbytes aiter
    vllm sglang sgl_kernel tensorrt_llm ray hydra click typer fire absl wandb tensorboard pytest _pytest
    pluggy IPython ipykernel ipykernel_launcher tornado traitlets zmq gpugauge
"""
_LIBRARIES = {*_PACKAGES.split(), *sys.stdlib_module_names}


class PythonStacks:
    """The stack of each thread at each moment of a trace.

    `calls` are ranges, with the `caller` that newer traces give, such as "train.py:12". `operators` may have
    autograd's `sequence` number and `forward_thread`. A backward operator is treated as if its forward code
    had called it, or failing that, the code that called `backward()`.
    """

    def __init__(self, calls: pa.Table, operators: pa.Table) -> None:
        self.tree = StackTree()
        is_backward = (integers_of(operators, "forward_thread", 0) > 0) | named(operators, _BACKWARD_NODE)
        backward = only(operators, is_backward)
        self._calls, self._ranges = calls, joined([calls, backward])
        start, end = integers(self._ranges["start_ns"]), integers(self._ranges["end_ns"])
        parent = enclosing(start, end, thread_keys(self._ranges))
        origin = self._origins(
            backward, only(operators, ~is_backward & (integers_of(operators, "sequence") >= 0))
        )
        linked = (origin >= 0) & (start[origin] < start[len(calls) :])
        parent[len(calls) :][linked] = origin[linked]
        self._node = np.append(self._nodes(parent), ROOT)

    def of(self, calls: pa.Table) -> pa.Array:
        """The `stack` column for calls into the GPU's API."""
        node = self._node[self._around(calls)]
        return stack_column(np.where(node == ROOT, self._node[self._backward_callers(calls)], node))

    def samples(self) -> pa.Table:
        """Rows of `stack_samples`: each stretch of time that a thread spent in one stack."""
        start, end = integers(self._calls["start_ns"]), integers(self._calls["end_ns"])
        long = np.flatnonzero(end - start >= _SHORTEST_SAMPLE_NS)
        stretches = [np.empty((4, 0), np.int64)]
        for rows in rows_by_key(thread_keys(self._calls)[long]).values():
            own = long[rows]
            edges = np.union1d(start[own], end[own])
            node = self._node[np.append(own, -1)[innermost(edges, start[own], end[own])]]
            changes = np.diff(node, prepend=ROOT) != 0
            edges, node = edges[changes], node[changes]
            first = np.flatnonzero(node != ROOT)
            stretches.append(
                np.stack([np.full(len(first), own[0]), edges[first], edges[first + 1], node[first]])
            )
        row, start, end, node = np.concatenate(stretches, axis=1)
        threads = {name: self._calls[name].take(column(row)) for name in ("pid", "thread")}
        return pa.table(
            {**threads, "start_ns": column(start), "end_ns": column(end), "stack": stack_column(node)}
        )

    def _around(self, rows: pa.Table) -> Ints:
        """The innermost range on the thread of each row at its start, or -1."""
        return innermost_of(
            integers(rows["start_ns"]), thread_keys(rows), self._ranges, thread_keys(self._ranges)
        )

    def _backward_callers(self, rows: pa.Table) -> Ints:
        """For each row, the call of `backward()` that its process was in at its start, or -1."""
        running = np.flatnonzero(named(self._calls, _RUNS_BACKWARD))
        ranges = (integers(self._calls[name])[running] for name in ("start_ns", "end_ns", "pid"))
        found = innermost_by_key(integers(rows["start_ns"]), integers(rows["pid"]), *ranges)
        return np.append(running, -1)[found]

    def _origins(self, backward: pa.Table, forward: pa.Table) -> Ints:
        """For each backward operator, the range that counts as its caller, or -1."""
        maker = np.append(self._around(forward), -1)[_forward_operators(backward, forward)]
        return np.where(maker >= 0, maker, self._backward_callers(backward))

    def _nodes(self, parent: Ints) -> Ints:
        """For each range, the node of the stack that its thread has while nothing deeper runs."""
        codes, names = label_codes(self._calls["name"])
        frames: Numbering[Frame] = Numbering()
        numbers = [-1 if frame is None else frames.number(frame) for frame in map(_frame, names)]
        frame = np.full(len(parent) + 1, -1)  # the last stands for "no parent"
        frame[: len(codes)] = np.array([*numbers, -1])[codes]
        # A built-in function or a backward operator has no frame. What it calls was called from its caller.
        site = np.where((parent < 0) | (frame[parent] >= 0), np.arange(len(parent)), parent)
        while ((further := site[site]) != site).any():
            site = further
        called = np.flatnonzero(parent[site] >= 0)
        site, caller = site[called], parent[site[called]]
        place = np.full(len(parent), -1)
        place[called] = np.arange(len(called))
        node = np.full(len(parent), ROOT)
        calling = self._calling_frames(frame[caller], site, frames.keys)
        node[called] = nest(place[caller], *calling, self.tree, _DEEPEST)
        framed = np.flatnonzero(frame[:-1] >= 0)
        node[framed] = self.tree.children(node[framed], frame[framed], frames.keys)
        return node

    def _calling_frames(self, frame: Ints, callee: Ints, frames: list[Frame]) -> tuple[Ints, list[Frame]]:
        """Each frame with the line from which it called its `callee`, as codes into a list."""
        if "caller" not in self._ranges.column_names:
            return frame, frames
        codes, sites = label_codes(self._ranges["caller"])
        sites = [*sites, ""]
        pairs, pair = np.unique(frame * len(sites) + codes[callee] % len(sites), return_inverse=True)
        return pair, [_at_line(frames[key // len(sites)], sites[key % len(sites)]) for key in pairs.tolist()]


def _forward_operators(backward: pa.Table, forward: pa.Table) -> Ints:
    """For each backward operator, the row of the forward operator that it differentiates, or -1.

    Forward operators carry the sequence number that autograd will give out next. So of those with one number,
    the last is the one that used it.
    """
    key, start = (
        np.concatenate([values(forward), values(backward)])
        for values in (
            lambda rows: integers(rows["pid"]) << 40 ^ integers_of(rows, "sequence"),
            lambda rows: integers(rows["start_ns"]),
        )
    )
    order = np.lexsort((start, key))
    latest = np.maximum.accumulate(np.where(order < len(forward), np.arange(len(order)), -1))
    found = np.empty(len(order), np.int64)
    found[order] = np.where((latest >= 0) & (key[order[latest]] == key[order]), order[latest], -1)
    return found[len(forward) :]


def _frame(name: str) -> Frame | None:
    """The frame of a call with this name, at its function's first line. None for a built-in function."""
    if name.startswith(_MODULE):
        return Frame("torch/nn/modules/module.py", None, "_call_impl", False, name.removeprefix(_MODULE))
    if not (call := _FUNCTION.fullmatch(name)):
        return None
    file, user = _file(call["file"])
    return Frame(file, int(call["line"]), call["function"], user and not _GENERATED.fullmatch(name))


def _at_line(frame: Frame, call_site: str) -> Frame:
    site = _CALL_SITE.fullmatch(call_site)
    return frame._replace(line=int(site["line"])) if site and _file(site["file"])[0] == frame.file else frame


def _file(path: str) -> tuple[str, bool]:
    """A file's name in the capture, and whether it is the user's own code."""
    path = path.replace("\\", "/")
    name, user = stored_name(f"/{path}" if _WAS_ABSOLUTE.match(path) else path, None)
    is_library = path.partition("/")[0].removesuffix(".py") in _LIBRARIES
    return name, user and not is_library
