"""Everyday workloads in CUDA, Triton, Numba and torch.compile: with faults, their twins, and healthy ones."""

import functools
from pathlib import Path

from benchmarks.planted.cases import HERE, Case, cuda_launcher, triton_case

CUDA_SOURCE, TRITON_SOURCE, OWN_SOURCE = HERE / "everyday.cu", HERE / "everyday_triton.py", Path(__file__)


def cases():
    import torch

    torch.manual_seed(0)
    data = torch.rand(1 << 26, device="cuda")
    out = torch.zeros_like(data)
    return [case for make in (_cuda, _triton, _numba, _torch) for case in make(data, out)]


def healthy(name, workload):
    return Case(name, "", OWN_SOURCE, workload, None)


def _graph(workload):
    import cupy
    import torch

    @functools.cache
    def captured():
        workload()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph), cupy.cuda.ExternalStream(torch.cuda.current_stream().cuda_stream):
            workload()
        return graph

    return lambda: captured().replay()


def _cuda(data, out):
    launch = cuda_launcher(CUDA_SOURCE, data, out)
    tiles, plane, many = ((32, 32), (32, 32), 1024), ((128, 512), (32, 8), 4096), (1 << 15, 256, 0)
    squares = (128, 128), (32, 8), 4096

    def case(name, kind, shape, twin, twin_shape=None, kernel=None):
        slow, mended = launch(kernel or name, *shape), launch(twin, *(twin_shape or shape))
        return Case(name, kind, CUDA_SOURCE, slow, mended)

    heat = case("heat_rows", "uncoalesced", plane, "heat_columns")
    dot = case("dot_atomic", "atomics", (2048, 256, 1 << 19), "dot_shuffled", (512, 256, 1 << 19))
    copy, saxpy = launch("copy4", 1 << 14, 256, 0), launch("saxpy", 4224, 256, 1 << 25)

    def among_others(name, inner, wrap):
        def step(kernel):
            return wrap(lambda: (copy(), kernel(), data[: 1 << 22].sum(), saxpy()))

        return Case(name, inner.kind, CUDA_SOURCE, step(inner.slow), step(inner.mended))

    return [
        heat,
        dot,
        case("sgemm_rows", "uncoalesced", tiles, "sgemm_columns"),
        case("softmax_threads", "uncoalesced", (512, 128, 256), "softmax_warps", (8192, 256, 256)),
        case("sparse_threads", "uncoalesced", (1024, 256, 128), "sparse_warps", (32768, 256, 128)),
        case("gram", "bank_conflicts", tiles, "gram_padded", kernel="gram_plain"),
        case("reduce_strided", "bank_conflicts", many, "reduce_sequential"),
        case("bytes_global", "atomics", (1056, 256, 1 << 22), "bytes_private", (264, 1024, 1 << 22)),
        case("norm_leader", "barrier", (16384, 256, 1024), "norm_together"),
        case("gravity_double", "double_precision", (2112, 128, 512), "gravity_single"),
        case("gelu_double", "double_precision", many, "gelu_single"),
        case("filter_bank", "spills", (2048, 256, 64), "filter_fixed", kernel="filter_any"),
        case("materials", "divergence", (8192, 256, 64), "shade_sorted", kernel="shade_mixed"),
        case("escape", "divergence", (4096, 256, 1024), "escape_sorted", kernel="escape_random"),
        case("one_warp_blocks", "occupancy", (1 << 18, 32, 0), "gelu_single", many, "gelu_single"),
        case("one_block_an_sm", "tail", (128, 128, 1 << 23), "saxpy", (4224, 256, 1 << 23), "saxpy"),
        case("ragged_rows", "tail", (2048, 256, 8192), "even_rows", (2552, 256, 8192)),
        case("top_inserted", "spills divergence", (2048, 256, 64), "top_unrolled"),
        case("drag", "double_precision uncoalesced", (1 << 14, 256, 2), "drag_arrays", kernel="drag_structs"),
        case("flip", "uncoalesced bank_conflicts", squares, "flip_padded", kernel="flip_careless"),
        case("eight_threads", "occupancy", (1 << 16, 8, 2048), "chain", (1 << 11, 256, 2048), "chain"),
        case("serial_scan", "barrier", (1 << 14, 256, 256), "scan_warps", kernel="scan_leader"),
        case("mandelbrot", "double_precision", (4096, 256, 512), "set_single", kernel="set_double"),
        among_others("pipeline", heat, lambda step: step),
        among_others("graph_atomic", dot, _graph),
        among_others("graph_strided", heat, _graph),
        healthy("copy4", launch("copy4", 1 << 16, 256, 0)),
        healthy("saxpy", saxpy),
        healthy("stencil", launch("stencil", (256, 1024), (32, 8), 8192)),
        healthy("blur", launch("blur", (128, 256), (32, 16), 4096)),
        healthy("long_dot", launch("dot_shuffled", 1056, 256, 1 << 25)),
        healthy("small_saxpy", launch("saxpy", 1024, 256, 1 << 18)),
    ]


def _triton(data, out):
    import triton.language as tl

    from benchmarks.planted import everyday_triton as kernels

    halves, half_out = data.half(), out.view(data.half().dtype)

    case = functools.partial(triton_case, TRITON_SOURCE)

    def add(count, block=1024, warps=4, stride=1):
        kernels.add[(count // block,)](data, data[1 << 25 :], out, stride, block, num_warps=warps)

    def adds(*strides):
        for stride in strides:
            add(1 << 21, stride=stride)

    def norm(rows, n, strides, warps):
        kernels.layer_norm[(rows,)](
            halves, halves, half_out, *strides, n, 1 << (n - 1).bit_length(), num_warps=warps
        )

    def transpose(tiled):
        if tiled:
            kernels.tiled_transpose[(64, 64)](data, out, 4096, 64)
        else:
            kernels.transpose[(1 << 14,)](data, out, 4096, 1024)

    def loss(reduces):
        kernels.squared_error[(1024,)](data, data[1 << 25 :], out, reduces, 1024)

    def rotate(dtype):
        kernels.rotate[(1 << 14,)](data, out, dtype, 512)

    def gemm(n, depth, stride, tile, warps, stages):
        grid, right = (n // tile[0], n // tile[1]), halves[1 << 25 :]
        kernels.gemm[grid](
            halves,
            right,
            half_out,
            n,
            depth,
            depth * stride,
            stride,
            *tile,
            num_warps=warps,
            num_stages=stages,
        )

    def attention(source, width, rows, step, warps, how=None):
        target = out.view(source.dtype)
        kernels.attention[(2048 // rows, 32)](
            source, target, 2048, width, rows, step, how, num_warps=warps, num_stages=2
        )

    def row_norm(inside):
        kernels.row_norm[(528,)](data, out, 32768, inside, 512, num_warps=16)

    def bias_gradient(rows):
        kernels.bias_gradient[(16384 // rows,)](data, out, rows, 1024)

    good = (4096, 4096, 1, (128, 256, 64), 8, 3)
    skinny, narrow = (512, 16384, 1), (data, 32, 64, 32, 4)
    return [
        case("norm_turned", "uncoalesced", norm, (4096, 3072, (1, 4096), 8), (4096, 3072, (3072, 1), 8)),
        case("norm_wide", "spills", norm, (1024, 32768, (32768, 1), 2), (1024, 32768, (32768, 1), 16)),
        case("flat_transpose", "uncoalesced", transpose, (False,), (True,)),
        case("loss", "atomics", loss, (False,), (True,)),
        case("rotary", "double_precision", rotate, (tl.float64,), (tl.float32,)),
        case("gemm_huge", "spills", gemm, (4096, 4096, 1, (256, 256, 32), 8, 2), good),
        case("gemm_strided", "uncoalesced", gemm, (4096, 4096, 2, (128, 128, 64), 8, 3), good),
        case("gemm_skinny", "tail", gemm, (*skinny, (128, 128, 64), 8, 3), (*skinny, (64, 32, 128), 4, 4)),
        case("exact_attention", "no_tensor_cores", attention, (*narrow, "ieee"), (*narrow, "tf32")),
        case("big_attention", "spills", attention, (halves, 128, 256, 64, 4), (halves, 128, 128, 64, 8)),
        case("tiny_programs", "occupancy", add, (1 << 23, 32, 1), (1 << 23,)),
        case("sum_inside", "barrier", row_norm, (True,), (False,)),
        case("bias_gradient", "atomics", bias_gradient, (1,), (32,)),
        case("one_of_eight", "uncoalesced", adds, (1, 1, 1, 16, 1, 1, 1, 1), (1,) * 8),
        healthy("add", lambda: add(1 << 25)),
        healthy("layer_norm", lambda: norm(8192, 4096, (4096, 1), 8)),
        healthy("gemm", lambda: gemm(*good)),
        healthy("attention", lambda: attention(halves, 64, 128, 64, 8)),
    ]


def _numba(data, out):
    import math

    import numpy as np

    np.row_stack = np.vstack  # Numba needs it, and numpy 2.5 lacks it
    from numba import cuda, float32

    @cuda.jit(lineinfo=True)
    def brighten_rows(image, result):
        x, y = cuda.grid(2)
        result[x, y] = image[x, y] * float32(1.2)  # planted: numba_image

    @cuda.jit(lineinfo=True)
    def brighten_columns(image, result):
        x, y = cuda.grid(2)
        result[y, x] = image[y, x] * float32(1.2)

    @cuda.jit(lineinfo=True)
    def decay(values, result, rate):
        value = values[cuda.grid(1)]
        for _ in range(8):
            value = math.exp(-rate * value)  # planted: numba_scalar
        result[cuda.grid(1)] = value

    flat = cuda.as_cuda_array(data), cuda.as_cuda_array(out)
    images = [cuda.as_cuda_array(each[: 1 << 24].view(4096, 4096)) for each in (data, out)]
    return [
        Case(
            "numba_image",
            "uncoalesced",
            OWN_SOURCE,
            lambda: brighten_rows[(128, 512), (32, 8)](*images),
            lambda: brighten_columns[(128, 512), (32, 8)](*images),
        ),
        Case(
            "numba_scalar",
            "double_precision",
            OWN_SOURCE,
            lambda: decay[1 << 15, 256](*flat, 0.5),
            lambda: decay[1 << 15, 256](*flat, np.float32(0.5)),
        ),
    ]


def _torch(data, out):
    import torch
    from torch.nn import functional

    rows = data[: 1 << 24].view(4096, 4096)
    halves, heads = rows.bfloat16(), data[: 1 << 23].view(4, 16, 2048, 64).bfloat16()
    images = data[: 1 << 23].view(32, 64, 64, 64).bfloat16().contiguous(memory_format=torch.channels_last)
    filters = images[0, :, :, :9].reshape(64, 64, 3, 3).contiguous(memory_format=torch.channels_last)
    wide, few, spread = rows[0].double(), torch.arange(1 << 20).cuda() % 4, torch.arange(1 << 20).cuda()

    def compiled(function):
        return torch.compile(function, dynamic=False)

    waves = compiled(lambda x, scale: torch.sin(torch.exp(x * scale)).pow(1.5).float())
    gathered = compiled(lambda index: out[: 1 << 20].index_add(0, index, data[: 1 << 20]))
    fused = compiled(lambda x: functional.layer_norm(functional.gelu(x) + x, (4096,)))
    # The generated files have no marks, so any line counts.
    return [
        Case(
            "compiled_double",
            "double_precision",
            OWN_SOURCE,
            lambda: waves(rows, wide),
            lambda: waves(rows, rows[0]),
        ),
        Case("compiled_scatter", "atomics", OWN_SOURCE, lambda: gathered(few), lambda: gathered(spread)),
        healthy("compiled_norm", lambda: fused(rows)),
        healthy("torch_softmax", lambda: rows.softmax(1)),
        healthy("torch_sum", data.sum),
        healthy("cublas", lambda: halves @ halves),
        healthy("sdpa", lambda: functional.scaled_dot_product_attention(heads, heads, heads)),
        healthy("cudnn", lambda: functional.conv2d(images, filters, padding=1)),
        healthy("healthy_graph", _graph(lambda: functional.gelu(halves @ halves).softmax(1) + halves)),
    ]
