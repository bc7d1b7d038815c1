"""A stack on the diabetes data bundled with scikit-learn (Efron, Hastie, Johnstone and Tibshirani, 2004)."""

import jax
import numpy as np
from sklearn.datasets import load_diabetes
from sklearn.model_selection import train_test_split

import jaxens as je

X, X_test, y, y_test = train_test_split(*load_diabetes(return_X_y=True), random_state=1)
members = {
    "forest": je.random_forest(min_leaf_weight=5),
    "linear": je.linear(),
    "neighbours, tuned": je.selection([je.neighbors(n_neighbors=count) for count in (3, 15)]),
}
model = je.fit(jax.random.key(0), je.stacking(list(members.values())), X, y)

held_out = np.sqrt(np.mean((je.out_of_fold(model) - y[:, None]) ** 2, 0))
tested = np.sqrt(np.mean((je.predict_members(model, X_test) - y_test) ** 2, 1))
print(f"{'':<20}{'weight':>8}{'out-of-fold RMSE':>18}{'test RMSE':>11}")
for row in zip(members, model.params.member_weights, held_out, tested, strict=True):
    print("{:<20}{:8.2f}{:18.1f}{:11.1f}".format(*row))
print(f"{'stack':<46}{np.sqrt(je.evaluate(model, X_test, y_test)):11.1f}")
