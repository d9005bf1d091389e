"""The time from a program's end to a summary by line: `gpugauge run` beside `torch.profiler`.

    python benchmarks/time_to_summary.py [STEPS]

Needs an NVIDIA GPU and PyTorch. gpugauge's time includes the program's exit, and the peer's does not.
"""

import subprocess
import sys
import tempfile
import time

from harness import ROOT, print_table

TRAIN = """
import sys, time, torch
from torch_models import language_model, tokens, trainer

train, batch = trainer(language_model()), tokens()
train(batch, batch)
if peer := sys.argv[2] == "peer":
    verbose = torch._C._profiler._ExperimentalConfig(verbose=True)  # without it, key_averages has no stacks
    profiler = torch.profiler.profile(with_stack=True, experimental_config=verbose)
    profiler.start()
for _ in range(int(sys.argv[1])):
    train(batch, batch)
torch.cuda.synchronize()
print(time.time(), flush=True)
if peer:
    profiler.stop()
    profiler.key_averages(group_by_stack_n=5).table(sort_by="self_device_time_total", row_limit=10)
    print(time.time())
"""


def moments(*command):
    """The times that the program printed, and when the command ended."""
    done = subprocess.run(command, cwd=ROOT / "benchmarks/faults", stdout=subprocess.PIPE, check=True)
    return [*map(float, done.stdout.split()), time.time()]


def main(steps="200"):
    program = [sys.executable, "-c", TRAIN, steps]
    with tempfile.TemporaryDirectory() as folder:
        recorder = [sys.executable, "-m", "gpugauge", "run", "-o", f"{folder}/train.gauge", "--"]
        ended, summarised = moments(*recorder, *program, "alone")
    ours_s = summarised - ended
    ended, summarised, _ = moments(*program, "peer")
    peer_s = summarised - ended
    row = [steps, f"{ours_s:.2f} s", f"{peer_s:.1f} s", f"{peer_s / ours_s:.0f}×"]
    print_table(["Training steps", "gpugauge run", "torch.profiler", "Ratio"], [row])


if __name__ == "__main__":
    main(*sys.argv[1:])
