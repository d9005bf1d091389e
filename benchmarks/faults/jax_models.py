"""A small model for the JAX programs. A training step keeps an H100 busy for about 5 ms."""

import jax
import jax.numpy as jnp

WIDTH, BATCH = 2048, 8192


def initial(dtype=jnp.bfloat16):
    keys = jax.random.split(jax.random.key(0), 13)
    weights = [jax.random.normal(key, (WIDTH, WIDTH), dtype) / WIDTH**0.5 for key in keys[1:]]
    return weights, jax.random.normal(keys[0], (BATCH, WIDTH), dtype)


def loss_of(weights, x):
    for weight in weights:
        x = jax.nn.gelu(x @ weight)
    return jnp.mean(jnp.square(x.astype(jnp.float32) - 1))


@jax.jit
def train(weights, x):
    loss, gradients = jax.value_and_grad(loss_of)(weights, x)
    return [weight - 1e-3 * gradient for weight, gradient in zip(weights, gradients, strict=True)], loss
