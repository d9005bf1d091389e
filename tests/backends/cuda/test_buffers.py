"""Lending buffers, through the native callbacks that CUPTI is given."""

import ctypes
from ctypes import byref, c_size_t, c_void_p

import numpy as np

from gpugauge.backends.cuda import buffers

MB = 1 << 20


def borrow(lender):
    address, size = c_void_p(), c_size_t()
    lender.callbacks[0](byref(address), byref(size), byref(c_size_t()))
    return address.value, size.value


def use(lender, most_bytes, byte=0):
    address, size = borrow(lender)
    ctypes.memset(address, byte, min(size, most_bytes))
    lender.callbacks[1](None, 0, address, size, min(size, most_bytes))
    return size // MB


def test_only_a_program_that_fills_buffers_gets_large_ones():
    lender = buffers.Buffers()
    assert [use(lender, used) for used in (800, 800, 9 * MB, 9 * MB, 800, 800)] == [1, 1, 1, 4, 4, 1]


def test_a_backlog_is_read_in_order_and_in_bounded_pieces():
    lender = buffers.Buffers()
    sizes = [use(lender, 9 * MB, byte) for byte in range(12)]
    assert lender.unread_bytes() == sum(sizes) * MB
    pieces = list(lender.full())
    assert max(piece.nbytes for piece in pieces) <= 20 * MB
    assert np.concatenate(pieces).view(np.uint8)[::MB].tolist() == np.repeat(range(12), sizes).tolist()
    assert (lender.unread_bytes(), lender.any_back()) == (0, False)


def test_a_stalled_reader_cannot_use_up_the_memory(monkeypatch):
    monkeypatch.setattr(buffers, "_MOST_BYTES", 2 * MB)
    lender = buffers.Buffers()
    assert [borrow(lender)[1] for _ in range(3)] == [MB, MB, 0]
