"""On Apple silicon only real passes have timestamps. lavapipe stands in, with the other ways forbidden."""

from contextlib import contextmanager
from unittest import mock

import pytest
from wgpu.backends.wgpu_native import GPUComputePassEncoder

import gpugauge as gg
from gpugauge.backends.webgpu import native
from tests.backends.webgpu.jobs import Jobs, with_only
from tests.mesa import LAVAPIPE, under
from tests.recording.programs import rows


@contextmanager
def as_on_metal():
    dispatch, end = GPUComputePassEncoder.dispatch_workgroups, GPUComputePassEncoder.end

    def note_work(self, *groups):
        self.has_work = True
        dispatch(self, *groups)

    def end_unless_empty(self):
        assert self.has_work
        end(self)

    with (
        mock.patch.object(native, "is_metal", return_value=True),
        mock.patch.multiple(native, write_timestamp=None, bare_writer=None),
        mock.patch.multiple(GPUComputePassEncoder, dispatch_workgroups=note_work, end=end_unless_empty),
    ):
        yield Jobs(with_only(native.TIMESTAMPS, native.IN_ENCODERS), steps=10)


def step(jobs, encoder):
    with gg.scope("outer", encoder):
        encoder.clear_buffer(jobs.buffer, 0, 256)
        jobs.compute(encoder, label="first")
        with gg.scope("inner", encoder):
            jobs.compute(encoder)
            jobs.compute(encoder, label="last")


@under(LAVAPIPE)
def test_a_measurement_runs_from_its_first_pass_to_its_last():
    with as_on_metal() as jobs:
        measured = gg.measure(lambda encoder: step(jobs, encoder), on=jobs.on, iterations=3)
        with pytest.raises(gg.NoWorkError):
            gg.measure(lambda encoder: None, on=jobs.on, iterations=3)
    assert [dispatch.name for dispatch in measured.dispatches] == ["first", "compute pass", "last"]
    first, *inside = (dispatch.time.value for dispatch in measured.dispatches)
    outer, inner = (measured.scopes[path].time.value for path in ("outer", "outer/inner"))
    assert 0 < sum(inside) <= inner
    assert measured.time.value == outer == pytest.approx(first + inner)


@under(LAVAPIPE)
def test_recorded_scopes_share_the_timestamps_of_their_passes(tmp_path):
    with as_on_metal() as jobs, gg.record(tmp_path / "a.gauge", on=jobs.on) as recording:
        for _ in range(3):
            encoder = jobs.device.create_command_encoder()
            for _ in range(7):  # more than one block of timestamps
                step(jobs, encoder)
            jobs.submit(encoder)
            gg.frame()
    work = rows(recording.open())
    outer, inner, first, last = (
        [r for r in work if r["name"] == n] for n in ("outer", "inner", "first", "last")
    )
    assert (len(work), recording.open().sources[0].lost) == (4 * 21, 0)
    assert (
        [row["end_ns"] for row in outer]
        == [row["end_ns"] for row in inner]
        == [row["end_ns"] for row in last]
    )
    assert [row["start_ns"] for row in inner] == [row["end_ns"] for row in first]
    assert [row["start_ns"] for row in outer[::7]] == [row["start_ns"] for row in first[::7]]


def test_a_device_that_never_answers_ends_a_measurement_at_the_deadline():
    jobs = Jobs(steps=1)
    with (
        mock.patch.multiple(native, DEADLINE_S=0.05, poll=lambda device: False),
        pytest.raises(gg.DeviceError, match=r"within 0.05 s"),
    ):
        gg.measure(jobs.compute, on=jobs.on)
