"""slow_loader: a generator of batches waits for storage."""

import time

import jax

from jax_models import initial, train
from loop import FAULT, steps


def batches(x):
    while True:
        time.sleep(0.012 if FAULT else 0)  # planted
        yield x


weights, x = initial()
stream, losses = batches(x), []
for _ in steps(30, lambda: jax.block_until_ready(weights)):
    weights, loss = train(weights, next(stream))
    losses.append(float(loss))
