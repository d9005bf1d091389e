"""What to change for each cause, in the language that the kernel was written in."""

from gpugauge.model.instructions import Language

_OTHER_KERNEL = "This is a library's kernel: other shapes or dtypes, or torch.compile, may get a better one."

# By kind, or by the variant of a kind: for CUDA, for Triton, and for a library's kernel.
_NEXT_STEPS = {
    "uncoalesced": (
        "Let threadIdx.x index the dimension that is contiguous in memory. Split an array of structs into "
        "arrays, or turn the data in a tile of shared memory.",
        "Let tl.arange run along the dimension of stride 1. Pass a contiguous tensor, or load a 2D block and "
        "turn it with tl.trans.",
        "Its input or output is strided. Keep the tensor contiguous in the order that this operation reads.",
    ),
    "bank_conflicts": (
        "Let neighbouring threads use neighbouring words of shared memory, or words an odd number apart: pad "
        "a tile's rows by one, as in tile[32][33], or index with i + i / 32.",
        "Triton changes a block's layout through shared memory here. Give tl.dot operands that are "
        "contiguous along K, avoid tl.trans and reshapes, or try other block sizes.",
        _OTHER_KERNEL,
    ),
    "spills": (
        "Loosen __launch_bounds__ or -maxrregcount, or keep fewer values live. An array stays in registers "
        "only if every index is a constant: unroll the loops over it, or put it in shared memory.",
        "Use smaller blocks or a larger num_warps, so that each thread holds less. Raise any maxnreg.",
        _OTHER_KERNEL,
    ),
    "divergence": (
        "Branch on something that a whole warp shares, such as threadIdx.x / 32, or sort the work so that "
        "neighbouring threads do the same.",
        "Replace the branch with tl.where or a mask, or sort the work so that neighbours do the same.",
        _OTHER_KERNEL,
    ),
    "atomics": (
        "Reduce within the warp (__shfl_down_sync) and the block first, and let one thread do the atomic. "
        "For a histogram, give each block its own in shared memory.",
        "Reduce with tl.sum first and do one tl.atomic_add for each program, or write partial results and "
        'add them in a second kernel. With sem="relaxed" an atomic needs no fence.',
        "Many elements go to the same index. Sort them by index, or use a dense reduction.",
    ),
    "shared atomics": (
        "Reduce within each warp first, with shuffles, or give each warp its own copy to add to.",
        "Reduce with tl.sum where you can, or lower num_warps.",
        _OTHER_KERNEL,
    ),
    "double_precision": (
        "If single precision is enough, write constants as 0.5f and call expf, sqrtf and the like: one "
        "double makes the whole expression double.",
        "If single precision is enough, keep the tensors and arguments in float32, or convert with "
        ".to(tl.float32).",
        "If single precision is enough, convert the tensors to float32.",
    ),
    "no_tensor_cores": (
        "Call cuBLAS or CUTLASS, or multiply tiles with wmma, in half, bfloat16 or TF32.",
        'Use tl.dot, on float16 or bfloat16 operands, or with input_precision="tf32" on operands that are '
        "both contiguous along K.",
        'Use bfloat16 or float16, or allow TF32: torch.set_float32_matmul_precision("high").',
    ),
    "registers": (
        "Cap the registers with __launch_bounds__, or move the code that needs them to another kernel.",
        "Use smaller blocks or a larger num_warps, or cap the registers with maxnreg.",
        _OTHER_KERNEL,
    ),
    "shared memory": (
        "Use less shared memory for each block, or more threads in a block.",
        "Lower num_stages, or use smaller blocks.",
        _OTHER_KERNEL,
    ),
    "block size": (
        "Launch blocks of 128 or 256 threads.",
        "Give each program more: a block of 1,024 elements or more, with num_warps=4.",
        _OTHER_KERNEL,
    ),
    "few": (
        "Launch more and smaller blocks, several for each SM, or a multiple of the number of SMs.",
        "Launch more programs, several for each SM: use smaller blocks, or split the loop among programs.",
        "The problem is too small to fill the GPU in this shape. Batch several, or use a larger one.",
    ),
    "uneven": (
        "Split the long blocks' work among more blocks, or launch the long ones first.",
        "Split the long programs' work among more programs, or launch the long ones first.",
        _OTHER_KERNEL,
    ),
    "barrier": (
        "Synchronise only where threads exchange data, and after a loop if you can. Share the work before "
        "this barrier among all the block's warps, or use smaller blocks or warp shuffles.",
        "Reduce across warps less often, after the loop and not in it, or lower num_warps.",
        _OTHER_KERNEL,
    ),
}
# Numba gets CUDA's steps, but for those that name what it spells otherwise.
_IN_NUMBA = {
    "spills": "Raise max_registers if it is set, or keep fewer values live. A cuda.local.array stays in "
    "registers only if every index is a constant; otherwise try cuda.shared.array.",
    "atomics": "Reduce within the warp (cuda.shfl_down_sync) and the block first, and let one thread do the "
    "atomic. For a histogram, give each block its own cuda.shared.array.",
    "double_precision": "If single precision is enough, use float32 arrays and wrap constants and scalar "
    "arguments in float32(). A Python float is a double, and an integer with a float32 gives one too.",
    "no_tensor_cores": "Multiply with CuPy or PyTorch, in float16, bfloat16 or TF32.",
    "registers": "Cap them with max_registers, or move the code that needs them to another kernel.",
}


def next_step(kind_or_variant: str, language: Language) -> str:
    cuda, triton, library = _NEXT_STEPS[kind_or_variant]
    numba = _IN_NUMBA.get(kind_or_variant, cuda)
    return {"cuda": cuda, "numba": numba, "triton": triton, "library": library}[language]
