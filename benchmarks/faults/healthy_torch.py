"""Healthy: training with a loader, accumulation of the loss on the GPU, and an evaluation now and then."""

import torch

from loop import steps
from torch_models import BATCH, LENGTH, WORDS, language_model, tokens, trainer

rows = list(torch.randint(WORDS, (BATCH * 100, LENGTH)))
batches = iter(torch.utils.data.DataLoader(rows, BATCH, num_workers=2, pin_memory=True))
model, held_out, total = language_model(), tokens(), 0
train = trainer(model)
for step in steps(40, torch.cuda.synchronize):
    batch = next(batches).cuda(non_blocking=True)
    total = total + train(batch, batch)
    if step % 10 == 0:
        with torch.no_grad(), torch.autocast("cuda", torch.bfloat16):
            scores = total.item(), model(held_out).mean().item()
