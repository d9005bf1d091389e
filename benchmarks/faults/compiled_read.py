"""synchronisation: a compiled decoding loop reads each token on the host."""

import torch

from loop import FAULT, steps

weights = [torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16) / 90 for _ in range(6)]


@torch.compile
def decode(state):
    for weight in weights:
        state = torch.tanh(state @ weight)
    return state, state[0].argmax()


state, text = torch.randn(64, 8192, device="cuda", dtype=torch.bfloat16), []
for _ in steps(400, torch.cuda.synchronize):
    state, token = decode(state)
    text.append(token.item() if FAULT else token)  # planted
