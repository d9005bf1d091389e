"""synchronisation: the loss is read on the host after every step."""

import jax

from jax_models import initial, train
from loop import FAULT, steps

weights, x = initial()
losses = []
for _ in steps(60, lambda: jax.block_until_ready(weights)):
    weights, loss = train(weights, x)
    losses.append(float(loss) if FAULT else loss)  # planted
