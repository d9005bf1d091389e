"""recompilation: a new function is compiled in every step."""

import jax

from jax_models import initial, train
from loop import FAULT, steps

weights, x = initial()
shrink = jax.jit(lambda weight: weight * 0.999)
for _ in steps(14, lambda: jax.block_until_ready(weights)):
    weights, loss = train(weights, x)
    if FAULT:
        shrink = jax.jit(lambda weight: weight * 0.999)
    weights[0] = shrink(weights[0])  # planted
