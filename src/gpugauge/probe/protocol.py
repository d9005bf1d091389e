"""What the probe and its readers agree on. probe.h declares the same, and a test compares the two.

A process writes into a channel: shared memory with three rings. One holds `ROW`s, one CUPTI's records cut to
`RECORD_BYTES` each, and one blobs. Rows and records name texts and stacks by 64-bit keys, and a blob says
once what a key stands for.
"""

from ctypes import Structure, c_char, c_int64, c_uint16, c_uint32, c_uint64
from enum import IntEnum, IntFlag

import numpy as np

from gpugauge.probe.guest import VERSION as VERSION

RECORD_BYTES = 160
# The `second` of an EXIT row whose call gave an error. If memory ran out, `first` is the size asked for.
FAILED = 2**64 - 1
# Set in the stack key of a thread that runs no Python of its own accord, as autograd's do.
HELPER = 1


class Want(IntFlag):
    """What a reader wants to hear of."""

    CALLS = 1  # those in `Settings.calls`
    ALL_CALLS = 2
    STACKS = 4  # of calls, and samples of them
    RANGES = 8  # scopes, frames and NVTX ranges
    NODES = 16  # the making of graph nodes, with its stack
    CUBINS = 32
    ALONE = 64  # no other reader gets calls or records meanwhile
    MIGRATIONS = 128  # of unified memory
    KERNELS = 256
    SERIAL_KERNELS = 512
    TRANSFERS = 1024


class Ring(IntEnum):
    ROWS = 0
    RECORDS = 1
    BLOBS = 2


class Row(IntEnum):
    """The kinds of row, each with the fields that it uses besides `thread` and `start_ns`."""

    ENTER = 0  # a call begins. id: correlation, text: function, stack, first: key of the kernel's name
    EXIT = 1  # it has ended, if it is timed or failed. As ENTER, with end_ns, first: handle, second: size
    BEGIN = 2  # a range. id, text: name, first: see `Began`
    END = 3  # id, first: 1 if it is a scope that only pauses
    SAMPLE = 4  # the thread's stack from now on. stack, first: 1 during garbage collection
    NODE = 5  # a graph node is made. id, stack, second: correlation of the launch that is being captured
    CLONE = 6  # a node is copied. id, first: id of the original
    CUBIN = 7  # first: address of a copy, which the reader frees, second: size
    OPERATOR = 8  # PyTorch's, at a launch. text: name, first: key of its tensors, stack: of its forward pass
    FRAME = 9  # `gg.frame()`
    # Of PyTorch's allocator. text: device, end_ns: size, which is negative for a free, stack
    BLOCK = (
        10  # id: address, or 0 for only the totals, first: all bytes in use, second: all that are reserved
    )
    REFUSAL = 11  # memory ran out. first: the device's free bytes


class Blob(IntEnum):
    TEXT = 0
    CODE = 1  # first line; key and character width of the file, the name and the line table; 1 if of 3.10
    STACK = 2  # for each frame from the innermost: key of the code, offset in it, key of a module's class
    NATIVE_STACK = 3  # for each frame: key of the binary's path, offset in it, key of an exported name
    DEVICE = 4
    FACT = 5  # "name=value"


class Call(IntFlag):
    """What the probe notes of a call."""

    TRACED = 1
    TIMED = 2
    NAMES_KERNEL = 4
    FREES = 8  # its first argument
    ALLOCATES = 16  # what it stored through its first argument, and its second argument


ROW = np.dtype(
    [("kind", "u4"), ("thread", "u4"), ("start_ns", "i8"), ("end_ns", "i8")]
    + [(name, "u8") for name in ("id", "text", "stack", "first", "second")]
)


class RingState(Structure):
    _fields_ = (
        ("head", c_uint64),
        ("apart", c_uint64 * 7),  # the writer and the reader have a cache line each
        *((name, c_uint64) for name in ("tail", "offset", "size", "dropped")),
        ("unused", c_uint64 * 4),
    )


class Header(Structure):
    """The start of a channel."""

    _fields_ = (
        ("version", c_uint32),
        ("wanted", c_uint32),  # set by the reader
        ("applied", c_uint32),  # the `wanted` that CUPTI has been switched to
        ("abandoned", c_uint32),  # set by the probe when the collector has not read for long
        ("remote", c_uint32),
        ("cupti_version", c_uint32),  # 0 until CUPTI has started
        ("subscribed", c_uint32),  # 0 if another profiler has CUPTI's callbacks
        ("closed", c_uint32),  # set by `gg.record` when its block has ended
        ("opened_ns", c_int64),
        ("applied_ns", c_int64),  # when `applied` last changed
        ("settled_ns", c_int64),  # every record made before this has been written
        ("ended_ns", c_int64),  # when the process saved its records in order to end; 0 if it did not
        ("read_ns", c_int64),  # when the collector last read
        ("lost", c_int64),  # records that CUPTI dropped
        ("most_records", c_int64),  # in a buffer, set by the collector; 0 for as many as fit
        ("unused", c_int64 * 5),
        ("rings", RingState * len(Ring)),
    )


class PythonLayout(Structure):
    """Offsets in one version of CPython. 0 stands for a field that the version lacks."""

    _fields_ = (
        ("version", c_char * 8),  # how `sys.version` begins
        ("module_call", c_char * 32),  # the function whose first argument is the nn.Module that runs
        *((name, c_uint16) for name in ("thread_id", "frame", "frame_is_indirect", "frame_in_cframe")),
        *((name, c_uint16) for name in ("previous", "code", "instruction", "owner", "locals")),  # in a frame
        *((name, c_uint16) for name in ("bytecode", "file", "name", "first_line", "line_table", "stamp")),
        *((name, c_uint16) for name in ("ascii_text", "other_text")),  # where a str's characters begin
        ("unused", c_uint16 * 3),
    )


class CallRule(Structure):
    """The first rule whose `part` is in a driver function's name gives its flags."""

    _fields_ = (("part", c_char * 28), ("flags", c_uint32))


class KindRule(Structure):
    """A kind of CUPTI record, who wants it, and where it points to a name."""

    _fields_ = (("kind", c_uint32), ("wanted", c_uint32), ("name_offset", c_uint32))


class Settings(Structure):
    """All that the probe is told. A process keeps the first that it gets, but for `wanted` and the rings."""

    _fields_ = (
        *((name, c_uint32) for name in ("version", "wanted", "flush_ms", "sample_us", "patience_ms")),
        ("most_buffers", c_uint32),
        ("ring_bytes", c_uint64 * len(Ring)),  # powers of two
        ("pythons", PythonLayout * 8),
        ("calls", CallRule * 32),
        ("kinds", KindRule * 8),
        ("variables", c_char * 32 * 16),  # of the environment, to be sent as facts
        ("cupti_names", c_char * 32 * 8),
        ("helper_thread", c_char * 16),  # how the names of autograd's threads begin
    )


_CALL = b"Module._wrapped_call_impl"
PYTHONS = (
    PythonLayout(b"3.10.", _CALL[7:], 256, 24, 0, 0, 24, 32, 96, 0, 352, 0, 104, 112, 40, 120, 120, 48, 72),
    PythonLayout(b"3.11.", _CALL, 240, 56, 1, 8, 48, 32, 56, 0, 72, 184, 112, 128, 72, 136, 136, 48, 72),
    PythonLayout(b"3.12.", _CALL, 224, 56, 1, 0, 8, 0, 56, 70, 72, 192, 112, 128, 68, 136, 92, 40, 56),
    PythonLayout(b"3.13.", _CALL, 224, 72, 0, 0, 8, 0, 56, 70, 72, 200, 112, 128, 68, 136, 92, 40, 56),
    PythonLayout(b"3.14.", _CALL, 224, 72, 0, 0, 8, 0, 56, 74, 80, 208, 112, 128, 68, 136, 92, 40, 56),
)
