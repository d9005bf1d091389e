"""Kernels with one planted fault each, and their mended twins. Needs nvcc, CuPy, PyTorch and Triton."""

import functools
import os
import re
import subprocess
import tempfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
CUDA_SOURCE, TRITON_SOURCE = HERE / "kernels.cu", HERE / "triton_kernels.py"


@dataclass(frozen=True)
class Case:
    name: str
    kind: str  # several if it has several faults, of which any may come first; none if it is healthy
    source: Path
    slow: Callable[[], object]
    mended: Callable[[], object] | None


def planted_lines(name, source):
    """The lines that are marked with this case's name. A fault in the launch has none."""
    marked = re.compile(rf"planted: .*\b{name}\b")
    return {number for number, text in enumerate(source.read_text().splitlines(), 1) if marked.search(text)}


def cases():
    import torch

    torch.manual_seed(0)
    data = torch.rand(1 << 26, device="cuda")
    return [*_cuda_cases(data, torch.zeros_like(data)), *_triton_cases(data, torch.zeros_like(data))]


def cuda_launcher(source, data, out):
    """Compiles a file whose kernels take two pointers and a number. Gives a function that makes launches."""
    import cupy

    cubin = Path(tempfile.gettempdir(), f"gpugauge-planted-{zlib.crc32(source.read_bytes()):x}.cubin")
    if not cubin.exists():
        own = cubin.with_suffix(f".{os.getpid()}")
        subprocess.run(["nvcc", "-cubin", "-lineinfo", "-arch=native", "-o", own, source], check=True)
        own.replace(cubin)
    module = cupy.RawModule(path=str(cubin))
    pointers = cupy.asarray(data), cupy.asarray(out)

    def launch(name, grid, block, n, shared=0):
        kernel = module.get_function(name)
        if shared:
            kernel.max_dynamic_shared_size_bytes = shared
        grid, block = (shape if isinstance(shape, tuple) else (shape,) for shape in (grid, block))
        return functools.partial(kernel, grid, block, (*pointers, cupy.int32(n)), shared_mem=shared)

    return launch


def twins_case(source, launch, name, kind, grid, block, n, mended_grid=None):
    """The kernels NAME_slow and NAME_mended."""
    mended = launch(f"{name}_mended", mended_grid or grid, block, n)
    return Case(name, kind, source, launch(f"{name}_slow", grid, block, n), mended)


def relaunched_case(source, launch, name, kind, kernel, slow, mended):
    """One CUDA kernel, with a faulty launch and a mended one."""
    return Case(name, kind, source, launch(kernel, *slow), launch(kernel, *mended))


def triton_case(source, name, kind, launch, slow, mended):
    """A function that launches a kernel, with faulty arguments and mended ones."""
    return Case(name, kind, source, lambda: launch(*slow), lambda: launch(*mended))


def _cuda_cases(data, out):
    import cupy

    launch = cuda_launcher(CUDA_SOURCE, data, out)
    twins = functools.partial(twins_case, CUDA_SOURCE, launch)
    relaunched = functools.partial(relaunched_case, CUDA_SOURCE, launch)
    sms = cupy.cuda.Device().attributes["MultiProcessorCount"]
    full, big = 8 * sms, 1 << 25
    return [
        twins("transpose", "uncoalesced", (256, 256), (32, 8), 8192),
        twins("field", "uncoalesced", full, 256, 1 << 23),
        twins("row_sum", "uncoalesced", 1024, 256, 256, mended_grid=32 * 1024),
        twins("scatter", "uncoalesced", (128, 128), (32, 8), 4096),
        twins("tile", "bank_conflicts", (256, 256), (32, 8), 8192),
        twins("window", "bank_conflicts", 4 * full, 256, 128),
        twins("distances", "bank_conflicts", (32, 32), (32, 32), 1024),
        twins("state", "spills", full, 256, 128),
        twins("ring", "spills", full, 256, 1024),
        twins("branches", "divergence", 4 * full, 256, 1024),
        twins("trips", "divergence", 16 * full, 256, 512),
        twins("total", "atomics", full, 256, 1 << 19),
        twins("histogram", "atomics", full, 256, 1 << 22),
        twins("block_total", "atomics", 4 * full, 256, 0),
        twins("literal", "double_precision", 4 * full, 256, 256),
        twins("power", "double_precision", 4 * full, 256, 32),
        twins("product", "no_tensor_cores", (32, 32), 256, 2048),
        relaunched("big_shared", "occupancy", "scale", (4 * full, 256, big, 100_000), (4 * full, 256, big)),
        relaunched("small_blocks", "occupancy", "scale", (8 * full, 32, big), (full, 256, big)),
        twins("rare_path", "occupancy", 4 * full, 256, big),
        relaunched("extra_block", "tail", "iterate", (sms + 4, 1024, 8192), (16 * sms + 64, 64, 8192)),
        relaunched("few_blocks", "tail", "scale", (32, 1024, big), (full, 256, big)),
        twins("ragged", "tail", 2 * sms, 1024, 256),
        twins("leader", "barrier", full, 512, 32),
        twins("turns", "barrier", full, 512, 64),
    ]


def _triton_cases(data, out):
    import triton.language as tl

    from benchmarks.planted import triton_kernels as kernels

    halves = data.half()

    case = functools.partial(triton_case, TRITON_SOURCE)

    def scale(count, stride, block, warps):
        kernels.scale[(count // block,)](data, out, stride, block, num_warps=warps)

    def softmax(rows, columns, strides, warps):
        kernels.softmax[(rows,)](data, out, *strides, columns, num_warps=warps)

    def matmul(a, n, tile, how, warps):
        grid = (n // tile[0], n // tile[1])
        kernels.matmul[grid](a, a[n * n :], out.view(a.dtype), n, *tile, how, num_warps=warps)

    def column_sums(each_row):
        kernels.column_sums[(1024,)](data, out, 32, each_row)

    def activation(dtype):
        kernels.activation[(1 << 14,)](data, out, dtype, 1024)

    def partial_sums(programs):
        kernels.partial_sums[(programs,)](data, out, (1 << 25) // programs, 4096, num_warps=8)

    tile, cube = (128, 128, 32), (32, 32, 16)
    return [
        case("strided", "uncoalesced", scale, (1 << 23, 4, 1024, 4), (1 << 23, 1, 1024, 4)),
        case("columns", "uncoalesced", softmax, (4096, 4096, (1, 4096), 8), (4096, 4096, (4096, 1), 8)),
        case(
            "big_tile",
            "spills",
            matmul,
            (halves, 4096, (256, 128, 32), None, 4),
            (halves, 4096, (256, 128, 32), None, 8),
        ),
        case("long_rows", "spills", softmax, (2048, 16384, (16384, 1), 1), (2048, 16384, (16384, 1), 16)),
        case("column_sums", "atomics", column_sums, (True,), (False,)),
        case("wide_activation", "double_precision", activation, (tl.float64,), (tl.float32,)),
        case("ieee", "no_tensor_cores", matmul, (data, 2048, tile, "ieee", 8), (data, 2048, tile, "tf32", 8)),
        case(
            "by_hand",
            "no_tensor_cores",
            matmul,
            (halves, 1024, cube, "by hand", 4),
            (halves, 1024, cube, None, 4),
        ),
        case("one_warp", "occupancy", scale, (1 << 24, 1, 64, 1), (1 << 24, 1, 1024, 4)),
        case("few_programs", "tail", partial_sums, (16,), (1024,)),
    ]
