"""garbage_collection: a full collection in every step."""

import gc

import torch

from loop import FAULT, steps
from torch_models import language_model, tokens, trainer

train, batch = trainer(language_model()), tokens()
for _ in steps(9, torch.cuda.synchronize):
    train(batch, batch)
    if FAULT:
        gc.collect()  # planted
