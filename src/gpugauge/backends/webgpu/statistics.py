"""Pipeline statistics on WebGPU. Queries live inside passes, so each pass is a range, split at its scopes."""

import functools
from collections.abc import Callable, Mapping, Sequence
from threading import get_ident
from typing import Any

import numpy as np

from gpugauge.backends.counting import Readings
from gpugauge.backends.graphics.counters import STATISTICS, STATISTICS_PRESETS, presets_among
from gpugauge.backends.webgpu import native
from gpugauge.model.counters import Counter
from gpugauge.model.errors import InputError, UnavailableError

# In the order in which a query gives them.
_OFFERED = {
    name: STATISTICS[name]
    for name in (
        "vertex_shader_invocations",
        "clipper_invocations",
        "clipper_primitives_out",
        "fragment_shader_invocations",
        "compute_shader_invocations",
    )
}
_QUERIES_IN_SET = 256


class StatisticsCatalogue:
    def __init__(self, device: Any) -> None:
        if native.STATISTICS not in device.features:
            raise UnavailableError(
                f'This wgpu device lacks the feature "{native.STATISTICS}", so it has no counters. Request '
                "gg.WebGPU.features(adapter); Metal does not offer it. Timing works without counters=."
            )

    def counters(self) -> Sequence[Counter]:
        return list(_OFFERED.values())

    def find(self, name: str) -> Counter | None:
        return _OFFERED.get(name)

    def presets(self) -> Mapping[str, Sequence[str]]:
        return presets_among(_OFFERED, STATISTICS_PRESETS)

    def cycles(self) -> None:
        return None

    def passes(self, names: Sequence[str]) -> int:
        return 1


class StatisticsCollector:
    passes = 1

    def __init__(self, device: Any, names: Sequence[str]) -> None:
        from wgpu.backends.wgpu_native import extras

        self._extras = extras
        self._device = device
        self._names = [name for name in _OFFERED if name in names]
        self._query_sets: list[Any] = []
        self._encoder: Any = None
        self._open_pass: Any = None
        self._mark = 0
        self._dispatches: list[str] = []
        self._ranges: list[tuple[int, int]] = []  # the mark before each, and its dispatch

    def begin(self, pass_index: int) -> tuple[object]:
        self._encoder = self._device.create_command_encoder()
        return (self._encoder,)

    def clear_cache(self) -> None:
        raise UnavailableError("WebGPU has no way to clear the GPU's caches.")

    def start(self) -> None:
        self._mark, self._dispatches, self._ranges = 0, [], []
        self._thread = get_ident()
        for method, name in native.PASSES.items():
            begin_pass = getattr(self._encoder, method)
            setattr(self._encoder, method, functools.partial(self._counted_pass, begin_pass, name))

    def mark(self, commands: object = None) -> int:
        if commands is None and get_ident() != self._thread:
            return -1  # another thread must not write into our encoder
        self._mark += 1
        if self._open_pass is not None:
            self._extras.end_pipeline_statistics_query(self._open_pass)
            self._begin_range()
        return self._mark

    def stop(self) -> None:
        if self._open_pass is not None:
            raise InputError("The workload left a pass open. Call its end() before returning.")
        for method in native.PASSES:
            delattr(self._encoder, method)
        self._device.queue.submit([self._encoder.finish()])

    def read(self) -> Readings:
        count = len(self._ranges)
        raw = native.read_queries(self._device, self._query_sets, count, 8 * len(self._names))
        values = np.frombuffer(raw, np.uint64).reshape(count, len(self._names))
        marks, owners = np.array(self._ranges, np.int64).reshape(count, 2).T
        by_name = dict(zip(self._names, values.T, strict=True))
        return Readings(marks, by_name, dispatches=self._dispatches, owners=owners)

    def _counted_pass(self, begin_pass: Callable[..., Any], name: str, **options: Any) -> Any:
        opened = self._open_pass = begin_pass(**options)
        self._dispatches.append(options.get("label") or name)
        self._begin_range()

        def end() -> None:
            del opened.end
            self._open_pass = None
            self._extras.end_pipeline_statistics_query(opened)
            opened.end()

        opened.end = end
        return opened

    def _begin_range(self) -> None:
        which, index = divmod(len(self._ranges), _QUERIES_IN_SET)
        if which == len(self._query_sets):
            self._query_sets.append(
                self._extras.create_statistics_query_set(
                    self._device, count=_QUERIES_IN_SET, statistics=self._names
                )
            )
        self._extras.begin_pipeline_statistics_query(self._open_pass, self._query_sets[which], index)
        self._ranges.append((self._mark, len(self._dispatches) - 1))
