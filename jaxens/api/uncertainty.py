"""Predictive uncertainty: its aleatoric and epistemic parts, and the quantiles of a quantile forest."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxens.api.model import Model, anonymous, part_of, postprocess, predictor, query_for, require_part
from jaxens.api.placement import map_rows, needs_mapping
from jaxens.api.precision import in_model_precision
from jaxens.core import settings
from jaxens.core.blocks import map_row_blocks
from jaxens.core.checks import ArrayLike
from jaxens.core.interfaces import Bagged, LeafQuantiles
from jaxens.core.likelihood import as_likelihood
from jaxens.core.loss import add_offset
from jaxens.core.numerics.sums import weighted_mean
from jaxens.core.programs import bounded_jit
from jaxens.core.pytree import brief
from jaxens.core.settings import Number
from jaxens.core.walk import Part
from jaxens.data.exact_targets import restore_quantiles
from jaxens.data.shift import Shift


class Uncertainty(NamedTuple):
    """An ensemble's mean prediction, and the two parts that add up to its total uncertainty.

    Attributes:
        mean: The mean of the members' predictions.
        aleatoric: The noise in the target, which more data would not remove.
        epistemic: The members' disagreement: how much one member varies, and not how much their mean does.
    """

    mean: Any
    aleatoric: Any
    epistemic: Any


@in_model_precision
def uncertainty(model: Model, X: ArrayLike, *, offset: ArrayLike | None = None) -> Uncertainty:
    """Split the uncertainty of a bagged or deep ensemble into its aleatoric and epistemic parts.

    For class probabilities `p` the parts are entropies `H` in nats, and otherwise they are variances. Each `mean` and
    `variance` here is over the members:

        classes:    aleatoric = mean(H(p))                 epistemic = H(mean(p)) - aleatoric
        otherwise:  aleatoric = mean(predicted variance)   epistemic = variance(predicted mean)

    `aleatoric` is NaN under a loss that predicts no variance, such as squared error: fit under `normal()` to get one.

    `epistemic` is the variance of one member. It estimates the error of the mean only if each member is itself a good
    model, as a bagged `linear` or booster is. A forest's trees each fit the noise, so theirs is mostly that noise: it
    is several times too large, and does not fall with more rows. No ensemble's includes a bias that its members share.

    Args:
        model: An ensemble whose members differ by chance, such as `bagging`, a forest or `deep_ensemble`.
        X: Features, of shape `(n, columns)`, or a data frame with the training columns.
        offset: Added to the scores, and of their shape: `(n,)` or `(n, n_scores)`. The default is 0.

    Returns:
        A named tuple `(mean, aleatoric, epistemic)` of arrays of shape `(n,)`. Under `softmax`, `mean` is
        `(n, classes)`. With several outputs or quantiles, all three have a column for each.

    Example:
        >>> X, y = np.zeros((400, 1)), np.tile([-2.0, 2.0], 200)
        >>> model = je.fit(jax.random.key(0), je.bagging(je.constant()), X, y, loss=je.losses.normal())
        >>> [round(abs(float(part[0])), 1) for part in je.uncertainty(model, X[:1])]
        [0.0, 4.0, 0.0]

    References:
        Depeweg, Hernández-Lobato, Doshi-Velez and Udluft (2018). Decomposition of uncertainty in Bayesian deep learning
        for efficient and risk-sensitive learning. ICML.
    """
    if needs_mapping(X):
        return map_rows(_uncertainty, anonymous(model), X, offset)
    return _uncertainty(model, X, offset)


def _uncertainty(model: Model, X: ArrayLike, offset: ArrayLike | None) -> Uncertainty:
    query = query_for(model, X, offset)
    mean, aleatoric, epistemic = query.run(_decompose, predictor(model))
    mean = postprocess(model, X, mean, query.valid, origins=query.origins)
    aleatoric = postprocess(model, X, aleatoric, query.valid, shift=False)
    epistemic = postprocess(model, X, epistemic, query.valid, shift=False)
    if as_likelihood(model.loss).predicts_spread:
        # The other columns describe the spread.
        mean = mean[:, 0]
    return Uncertainty(mean, aleatoric, epistemic)


@bounded_jit
def _decompose(model: Model, X: Array, offset: Array | None) -> tuple[Array, ...]:
    """The members' mean prediction, the aleatoric uncertainty and the epistemic uncertainty."""
    message = "uncertainty needs members that differ by chance, as in bagging, a forest or deep_ensemble"
    part = require_part(model, X, Bagged, message)
    loss = model.loss
    member_weights = part.learner.member_weights(part.params)

    def decompose_block(block: tuple[Array, Array | None]) -> tuple[Array, ...]:
        X, offset = block
        predictions = part.learner.predict_members(part.params, X)
        predictions = jax.vmap(partial(add_offset, loss), in_axes=(0, None))(predictions, offset)
        mean = weighted_mean(predictions, member_weights)
        aleatoric, epistemic = as_likelihood(loss).uncertainty(predictions, member_weights)
        return mean, aleatoric, epistemic

    return map_row_blocks(decompose_block, (part.X, offset), len(member_weights) * loss.n_scores)


@in_model_precision
def predict_quantiles(model: Model, X: ArrayLike, levels: Number | Sequence[float]) -> Any:
    """Predict quantiles of the target with a `quantile_forest`, at levels chosen after fitting.

    The quantile at level `q` is the smallest training target `t` with `F(t | x) >= q`, where `F` averages, over the
    trees, the empirical distribution function of the leaf that `x` falls in.

    Args:
        model: A fitted `quantile_forest`.
        X: Features, of shape `(n, columns)`, or a data frame with the training columns.
        levels: One level, or a sequence of `Q` levels, each from 0 to 1.

    Returns:
        Quantiles of shape `(n,)` for one level, and `(n, Q)` for a sequence. For host input they are the training
        targets with all their digits. A JAX array holds them rounded away from the median.

    Example:
        >>> X, y = np.zeros((40, 1)), np.tile([1.0, 5.0], 20)
        >>> model = je.fit(jax.random.key(0), je.quantile_forest(n_members=4, max_depth=1), X, y)
        >>> je.predict_quantiles(model, X[:1], [0.1, 0.9]).tolist()
        [[1.0, 5.0]]

    References:
        Meinshausen (2006). Quantile regression forests. Journal of Machine Learning Research 7.
    """
    quantile_levels = settings.number("levels", levels, "from 0 to 1", lambda x: (x >= 0) & (x <= 1), max_ndim=1)
    if needs_mapping(X):
        return map_rows(_quantiles, (model, quantile_levels), X)
    return _quantiles((model, quantile_levels), X)


def leaf_quantiles(model: Model, X: Array, quantile_levels: Array) -> Array | None:
    """Quantiles of shape `(n, len(quantile_levels))`, or None unless the model is a quantile forest."""
    forest = part_of(model, X).find(Bagged)
    if forest is None:
        return None
    stack = forest.learner.member_stack(forest.params)
    member = Part(stack.learner, stack.member(0), forest.X).find(LeafQuantiles)
    if member is None:
        return None
    return member.learner.quantiles(stack.params, stack.weights, forest.X, quantile_levels)


def _quantiles(model_and_quantile_levels: tuple[Model, Array], X: ArrayLike) -> Any:
    model, quantile_levels = model_and_quantile_levels
    raw = query_for(model, X).run(_leaf_quantiles, (predictor(model), quantile_levels))
    quantiles = add_target_shift(model, postprocess(model, X, raw, shift=False))
    exact_targets = model._schema.exact_targets
    return quantiles if exact_targets is None else restore_quantiles(exact_targets, raw, quantiles, quantile_levels)


@bounded_jit
def _leaf_quantiles(model_and_quantile_levels: tuple[Model, Array], X: Array, offset: None) -> Array:
    model, quantile_levels = model_and_quantile_levels
    quantiles = leaf_quantiles(model, X, quantile_levels.reshape(-1))
    if quantiles is None:
        raise TypeError(f"predict_quantiles needs a quantile_forest, but the model is of {brief(model.learner)}")
    return quantiles.reshape(len(X), *quantile_levels.shape)


def add_target_shift(model: Model, values: Any) -> Any:
    """Values in the units of a one-column `y`, moved back by any shift that the fit made."""
    shift = model._schema.target_shift
    if shift is None:
        return values
    if isinstance(values, np.ndarray):
        return values + shift.origin if shift.origin.any() else values
    return _add_shift_on_device(values, shift)


@bounded_jit
def _add_shift_on_device(values: Array, shift: Shift) -> Array:
    return values.astype(float) + shift.low + shift.high
