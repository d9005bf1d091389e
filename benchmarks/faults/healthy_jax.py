"""Healthy: a compiled training step."""

import jax

from jax_models import initial, train
from loop import steps

weights, x = initial()
for _ in steps(50, lambda: jax.block_until_ready(weights)):
    weights, loss = train(weights, x)
