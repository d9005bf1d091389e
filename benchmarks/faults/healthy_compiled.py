"""Healthy: a compiled function that is replayed as a CUDA graph."""

import torch

from loop import steps

weights = [torch.randn(4096, 4096, device="cuda", dtype=torch.bfloat16) / 64 for _ in range(8)]


@torch.compile(mode="reduce-overhead")
def infer(x):
    for weight in weights:
        x = torch.tanh(x @ weight)
    return x


x = torch.randn(4096, 4096, device="cuda", dtype=torch.bfloat16)
with torch.no_grad():
    for _ in steps(100, torch.cuda.synchronize):
        infer(x)
