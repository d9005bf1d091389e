"""synchronisation: each parameter's gradient is checked on the host."""

import torch

from loop import FAULT, steps
from torch_models import language_model, tokens

model, batch = language_model(), tokens()
optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
for _ in steps(30, torch.cuda.synchronize):
    with torch.autocast("cuda", torch.bfloat16):
        loss = torch.nn.functional.cross_entropy(model(batch).flatten(0, 1), batch.flatten())
    loss.backward()
    total = 0.0
    for parameter in model.parameters():
        norm = parameter.grad.norm()
        total += norm.item() if FAULT else norm  # planted
    optimizer.step()
    optimizer.zero_grad()
