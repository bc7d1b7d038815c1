"""SHAP values of any model."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxens.api.model import Model, postprocess, predictions_of, predictor, query_for, scores_of
from jaxens.api.precision import in_model_precision
from jaxens.core import settings
from jaxens.core.blocks import count_cores, even_block, tuned_for_cpu
from jaxens.core.checks import ArrayLike
from jaxens.core.extras import needing
from jaxens.core.keys import checked_key
from jaxens.core.modes import standard_modes
from jaxens.core.numerics.arrays import divide
from jaxens.core.platforms import is_emulating, placed_like
from jaxens.core.programs import bounded_jit
from jaxens.core.pytree import Struct, is_addressable, is_staged, is_traced, static
from jaxens.data.padding import first_rows, with_copied_rows, with_less_padding
from jaxens.data.schema import is_x64_enabled
from jaxens.explain._background import Background, default_background, given_background
from jaxens.explain._games import Additive, Game, shapley
from jaxens.explain._model_game import Request, game_of, natural_scale, needs_background
from jaxens.explain._parts import on_host, root_part
from jaxens.explain._values import ColumnValues

N_SAMPLES = 24


class Shap(Struct):
    """SHAP values, which divide each row's output among the columns.

    `base_value + values.sum(1)` is each row's prediction or its score, as `scale` says.

    Attributes:
        values: `(n, columns)`, or `(n, columns, scores)`.
        base_value: The output when no column is known: a scalar, or `(scores,)`.
        features: `(n, columns)`, the rows that were explained, with codes for categories.
        names: The columns' names, or their positions.
        categorical: The positions of the columns that hold categories.
        scale: `"predictions"` if they add up to `predict`, or `"scores"` if they add up to `predict_scores`.
        output_names: If there are several outputs, their classes or else their positions. Otherwise None.
    """

    values: Any
    base_value: Any
    features: Any
    names: tuple[Any, ...] = static()
    categorical: tuple[int, ...] = static()
    scale: str = static(default="predictions")
    output_names: tuple[Any, ...] | None = static(default=None)
    _columns: ColumnValues | None = None

    def to_explanation(self) -> Any:
        """The same values as a `shap.Explanation`, for the plots of the `shap` package. It needs the `shap` extra.

        Returns:
            An explanation with a base value for each row. Its `data` are numbers, with codes for categories, and its
            `display_data` have the levels and dates themselves.

        Example:
            >>> X = np.array([[0.0], [1.0]])
            >>> shap = je.explain.shap_values(je.fit(jax.random.key(0), je.stump(), X, 4 * X[:, 0]), X)
            >>> shap.to_explanation().base_values.tolist()  # doctest: +SKIP
            [2.0, 2.0]
        """
        with needing("shap", "to_explanation"):
            from shap import Explanation

        values, features = np.asarray(self.values, float), np.asarray(self.features, float)
        data, display_data = features, None
        if self._columns is not None and features.ndim == 2:
            data, display_data = self._columns.numbers(features), self._columns.for_display(features)
        return Explanation(
            values,
            base_values=np.repeat(np.asarray(self.base_value, float)[None], len(values), 0),
            data=data,
            display_data=display_data,
            feature_names=[f"column {name}" if isinstance(name, int) else str(name) for name in self.names],
            output_names=None if self.output_names is None else list(map(str, self.output_names)),
        )


@in_model_precision
def shap_values(
    model: Model,
    X: ArrayLike,
    *,
    background: ArrayLike | None = None,
    key: Array | None = None,
    n_samples: int = N_SAMPLES,
) -> Shap:
    """The SHAP values of any model: what each column adds to each row's output.

    For a row, let `v(S)` be the expected output if only the columns in the set `S` are known. With `p` columns:

        values[j] = sum over S without j of |S|! * (p - |S| - 1)! / p! * (v(S + {j}) - v(S))

    - In an axis-aligned tree, a split on an unknown column is followed both ways, in proportion to the training rows
      that took each. The values are exact.
    - In any other learner, the unknown columns take their values from the `background`. The values are exact for
      `linear`, and otherwise sampled.
    - An ensemble that averages or adds its members does the same with their values. If it is not linear in them, as
      when it averages boosters' probabilities, `v(S)` is its output when each member gives its base value plus its
      values of the columns in `S`.

    They always add up to the output, without any offset. It works under `jit`.

    Args:
        model: A fitted model.
        X: The rows to explain, of shape `(n, columns)`. The time is proportional to their number.
        background: Rows like `X`, such as some training rows. Trees do not use them. By default they are made up from
            what the model records of each training column or, if it records nothing, they are `X`.
        key: A random key, for sampling. By default `jax.random.key(0)`.
        n_samples: How many background rows sampling uses. Each comes with a random order of the columns, and costs
            `2 * p` predictions of each row. With at most 6 columns, every set `S` is evaluated in place of that.

    Returns:
        A `Shap`, with `values` of shape `(n, columns)` and a scalar `base_value`. Under a loss with several scores,
        each has a last axis for them. Its `scale` says whether they add up to predictions or to scores.

    Example:
        >>> X = np.array([[0.0, 0.0], [0.0, 1.0], [1.0, 0.0], [1.0, 1.0]])
        >>> shap = je.explain.shap_values(je.fit(jax.random.key(0), je.tree(), X, 4 * X[:, 0] + 2 * X[:, 1]), X[3:])
        >>> shap.base_value.tolist(), shap.values.round(5).tolist(), shap.scale
        (3.0, [[2.0, 1.0]], 'predictions')

    References:
        Lundberg, Erion, Chen and others (2020). From local explanations to global understanding with explainable AI for
        trees. Nature Machine Intelligence 2.

        Štrumbelj and Kononenko (2014). Explaining prediction models and individual predictions with feature
        contributions. Knowledge and Information Systems 41.
    """
    rows = query_for(model, X)
    n_samples = settings.count("n_samples", n_samples, most=10**6)
    with standard_modes(), placed_like((X, model, background)):
        key = jax.random.key(0) if key is None else checked_key(key)
        part, features = root_part(model), first_rows(rows.features, rows.n_rows)
        rows_key, orders_key = jax.random.split(key)
        reference = None if background is None else given_background(model, background, rows_key, n_samples)
        explained = with_less_padding(rows.features, rows.n_rows) if rows.n_rows else part.X
        if not needs_background(part):
            reference = None
        elif reference is None:
            reference = default_background(model, part, features, rows_key, n_samples)
        scale = natural_scale(part, model.loss)
        explanation = explain_rows(predictor(model), explained, reference, orders_key, scale, n_samples)
    table = model._schema.table
    return Shap(
        values=postprocess(model, X, first_rows(explanation.values, rows.n_rows), shift=False),
        base_value=postprocess(model, X, explanation.base),
        features=features,
        names=table.labels,
        categorical=tuple(table.categorical),
        scale=scale,
        output_names=output_names(model),
        _columns=ColumnValues.of(model),
    )


def output_names(model: Model) -> tuple[Any, ...] | None:
    if not model.loss.score_shape:
        return None
    n_outputs, classes = model.loss.n_scores, model.classes
    is_by_class = classes is not None and model.loss.traits.couples_by_logsumexp and len(classes) == n_outputs
    return tuple(classes.tolist()) if classes is not None and is_by_class else tuple(range(n_outputs))


def explain_rows(
    model: Model, X: Any, background: Background | None, key: Array, scale: str, n_samples: int
) -> Additive:
    """For features as learners see them. On the host they go in blocks, which bounds the memory."""
    is_on_host = is_addressable((model, X, background, key)) and not is_staged()
    if is_traced((model, X, background)):
        model, X, background = lax.stop_gradient((model, X, background))
    explain = partial(_explain_block, model.replace(params=on_host(model.params)), background, key, scale, n_samples)
    most = 256 if tuned_for_cpu() else 2**13
    if not is_on_host or len(X) <= most:
        return explain(X)
    size = even_block(len(X), most)
    rows = np.asarray(X)
    first, *others = (with_copied_rows(rows[start : start + size], size) for start in range(0, len(X), size))
    config: Any = jax.config
    x64, device = is_x64_enabled(), config.jax_default_device

    def values_of(block: np.ndarray) -> np.ndarray:
        return np.asarray(explain(block).values)

    def explain_in_thread(block: np.ndarray) -> np.ndarray:
        # Threads do not inherit JAX's contexts.
        with jax.enable_x64(x64), jax.default_device(device), standard_modes():
            return values_of(block)

    # The first block compiles. On a CPU, each call then keeps one core busy.
    explanation = explain(first)
    if tuned_for_cpu() and not is_emulating():
        with ThreadPoolExecutor(count_cores()) as pool:
            other_values = list(pool.map(explain_in_thread, others))
    else:
        other_values = list(map(values_of, others))
    return explanation.replace(values=np.concatenate([explanation.values, *other_values])[: len(X)])


def _explain_block(
    model: Model, background: Background | None, key: Array, scale: str, n_samples: int, X: Any
) -> Additive:
    if background is None:
        # Only the number of draws matters then.
        all_rows, n_background, draws = X, 0, np.zeros(n_samples, np.int32)
    else:
        all_rows, n_background = jnp.concatenate([X, *background]), len(background.rows)
        draws = np.arange(len(X) + n_background, len(all_rows), dtype=np.int32)
    members_key, own_key = jax.random.split(key)
    request = Request(model.loss, members_key, jnp.asarray(draws), jnp.asarray(draws), len(X), n_background, scale)
    game = game_of(model.learner, model.params, all_rows, request)
    if isinstance(game, Additive):
        return game
    outputs = (scores_of if scale == "scores" else predictions_of)(model, X, None)
    return _adding_up_to(outputs, shapley(game, own_key, len(draws)), game)


@bounded_jit
def _adding_up_to(outputs: Array, explanation: Additive, game: Game) -> Additive:
    """A member's values add up to its output but for rounding, which a link or a tied vote can magnify."""
    values = explanation.values
    matters = game.matters().reshape(*values.shape[:2], *(1,) * (values.ndim - 2))
    sizes = jnp.where(values.any(1, keepdims=True), jnp.abs(values), matters)
    remainders = outputs - explanation.base[None] - values.sum(1)
    return explanation.replace(values=values + remainders[:, None] * divide(sizes, sizes.sum(1, keepdims=True)))
