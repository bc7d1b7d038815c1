"""The leaf that each row reaches in each tree."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxens.api.model import Model, anonymous, predictor, query_for
from jaxens.api.placement import map_rows, needs_mapping
from jaxens.api.precision import in_model_precision
from jaxens.core.checks import ArrayLike
from jaxens.core.programs import bounded_jit
from jaxens.core.pytree import is_traced


@in_model_precision
def leaf_indices(model: Model, X: ArrayLike) -> Any:
    """Find the leaf that each row reaches in each tree.

    Args:
        model: A tree of any kind; a forest, booster or AdaBoost of trees; or an average of those.
        X: Features, of shape `(n, columns)`, or a data frame with the training columns.

    Returns:
        Integers of shape `(n, trees)`, which index each tree's `leaf_values`. The trees come by member or by round, and
        within a round by score. A tree that takes no part in predictions, such as one after a booster's best round,
        gets -1, and so does every tree of a model that is not `valid`.

    Example:
        >>> X, y = np.arange(4.0)[:, None], np.array([0.0, 0.0, 2.0, 2.0])
        >>> model = je.fit(jax.random.key(0), je.boosting(je.stump(), n_rounds=3), X, y)
        >>> je.leaf_indices(model, [[0.0], [3.0]]).tolist()
        [[0, 0, 0], [1, 1, 1]]
    """
    if needs_mapping(X):
        return map_rows(_leaf_indices, anonymous(model), X)
    return _leaf_indices(model, X)


def _leaf_indices(model: Model, X: ArrayLike) -> Any:
    leaves = query_for(model, X).run(_find_leaves, (predictor(model), model.valid))
    return jnp.asarray(leaves) if isinstance(X, jax.Array) or is_traced(leaves) else np.array(leaves)


@bounded_jit
def _find_leaves(model_and_valid: tuple[Model, Array], X: Array, offset: None) -> Array:
    model, valid = model_and_valid
    # One row of zeros still gives the number of trees.
    rows = X if len(X) else jnp.zeros((1, *X.shape[1:]), X.dtype)
    leaves = model.learner._leaf_indices(model.params, rows)[:, : len(X)]
    return jnp.where(valid, leaves.T, -1).astype(jnp.int32)
