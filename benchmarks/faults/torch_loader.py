"""slow_loader: the data set computes each sample again whenever it is asked for one."""

import numpy as np
import torch

from loop import FAULT, steps
from torch_models import BATCH, LENGTH, WORDS, language_model, trainer


class Documents(torch.utils.data.Dataset):
    def __init__(self):
        self.words = np.random.default_rng(0).integers(WORDS, size=80_000)

    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        words = self.words
        if FAULT:
            words = np.random.default_rng(index).permutation(words)  # planted
        return torch.from_numpy(words[index : index + LENGTH])


train = trainer(language_model())
batches = iter(torch.utils.data.DataLoader(Documents(), BATCH, pin_memory=True))
for _ in steps(16, torch.cuda.synchronize):
    batch = next(batches).cuda(non_blocking=True)
    train(batch, batch)
