"""Scopes in encoders that the program makes and submits."""

import gc
import threading
import time
from contextlib import ExitStack
from unittest import mock

import pytest

import gpugauge as gg
from gpugauge.backends.webgpu import native, timestamps
from tests.backends.webgpu.jobs import Jobs, live_objects, with_only
from tests.mesa import LAVAPIPE, under
from tests.recording.programs import rows


@pytest.fixture
def record(tmp_path):
    return lambda jobs, name="a": gg.record(tmp_path / f"{name}.gauge", on=jobs.on)


def spans(recording):
    return {row["scope"]: row["end_ns"] - row["start_ns"] for row in rows(recording.open())}


def scoped_encoder(jobs, name):
    encoder = jobs.device.create_command_encoder()
    with gg.scope(name, encoder):
        jobs.compute(encoder)
    return encoder


def test_scopes_may_cross_the_edges_of_passes_and_of_the_encoder(jobs, record):
    encoder = jobs.device.create_command_encoder()
    with record(jobs) as recording, gg.scope("all", encoder):
        opened = jobs.begin(encoder)
        with gg.scope("encoder in a pass", encoder):
            opened.dispatch_workgroups(1)
        with gg.scope("pass past its end", opened):
            opened.dispatch_workgroups(64)
            opened.end()
        with gg.scope("drawing", encoder):
            opened = jobs.begin_drawing(encoder)
            with gg.scope("draw", opened):
                opened.draw(3)
            opened.end()
            jobs.submit(encoder)
            jobs.wait()
            gg.frame()
            with gg.scope("too late", encoder):
                pass
    found = spans(recording)
    inner = ["all/encoder in a pass", "all/pass past its end", "all/drawing"]
    assert list(found) == ["all", *inner, "all/drawing/draw"]
    assert found["all"] >= sum(found[path] for path in inner) > 0
    assert recording.open().sources[0].lost == 0


def test_a_dispatch_is_timed_after_the_device_has_drawn(record):
    jobs = Jobs()
    with record(jobs) as recording:
        encoder = jobs.device.create_command_encoder()
        jobs.begin_drawing(encoder).end()
        with gg.scope("before", encoder):
            pass
        with gg.scope("dispatch", encoder):
            jobs.compute(encoder, 256)
        with gg.scope("after", encoder):
            pass
        jobs.submit(encoder)
    work = rows(recording.open())
    assert spans(recording)["dispatch"] > (work[-1]["end_ns"] - work[0]["start_ns"]) / 2


def test_work_belongs_to_the_frame_that_submits_it(jobs, record):
    with record(jobs) as recording:
        buffers = {name: scoped_encoder(jobs, name).finish() for name in ("second", "first", "never")}
        unfinished = scoped_encoder(jobs, "after the recording")
        for name in ("first", "second"):
            gg.frame()
            jobs.device.queue.submit([buffers.pop(name)])
        gg.frame()
    assert [(row["name"], row["frame"]) for row in rows(recording.open())] == [("first", 1), ("second", 2)]
    gc.collect()
    jobs.device.queue.submit([buffers["never"], unfinished.finish()])
    jobs.wait()


@mock.patch.object(timestamps, "MOST_SLOTS", 8 * timestamps.BLOCK)
def test_commands_that_are_dropped_give_their_room_back(jobs, record):
    with record(jobs) as recording:
        for _ in range(20):
            scoped_encoder(jobs, "never finished")
            scoped_encoder(jobs, "never submitted").finish()
            jobs.submit(scoped_encoder(jobs, "run"))
            gg.frame()
            jobs.wait()
    assert [row["name"] for row in rows(recording.open())] == ["run"] * 20
    assert recording.open().sources[0].lost == 0


@pytest.mark.parametrize(("slots", "kept"), [(timestamps.MOST_SLOTS, 2100), (64, 32)])
def test_an_encoder_may_fill_query_sets_and_what_has_no_room_is_lost(jobs, record, slots, kept):
    with mock.patch.object(timestamps, "MOST_SLOTS", slots), record(jobs) as recording:
        encoder = jobs.device.create_command_encoder()
        for index in range(2100):
            with gg.scope(str(index), encoder):
                pass
        jobs.submit(encoder)
    assert set(spans(recording)) == set(map(str, range(kept)))
    assert recording.open().sources[0].lost == (0 if kept == 2100 else 2 * (2100 - kept) + 1)  # and finish's


def test_a_device_with_only_the_standard_feature_times_whole_passes(record):
    jobs = Jobs(with_only(native.TIMESTAMPS))
    with record(jobs) as recording:
        encoder = scoped_encoder(jobs, "around")
        opened = jobs.begin(encoder)
        with gg.scope("inside", opened):
            opened.dispatch_workgroups(1)
        opened.end()
        jobs.submit(encoder)
    (source,) = recording.open().sources
    assert (list(spans(recording)), source.lost) == (["around"], 2)
    assert native.IN_PASSES in source.warnings[0]


def test_polling_and_calibrating_never_wait_for_a_busy_device(jobs):
    with jobs.on.marker() as marker:
        first = marker.calibrate()
        with (
            mock.patch.object(native, "poll", return_value=False) as poll,
            mock.patch.object(native, "wait") as wait,
        ):
            for _ in range(3):
                encoder = jobs.device.create_command_encoder()
                marker.mark(encoder)
                jobs.submit(encoder)
                marker.poll(wait=False)
                assert marker.calibrate() == first
        assert poll.called
        assert not wait.called
        marker.poll(wait=True)
        assert marker.calibrate().host_ns > first.host_ns


def test_a_device_that_never_finishes_ends_the_recording_at_the_deadline(jobs, record):
    with ExitStack() as stuck, record(jobs) as recording:
        stuck.enter_context(mock.patch.object(native, "DEADLINE_S", 0.05))
        stuck.enter_context(mock.patch.object(native.Reading, "done", return_value=False))
        jobs.submit(scoped_encoder(jobs, "stuck"))
    assert "within 0.05 s" in recording.open().sources[0].warnings[0]


def test_threads_may_record_and_submit_at_once(jobs, record):
    def work(name):
        for _ in range(100):
            encoder = jobs.device.create_command_encoder()
            with gg.scope(name, encoder):
                pass
            jobs.submit(encoder)

    threads = [threading.Thread(target=work, args=[name]) for name in "abc"]
    with record(jobs) as recording:
        for thread in threads:
            thread.start()
        while any(thread.is_alive() for thread in threads):
            gg.frame()
    assert sorted(row["name"] for row in rows(recording.open())) == sorted("abc" * 100)


def test_two_devices_are_recorded_apart_but_one_not_twice(jobs, record):
    other = Jobs()
    with record(jobs, "a") as first, record(other, "b") as second:
        jobs.submit(scoped_encoder(jobs, "first"))
        other.submit(scoped_encoder(other, "second"))
        with pytest.raises(gg.InputError, match="recorded already"), record(jobs, "c"):
            pass
    assert (list(spans(first)), list(spans(second))) == (["first"], ["second"])


def test_a_measurement_works_inside_a_recording(jobs, record):
    def workload(encoder):
        with gg.scope("tuned", encoder):
            jobs.compute(encoder)

    with record(jobs) as recording:
        measured = gg.measure(workload, on=jobs.on, iterations=5)
    assert measured.scopes["tuned"].time.value > 0
    assert len(rows(recording.open())) == len(rows(recording.open(), "scopes")) >= 5


def test_a_recording_leaves_wgpu_as_it_was(jobs, record):
    encoder_class = type(jobs.device.create_command_encoder())
    methods, before = dict(vars(encoder_class)), live_objects()
    with record(jobs) as recording:
        jobs.submit(scoped_encoder(jobs, "run"))
    assert dict(vars(encoder_class)) == methods
    assert live_objects() == before
    assert list(spans(recording)) == ["run"]


def test_labelled_passes_are_timed_without_scopes(jobs, record):
    with record(jobs) as recording:
        for _ in range(20):
            encoder = jobs.device.create_command_encoder()
            jobs.compute(encoder, label="a/b")
            jobs.compute(encoder)
            with gg.scope("host only"):
                jobs.begin_drawing(encoder, label="sky").end()
            jobs.submit(encoder)
            gg.frame()
    found = [(row["kind"], row["name"], row["scope"], row["frame"]) for row in rows(recording.open())]
    assert found == [
        (*each, n) for n in range(20) for each in (("pass", "a/b", None), ("pass", "sky", "host only"))
    ]
    assert {row["path"] for row in rows(recording.open(), "scopes")} == {"host only"}


def test_debug_groups_are_timed_in_encoders_and_in_passes(jobs, record):
    with record(jobs) as recording:
        encoder = jobs.device.create_command_encoder()
        encoder.push_debug_group("scene")
        jobs.compute(encoder, label="cull")
        drawing = jobs.begin_drawing(encoder)
        drawing.push_debug_group(group_label="sky")
        drawing.pop_debug_group()
        drawing.end()
        encoder.pop_debug_group()
        jobs.submit(encoder)
    found = {(row["kind"], row["scope"]): (row["start_ns"], row["end_ns"]) for row in rows(recording.open())}
    assert found.keys() == {("range", "scene"), ("pass", "scene"), ("range", "scene/sky")}
    assert found["range", "scene"][0] <= found["pass", "scene"][0] < found["range", "scene"][1]
    assert "push_debug_group" not in vars(type(encoder))


def test_a_diff_calls_frames_frames(jobs, record):
    with record(jobs) as recording:
        for _ in range(10):
            jobs.compute(encoder := jobs.device.create_command_encoder(), label="wave")
            jobs.submit(encoder)
            gg.frame()
    shown = str(gg.diff(recording.open(), recording.open()))
    assert "frame time" in shown
    assert "step time" not in shown


@pytest.mark.parametrize(
    ("how", "reason"), [("no scope", "label="), ("no commands", "commands="), ("dropped", "not submitted")]
)
def test_a_recording_without_work_says_why(jobs, record, how, reason):
    with record(jobs) as recording:
        encoder = jobs.device.create_command_encoder()
        if how != "no scope":
            with gg.scope("draw", encoder if how == "dropped" else None):
                jobs.compute(encoder)
    assert reason in recording.open().sources[0].no_work_reason


@under(LAVAPIPE)
def test_a_device_is_not_idle_until_its_work_has_ended():
    """wgpu's own poll always says that the queue is empty. lavapipe's clock is the host's."""
    jobs = Jobs()
    queries = jobs.device.create_query_set(type="timestamp", count=1)
    encoder = jobs.device.create_command_encoder()
    jobs.compute(encoder, 256)
    native.write_timestamp(encoder, queries, 0)
    jobs.submit(encoder)
    while not native.is_idle(jobs.device):
        time.sleep(1e-4)
    idle_ns = time.perf_counter_ns()
    assert int.from_bytes(native.read_queries(jobs.device, [queries], 1), "little") < idle_ns
