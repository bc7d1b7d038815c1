"""Train an encoder end to end through a head of soft trees.

The label is a chequerboard in two hidden directions of 20 columns. No single column says anything about it, so a
booster on the raw columns has nothing to split on. The encoder learns the directions from the trees' gradients.
"""

import jax
import jax.numpy as jnp
import numpy as np

import jaxens as je

rng = np.random.default_rng(0)
X = rng.normal(size=(6000, 20))
hidden = X @ np.linalg.qr(rng.normal(size=(20, 2)))[0]
y = np.floor(hidden / 1.5).sum(1) % 2 == 0


def init(key, X):
    encoder_key, head_key = jax.random.split(key)
    encoder = jax.random.normal(encoder_key, (X.shape[1], 4)) / X.shape[1] ** 0.5
    return {"encoder": encoder, "head": je.soft_trees.init(head_key, X @ encoder, n_trees=16, depth=3)}


def apply(parameters, X):
    return je.soft_trees.apply(parameters["head"], jnp.tanh(X @ parameters["encoder"]))


errors = {}
for title, learner in {
    "booster on the raw columns": je.gradient_boosting(n_rounds=300),
    "encoder and tree head": je.network(init, apply, learning_rate=0.01, n_epochs=30),
}.items():
    model = je.fit(jax.random.key(0), learner, X[:4000], y[:4000], loss=je.losses.logistic())
    errors[title] = np.mean(je.predict_labels(model, X[4000:]) != y[4000:])
    print(f"{title}: test error {errors[title]:.3f}")
assert errors["encoder and tree head"] < errors["booster on the raw columns"] / 2
