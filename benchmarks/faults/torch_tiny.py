"""launch_bound: a penalty is added up row by row."""

import torch

from loop import FAULT, steps
from torch_models import language_model, tokens, trainer

model, batch = language_model(), tokens()
train, table = trainer(model), model[0].weight.detach()[:1000]
for _ in steps(16, torch.cuda.synchronize):
    train(batch, batch)
    if FAULT:
        penalty = sum(row.square().sum() for row in table)  # planted
    else:
        penalty = table.square().sum()
