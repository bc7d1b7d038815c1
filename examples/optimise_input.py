"""Find the input that maximises a booster's prediction, by gradient ascent on its softened form.

The hard booster's gradient is 0 everywhere. The temperature falls during the ascent, so that the first steps follow the
broad shape and the last ones the booster itself. The columns' units differ by a factor of a million.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxens as je

rng = np.random.default_rng(0)
units, peak = np.geomspace(1e-3, 1e3, 8), rng.uniform(0.25, 0.75, 8)


def true_yield(X):
    return 100 - 50 * np.sum((X / units[None] - peak[None]) ** 2, -1)


X = units[None] * rng.random((3000, 8))
y = true_yield(X) + rng.normal(size=len(X))
booster = je.fit(jax.random.key(0), je.gradient_boosting(n_rounds=200, max_depth=3), X, y)
soft = je.soften(booster)
optimizer = optax.adam(0.02)


def step(carry, temperature):
    """`position` is in the unit cube, which holds the training rows."""
    position, state = carry
    model = je.soften(soft, temperature=temperature)
    gradient = jax.grad(lambda position: -model((position * units)[None])[0])(position)
    updates, state = optimizer.update(gradient, state)
    return (jnp.clip(optax.apply_updates(position, updates), 0, 1), state), None


start = jnp.full(8, 0.1)
(end, _), _ = jax.lax.scan(step, (start, optimizer.init(start)), jnp.geomspace(1, 0.1, 150))
points = {"start": np.array(start) * units, "best training row": X[y.argmax()], "optimised": np.array(end) * units}
for title, point in points.items():
    print(f"{title}: predicted {booster(point[None])[0]:.1f}, true yield {true_yield(point[None])[0]:.1f} of 100")
assert true_yield(points["optimised"][None]) > true_yield(points["best training row"][None])
