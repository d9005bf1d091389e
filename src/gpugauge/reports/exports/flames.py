"""Flame graphs of GPU and idle time, as speedscope's JSON and as folded stacks."""

import functools
from collections import Counter
from collections.abc import Iterable
from typing import BinaryIO

from gpugauge.analysis.summary.flames import StackTime
from gpugauge.columns.codes import Numbering
from gpugauge.model.stacks import Frame
from gpugauge.model.version import VERSION
from gpugauge.reports.row_names import frame_text, leaf_text
from gpugauge.reports.text import printable, to_json


def write_folded(stacks: Iterable[StackTime], out: BinaryIO) -> None:
    """A line for each stack: its frames from the outermost with semicolons between, and its nanoseconds."""
    totals: Counter[str] = Counter()
    field = functools.cache(lambda name: printable(name).replace(";", ","))
    callers = functools.cache(lambda frames: "".join(f"{field(frame_text(frame))};" for frame in frames))
    for stack in stacks:
        totals[callers(stack.frames) + field(leaf_text(stack))] += stack.gpu_ns + stack.idle_ns
    out.writelines(f"{line} {ns}\n".encode() for line, ns in sorted(totals.items()))


def write_speedscope(stacks: Iterable[StackTime], out: BinaryIO) -> None:
    """Up to three profiles: all the time, GPU time alone, and idle time alone."""
    frames: Numbering[Frame] = Numbering()
    callers = functools.cache(frames.numbers)
    leaf = functools.cache(lambda text: frames.number(Frame(function=text)))
    numbered = [([*callers(stack.frames), leaf(leaf_text(stack))], stack) for stack in stacks]
    numbered.sort(key=lambda pair: pair[0])
    times = {
        "GPU and idle time": [(path, stack.gpu_ns + stack.idle_ns) for path, stack in numbered],
        "GPU time": [(path, stack.gpu_ns) for path, stack in numbered if stack.gpu_ns],
        "Idle time": [(path, stack.idle_ns) for path, stack in numbered if stack.idle_ns],
    }
    document = {
        "$schema": "https://www.speedscope.app/file-format-schema.json",
        "exporter": f"gpugauge {VERSION}",
        "shared": {"frames": list(map(_frame, frames.keys))},
        "profiles": [_profile(name, samples) for name, samples in times.items() if samples],
    }
    out.write(to_json(document) + b"\n")


def _frame(frame: Frame) -> dict[str, object]:
    fields = {"name": frame_text(frame), "file": frame.file, "line": frame.line}
    return {name: value for name, value in fields.items() if value is not None}


def _profile(name: str, samples: list[tuple[list[int], int]]) -> dict[str, object]:
    paths, weights = zip(*samples, strict=True)
    span = {"unit": "nanoseconds", "startValue": 0, "endValue": sum(weights)}
    return {"type": "sampled", "name": name, **span, "samples": paths, "weights": weights}
