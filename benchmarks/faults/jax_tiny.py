"""launch_bound: a small simulation runs operation by operation, without jit."""

import jax
import jax.numpy as jnp

from loop import FAULT, steps


def advance(position):
    for _ in range(50):
        position = position + 0.01 * jnp.sin(position)  # planted
    return position


position, advance = jnp.ones(4096), advance if FAULT else jax.jit(advance)
for _ in steps(40, lambda: position.block_until_ready()):
    position = jnp.tanh(advance(position))
