"""From CUPTI's buffers to a capture's rows, with buffers that the tests fill."""

import ctypes
import time
from contextlib import nullcontext

import numpy as np
import pyarrow as pa
import pytest

import gpugauge as gg
from gpugauge.backends.cuda import tracer
from gpugauge.backends.cuda.calls import Detail
from gpugauge.backends.cuda.layouts import MARKER_END, MARKER_START, Kind
from gpugauge.backends.cuda.names import keep_texts, text_at
from gpugauge.model.source import Source
from gpugauge.recording import traced_feed
from tests.backends.cuda.simulated_cupti import Listener, kernels, records

GRAPH_LAUNCH, DEVICE_SYNCHRONIZE = 311, 165
now = time.perf_counter_ns


class Rig:
    def __init__(self, frame_on=None, light=False):
        self.cupti = Listener(Detail.WORK if light else Detail.LAUNCHES)
        tracing = tracer.CudaTracer(self.cupti)
        tracing.describe, tracing.readings = lambda source: None, list
        self.feed = traced_feed.TracedFeed(nullcontext(tracing), frame_on, "no work", light)
        self.batches = []
        self.correlation = 0
        self.feed.start()

    def launch(self, name, count=1, graph=0, thread=0):
        """The buffer of work that is launched now, and has ended by the time that it is handed over."""
        self.correlation += 1
        at = now()
        made = [kernels(count, name, graph=graph, correlation=self.correlation, start=at + 1, end=at + 2)]
        if self.cupti.detail >= Detail.LAUNCHES:
            made.append(
                records(
                    Kind.RUNTIME,
                    function=GRAPH_LAUNCH,
                    start=at,
                    end=at,
                    thread=thread,
                    correlation=self.correlation,
                )
            )
        return made

    def nvtx(self, number, thread, name=None):
        flags = MARKER_START if name else MARKER_END
        self.cupti.waiting.append(
            records(Kind.MARKER, flags=flags, time=now(), id=number, thread=thread, name=name or 0)
        )

    def collect(self, final=False):
        self.batches += self.feed.collect(Source(), final)

    def rows(self, table, *columns):
        found = pa.concat_tables(rows for name, rows in self.batches if name == table)
        return [tuple(row.values()) for row in found.select(columns).to_pylist()]


@pytest.fixture
def rig(monkeypatch):
    monkeypatch.setattr(traced_feed, "_DRAIN_EVERY_NS", 0)
    made = []
    yield lambda **options: made.append(Rig(**options)) or made[-1]
    for each in made:
        each.feed.release()


def test_work_that_arrives_late_still_finds_its_scope_and_frame(rig):
    r = rig()
    r.cupti.stuck_since_ns = now()
    late = []
    for step in range(3):
        with gg.scope("step"), gg.scope(f"part {step}"):
            late += r.launch("graph", graph=1)
        gg.frame()
        time.sleep(0.04)
        r.collect()
    r.cupti.waiting += late + r.launch("after the last frame")
    r.collect(final=True)
    assert r.rows("work", "scope", "frame") == [*((f"step/part {n}", n) for n in range(3)), (None, None)]
    assert len(r.rows("scopes", "path")) == 6
    assert r.rows("frames", "id") == [(0,), (1,), (2,)]


def test_work_waits_for_the_record_of_its_launch_in_a_buffer_that_is_stuck(rig, monkeypatch):
    monkeypatch.setattr(tracer, "_LONGEST_HOLD_NS", 0)
    r = rig()
    with gg.scope("launched"):
        work, call = r.launch("graph", graph=1, thread=5)
        r.cupti.stuck_since_ns = now()
    r.cupti.waiting.append(work)
    r.collect()
    r.cupti.waiting.append(call)
    r.collect(final=True)
    assert r.rows("work", "scope", "thread") == [("launched", 5)]


def test_light_work_does_not_wait_for_records_that_never_come(rig, monkeypatch):
    monkeypatch.setattr(tracer, "_LONGEST_HOLD_NS", 0)
    r = rig(light=True)
    r.cupti.stuck_since_ns = now()
    r.cupti.waiting += r.launch("beside a kernel that never ends")
    r.collect()
    assert r.rows("work", "name") == [("beside a kernel that never ends",)]


def test_scopes_that_outlast_many_collections_are_stored_once(rig):
    r = rig()
    with gg.scope("epoch"):
        for _ in range(3):
            with gg.scope("step"):
                r.cupti.waiting += r.launch("k")
            time.sleep(0.08)
            r.collect()
        assert r.rows("scopes", "path") == [("epoch/step",)] * 3
        r.collect(final=True)
    assert r.rows("work", "scope") == [("epoch/step",)] * 3
    assert r.rows("scopes", "path")[3:] == [("epoch",)]


def test_nvtx_ranges_of_two_threads_keep_their_own_work(rig):
    r = rig()
    r.nvtx(3, 11, "mine, op_id = 8")
    r.nvtx(1, 11, "aten::mm, seq = 4, op_id = 9")
    r.nvtx(2, 22, "Thunk:#hlo_op=loader,program_id=7#")
    r.cupti.waiting += r.launch("a", thread=11) + r.launch("b", thread=22) + r.launch("c", thread=33)
    r.nvtx(1, 11)
    r.nvtx(3, 11)
    r.cupti.waiting += r.launch("d", thread=33)
    r.collect(final=True)
    assert r.rows("work", "scope", "op") == [
        ("mine", "aten::mm"),
        ("Thunk loader", None),
        (None, None),
        ("Thunk loader", None),
    ]


def test_a_light_recording_has_no_scopes_or_frames_rather_than_wrong_ones(rig):
    r = rig(light=True)
    with gg.scope("step"):
        r.cupti.waiting += r.launch("k", 3)
        time.sleep(0.08)
        r.collect()
    gg.frame()
    r.collect(final=True)
    assert r.rows("work", "name", "submit_ns", "scope", "frame") == [("k", None, None, None)] * 3
    assert r.rows("scopes", "path") == r.rows("frames", "id") == []


def test_a_named_kernel_ends_a_frame_and_only_waits_are_kept_as_calls(rig):
    r = rig(frame_on="adam")
    for name in ("gemm", "fused_adam", "gemm", "fused_adam", "gemm"):
        r.cupti.waiting += r.launch(name)
    r.cupti.waiting.append(
        records(Kind.RUNTIME, function=DEVICE_SYNCHRONIZE, start=now(), end=now(), thread=1)
    )
    r.collect(final=True)
    assert r.rows("work", "frame") == [(0,), (0,), (1,), (1,), (None,)]
    assert r.rows("calls", "name") == [("cudaDeviceSynchronize",)]


def test_names_outlast_the_library_that_gave_them():
    theirs = ctypes.create_string_buffer(b"range")
    addresses = np.array([ctypes.addressof(theirs)] * 2, np.uint64)
    keep_texts(addresses)
    theirs.value = b"freed"
    assert [text_at(address) for address in addresses.tolist()] == ["range"] * 2
