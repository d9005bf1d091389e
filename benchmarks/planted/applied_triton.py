"""Triton kernels of model training and serving. "planted: NAME" marks the lines to blame."""

import triton
import triton.language as tl


@triton.jit
def gated(x, out, apart: tl.constexpr, step: tl.constexpr, block: tl.constexpr):
    at = tl.program_id(0) * block + tl.arange(0, block)
    gate = tl.load(x + at * step)  # planted: fused_heads
    up = tl.load(x + at * step + apart)  # planted: fused_heads
    tl.store(out + at, gate * tl.sigmoid(gate) * up)


@triton.jit(do_not_specialize=["token_stride", "channel_stride"])
def append_to_cache(x, cache, token_stride, channel_stride, width: tl.constexpr):
    token, channel = tl.program_id(0), tl.arange(0, width)
    values = tl.load(x + token * width + channel)
    tl.store(cache + token * token_stride + channel * channel_stride, values)  # planted: cache_layout


@triton.jit
def cross_entropy(logits, out, n: tl.constexpr, block: tl.constexpr):
    row, most, total = logits + tl.program_id(0) * n, -1e30, 0.0
    for start in range(0, n, block):
        values = tl.load(row + start + tl.arange(0, block))  # planted: vocabulary
        new_most = tl.maximum(most, tl.max(values, 0))  # planted: vocabulary
        total = total * tl.exp(most - new_most) + tl.sum(tl.exp(values - new_most), 0)  # planted: vocabulary
        most = new_most
    tl.store(out + tl.program_id(0), most + tl.log(total))


@triton.jit
def expert_load(scores, counts, at_once: tl.constexpr, block: tl.constexpr):
    expert = (tl.load(scores + tl.program_id(0) * block + tl.arange(0, block)) * 31.9).to(tl.int32)
    if at_once:
        tl.atomic_add(counts + tl.arange(0, 32), tl.histogram(expert, 32).to(tl.float32))
    else:
        tl.atomic_add(counts + expert, 1.0)  # planted: experts


@triton.jit
def softplus_chain(x, out, dtype: tl.constexpr, block: tl.constexpr):
    at = tl.program_id(0) * block + tl.arange(0, block)
    step = tl.log(1 + tl.exp(tl.load(x + at).to(dtype)))  # planted: state_space
    tl.store(out + at, (1 - tl.exp(-step)) / step)  # planted: state_space


@triton.jit
def similarities(x, out, n: tl.constexpr, width: tl.constexpr, tile: tl.constexpr, how: tl.constexpr):
    rows = tl.program_id(0) * tile + tl.arange(0, tile)
    columns, sums = tl.program_id(1) * tile + tl.arange(0, tile), tl.zeros((tile, tile), tl.float32)
    for start in range(0, width, 32):
        k = start + tl.arange(0, 32)
        left = tl.load(x + rows[:, None] * width + k[None, :])
        right = tl.load(x + (n + columns[None, :]) * width + k[:, None])
        sums = tl.dot(left, right, sums, input_precision=how)  # planted: similarity
    tl.store(out + rows[:, None] * n + columns[None, :], sums)


@triton.jit
def decode_step(keys, out, length: tl.constexpr, width: tl.constexpr, step: tl.constexpr):
    at, d = tl.program_id(0) * length + tl.arange(0, step), tl.arange(0, width)
    query, sums = tl.load(keys + d), tl.zeros((step, width), tl.float32)
    for start in range(0, length, step):
        tile = tl.load(keys + (start + at[:, None]) * width + d[None, :])
        sums += tl.sigmoid(tl.sum(tile * query[None, :], 1))[:, None] * tile
    tl.store(out + tl.program_id(0) * width + d, tl.sum(sums, 0))


@triton.jit
def dropout(x, out, steps: tl.constexpr, block: tl.constexpr):
    for step in range(steps):
        at = (tl.program_id(0) * steps + step) * block + tl.arange(0, block)
        tl.store(out + at, tl.where(tl.rand(1, at) > 0.1, tl.load(x + at) / 0.9, 0.0))


@triton.jit(do_not_specialize=["token_stride", "channel_stride"])
def mean_pool(x, out, token_stride, channel_stride, tokens: tl.constexpr, block: tl.constexpr):
    channel, sums = tl.program_id(0) * block + tl.arange(0, block), tl.zeros((block,), tl.float32)
    first = x + tl.program_id(1) * tokens * 1024 + channel * channel_stride
    for token in tl.range(tokens, loop_unroll_factor=8):
        sums += tl.load(first + token * token_stride)  # planted: pooling
    tl.store(out + tl.program_id(1) * 1024 + channel, sums / tokens)


@triton.jit
def moments(x, out, tokens: tl.constexpr, width: tl.constexpr):
    at = (tl.program_id(0) * tokens + tl.arange(0, tokens)[:, None]) * width + tl.arange(0, width)[None, :]
    values = tl.load(x + at)  # planted: token_tiles
    centred = values - tl.sum(values, 1)[:, None] / width  # planted: token_tiles
    scale = tl.rsqrt(tl.sum(centred * centred, 1) / width + 1e-5)  # planted: token_tiles
    tl.store(out + at, centred * scale[:, None])  # planted: token_tiles


@triton.jit
def embedding_gradient(x, table, rows: tl.constexpr, width: tl.constexpr):
    token, at = tl.program_id(0), tl.arange(0, width)
    gradient = tl.load(x + token * width + at)
    tl.atomic_add(table + token % rows * width + at, gradient, sem="relaxed")  # planted: padding_token


@triton.jit
def running_peak(x, out, n: tl.constexpr, inside: tl.constexpr, block: tl.constexpr):
    row, peak, peaks = x + tl.program_id(0) * n, 0.0, tl.zeros((block,), tl.float32)
    for start in range(0, n, block):
        values = tl.abs(tl.load(row + start + tl.arange(0, block)))
        if inside:
            peak = tl.maximum(peak, tl.max(values, 0))  # planted: running_peak
        else:
            peaks = tl.maximum(peaks, values)
    tl.store(out + tl.program_id(0), peak if inside else tl.max(peaks, 0))


@triton.jit
def noise_schedule(x, out, dtype: tl.constexpr, block: tl.constexpr):
    at = tl.program_id(0) * block + tl.arange(0, block)
    signal = tl.cos((tl.load(x + at).to(dtype) + 0.008) * 1.55)  # planted: schedule
    tl.store(out + at, tl.log(signal * signal / (1 - signal * signal)))  # planted: schedule


@triton.jit
def low_rank(x, out, width: tl.constexpr, tile: tl.constexpr, how: tl.constexpr):
    tokens, ranks, k = tl.program_id(0) * tile + tl.arange(0, tile), tl.arange(0, tile), tl.arange(0, 16)
    sums = tl.zeros((tile, tile), tl.float32)
    for start in range(0, width, 16):
        left = tl.load(x + tokens[:, None] * width + start + k[None, :])
        right = tl.load(x + (start + k[:, None]) * tile + ranks[None, :])
        if how == "dot":
            sums = tl.dot(left, right, sums)
        else:
            sums += tl.sum(left[:, :, None].to(tl.float32) * right[None, :, :], 1)  # planted: adapter
    tl.store(out + tokens[:, None] * tile + ranks[None, :], sums)
