"""blocking_copies: images come from memory that is not pinned."""

import torch

from loop import FAULT, steps
from torch_models import image_model, trainer

train = trainer(image_model())
images, labels = torch.randn(64, 224, 224, 3), torch.randint(100, (64,), device="cuda")
if not FAULT:
    images = images.pin_memory()
for _ in steps(24, torch.cuda.synchronize):
    batch = images.to("cuda", non_blocking=not FAULT)  # planted
    train(batch.permute(0, 3, 1, 2), labels)
