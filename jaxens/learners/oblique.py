"""Trees that split on linear combinations of columns."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxens.core import settings
from jaxens.core.data import Data
from jaxens.core.factory import factory, takes_settings_of
from jaxens.core.learner import Learner
from jaxens.core.loss import Loss
from jaxens.core.numerics.arrays import take
from jaxens.core.numerics.scaling import Missingness, Scaler
from jaxens.core.pytree import Struct, static
from jaxens.core.settings import FeatureCount
from jaxens.learners.leaves import check_leaf_values
from jaxens.learners.tree import BaseTree, check_feature_matrix, fields_of, tree
from jaxens.trees.binning import Bins, bin_features
from jaxens.trees.nodes import FittedTree
from jaxens.trees.predict import find_oblique_leaves
from jaxens.trees.problem import Oblique, Problem


class FittedOblique(Struct):
    """A fitted oblique tree.

    Attributes:
        scaler: Imputes and standardises the columns.
        tree: The tree, whose hyperplanes are in terms of `scaler.features(X)`.
    """

    scaler: Scaler
    tree: FittedTree

    @property
    def n_leaves(self) -> Array:
        return self.tree.n_leaves

    def find_leaves(self, X: Array) -> Array:
        return find_oblique_leaves(self.tree.nodes, self.scaler.features(X))


class _Prepared(NamedTuple):
    """The standardised features, and their bins for splits on a single column."""

    scaler: Scaler
    features: Array
    bins: Bins


class ObliqueTree(BaseTree):
    n_projections: int = static(default=8)

    def prepare(self, data: Data) -> _Prepared:
        check_feature_matrix(data.X)
        scaler = Scaler.fit(data.X, data.weights, data.kinds, Missingness.of(data.X))
        features = scaler.features(data.X)
        return _Prepared(scaler, features, bin_features(features, data.weights, self.n_bins))

    def problem(self, key: Array, prepared: Any, data: Data, loss: Loss) -> Problem:
        n_rows, n_columns = prepared.features.shape
        if self.max_features is not None:
            n_columns = settings.features_drawn(self.max_features, data.X.shape[1])
        # The grower's features are a node's candidate directions: the ridge regression, the random projections and the
        # single columns. Each node bins them afresh, so these bins only give the shapes.
        n_candidates = 1 + self.n_projections + n_columns
        codes = jnp.zeros((n_rows, n_candidates), np.min_scalar_type(self.n_bins))
        # With an odd number of bins, the mean is not an edge.
        odd_n_bins = self.n_bins | 1
        candidate_bins = Bins(codes, jnp.zeros((n_candidates, 1 + odd_n_bins)), may_be_missing=False)
        problem = BaseTree.problem(self.replace(max_features=None), key, candidate_bins, data, loss)
        return problem.replace(oblique=Oblique(prepared.features, prepared.bins, n_columns, self.n_projections))

    def fit(self, key: Array, prepared: _Prepared, data: Data, loss: Loss) -> FittedOblique:
        data, loss = data.uncoupled(loss)
        fitted, _ = self.grow(self.problem(key, prepared, data, loss), data)
        return FittedOblique(prepared.scaler, fitted)

    def check_fit(self, params: FittedOblique, data: Data, loss: Loss) -> None:
        check_leaf_values(params.tree.leaf_values, loss)

    def _refit(self, key: Array, params: FittedOblique, data: Data, loss: Loss) -> FittedOblique:
        data, loss = data.uncoupled(loss)
        leaf = params.find_leaves(lax.stop_gradient(data.X))
        return params.replace(tree=self._with_new_leaves(params.tree, leaf, data, loss))

    def _leaf_indices(self, params: FittedOblique, X: Array) -> Array:
        return params.find_leaves(X)[None]

    def predict(self, params: FittedOblique, X: Array) -> Array:
        return take(params.tree.leaf_values, params.find_leaves(X))


@factory
@takes_settings_of(tree, only=[field.name for field in dataclasses.fields(BaseTree)])
def oblique_tree(
    *, max_features: FeatureCount | None = None, n_bins: int = 255, n_projections: int = 8, **tree_settings: Any
) -> Learner:
    """A tree that splits on linear combinations of columns, whatever their units.

    With `z` the standardised columns of a row, the row goes right at a node if:

        sum(slopes * z[columns]) > threshold

    Each node tries a ridge regression of its gradients, `n_projections` random combinations of two or three columns,
    and each column alone. NaN becomes the column's mean, and its indicator is one more column.

    Args:
        max_features: How many columns each node draws, among those that vary in it, to make its candidates from: a
            count, a fraction or a name, as in `tree`.
        n_bins: The most bins along each candidate direction.
        n_projections: The number of random combinations of columns that each node tries, which may be 0.
        **tree_settings: Those of `tree`.

    Returns:
        A learner. `model.params` has the scalar `n_leaves`.

    Example:
        >>> X = np.random.default_rng(0).normal(size=(200, 2))
        >>> y = X[:, 0] > X[:, 1]
        >>> model = je.fit(jax.random.key(0), je.oblique_tree(max_depth=1), X, y, loss=je.losses.logistic())
        >>> je.predict_labels(model, [[2.0, 1.0], [1.0, 2.0], [-1.0, -2.0]]).tolist()
        [True, False, True]

    References:
        Murthy, Kasif and Salzberg (1994). A system for induction of oblique decision trees. Journal of Artificial
        Intelligence Research 2. It describes the model, and searches for the directions in another way.
    """
    shared = fields_of(BaseTree, tree(max_features=max_features, n_bins=n_bins, **tree_settings))
    return ObliqueTree(**shared, n_projections=settings.count("n_projections", n_projections, least=0))


@factory
@takes_settings_of(oblique_tree, without=["max_depth"])
def oblique_stump(**tree_settings: Any) -> Learner:
    """An oblique tree with one split: `oblique_tree(max_depth=1)`.

    Args:
        **tree_settings: Those of `oblique_tree`.

    Returns:
        A learner whose parameters are those of `oblique_tree`.
    """
    return oblique_tree(max_depth=1, **tree_settings)
