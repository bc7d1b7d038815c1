"""A causal forest, from cross-fitted doubly robust scores and honest trees, on simulated data with a known effect."""

import jax
import numpy as np

import jaxens as je

rng = np.random.default_rng(0)
folds_key, forest_key = jax.random.split(jax.random.key(0))
n = 4000


def true_effect(X):
    return 2 / (1 + np.exp(-12 * (X[:, 0] - 0.5)))


# Column 1 confounds: it raises both the chance of treatment and the outcome.
X, new_X = rng.uniform(size=(2, n, 6))
treated = rng.random(n) < 0.2 + 0.6 * X[:, 1]
y = 3 * X[:, 1] + np.sin(4 * X[:, 2]) + treated * true_effect(X) + rng.normal(size=n)

# Each arm's model is fitted to its own rows, and predicts the others too. All three models share the folds.
folds = rng.permutation(n) % 5
booster = je.gradient_boosting(n_rounds=100, learning_rate=0.05, max_depth=2)
if_treated, if_not = (
    je.cross_val_predict(folds_key, booster, X, y, folds=folds, weights=arm, include_zero_weight=True)
    for arm in (treated, ~treated)
)
propensity = je.cross_val_predict(folds_key, booster, X, treated, folds=folds, loss=je.losses.logistic())

# The mean of this score at any X is the effect there (Kennedy 2023).
corrections = np.where(treated, (y - if_treated) / propensity, -(y - if_not) / (1 - propensity))
scores = if_treated - if_not + corrections

print(f"truth: average effect {true_effect(X).mean():.2f}")
print(f"difference of means: average effect {y[treated].mean() - y[~treated].mean():.2f}")
print(f"doubly robust: average effect {scores.mean():.2f} ± {1.96 * scores.std() / n**0.5:.2f}")

tree = je.tree(min_leaf_weight=20)
learners = {
    "one effect for all": je.constant(),
    "forest": je.bagging(tree),
    "honest forest": je.bagging(je.honest(tree)),
}
for name, learner in learners.items():
    effects = je.fit(forest_key, learner, X, scores)(new_X)
    print(f"{name}: error {np.sqrt(np.mean((effects - true_effect(new_X)) ** 2)):.2f} in each row's effect")
