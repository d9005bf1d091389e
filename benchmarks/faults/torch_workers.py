"""slow_loader: two workers cannot keep up with slow storage."""

import time

import torch

from loop import FAULT, steps
from torch_models import BATCH, LENGTH, WORDS, language_model, trainer


def collate(rows):
    time.sleep(0.06)
    return torch.stack(rows)


rows = list(torch.randint(WORDS, (BATCH * 100, LENGTH)))
workers = 2 if FAULT else 8
loader = torch.utils.data.DataLoader(rows, BATCH, num_workers=workers, collate_fn=collate, prefetch_factor=1)
batches = iter(loader)
train = trainer(language_model())
for _ in steps(30, torch.cuda.synchronize):
    batch = next(batches)  # planted
    batch = batch.pin_memory().cuda(non_blocking=True)
    train(batch, batch)
