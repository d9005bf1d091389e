"""Kernels from applications, in CUDA and Triton: with faults, their twins, and healthy ones."""

import functools

from benchmarks.planted.cases import HERE, cuda_launcher, relaunched_case, triton_case, twins_case
from benchmarks.planted.everyday import healthy

CUDA_SOURCE, TRITON_SOURCE = HERE / "applied.cu", HERE / "applied_triton.py"


def cases():
    import torch

    torch.manual_seed(0)
    data = torch.rand(1 << 26, device="cuda")
    out = torch.zeros_like(data)
    return [*_cuda(data, out), *_triton(data, out)]


def _cuda(data, out):
    launch = cuda_launcher(CUDA_SOURCE, data, out)
    twins = functools.partial(twins_case, CUDA_SOURCE, launch)
    relaunched = functools.partial(relaunched_case, CUDA_SOURCE, launch)
    walks, pixels = 1 << 22, 1 << 22
    spread = (8, 512), 256, pixels
    return [
        twins("embedding", "uncoalesced", 1024, 256, 64, mended_grid=32 * 1024),
        twins("chunks", "uncoalesced", 2048, 256, 64),
        twins("lattice", "uncoalesced", 1 << 14, 256, 1 << 22),
        twins("own_bins", "bank_conflicts", 2048, 256, 64),
        twins("centroids", "bank_conflicts", 2048, 256, 128),
        twins("edits", "spills", 2048, 256, 64),
        twins("capped", "spills", 2112, 256, 64),
        twins("photons", "divergence", 8192, 256, 64),
        twins("colours", "divergence", 8192, 256, 512),
        twins("peak", "atomics", 1056, 256, 1 << 20),
        twins("group_sums", "atomics", 1024, 256, 16),
        twins("option", "double_precision", 1 << 15, 256, 1 << 23),
        twins("tones", "double_precision", 8192, 256, 32),
        twins("small_products", "no_tensor_cores", 2112, 512, 8),
        relaunched("walk_shared", "occupancy", "walk", (8448, 128, walks, 70_000), (8448, 128, walks)),
        relaunched("walk_warps", "occupancy", "walk", (1 << 17, 32, walks), (1 << 14, 256, walks)),
        relaunched("three_channels", "tail", "channel_means", (3, 1024, pixels), ((3, 256), 256, pixels)),
        relaunched("walk_half", "tail", "walk", (64, 1024, walks), (1056, 256, walks)),
        twins("shared_table", "barrier", 2112, 256, 16),
        twins("power_steps", "barrier", 1056, 1024, 32),
        twins("waves", "uncoalesced", 1 << 16, 256, 256),
        twins("channels_last", "uncoalesced", 4096, 256, 1 << 20),
        twins("row_filter", "bank_conflicts", 2048, 256, 32),
        twins("atoms", "bank_conflicts", 2048, 256, 64),
        twins("classes", "spills", 2048, 256, 128),
        twins("median", "spills", 1 << 14, 256, 0),
        twins("collisions", "divergence", 8192, 256, 128),
        twins("degrees", "divergence", 8192, 256, 256),
        twins("clusters", "atomics", 528, 256, 1 << 21),
        twins("energy", "atomics", 1056, 256, 8),
        twins("haversine", "double_precision", 1 << 15, 256, 1 << 23),
        twins("smoothing", "barrier", 264, 1024, 64),
        twins("triangle", "tail", 132, 1024, 4096),
        relaunched("half_warps", "occupancy", "mixing", (1 << 16, 16, 256), (4096, 256, 256)),
        relaunched("means_shared", "occupancy", "channel_means", (*spread, 110_000), spread),
        healthy("adam", launch("adam", 1 << 16, 256, 1 << 24)),
        healthy("mixing", launch("mixing", 8448, 256, 256)),
    ]


def _triton(data, out):
    import triton.language as tl

    from benchmarks.planted import applied_triton as kernels

    case = functools.partial(triton_case, TRITON_SOURCE)

    def gated(count, apart, step, block=1024, warps=4):
        kernels.gated[(count // block,)](data, out, apart, step, block, num_warps=warps)

    def cache(*strides):
        kernels.append_to_cache[(8192,)](data, out, *strides, 1024)

    def entropy(block, warps):
        kernels.cross_entropy[(1024,)](data, out, 65536, block, num_warps=warps)

    def experts(at_once):
        kernels.expert_load[(512,)](data, out, at_once, 4096)

    def state(dtype):
        kernels.softplus_chain[(1 << 14,)](data, out, dtype, 1024)

    def similar(how):
        kernels.similarities[(64, 64)](data, out, 4096, 512, 64, how)

    def decode(programs):
        kernels.decode_step[(programs,)](data, out, (1 << 18) // programs, 128, 32)

    def pool(*strides):
        kernels.mean_pool[(16, 64)](data, out, *strides, 512, 64)

    def moments(tokens, warps):
        kernels.moments[(8192 // tokens,)](data, out, tokens, 2048, num_warps=warps)

    def gradient(rows):
        kernels.embedding_gradient[(8192,)](data, out, rows, 512)

    def scan(inside):
        kernels.running_peak[(1056,)](data, out, 16384, inside, 256, num_warps=8)

    def dropouts(programs):
        kernels.dropout[(programs,)](data, out, 3 * 4096 // programs, 1024)

    def schedule(dtype):
        kernels.noise_schedule[(1 << 14,)](data, out, dtype, 1024)

    def adapter(how):
        kernels.low_rank[(2048,)](halves, out, 256, 32, how)

    many, halves = 1 << 24, data.half()
    return [
        case("fused_heads", "uncoalesced", gated, (1 << 22, 3, 12), (1 << 22, 1 << 22, 1)),
        case("cache_layout", "uncoalesced", cache, (1, 8192), (1024, 1)),
        case("vocabulary", "spills", entropy, (65536, 4), (4096, 4)),
        case("experts", "atomics", experts, (False,), (True,)),
        case("state_space", "double_precision", state, (tl.float64,), (tl.float32,)),
        case("similarity", "no_tensor_cores", similar, ("ieee",), ("tf32",)),
        case("one_sequence", "tail", decode, (32,), (1024,)),
        case("gated_warps", "occupancy", gated, (many, many, 1, 32, 1), (many, many, 1)),
        case("pooling", "uncoalesced", pool, (1, 512), (1024, 1)),
        case("token_tiles", "spills", moments, (16, 2), (1, 4)),
        case("padding_token", "atomics", gradient, (1,), (8192,)),
        case("running_peak", "barrier", scan, (True,), (False,)),
        case("schedule", "double_precision", schedule, (tl.float64,), (tl.float32,)),
        case("adapter", "no_tensor_cores", adapter, ("by hand",), ("dot",)),
        case("few_dropouts", "tail", dropouts, (48,), (1536,)),
        healthy("dropout", lambda: kernels.dropout[(1 << 15,)](data, out, 1, 1024)),
        healthy("swiglu", lambda: gated(many, many, 1)),
    ]
