"""allocator_churn: the allocator's cache is emptied in every step."""

import torch

from loop import FAULT, steps
from torch_models import language_model, tokens, trainer

train, batch = trainer(language_model()), tokens()
for _ in steps(16, torch.cuda.synchronize):
    train(batch, batch)
    if FAULT:
        torch.cuda.empty_cache()  # planted
