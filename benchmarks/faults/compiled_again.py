"""recompilation: a compiled function is given a new string in every step."""

import torch

from loop import FAULT, steps

torch._dynamo.config.recompile_limit = 64


@torch.compile
def layer(x, weight, tag):
    y = torch.relu(x @ weight)
    return y if tag.startswith("train") else y.detach()


x, weight = torch.randn(2, 8192, 8192, device="cuda", dtype=torch.bfloat16)
for step in steps(12, torch.cuda.synchronize):
    layer(x, weight, f"train {step if FAULT else 0}")  # planted
