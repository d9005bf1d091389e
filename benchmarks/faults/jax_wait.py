"""synchronisation: the host waits for each small step to finish."""

import jax
import jax.numpy as jnp

from loop import FAULT, steps

relax = jax.jit(lambda field: 0.5 * (jnp.roll(field, 1) + jnp.roll(field, -1)))
field = jnp.ones(100_000_000)
for _ in steps(600, lambda: field.block_until_ready()):
    field = relax(field)
    if FAULT:
        field.block_until_ready()  # planted
