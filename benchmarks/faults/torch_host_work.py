"""idle_gaps: every step writes out a long history."""

import json

import torch

from loop import FAULT, steps
from torch_models import language_model, tokens, trainer

train, batch = trainer(language_model()), tokens()
history = [{"step": step, "loss": 1 / (step + 1)} for step in range(12_000)]
for step in steps(24, torch.cuda.synchronize):
    loss = train(batch, batch)
    history.append({"step": step, "loss": loss.item()})
    if FAULT:
        text = json.dumps(history)  # planted
