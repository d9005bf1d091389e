"""synchronisation: indexing with a mask has to ask the GPU how many rows it keeps."""

import torch

from loop import FAULT, steps

weights = torch.randn(12, 2048, 2048, device="cuda", dtype=torch.bfloat16) / 45
inputs = torch.randn(8192, 2048, device="cuda", dtype=torch.bfloat16)
for _ in steps(60, torch.cuda.synchronize):
    x, total = inputs, 0
    for weight in weights:
        x = torch.tanh(x @ weight)
        first = x[:, 0]
        total = total + (first[first > 0] if FAULT else first.relu()).sum()  # planted
