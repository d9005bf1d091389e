"""no_tensor_cores: the last layer runs in float32."""

import torch

from loop import FAULT, steps
from torch_models import WIDTH, WORDS, language_model, tokens, trainer


class Head(torch.nn.Linear):
    def forward(self, x):
        with torch.autocast("cuda", enabled=False):
            return super().forward(x.float())  # planted


torch.set_float32_matmul_precision("highest" if FAULT else "high")
train, batch = trainer(language_model(head=Head(WIDTH, WORDS))), tokens()
for _ in steps(24, torch.cuda.synchronize):
    train(batch, batch)
