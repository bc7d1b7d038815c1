"""After the data has drifted, keep a booster's splits and fine-tune its leaves with optax."""

import jax
import optax
from sklearn.datasets import make_friedman1

import jaxens as je

model = je.fit(jax.random.key(0), je.gradient_boosting(max_depth=2), *make_friedman1(2000, noise=1, random_state=0))
X, y = make_friedman1(1000, noise=1, random_state=1)
y += 8 * X[:, 3] - 4
optimizer = optax.adam(0.02)


def with_leaves(values):
    return model.replace(params=model.params.replace(members=model.params.members.replace(leaf_values=values)))


def step(carry, _):
    values, state = carry
    gradient = jax.grad(lambda values: je.evaluate(with_leaves(values), X[:500], y[:500]))(values)
    updates, state = optimizer.update(gradient, state)
    return (optax.apply_updates(values, updates), state), None


before = model.params.members.leaf_values
after = jax.lax.scan(step, (before, optimizer.init(before)), length=60)[0][0]
for title, values in ("before", before), ("after", after):
    print(f"{title}: squared error {je.evaluate(with_leaves(values), X[500:], y[500:]):.2f}")
