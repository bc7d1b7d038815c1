"""Learning a distance from episodes: small batches in which each row is predicted from the others."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxens.core.blocks import map_row_blocks
from jaxens.core.data import Data
from jaxens.core.loss import ClassificationLoss, Loss, is_multilabel
from jaxens.core.numerics.arrays import count_below, divide, take, true_positions
from jaxens.core.numerics.scaling import Scaler
from jaxens.core.numerics.sums import total, weighted, weighted_mean_or_zero
from jaxens.core.pytree import PyTree, Struct, describe, static
from jaxens.learners.optimizer import Optimizer, skip_step
from jaxens.learners.partition import partition, partitions_parameters
from jaxens.sampling._units import Units

# A logit that softmax ignores. Unlike -inf, it keeps gradients finite.
_MASKED = -1e30
# Each row of an episode attends to every other.
_MAX_EPISODE_ROWS = 2**15


@partitions_parameters
class Embedding(Struct):
    """A learned function from rows to vectors, (rows, length). It imputes missing values as in training."""

    apply: Any = static()
    parameters: PyTree
    scaler: Scaler

    def __call__(self, X: Array) -> Array:
        return as_vectors(lambda X: self.apply(self.parameters, self.scaler.imputed(X)), jnp.asarray(X, float))

    def __repr__(self) -> str:
        return f"<learned {describe(self.apply)}>"


def as_vectors(embed: Callable[[Array], Array], X: Array) -> Array:
    """`embed(X)` in blocks of rows, flattened to (rows, length)."""

    def embed_block(X: Array) -> Array:
        vectors = jnp.asarray(embed(X), float)
        if vectors.shape[:1] != X.shape[:1]:
            raise ValueError(f"embed must give a vector for each of {len(X)} rows, but gave shape {vectors.shape}")
        return vectors.reshape(len(X), -1)

    return map_row_blocks(embed_block, X, 64 * X[0].size)


class Episodes(Struct):
    """How to train an embedding. An episode has `n_ways` random rows, each with `n_shots - 1` more of its class."""

    init: Any = static()
    apply: Any = static()
    optimizer: Optimizer
    n_episodes: int = static(default=1000)
    n_ways: int = static(default=32)
    n_shots: int = static(default=4)

    def __post_init__(self) -> None:
        if self.n_ways * self.n_shots > _MAX_EPISODE_ROWS:
            raise ValueError(
                f"n_ways * n_shots must be at most {_MAX_EPISODE_ROWS:,}, got {self.n_ways * self.n_shots:,}"
            )

    def train(
        self, key: Array, embedding: Embedding, optimizer_state: PyTree, indices: Array, data: Data, loss: Loss
    ) -> tuple[Embedding, PyTree, Array]:
        """The embedding and the optimiser's state after the episodes with these indices, and each one's loss."""
        weights = data.weights_with_curvature()
        if isinstance(loss, ClassificationLoss) and not is_multilabel(loss):
            task = _classification_task(self, data)
        else:
            task = _regression_task(self, data)

        def train_on_episode(carry: PyTree, index: Array) -> tuple[PyTree, Array]:
            parameters, optimizer_state = carry
            rows = task.draw_rows(jax.random.fold_in(key, index))
            episode_weights = take(weights, rows)
            episode_weights = divide(episode_weights, total(episode_weights))
            # A row may not attend to itself, or to the rows of its group, which are near copies.
            groups = rows if data.groups is None else take(data.groups, rows)
            may_attend = groups[:, None] != groups[None]

            def episode_loss(parameters: PyTree) -> Array:
                vectors = embedding.replace(parameters=parameters)(take(data.X, rows))
                squared_distances = jnp.sum((vectors[:, None] - vectors[None]) ** 2, 2)
                logits = jnp.log(episode_weights)[None] - squared_distances
                log_attention = jax.nn.log_softmax(jnp.where(may_attend, logits, _MASKED))
                return total(weighted(task.row_losses(log_attention, may_attend, rows), episode_weights))

            progress = index / self.n_episodes
            parameters, optimizer_state, value = self.optimizer.step(
                episode_loss, parameters, optimizer_state, progress
            )
            return (parameters, optimizer_state), value

        def train_unless_padding(carry: PyTree, index: Array) -> tuple[PyTree, Array]:
            checkpointed = jax.checkpoint(train_on_episode, prevent_cse=False)
            return lax.cond(index < self.n_episodes, checkpointed, skip_step, carry, index)

        initial = partition(embedding.parameters), optimizer_state
        (parameters, optimizer_state), losses = lax.scan(train_unless_padding, initial, indices)
        return embedding.replace(parameters=parameters), optimizer_state, losses


class _Task(NamedTuple):
    """What differs between the episodes of classification and of regression.

    Attributes:
        draw_rows: From a key, an episode's rows: (n_ways * n_shots,).
        row_losses: Each row's loss, from `log_attention` and `may_attend`, both (rows, rows), and the `rows`.
    """

    draw_rows: Callable[[Array], Array]
    row_losses: Callable[[Array, Array, Array], Array]


def _classification_task(episodes: Episodes, data: Data) -> _Task:
    """A row's loss is minus the log of its total attention to the rows of its own class."""
    classes = jnp.round(data.y).astype(jnp.int32)
    has_weight = data.weights > 0
    # Rows of weight 0 sort last, where they are never drawn.
    sorted_classes, sorted_rows = lax.sort_key_val(jnp.where(has_weight, classes, 2**30), jnp.arange(len(classes)))

    def draw_rows(key: Array) -> Array:
        # Anchors, starts and stops are positions in the sorted order.
        anchors = jax.random.randint(key, (episodes.n_ways,), 0, total(has_weight), jnp.int32)
        anchor_classes = take(sorted_classes, anchors)
        class_start = count_below(sorted_classes, anchor_classes)[:, None]
        class_stop = count_below(sorted_classes, anchor_classes + 1)[:, None]
        class_size = class_stop - class_start
        # The first shot is the anchor. The others are a cyclic shift of at least 1 away, and so distinct from it.
        shape = episodes.n_ways, episodes.n_shots
        shifts = jax.random.randint(jax.random.fold_in(key, 1), shape, 1, jnp.maximum(class_size, 2), jnp.int32)
        shifts = shifts.at[:, 0].set(0)
        positions = class_start + (anchors[:, None] - class_start + shifts) % class_size
        return take(sorted_rows, positions).ravel()

    def row_losses(log_attention: Array, may_attend: Array, rows: Array) -> Array:
        row_classes = take(classes, rows)
        is_match = may_attend & (row_classes[:, None] == row_classes[None])
        log_likelihood = jax.nn.logsumexp(jnp.where(is_match, log_attention, _MASKED), 1)
        return jnp.where(is_match.any(1), -log_likelihood, 0)

    return _Task(draw_rows, row_losses)


def _regression_task(episodes: Episodes, data: Data) -> _Task:
    """A row's loss is the squared error of the attention-weighted mean of the other rows' standardised targets."""
    if not hasattr(data.y, "shape"):
        raise ValueError("learning an embedding needs y to be one array, of classes or of measurements")
    y = data.y.reshape(len(data.X), -1).astype(float)
    units = Units.of(data.weights, None)
    y = y - weighted_mean_or_zero(y, data.weights)[None]
    y = divide(y, weighted_mean_or_zero(jnp.abs(y), data.weights)[None])
    rows_with_weight, _ = true_positions(data.weights > 0, len(y))

    def draw_rows(key: Array) -> Array:
        size = episodes.n_ways * episodes.n_shots
        return take(rows_with_weight, jax.random.randint(key, (size,), 0, units.count, jnp.int32))

    def row_losses(log_attention: Array, may_attend: Array, rows: Array) -> Array:
        predictions = jnp.sum(jnp.exp(log_attention)[..., None] * take(y, rows)[None], 1)
        return jnp.mean((predictions - take(y, rows)) ** 2, 1)

    return _Task(draw_rows, row_losses)
