"""idle_gaps: every fifth step compresses a log."""

import os
import zlib

import torch

from loop import FAULT, steps

log = os.urandom(2_000_000)
layer = torch.compile(lambda x, weight: torch.nn.functional.silu(x @ weight) / 40)
x, weight = torch.randn(2, 8192, 8192, device="cuda", dtype=torch.bfloat16)
for step in steps(64, torch.cuda.synchronize):
    x = layer(layer(x, weight), weight)
    if FAULT and step % 5 == 0:
        packed = zlib.compress(log)  # planted
