"""The network of `auto`: an MLP on piecewise-linear embeddings of the numeric columns, with averaged weights.

The embeddings follow Gorishniy, Rubachev and Babenko (2022), On embeddings for numerical features in tabular deep
learning. The soft clipping and the learned gain on each input follow Holzmüller, Grinsztajn and Steinwart (2024),
Better by default: strong pre-tuned MLPs and boosted trees on tabular data.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jaxens.core import settings
from jaxens.core.data import Data
from jaxens.core.interfaces import KeepsScaling
from jaxens.core.loss import Loss
from jaxens.core.numerics.arrays import divide, matmul
from jaxens.core.numerics.scaling import Missingness, Scaler
from jaxens.core.pytree import PyTree, Struct, format_call, static
from jaxens.core.settings import Number
from jaxens.learners.mlp import Layers, Scaling, initial_layers
from jaxens.learners.network import BaseNetwork, FittedNetwork, checked_training_settings
from jaxens.learners.optimizer import Optimizer
from jaxens.trees.spreads import column_quantiles

_MAX_RAMPS_PER_COLUMN = 16
_MIN_RAMPS_PER_COLUMN = 2
# A wide table gets fewer ramps a column, since the first layer sets the cost.
_RAMP_BUDGET = 384
_RAMP_HEIGHT = 0.5
_CLIP = 3
# With the ramps, the first layer's inputs have more variance than its initialisation assumes.
_FIRST_KERNEL_SCALE = 0.75
# The gains learn this many times faster than the kernels.
_GAIN_SPEED = 3
_WARMUP_FRACTION = 0.05


class Ramps(Struct):
    """For each numeric column, features that rise from one of its quantiles to the next, and are flat elsewhere.

    Attributes:
        columns: Positions in `X`.
        knots: (ramps + 1, columns), ascending. Between equal knots a ramp is 0.
        means: (ramps, columns), which centre them.
    """

    columns: Array
    knots: Array
    means: Array

    @classmethod
    def fit(cls, data: Data, scaler: Scaler) -> Self:
        n_columns = data.X.shape[1]
        n_numeric = n_columns - data.column_kinds.n_categorical
        is_categorical = jnp.zeros(n_columns, bool) if scaler.one_hot is None else scaler.one_hot.is_categorical
        columns = jnp.flatnonzero(~is_categorical, size=n_numeric)
        n_ramps = min(max(_RAMP_BUDGET // max(n_numeric, 1), _MIN_RAMPS_PER_COLUMN), _MAX_RAMPS_PER_COLUMN)
        quantiles = scaler.imputed(jnp.asarray(column_quantiles(data.X, data.weights)))
        values = lax.stop_gradient(jnp.concatenate([scaler.low[None], quantiles, scaler.high[None]])[:, columns])
        # Knots are spaced evenly among the distinct quantiles, so that a common value does not use them up.
        ranks = jnp.cumsum(jnp.diff(values, axis=0, prepend=values[:1]) > 0, 0)
        knot_ranks = (jnp.arange(n_ramps + 1)[:, None] * ranks[-1:] + n_ramps // 2) // n_ramps
        knots = jnp.take_along_axis(values, (ranks[None] < knot_ranks[:, None]).sum(1), 0)
        return cls(columns, knots, _rises(knots, values).mean(0))

    def __call__(self, X: Array) -> Array:
        ramps = _RAMP_HEIGHT * (_rises(self.knots, X[:, self.columns]) - self.means[None])
        return ramps.reshape(len(X), self.means.size)


def _rises(knots: Array, values: Array) -> Array:
    """(rows, ramps, columns), from 0 to 1."""
    starts, stops = knots[None, :-1], knots[None, 1:]
    return divide(jnp.clip(values[:, None], starts, stops) / 2 - starts / 2, stops / 2 - starts / 2)


class Embeddings(NamedTuple):
    """What training leaves alone."""

    scaling: Scaling
    ramps: Ramps


class Weights(NamedTuple):
    """`gains` has a number for each input of the first layer."""

    gains: Array
    layers: Layers


class Trajectory(NamedTuple):
    """Training moves the `latest` weights. Their moving `average` predicts, since it is far less noisy."""

    latest: Weights
    average: Weights


class AveragedAdamw(Optimizer):
    """AdamW with a warm-up before the cosine decay. Each step moves the average `averaging_rate` of the way."""

    weight_decay: Array | float = 0.0
    averaging_rate: Array | float = 0.02

    def init(self, parameters: Trajectory) -> PyTree:
        return super().init(parameters.latest)

    def step(
        self, objective: Callable[[PyTree], Array], parameters: Trajectory, state: PyTree, progress: Array
    ) -> tuple[Trajectory, PyTree, Array]:
        def of_latest(latest: Weights) -> Array:
            return objective(parameters._replace(latest=latest))

        latest, state, value = super().step(of_latest, parameters.latest, state, progress)
        average: Any = optax.incremental_update(latest, parameters.average, self.averaging_rate)
        return Trajectory(latest, average), state, value

    def _transformation_at(self, progress: Array | float) -> Any:
        assert self.learning_rate is not None
        warmup = jnp.minimum(1, 0.1 + progress / _WARMUP_FRACTION)
        rate = self.learning_rate * warmup * (1 + jnp.cos(jnp.pi * progress)) / 2
        return self.source(rate, b2=0.95, eps_root=1e-16, weight_decay=self.weight_decay, mask=_are_kernels)


def _are_kernels(weights: Weights) -> PyTree:
    return jax.tree.map(lambda leaf: leaf.ndim == 2, weights)


class EmbeddedMlp(BaseNetwork, KeepsScaling):
    """Its optimiser is an `AveragedAdamw`."""

    hidden: tuple[int, ...] = static(default=())

    _imputes = True

    def _scaler(self, params: FittedNetwork) -> Scaler:
        fixed: Embeddings = params.fixed
        return fixed.scaling.scaler

    def build(self, key: Array, prepared: Missingness, data: Data, loss: Loss) -> tuple[Trajectory, Embeddings]:
        if self.earlier is not None:
            return self.earlier.parameters, self.earlier.fixed
        scaling = Scaling.fit(prepared, data, loss, decay=jnp.zeros(()))
        ramps = Ramps.fit(data, scaling.scaler)
        layers_key, ramps_key = jax.random.split(key)
        (kernel, bias), *later_layers = initial_layers(layers_key, scaling.scaler, (*self.hidden, loss.n_scores))
        ramp_kernel = jax.random.normal(ramps_key, (ramps.means.size, len(bias)), jnp.float32).astype(float)
        kernel = jnp.concatenate([kernel, ramp_kernel * data.X.shape[1] ** -0.5])
        weights = Weights(jnp.zeros(len(kernel)), [(_FIRST_KERNEL_SCALE * kernel, bias), *later_layers])
        return Trajectory(weights, weights), Embeddings(scaling, ramps)

    def scores(self, parameters: Trajectory, fixed: Embeddings, X: Array, loss: Loss) -> Array:
        scaler = fixed.scaling.scaler
        features = jnp.concatenate([_softly_clipped(scaler.features(X)), fixed.ramps(scaler.imputed(X))], 1)
        gains, ((kernel, bias), *later_layers) = parameters.latest
        values = matmul(features, kernel * (1 + _GAIN_SPEED * gains)[:, None]) + bias[None]
        for kernel, bias in later_layers:
            values = matmul(jax.nn.silu(values), kernel) + bias[None]
        return fixed.scaling.scores(values, loss)

    def _all_scores(self, parameters: Trajectory, fixed: Embeddings, X: Array, loss: Loss) -> Array:
        """For validation and prediction, which use the average."""
        return super()._all_scores(parameters._replace(latest=parameters.average), fixed, X, loss)

    def penalized(self, mean_loss: Array, parameters: Trajectory, fixed: Embeddings) -> Array:
        return mean_loss / fixed.scaling.loss_unit

    def __repr__(self) -> str:
        shown = {"hidden": self.hidden, "n_epochs": self.n_epochs, "batch_size": self.batch_size}
        shown |= {name: getattr(self.optimizer, name) for name in ("learning_rate", "weight_decay", "averaging_rate")}
        return format_call(embedded_mlp, **shown)


def _softly_clipped(values: Array) -> Array:
    # The hard clip keeps the square finite.
    values = jnp.clip(values, -1e6, 1e6)
    return values * lax.rsqrt(1 + (values / _CLIP) ** 2)


def embedded_mlp(
    *,
    weight_decay: Number,
    n_epochs: int,
    batch_size: int,
    hidden: tuple[int, ...] = (96, 96),
    learning_rate: Number = 0.02,
    averaging_rate: Number = 0.02,
) -> EmbeddedMlp:
    """It stops once a third of `n_epochs` have passed without a lower validation loss."""
    optimizer = AveragedAdamw(
        optax.adamw,
        settings.positive("learning_rate", learning_rate),
        settings.non_negative("weight_decay", weight_decay),
        settings.fraction("averaging_rate", averaging_rate),
    )
    training = checked_training_settings(n_epochs, batch_size, "uniform", -(-n_epochs // 3), validation_fraction=0.1)
    return EmbeddedMlp(optimizer=optimizer, hidden=hidden, **training)
