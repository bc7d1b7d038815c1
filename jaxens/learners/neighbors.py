"""Nearest neighbours, under a plain, a given or a learned distance."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxens.core import settings
from jaxens.core.blocks import map_row_blocks
from jaxens.core.capabilities import Capabilities
from jaxens.core.data import Data
from jaxens.core.factory import factory
from jaxens.core.learner import Learner
from jaxens.core.loss import Loss, best_constants
from jaxens.core.messages import warn
from jaxens.core.numerics.arrays import divide, pad_rows, per_row, take, take_rows
from jaxens.core.numerics.scaling import Missingness, Scaler
from jaxens.core.numerics.segments import Row, sum_over_lists
from jaxens.core.programs import bounded_jit
from jaxens.core.pytree import PyTree, Struct, as_pytree_function, format_call, static
from jaxens.core.refitting import check_capacity, with_last_repeated
from jaxens.core.settings import Number, optional
from jaxens.core.stepping import SteppedLearner
from jaxens.learners.embedding import Embedding, Episodes, as_vectors
from jaxens.learners.neighbor_search import find_nearest, values_per_query
from jaxens.learners.network import Apply, Init, initial_parameters
from jaxens.learners.optimizer import Optimizer, OptimizerLike, adam

_N_EPISODES, _N_WAYS, _N_SHOTS = 1000, 32, 4


class FittedNeighbors(Struct):
    """The training rows, as the points between which distance is measured.

    Attributes:
        points: `(n, length)`, the training rows after scaling or embedding.
        rows: Their targets and offsets.
        weights: `(n,)`, their weights.
        curvature: `(n,)`, their hessians in a boosting round, and otherwise None.
        scaler: Imputes and scales the columns.
        embedding: The learned function from rows to points, or None.
        train_loss: `(n_episodes,)`, each episode's loss, or None if nothing was learned.
        loss: What a prediction minimises over the neighbours.
    """

    points: Array
    rows: Row
    weights: Array
    curvature: Array | None
    scaler: Scaler
    embedding: Embedding | None
    train_loss: Array | None
    loss: Loss


class _State(NamedTuple):
    """The last two fields are None unless the embedding is learned."""

    key: Array
    scaler: Scaler
    embedding: Embedding | None = None
    optimizer_state: PyTree = None


class Neighbors(SteppedLearner):
    """A step is an episode of training the embedding. If none is learned, the one step does nothing."""

    n_neighbors: int = static(default=5)
    weighting: str = static(default="uniform")
    embed: Callable[[Array], Array] | None = None
    episodes: Episodes | None = None

    @property
    def capabilities(self) -> Capabilities:
        is_plain = self.embed is None and self.episodes is None
        return Capabilities(honours_offset=True, honours_curvature=True, allows_shifts=is_plain)

    def prepare(self, data: Data) -> Missingness:
        return Missingness.of(data.X)

    def count_steps(self, data: Data) -> int:
        return 1 if self.episodes is None else self.episodes.n_episodes

    def init(self, key: Array, prepared: Missingness, data: Data, loss: Loss) -> _State:
        if loss.traits.couples_rows:
            raise ValueError(f"{loss} couples rows, so a few neighbours have no best constant under it")
        scaler = Scaler.fit(data.X, data.weights, data.kinds, prepared)
        if self.episodes is None:
            return _State(key, scaler)
        key, init_key = jax.random.split(key)
        parameters = initial_parameters(self.episodes.init, init_key, data.replace(X=scaler.imputed(data.X)))
        embedding = Embedding(self.episodes.apply, parameters, scaler)
        return _State(key, scaler, embedding, self.episodes.optimizer.init(parameters))

    def steps(
        self, state: _State, indices: Array, prepared: Missingness, data: Data, loss: Loss
    ) -> tuple[_State, Array | None]:
        if self.episodes is None:
            return state, None
        assert state.embedding is not None
        embedding, optimizer_state, losses = self.episodes.train(
            state.key, state.embedding, state.optimizer_state, indices, data, loss
        )
        return state._replace(embedding=embedding, optimizer_state=optimizer_state), losses

    @bounded_jit
    def finish(self, state: _State, outputs: Array | None, data: Data, loss: Loss) -> FittedNeighbors:
        return FittedNeighbors(
            points=self._points(state.scaler, state.embedding, data.X),
            rows=Row(data.y, data.offset),
            weights=data.weights,
            curvature=data.curvature,
            scaler=state.scaler,
            embedding=state.embedding,
            train_loss=outputs,
            loss=loss,
        )

    def _refit(self, key: Array, params: FittedNeighbors, data: Data, loss: Loss) -> FittedNeighbors:
        capacity = len(params.points)
        check_capacity("neighbors", len(data.X), capacity)
        prepared = Missingness(params.scaler.has_indicators)
        # A learned embedding trains on.
        state = self.init(key, prepared, data, loss)._replace(embedding=params.embedding)
        indices = jnp.arange(self.count_steps(data), dtype=jnp.int32)
        fitted = self.finish(*self.steps(state, indices, prepared, data, loss), data, loss)
        points, rows, curvature = jax.tree.map(
            lambda leaf: with_last_repeated(leaf, capacity), (fitted.points, fitted.rows, fitted.curvature)
        )
        return fitted.replace(points=points, rows=rows, curvature=curvature, weights=pad_rows(fitted.weights, capacity))

    def check_fit(self, params: FittedNeighbors, data: Data, loss: Loss) -> None:
        if not np.isfinite(np.asarray(params.points)).all():
            raise FloatingPointError("embed gave NaN or infinite vectors; if it is learned, lower the learning rate")

    def predict(self, params: FittedNeighbors, X: Array) -> Array:
        def predict_block(queries: Array) -> Array:
            index, squared_distances = find_nearest(queries, params.points, params.weights, self.n_neighbors)
            neighbor_rows = take_rows(params.rows, index)
            segment_sum = sum_over_lists(neighbor_rows, self._neighbor_weights(params, index, squared_distances))
            has_offset = params.rows.offset is not None
            values = best_constants(params.loss, segment_sum, params.rows.y, has_offset, as_scores=False)
            has_neighbor = jnp.isfinite(squared_distances[:, 0])
            return jnp.where(per_row(has_neighbor, values), values, jnp.nan)

        queries = self._points(params.scaler, params.embedding, X)
        values_per_row = values_per_query(params.points, self.n_neighbors, params.loss.n_scores)
        return map_row_blocks(predict_block, queries, values_per_row)

    def __repr__(self) -> str:
        shown: dict[str, Any] = {"n_neighbors": self.n_neighbors, "weighting": self.weighting, "embed": self.embed}
        if (episodes := self.episodes) is not None:
            shown["embed"] = episodes.init, episodes.apply
            shown |= episodes.optimizer.settings
            shown |= {name: getattr(episodes, name) for name in ("n_episodes", "n_ways", "n_shots")}
        return format_call(neighbors, **shown)

    def _points(self, scaler: Scaler, embedding: Embedding | None, X: Array) -> Array:
        """The vectors between which distance is Euclidean, (rows, length)."""
        if embedding is not None:
            return embedding(X)
        if isinstance(self.embed, Embedding):
            # It imputes with the means of its own training rows.
            return as_vectors(self.embed, X)
        if self.embed is not None:
            return as_vectors(self.embed, scaler.imputed(X))
        # Undo the standardisation, up to one common factor, so that distances are in the units of X.
        scale = scaler.scale.ravel()
        relative_scale = jnp.where(scale > 0, divide(scale, scale.max()), 1)
        factors = [relative_scale, jnp.ones(scaler.n_levels)]
        if scaler.has_indicators:
            # A missing value counts as one standard deviation of its column.
            factors.append(relative_scale)
        return scaler.features(X) * jnp.concatenate(factors)[None]

    def _neighbor_weights(self, params: FittedNeighbors, index: Array, squared_distances: Array) -> Array:
        """Each neighbour's weight in the prediction, (queries, neighbours)."""
        row_weights = jnp.where(jnp.isfinite(squared_distances), take(params.weights, index), 0)
        # Weights count as rows, so the nearer neighbours may use up the whole of `n_neighbors`.
        weight_of_nearer = jnp.cumsum(row_weights, 1) - row_weights
        weights = jnp.clip(self.n_neighbors - weight_of_nearer, 0, row_weights)
        if self.weighting == "distance":
            weights *= _relative_inverse_distances(squared_distances, weights > 0)
        if params.curvature is not None:
            weights *= take(params.curvature, index)
        return weights


def _relative_inverse_distances(squared_distances: Array, is_used: Array) -> Array:
    """The nearest neighbour's distance over each one's own. If some are at distance 0, those get 1 and the rest 0."""
    is_positive = squared_distances > 0
    # The inner masks keep the gradients finite.
    ratios = jnp.where(
        is_positive, squared_distances[:, :1] / jnp.where(is_positive & is_used, squared_distances, 1), 1
    )
    return jnp.where(ratios > 0, jnp.sqrt(jnp.where(ratios > 0, ratios, 1)), 0)


def _warn_if_given(**is_given: bool) -> None:
    if names := ", ".join(name for name, given in is_given.items() if given):
        warn(f"pass embed=(init, apply), or drop {names}: without that pair nothing is trained")


@factory
def neighbors(
    *,
    n_neighbors: int = 5,
    weighting: str = "uniform",
    embed: tuple[Init, Apply] | Callable[[Array], Array] | None = None,
    optimizer: OptimizerLike = adam,
    learning_rate: Number | None = None,
    n_episodes: int = _N_EPISODES,
    n_ways: int = _N_WAYS,
    n_shots: int = _N_SHOTS,
) -> Learner:
    """K-nearest neighbours: predict the constant that minimises the loss of the nearest training rows.

    That is their mean, median or class frequencies, as the loss decides. Distance is Euclidean in the units of `X`; see
    `standardize`. A missing value is imputed by the column's mean and, without `embed`, has an indicator that counts as
    one standard deviation. Memory does not grow with the product of the row counts.

    A learned embedding `f` is trained on episodes: small batches in which each row `i` is predicted from the others by

        attention[i, j] = softmax over j of (log(weights[j]) - |f(X[i]) - f(X[j])| ** 2)

    Args:
        n_neighbors: The most rows in a prediction, and their most total weight: a row of weight 3 is three neighbours.
        weighting: `"uniform"`, or `"distance"` to weight each neighbour in inverse proportion to its distance.
        embed: Measure distance between vectors made from the rows. A function of `X` gives them as they are. A pair
            `(init, apply)`, as for `network`, is trained. The result, `model.params.embedding`, can be the `embed` of a
            fit to new classes, with as little as one row of each.
        optimizer: For a learned embedding, an optax factory or a finished optimiser, as in `network`.
        learning_rate: For a learned embedding, the first learning rate of a factory. By default 0.003.
        n_episodes: For a learned embedding, the number of episodes, each of which is one gradient step.
        n_ways: An episode starts from this many random rows, at least 2.
        n_shots: Each of those brings rows of its class, to make this many, at least 2. For regression, all the
            `n_ways * n_shots` rows are random.

    Returns:
        A learner. `model.params` has the training rows as `points`, of shape `(n, length)`; the learned `embedding`;
        and its `train_loss`, of shape `(n_episodes,)`. The last two are None unless `embed` is a pair.

    Example:
        >>> X, y = np.array([[0.0], [1.0], [10.0], [11.0]]), np.array([1.0, 3.0, 10.0, 20.0])
        >>> je.fit(jax.random.key(0), je.neighbors(n_neighbors=2), X, y)([[0.2], [12.0]]).round(3).tolist()
        [2.0, 15.0]

    References:
        Cover and Hart (1967). Nearest neighbor pattern classification. IEEE Transactions on Information Theory 13.

        Goldberger, Roweis, Hinton and Salakhutdinov (2005). Neighbourhood components analysis. Advances in Neural
        Information Processing Systems 17.

        Vinyals, Blundell, Lillicrap, Kavukcuoglu and Wierstra (2016). Matching networks for one shot learning. Advances
        in Neural Information Processing Systems 29.
    """
    episodes = None
    if isinstance(embed, tuple):
        if len(embed) != 2 or not all(map(callable, embed)):
            raise TypeError(f"embed must be a function or a pair of functions (init, apply), got {embed!r:.60}")
        init, apply = embed
        episodes = Episodes(
            init=init,
            apply=apply,
            optimizer=Optimizer.checked(optimizer, learning_rate),
            n_episodes=settings.count("n_episodes", n_episodes),
            n_ways=settings.count("n_ways", n_ways, least=2),
            n_shots=settings.count("n_shots", n_shots, least=2),
        )
        embed = None
    else:
        _warn_if_given(
            optimizer=optimizer is not adam,
            learning_rate=learning_rate is not None,
            n_episodes=n_episodes != _N_EPISODES,
            n_ways=n_ways != _N_WAYS,
            n_shots=n_shots != _N_SHOTS,
        )
    return Neighbors(
        n_neighbors=settings.count("n_neighbors", n_neighbors),
        weighting=settings.choice("weighting", weighting, ("uniform", "distance")),
        embed=optional(as_pytree_function, "embed", embed),
        episodes=episodes,
    )
