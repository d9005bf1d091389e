import triton
import triton.language as tl


@triton.jit
def scale(values, BLOCK: tl.constexpr):
    at = values + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(at, tl.load(at) * -1)


@triton.jit
def column_max(values, out, rows: tl.constexpr):
    column = tl.load(values + tl.program_id(0) + 4096 * tl.arange(0, rows))
    tl.store(out + tl.program_id(0), tl.max(column, 0))
