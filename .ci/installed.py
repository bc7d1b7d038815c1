"""Run outside the checkout, where jaxens is installed with no extras."""

import jax
import numpy as np

import jaxens as je


class Frame:
    columns = ("a",)


assert "site-packages" in je.__file__, je.__file__
X = np.random.default_rng(0).normal(size=(500, 3))
je.save(je.fit(jax.random.key(0), je.gradient_boosting(max_depth=2), X, X[:, 0] ** 2), "model.npz")
model = je.load("model.npz")
assert je.evaluate(model, X, X[:, 0] ** 2) < 0.05
print(model)

for extra, use in {"plot": lambda: je.plot, "sklearn": lambda: je.sklearn, "frames": lambda: model(Frame())}.items():
    try:
        use()
    except ModuleNotFoundError as error:
        assert f"jaxens[{extra}]" in str(error), error
    else:
        raise AssertionError(f"{extra} is installed")
