"""straggler: one of two ranks, which talk over Gloo, does extra work on its host."""

import os
import subprocess
import sys
import tempfile
import time

if "RANK" not in os.environ:
    with tempfile.TemporaryDirectory() as folder:
        shared = {**os.environ, "WORLD_SIZE": "2", "STORE": f"file://{folder}/store"}
        ranks = [subprocess.Popen([sys.executable, *sys.argv], env=shared | {"RANK": r}) for r in "01"]
        sys.exit(max(rank.wait() for rank in ranks))

import torch

from loop import FAULT, steps
from torch_models import image_model, trainer

rank = int(os.environ["RANK"])
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
torch.distributed.init_process_group("gloo", os.environ["STORE"], rank=rank, world_size=2)
train = trainer(torch.nn.parallel.DistributedDataParallel(image_model(), broadcast_buffers=False))
images, labels = torch.randn(16, 3, 224, 224, device="cuda"), torch.randint(100, (16,), device="cuda")
for _ in steps(16, torch.cuda.synchronize):
    if FAULT and rank == 1:
        time.sleep(0.03)  # planted
    train(images, labels)
torch.distributed.destroy_process_group()
