"""Which operator, in which named scopes, a piece of work belongs to."""

import functools
import re
from collections import defaultdict
from itertools import takewhile

from gpugauge.importers.plumbing.protobuf import Message
from gpugauge.importers.xplane.planes import Plane
from gpugauge.timeline.nesting import DEEPEST

# The stats of a piece of work that `Operators.path` takes, after the kernel's own name.
TEXT_STATS = ("name", "tf_op", "level 0", "hlo_op", "hlo_module")
COMMAND_BUFFER = "command_buffer"


class Operators:
    """A path is the named scopes, outermost first, and then the operator, which is "" if it is not known."""

    def __init__(self, metadata: Plane | None) -> None:
        """`metadata` is the plane that holds the HLO of each compiled program."""
        self._metadata = metadata
        self._kernels = functools.cache(self._read_kernels)

    def path(
        self,
        kernel: str | None,
        name: str | None,
        tf_op: str | None,
        annotation: str | None,
        hlo_op: str | None,
        hlo_module: str | None,
        program: int | None,
    ) -> tuple[str, ...]:
        if name and "/" in name:  # JAX, as in "jit(step)/encoder/dot_general"
            return _levels(name)
        if hlo_module is None or not (tf_op or "XlaModule").startswith("XlaModule"):
            scopes, _, kind = (tf_op or annotation or "").rpartition(
                ":"
            )  # as in "encoder/dense/MatMul:MatMul"
            return (*_levels(scopes)[:-1], kind if scopes else "")
        replayed = (hlo_op or COMMAND_BUFFER).startswith(COMMAND_BUFFER)
        module = re.sub(r"^(p?jit|pmap)_(.*)", r"\1(\2)", hlo_module)
        found = (
            self._kernels(program).get(_kernel_name(kernel if replayed else hlo_op))
            if replayed or name
            else None
        )
        return found if found and len(found) > 1 else (module, "" if replayed else hlo_op or "")

    def _read_kernels(self, program: int | None) -> dict[str, tuple[str, ...]]:
        """The path of each kernel that XLA made. One that serves several operators has what they share."""
        paths = defaultdict(list)
        for instruction in self._instructions(program):
            for metadata in instruction.messages(7):
                if op_name := metadata.string(2):
                    for kernel in {instruction.string(1), metadata.string(12)}:
                        paths[_kernel_name(kernel)].append(_levels(op_name))
        return {kernel: _shared(alike) for kernel, alike in paths.items() if kernel}

    def _instructions(self, program: int | None) -> list[Message]:
        """Field numbers are those of XLA's hlo.proto: the module, its computations, their instructions."""
        for event in self._metadata.event_metadata.values() if self._metadata else ():
            if self._metadata and event.string(2).endswith(f"({program})"):
                found = [
                    each for each in self._metadata.stats(event, 5).values() if isinstance(each, Message)
                ]
                for field in (1, 3, 2):
                    found = [inner for outer in found for inner in outer.messages(field)]
                return found
        return []


def _levels(path: str) -> tuple[str, ...]:
    """Where a fusion lists several operators, the first counts."""
    levels, depth = [""], 0
    for part in path.partition(";")[0].split("/"):
        levels[-1] += part
        # A slash within brackets, as in "transpose(jvp(encoder/up))", begins no level.
        depth += part.count("(") + part.count("[") - part.count(")") - part.count("]")
        levels += [levels.pop() + "/"] if depth > 0 else [""]
    return tuple(filter(None, levels))[:DEEPEST] or ("",)


def _shared(paths: list[tuple[str, ...]]) -> tuple[str, ...]:
    levels = takewhile(lambda names: len(set(names)) == 1, zip(*(path[:-1] for path in paths), strict=False))
    operators = {path[-1] for path in paths}
    return (*(names[0] for names in levels), operators.pop() if len(operators) == 1 else "")


def _kernel_name(instruction: str | None) -> str:
    return re.sub(r"\W", "_", (instruction or "").removesuffix(".kd"))
