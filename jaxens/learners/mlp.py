"""A multilayer perceptron that standardises its own inputs and targets."""

import abc
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxens.core import settings
from jaxens.core.data import Data
from jaxens.core.factory import factory
from jaxens.core.interfaces import KeepsScaling
from jaxens.core.learner import Learner, warn_if_weights_are_small
from jaxens.core.loss import Loss
from jaxens.core.numerics.arrays import divide, matmul
from jaxens.core.numerics.scaling import Missingness, Scaler
from jaxens.core.numerics.sums import total
from jaxens.core.pytree import PyTree, brief, format_call, static
from jaxens.core.settings import Number
from jaxens.core.solvers.newton import Objective
from jaxens.learners.network import BaseNetwork, FittedNetwork, check_parameter_count, checked_training_settings
from jaxens.learners.optimizer import Optimizer, OptimizerLike, adam

_MAX_LAYERS = 1000
_MAX_WIDTH = 2**20

Layers = list[tuple[Array, Array]]
"""Each layer's kernel (inputs, outputs) and bias (outputs,)."""


def relu(values: Array) -> Array:
    """`jax.nn.relu`, which itself does not pickle."""
    return jax.nn.relu(values)


class Scaling(NamedTuple):
    """The fixed scaling that makes inputs, outputs and the loss about 1 in size. Scores are `start + units * output`.

    Attributes:
        scaler: Imputes and standardises the columns.
        start: The best constant score, (scores,).
        units: The natural scale of each score, (scores,).
        loss_unit: The scale of a typical row's loss.
        decay: The weight decay, which is `l2` over the total row weight.
    """

    scaler: Scaler
    start: Array
    units: Array
    loss_unit: Array
    decay: Array

    @classmethod
    def fit(cls, missingness: Missingness, data: Data, loss: Loss, decay: Array) -> Self:
        scaler = Scaler.fit(data.X, data.weights, data.kinds, missingness)
        start = data.best_constant(loss)
        objective = Objective.of(loss, data, start)
        return cls(scaler, start.ravel(), objective.units, objective.loss_scale, decay)

    def scores(self, outputs: Array, loss: Loss) -> Array:
        return (self.start[None] + self.units[None] * outputs).reshape(len(outputs), *loss.score_shape)


class ScaledNetwork(BaseNetwork, KeepsScaling):
    """A network that standardises its own inputs and targets, starts from the best constant, and has weight decay."""

    l2: Array | float = 1.0

    _imputes = True

    @abc.abstractmethod
    def _initial_parameters(self, key: Array, scaler: Scaler, n_scores: int) -> PyTree:
        """Parameters whose outputs are 0."""

    @abc.abstractmethod
    def _outputs(self, parameters: Any, features: Array) -> Array:
        """(rows, scores), from the scaler's features."""

    @abc.abstractmethod
    def _penalized_weights(self, parameters: Any) -> list[Array]: ...

    def _scaler(self, params: FittedNetwork) -> Scaler:
        scaling: Scaling = params.fixed
        return scaling.scaler

    def build(self, key: Array, prepared: Missingness, data: Data, loss: Loss) -> tuple[PyTree, Scaling]:
        decay = divide(jnp.asarray(self.l2), total(data.weights))
        if self.earlier is not None:
            return self.earlier.parameters, self.earlier.fixed._replace(decay=decay)
        scaling = Scaling.fit(prepared, data, loss, decay)
        return self._initial_parameters(key, scaling.scaler, loss.n_scores), scaling

    def scores(self, parameters: PyTree, fixed: Scaling, X: Array, loss: Loss) -> Array:
        return fixed.scores(self._outputs(parameters, fixed.scaler.features(X)), loss)

    def penalized(self, mean_loss: Array, parameters: PyTree, fixed: Scaling) -> Array:
        squared_norm = sum(jnp.sum(weights**2) for weights in self._penalized_weights(parameters))
        return mean_loss / fixed.loss_unit + fixed.decay / 2 * squared_norm

    def check_weights(self, weights: Array, loss: Loss) -> None:
        if np.asarray(self.l2) > 0:
            warn_if_weights_are_small(weights, self)


def _lecun_normal(key: Array, fan_in: int, fan_out: int) -> Array:
    kernel: Array = jax.random.normal(key, (fan_in, fan_out), jnp.float32).astype(float) * fan_in**-0.5
    return kernel


def first_kernel(key: Array, scaler: Scaler, width: int) -> Array:
    """(features, width): LeCun's normal initialisation of a layer that reads the scaler's features."""
    n_columns = scaler.scale.size
    n_inputs = n_columns + scaler.n_levels
    kernel = _lecun_normal(key, n_inputs, width)
    if scaler.one_hot is not None and scaler.one_hot.is_unseen is not None:
        # Under a trace every code has an input. Those of the levels start as they do in an eager fit.
        kernel = kernel[jnp.append(jnp.arange(n_columns), n_columns + scaler.one_hot.counted_positions())]
    # A categorical column sets only one of its inputs.
    kernel *= (n_inputs / n_columns) ** 0.5
    # Starting the missing-value indicators' weights at 0 makes the fit the same whether or not they exist.
    n_missing_indicators = len(scaler.units()) - n_inputs
    return jnp.pad(kernel, [(0, n_missing_indicators), (0, 0)])


def initial_layers(key: Array, scaler: Scaler, widths: tuple[int, ...]) -> Layers:
    """Layers of these widths on the scaler's features, whose outputs are 0."""
    kernels = [first_kernel(jax.random.fold_in(key, 0), scaler, widths[0])]
    for layer, (fan_in, fan_out) in enumerate(pairwise(widths), 1):
        kernels.append(_lecun_normal(jax.random.fold_in(key, layer), fan_in, fan_out))
    kernels[-1] = jnp.zeros_like(kernels[-1])
    return [(kernel, jnp.zeros(kernel.shape[1])) for kernel in kernels]


class Mlp(ScaledNetwork):
    hidden: tuple[int, ...] = static(default=(64, 64))
    activation: Callable[[Array], Array] = static(default=relu)

    def warm_start_from(self, earlier: Any, params: FittedNetwork) -> tuple[Learner, Learner]:
        if (self.hidden, self.activation) != (earlier.hidden, earlier.activation):
            raise ValueError(f"keep the hidden layers and activation of init, which is a model of {brief(earlier)}")
        return super().warm_start_from(earlier, params)

    def _initial_parameters(self, key: Array, scaler: Scaler, n_scores: int) -> Layers:
        return initial_layers(key, scaler, (*self.hidden, n_scores))

    def _outputs(self, parameters: Layers, features: Array) -> Array:
        values = features
        for layer, (kernel, bias) in enumerate(parameters):
            if layer > 0:
                values = self.activation(values)
            values = matmul(values, kernel) + bias[None]
        return values

    def _penalized_weights(self, parameters: Layers) -> list[Array]:
        return [kernel for kernel, _ in parameters]

    def __repr__(self) -> str:
        return format_call(mlp, hidden=self.hidden, activation=self.activation, l2=self.l2, **self.settings)


@factory
def mlp(
    *,
    hidden: Sequence[int] = (64, 64),
    activation: Callable[[Array], Array] = relu,
    l2: Number = 1.0,
    optimizer: OptimizerLike = adam,
    learning_rate: Number | None = None,
    n_epochs: int = 200,
    batch_size: int = 64,
    sampling: str = "uniform",
    patience: int | None = 20,
    validation_fraction: Number = 0.1,
) -> Learner:
    """A multilayer perceptron: a fully connected network, which starts from the best constant.

    With `z` the standardised columns, and `units` the natural scale of each score, one hidden layer gives:

        score = best_constant + units * (activation(z @ W1 + b1) @ W2 + b2)

    So neither the columns nor the targets need scaling. A missing value is imputed by the column's mean, and gets an
    indicator. It is trained as `network` is, and by default stops early, on a tenth of the rows.

    Args:
        hidden: The width of each hidden layer.
        activation: The elementwise function between layers, such as `jax.nn.gelu`.
        l2: Adds `l2 / 2` times the squared weights of the layers to the summed loss, in units of a typical row's loss.
            Biases are not penalised.
        optimizer: An optax factory such as `optax.adam`, whose rate then falls along a cosine from `learning_rate` to
            0. Or a finished optimiser such as `optax.sgd(0.1)`, which compiles anew each time that it is rebuilt.
        learning_rate: The first learning rate, if `optimizer` is a factory. By default 0.003.
        n_epochs: The most epochs. Each makes as many draws as there are rows of positive weight.
        batch_size: The most rows in a minibatch.
        sampling: `"uniform"` shuffles. `"importance"` draws row `i` with a probability `p` that follows the size of
            its score's gradient at the start of the epoch, and corrects its step by `1 / (n p)`.
        patience: Stop after this many epochs without a lower validation loss, and keep the best epoch. None runs every
            epoch, and keeps the last.
        validation_fraction: The fraction of rows or groups that `patience` holds out if `fit` gets no `validation`. If
            that is under 10 rows, it holds out none and follows the training loss.

    Returns:
        A learner whose parameters are those of `network`. `model.params.parameters` lists each layer's kernel, of shape
        `(inputs, outputs)`, and its bias, of shape `(outputs,)`.

    Example:
        >>> X = np.linspace(-1, 1, 32)[:, None]
        >>> model = je.fit(jax.random.key(0), je.mlp(hidden=(8,), n_epochs=5), X, X[:, 0] ** 2)
        >>> [kernel.shape for kernel, bias in model.params.parameters]
        [(1, 8), (8, 1)]
    """
    if not isinstance(hidden, Sequence) or not callable(activation):
        raise TypeError(f"hidden must be widths such as (64, 64) and activation a function: {hidden!r}, {activation!r}")
    settings.count("the number of hidden layers", len(hidden), least=0, most=_MAX_LAYERS)
    widths = tuple(settings.count("each width in hidden", width, most=_MAX_WIDTH) for width in hidden)
    check_parameter_count(sum(fan_in * fan_out for fan_in, fan_out in pairwise(widths)))
    return Mlp(
        optimizer=Optimizer.checked(optimizer, learning_rate),
        **checked_training_settings(n_epochs, batch_size, sampling, patience, validation_fraction),
        hidden=widths,
        activation=activation,
        l2=settings.non_negative("l2", l2),
    )
