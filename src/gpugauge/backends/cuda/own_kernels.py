"""The two small kernels that a measurement puts around a call: one holds the GPU up, one reads its clocks."""

import ctypes
import itertools
from ctypes import addressof, c_char_p, c_size_t, c_uint64, c_void_p

import numpy as np

from gpugauge.backends.cuda import driver
from gpugauge.columns.arrays import Floats, Ints

STAMPS = 4096  # kept at a time; a later one overwrites the oldest
_SMS_READ = 8
_MAPPED = 2  # CU_MEMHOSTALLOC_DEVICEMAP

_PTX = b"""
.version 6.3
.target sm_50
.address_size 64

// Spins until the host has raised the number at `released` to `ticket`, or for `most` nanoseconds.
.visible .entry gpugauge_hold(.param .u64 released, .param .u64 ticket, .param .u64 most) {
    .reg .u64 address, wanted, deadline, seen, now;
    .reg .pred waits;
    ld.param.u64 address, [released];
    ld.param.u64 wanted, [ticket];
    ld.param.u64 deadline, [most];
    mov.u64 now, %globaltimer;
    add.u64 deadline, deadline, now;
again:
    ld.volatile.global.u64 seen, [address];
    mov.u64 now, %globaltimer;
    setp.lt.u64 waits, seen, wanted;
    setp.lt.and.u64 waits, now, deadline, waits;
    @waits bra again;
    ret;
}

// Each SM counts its own cycles. The first few write theirs, and the time, to their place in `stamp`.
.visible .entry gpugauge_stamp(.param .u64 stamp, .param .u64 sms) {
    .reg .u32 number;
    .reg .u64 address, count, sm, cycles, now;
    .reg .pred wanted;
    ld.param.u64 address, [stamp];
    ld.param.u64 count, [sms];
    mov.u32 number, %smid;
    cvt.u64.u32 sm, number;
    mad.lo.u64 address, sm, 16, address;
    setp.lt.u64 wanted, sm, count;
    mov.u64 now, %globaltimer;
    mov.u64 cycles, %clock64;
    @wanted st.global.v2.u64 [address], {cycles, now};
    ret;
}
"""


class OwnKernels:
    """Their context must be current when they are made and launched. They last as long as it does."""

    def __init__(self, index: int) -> None:
        self._sm_count = driver.attribute(index, driver.Attribute.SM_COUNT)
        module = driver.make_handle("cuModuleLoadData", c_char_p(_PTX))
        self._hold, self._stamp = (
            driver.make_handle("cuModuleGetFunction", module, name)
            for name in (b"gpugauge_hold", b"gpugauge_stamp")
        )
        words = STAMPS * _SMS_READ * 2 + 1
        # Host memory has the same address on the device.
        self._address = driver.make_handle("cuMemHostAlloc", c_size_t(8 * words), _MAPPED).value or 0
        memory = np.ctypeslib.as_array((ctypes.c_int64 * words).from_address(self._address))
        memory[:] = 0
        self._stamps, self._released = memory[:-1].reshape(STAMPS, _SMS_READ, 2), memory[-1:]
        self._slots = itertools.cycle(range(STAMPS))
        self._ticket = 0

    def hold(self, stream: c_void_p, most_ns: int) -> None:
        """Keep `stream` busy until `release`, or for `most_ns`."""
        self._ticket += 1
        _launch(self._hold, 1, stream, self._address + self._stamps.nbytes, self._ticket, most_ns)

    def release(self) -> None:
        self._released[0] = self._ticket

    def stamp(self, stream: c_void_p) -> int:
        """Read the clocks at this point of `stream`. Gives the stamp's number."""
        slot = next(self._slots)
        self._stamps[slot] = 0
        _launch(
            self._stamp, self._sm_count, stream, self._address + slot * self._stamps.strides[0], _SMS_READ
        )
        return slot

    def between(self, first: Ints, last: Ints) -> tuple[Floats, Floats]:
        """The cycles and nanoseconds between pairs of finished stamps. NaN where no SM made both."""
        before, after = self._stamps[first], self._stamps[last]
        both = (before[:, :, 1] > 0) & (after[:, :, 1] > 0)
        sms = np.where(both.any(axis=1), both.sum(axis=1), np.nan)
        cycles, ns = ((after - before) * both[:, :, None]).sum(axis=1).T / sms
        return cycles, ns


_of_context: dict[int, OwnKernels] = {}


def own_kernels(index: int, context: c_void_p) -> OwnKernels:
    number = driver.context_id(context)
    if number not in _of_context:
        with driver.made_current(context):
            _of_context[number] = OwnKernels(index)
    return _of_context[number]


def _launch(kernel: c_void_p, blocks: int, stream: c_void_p, *arguments: int) -> None:
    values = (c_uint64 * len(arguments))(*arguments)
    pointers = (c_void_p * len(arguments))(
        *range(addressof(values), addressof(values) + 8 * len(arguments), 8)
    )
    driver.call("cuLaunchKernel", kernel, blocks, 1, 1, 1, 1, 1, 0, stream, pointers, None)
