"""Which operator, in which named scopes, a piece of work belongs to."""

import functools
import re
from collections import defaultdict
from itertools import takewhile

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gpugauge.columns.arrays import Ints
from gpugauge.columns.arrow import column, integers, label_codes
from gpugauge.columns.codes import Numbering, map_rows, named
from gpugauge.importers.xplane.planes import Plane
from gpugauge.importers.xplane.protobuf import Message
from gpugauge.timeline.nesting import DEEPEST

# The stats of a piece of work that say where it came from.
TEXT_STATS = ("name", "tf_op", "level 0", "hlo_op", "hlo_module")
_COMMAND_BUFFER = re.compile("command_buffer.*")

Path = tuple[str, ...]


class Operators:
    """Finds and numbers each event's path: its named scopes, outermost first, and then its operator or "".

    A kernel that XLA replays from a command buffer has no operator in the trace. But XLA names its own
    kernels for their HLO instructions, and the plane `metadata` holds each instruction's path.
    """

    def __init__(self, metadata: Plane | None) -> None:
        self.paths: Numbering[Path] = Numbering()
        self.lacks_some = False  # because of command buffers
        self._metadata = metadata
        self._instructions = functools.cache(self._read_instructions)

    def numbers(self, events: pa.Table) -> NDArray[np.int32]:
        """The number of each event's path."""
        stats = [events[name] for name in ("event", *TEXT_STATS, "program_id")]
        return map_rows(lambda *own: self.paths.number(self._path(*own)), *stats, column(_is_reused(events)))

    def _path(
        self,
        kernel: str | None,
        name: str | None,
        tf_op: str | None,
        annotation: str | None,
        hlo_op: str | None,
        hlo_module: str | None,
        program: int | None,
        reused: int,
    ) -> Path:
        if name and "/" in name:  # JAX, as in "jit(step)/encoder/dot_general"
            return _levels(name)
        if hlo_module is None or not (tf_op or "XlaModule").startswith("XlaModule"):
            # As in "encoder/dense/MatMul:MatMul".
            scopes, _, kind = (tf_op or annotation or "").rpartition(":")
            return (*_levels(scopes)[:-1], kind if scopes else "")
        module = re.sub(r"^(p?jit|pmap)_(.*)", r"\1(\2)", hlo_module)
        if hlo_op and not _COMMAND_BUFFER.fullmatch(hlo_op):
            return module, hlo_op
        instruction = _kernel_name(kernel or "")
        alike = self._instructions(program).get(_stem(instruction), {})
        # One kernel serves all instructions that are equal, and then has only the scopes that those share.
        found = _shared(list(alike.values())) if reused and alike else alike.get(instruction, ())
        self.lacks_some |= bool(reused) or len(found) < 2
        return found if len(found) > 1 else (module, "")

    def _read_instructions(self, program: int | None) -> dict[str, dict[str, Path]]:
        """The path of each instruction of a program, by the stem of its name and then by its name."""
        found: list[Message] = []
        if plane := self._metadata:
            for event in plane.event_metadata.values():
                if event.string(2).endswith(f"({program})"):
                    found = [each for each in plane.stats(event, 5).values() if isinstance(each, Message)]
        # The field numbers are those of XLA's hlo.proto: the module, its computations, their instructions.
        for field in (1, 3, 2):
            found = [inner for outer in found for inner in outer.messages(field)]
        paths: defaultdict[str, dict[str, Path]] = defaultdict(dict)
        for instruction in found:
            if op_name := next((metadata.string(2) for metadata in instruction.messages(7)), None):
                name = _kernel_name(instruction.string(1))
                paths[_stem(name)][name] = _levels(op_name)
        return paths


def _is_reused(events: pa.Table) -> Ints:
    """1 for a kernel that runs several times in one replay, or in several command buffers of its program."""
    replayed = np.flatnonzero(named(events.select(["hlo_op"]).rename_columns(["name"]), _COMMAND_BUFFER))
    kernel, buffer = (label_codes(events[name])[0][replayed] for name in ("event", "hlo_op"))
    launch, program = (integers(events[name])[replayed] for name in ("correlation_id", "program_id"))
    reused = np.zeros(len(events), np.int64)
    if len(replayed):
        kernel += (kernel.max() + 2) * np.unique(program, return_inverse=True)[1] + 1
        size = kernel.max() + 1
        runs = np.sort(launch * size + kernel)
        repeated = runs[1:][runs[1:] == runs[:-1]] % size
        buffers = np.bincount(np.unique(buffer * size + kernel) % size)
        reused[replayed] = np.isin(kernel, repeated) | (buffers[kernel] > 1)
    return reused


def _levels(path: str) -> Path:
    """The levels of an operator's path. Where a fusion lists several operators, the first counts."""
    levels, depth = [""], 0
    for part in path.partition(";")[0].split("/"):
        levels[-1] += part
        # A slash within brackets, as in "transpose(jvp(encoder/up))", begins no level.
        depth += part.count("(") + part.count("[") - part.count(")") - part.count("]")
        levels += [levels.pop() + "/"] if depth > 0 else [""]
    return tuple(filter(None, levels))[:DEEPEST] or ("",)


def _shared(paths: list[Path]) -> Path:
    """The scopes that all these paths begin with, and their operator if they have the same."""
    levels = takewhile(lambda names: len(set(names)) == 1, zip(*(path[:-1] for path in paths), strict=False))
    operators = {path[-1] for path in paths}
    return (*(names[0] for names in levels), operators.pop() if len(operators) == 1 else "")


def _kernel_name(instruction: str) -> str:
    return re.sub(r"\W", "_", instruction.removesuffix(".kd"))


def _stem(kernel: str) -> str:
    return kernel.rstrip("_0123456789")
