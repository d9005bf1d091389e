"""Triton kernels whose arguments plant a fault. A comment "planted: NAME" marks the lines to blame."""

import triton
import triton.language as tl


@triton.jit
def scale(source, target, stride, block: tl.constexpr):
    offsets = tl.program_id(0) * block + tl.arange(0, block)
    values = tl.load(source + offsets * stride)  # planted: strided
    tl.store(target + offsets, 2 * values)


@triton.jit
def softmax(source, target, row_stride, column_stride, columns: tl.constexpr):
    row, offsets = tl.program_id(0), tl.arange(0, columns)
    values = tl.load(source + row * row_stride + offsets * column_stride)  # planted: columns, long_rows
    values = tl.exp(values - tl.max(values, 0))  # planted: long_rows
    values = values / tl.sum(values, 0)  # planted: long_rows
    tl.store(target + row * columns + offsets, values)  # planted: long_rows


@triton.jit
def matmul(a, b, c, n, rows: tl.constexpr, columns: tl.constexpr, depth: tl.constexpr, how: tl.constexpr):
    y = tl.program_id(0) * rows + tl.arange(0, rows)
    x = tl.program_id(1) * columns + tl.arange(0, columns)
    k = tl.arange(0, depth)
    sums = tl.zeros((rows, columns), tl.float32)
    for base in range(0, n, depth):
        left = tl.load(a + y[:, None] * n + base + k[None, :])
        right = tl.load(b + (base + k[:, None]) * n + x[None, :])
        if how == "by hand":
            sums += tl.sum(left[:, None, :].to(tl.float32) * right.T[None, :, :], 2)  # planted: by_hand
        else:
            sums = tl.dot(left, right, sums, input_precision=how)  # planted: big_tile, ieee
    tl.store(c + y[:, None] * n + x[None, :], sums.to(c.dtype.element_ty))


@triton.jit
def column_sums(source, target, rows: tl.constexpr, each_row: tl.constexpr):
    x = tl.arange(0, 128)
    y = tl.program_id(0) * rows + tl.arange(0, rows)
    values = tl.load(source + y[:, None] * 128 + x[None, :])
    if each_row:
        tl.atomic_add(target + x[None, :] + 0 * y[:, None], values, sem="relaxed")  # planted: column_sums
    else:
        tl.store(target + tl.program_id(0) * 128 + x, tl.sum(values, 0))


@triton.jit
def activation(source, target, dtype: tl.constexpr, block: tl.constexpr):
    offsets = tl.program_id(0) * block + tl.arange(0, block)
    values = tl.load(source + offsets).to(dtype)
    for _ in range(4):
        values = tl.log(1 + tl.exp(values)) - 0.5  # planted: wide_activation
    tl.store(target + offsets, values.to(tl.float32))


@triton.jit
def partial_sums(source, target, each, block: tl.constexpr):
    sums = tl.zeros((block,), tl.float32)
    for base in range(0, each, block):
        sums += tl.load(source + tl.program_id(0) * each + base + tl.arange(0, block))
    tl.store(target + tl.program_id(0), tl.sum(sums, 0))
