"""Run outside the checkout, where jaxens is installed with no extras. The argument is `kernels` or `pure`."""

import sys
import warnings

import jax
import numpy as np

import jaxens as je


class Frame:
    columns = ("a",)


expected = sys.argv[1]
has_kernels = {"kernels": True, "pure": False}[expected]
assert "site-packages" in je.__file__, je.__file__
assert je.kernels_enabled() == has_kernels

X = np.random.default_rng(0).normal(size=(500, 3))
key, y = jax.random.key(0), X[:, 0] ** 2
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    je.save(je.fit(key, je.gradient_boosting(max_depth=2), X, y), "model.npz")
    tree = je.fit(key, je.tree(max_leaves=8), X, y)
messages = [str(warning.message) for warning in caught]
assert len(messages) == (0 if has_kernels else 1), messages
assert all("compiler" in message for message in messages), messages
program = jax.jit(lambda X, y: je.fit(key, je.stump(), X, y)).lower(X, y).as_text()
assert ("custom_call @jaxens_" in program) == has_kernels

model = je.load("model.npz")
assert je.evaluate(model, X, y) < 0.05
print(model)
np.save(f"{expected}.npy", [model(X), tree(X)])
if "--compare" in sys.argv:
    np.testing.assert_allclose(np.load("pure.npy"), np.load("kernels.npy"), rtol=1e-5, atol=1e-5)

for extra, use in {"plot": lambda: je.plot, "sklearn": lambda: je.sklearn, "frames": lambda: model(Frame())}.items():
    try:
        use()
    except ModuleNotFoundError as error:
        assert f"jaxens[{extra}]" in str(error), error
    else:
        raise AssertionError(f"{extra} is installed")
