"""no_tensor_cores: every product is made at the highest precision."""

import jax
import jax.numpy as jnp

from jax_models import initial, train
from loop import FAULT, steps

jax.config.update("jax_default_matmul_precision", "highest" if FAULT else "default")
weights, x = initial(jnp.float32)
x = x[:2048]
for _ in steps(20, lambda: jax.block_until_ready(weights)):
    weights, loss = train(weights, x)  # planted
