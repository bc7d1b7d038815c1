"""Tuning the smooth settings of all the members of a stack at once, by the gradient of its held-out loss."""

import jax
import jax.numpy as jnp
import optax
from sklearn.datasets import make_friedman1

import jaxens as je

train, tune, test = (make_friedman1(300, 5, noise=1, random_state=seed) for seed in range(3))


def held_out_error(logs, X, y):
    ridge, penalty, gamma = jnp.exp(logs)
    stack = je.stacking([je.linear(l2=ridge), je.svm(l2=penalty, gamma=gamma, n_landmarks=64)], folds=3)
    return je.evaluate(je.fit(jax.random.key(0), stack, *train), X, y)


error_and_gradient, optimizer = jax.jit(jax.value_and_grad(held_out_error)), optax.adam(0.3)
first = logs = jnp.log(jnp.array([10, 3, 0.5]))
state = optimizer.init(logs)
for _ in range(20):
    updates, state = optimizer.update(error_and_gradient(logs, *tune)[1], state)
    logs = optax.apply_updates(logs, updates)

for title, each in ("before", first), ("after", logs):
    print(f"{title}: squared error {error_and_gradient(each, *test)[0]:.2f} at {jnp.exp(each)}")
