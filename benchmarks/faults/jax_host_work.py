"""idle_gaps: the host sorts a large array between steps."""

import jax
import numpy as np

from jax_models import initial, train
from loop import FAULT, steps

weights, x = initial()
priorities = np.random.default_rng(0).random(400_000)
for _ in steps(30, lambda: jax.block_until_ready(weights)):
    if FAULT:
        order = np.argsort(priorities)  # planted
    weights, loss = train(weights, x)
