"""Feature importance, by split gain and by permutation."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxens.api.model import Model, host_features, postprocess
from jaxens.api.precision import in_model_precision
from jaxens.api.predict import evaluate, oob_evaluate
from jaxens.core import checks, settings
from jaxens.core.checks import ArrayLike
from jaxens.core.modes import standard_modes
from jaxens.core.platforms import placed_like
from jaxens.core.pytree import PyTree, Struct, static
from jaxens.data.rows import target_arrays
from jaxens.explain._gains import gain_shares
from jaxens.explain._shuffles import count_copies, shuffle_by_weight
from jaxens.metrics._metric import Metric
from jaxens.metrics._names import metric_or_function


class Importance(Struct):
    """How much a model relies on each column.

    Attributes:
        values: `(columns,)`, the fraction of the total gain, or how much the shuffles worsen the loss or metric.
        spread: `(columns,)`, the standard deviation over the shuffles, or None for gains.
        names: The columns' names, or their positions.
        measure: What the values are, such as `"share of gain"` or `"fall in auc when shuffled"`.
    """

    values: Any
    spread: Any
    names: tuple[Any, ...] = static()
    measure: str | None = static(default=None)


@in_model_precision
def gain_importance(model: Model) -> Importance:
    """Each column's fraction of the total split gain, which is also known as the mean decrease in impurity.

    With `H` the row weight on one side of a split (in boosting, the sum of hessians), and `m` the weighted mean of
    that side's leaf values:

        gain = H_left * H_right / (H_left + H_right) * |m_left - m_right| ** 2

    A tree's gains count in proportion to its weight in the ensemble. They are measured on the training rows, and so are
    biased towards columns with many distinct values.

    In a stack or an average, each member's fractions count in proportion to its weight. A member with no such splits,
    such as a network, gives each column's fraction of its mean squared SHAP value, over rows like the training rows. So
    does a whole stack whose meta-learner has no weights.

    Args:
        model: A fitted axis-aligned tree; a forest, booster or AdaBoost of them; or any stack, selection, calibration,
            cross-fit or average.

    Returns:
        An `Importance`, whose `values` have shape `(columns,)` and add up to 1, or are 0 if nothing was split. Its
        `spread` is None.

    Example:
        >>> X = np.array([[0.0, 0.0], [0.0, 1.0], [1.0, 0.0], [1.0, 1.0]])
        >>> model = je.fit(jax.random.key(0), je.tree(), X, 4 * X[:, 0] + 2 * X[:, 1])
        >>> [round(float(value), 3) for value in je.explain.gain_importance(model).values]
        [0.8, 0.2]

    References:
        Friedman (2001). Greedy function approximation: a gradient boosting machine. Annals of Statistics 29.
    """
    with standard_modes(), placed_like(model):
        shares = gain_shares(model)
    values = postprocess(model, None, shares, shift=False)
    return Importance(values, spread=None, names=model._schema.table.labels, measure="share of gain")


def permutation_importance(
    key: Array,
    model: Model,
    X: ArrayLike,
    y: PyTree,
    weights: ArrayLike | None = None,
    *,
    offset: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    metric: Metric | str | Callable[..., Any] | None = None,
    n_repeats: int = 5,
    out_of_bag: bool = False,
) -> Importance:
    """How much the loss rises when each column is shuffled among the rows, for any model.

        importance[j] = mean over shuffles of evaluate(model, X with column j shuffled, y) - evaluate(model, X, y)

    Correlated columns that can substitute for each other all look unimportant. It runs on the host, outside `jit`.

    Args:
        key: A random key, for the shuffles.
        model: A fitted model.
        X: Rows that the model has not seen or, with `out_of_bag`, its training rows, of shape `(n, columns)`.
        y: Their targets, as in `fit`.
        weights: The rows' weights, of shape `(n,)`. They count as rows in the shuffles as well as in the loss, so a
            row of weight 3 gives its value to three rows.
        offset: Added to each row's scores, as in `predict`.
        groups: Each row's query, of shape `(n,)`, for `ndcg` and `lambdarank`. A column is shuffled across all queries.
        metric: One of `metrics` or its name, in place of the loss. If higher is better, the importance is its fall. A
            plain function `(predictions, y, weights)` is taken for a loss.
        n_repeats: The number of shuffles of each column.
        out_of_bag: For a bagged model, predict each row by the members that did not see it, as `oob_evaluate` does.

    Returns:
        An `Importance`, whose `values` and `spread` are the mean and the standard deviation over the shuffles, each of
        shape `(columns,)`.

    Example:
        >>> X = np.random.default_rng(0).normal(size=(50, 2))
        >>> model = je.fit(jax.random.key(0), je.stump(), X, X[:, 0])
        >>> (je.explain.permutation_importance(jax.random.key(1), model, X, X[:, 0]).values > 0.1).tolist()
        [True, False]

    References:
        Breiman (2001). Random forests. Machine Learning 45.
    """
    features = host_features(model, X)
    n_repeats = settings.count("n_repeats", n_repeats)
    row_weights, _ = checks.weights("weights", weights, len(features))
    row_weights = row_weights.astype(float)
    out_of_bag = settings.flag("out_of_bag", out_of_bag)
    evaluate_fn = oob_evaluate if out_of_bag else evaluate
    measure = metric_or_function(metric)
    sign = -1 if isinstance(measure, Metric) and measure.higher_is_better else 1

    def loss_on(features: np.ndarray) -> float:
        return sign * float(evaluate_fn(model, features, y, weights, offset=offset, groups=groups, metric=measure))

    # This also checks the rows as the user gave them.
    baseline = loss_on(features)

    # Shuffling the only column that varies would look like rows out of order.
    model = model.replace(_seen_rows=None)

    # Bags are recorded row by row, copies would take places in a query, a user's metric may read other arrays of the
    # rows, and a user's loss of all the rows may take time in the square of their number.
    is_built_in = measure is None or (isinstance(measure, Metric) and measure._is_compiled)
    may_copy = not out_of_bag and groups is None and is_built_in and not model.loss.traits.sees_unweighted_rows
    if may_copy and (n_copies := count_copies(row_weights)).max() > 1:
        source = np.repeat(np.arange(len(features)), n_copies)
        arrays = features, target_arrays("y", y, len(features)), None if offset is None else np.asarray(offset)
        features, y, offset = jax.tree.map(lambda array: array[source], arrays)
        weights = row_weights = row_weights[source] / n_copies[source]
        baseline = loss_on(features)

    rows = np.flatnonzero(row_weights > 0)
    shuffles = [rows[shuffle_by_weight(subkey, row_weights[rows])] for subkey in jax.random.split(key, n_repeats)]

    def shuffled_loss(column: int, shuffle: np.ndarray) -> float:
        shuffled = features.copy()
        shuffled[rows, column] = features[shuffle, column]
        return loss_on(shuffled)

    losses = [[shuffled_loss(column, shuffle) for shuffle in shuffles] for column in range(features.shape[1])]
    increases = np.array(losses) - baseline
    name = "loss" if measure is None else measure.name if isinstance(measure, Metric) else "the metric"
    text = f"{'fall' if sign < 0 else 'rise'} in {name} when shuffled"
    return Importance(increases.mean(1), spread=increases.std(1), names=model._schema.table.labels, measure=text)
