"""An ensemble of soft oblique trees, as a learner and as a layer."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxens.core import settings
from jaxens.core.blocks import map_row_blocks
from jaxens.core.factory import factory, takes_settings_of
from jaxens.core.learner import Learner
from jaxens.core.numerics.arrays import matmul
from jaxens.core.numerics.scaling import Scaler
from jaxens.core.pytree import brief, format_call, static
from jaxens.core.settings import Number
from jaxens.learners.mlp import ScaledNetwork, first_kernel, mlp
from jaxens.learners.network import MAX_PARAMETERS, FittedNetwork
from jaxens.learners.tree import fields_of
from jaxens.trees.soft import sum_of_complete_trees

_N_TREES = 32
_DEPTH = 3
# Every row visits every leaf.
_MAX_LEAVES = 2**20
_MAX_DEPTH = 16
# Gains on the splits and the leaves, which bring sharp splits within reach of a network's usual learning rate and `l2`.
_SPLIT_GAIN = 10.0
_LEAF_GAIN = 4.0
# The size of the first kernels, beside LeCun's. Each split's logit then starts with a standard deviation of about 2.
_INITIAL_SCALE = 0.2

Parameters = dict[str, Array]


def init(key: Array, X: Array, *, n_outputs: int = 1, n_trees: int = _N_TREES, depth: int = _DEPTH) -> Parameters:
    """Random parameters for a layer of soft trees, for inputs of about unit variance.

    Args:
        key: A random key.
        X: A batch of inputs, of shape `(..., inputs)`. Only its last axis is read.
        n_outputs: The number of outputs.
        n_trees: The number of trees.
        depth: The number of splits from a root to a leaf.

    Returns:
        A dict of the `kernel`, of shape `(inputs, splits, trees)`; the `bias`, of shape `(splits, trees)`; and the
        `leaves`, of shape `(splits + 1, trees, outputs)`. The children of split `i` are `2i + 1` and `2i + 2`.
    """
    n_trees, depth = _checked_size(n_trees, depth)
    n_outputs = settings.count("n_outputs", n_outputs)
    if np.shape(X)[-1:] in ((), (0,)):
        raise ValueError(f"X must have shape (..., inputs), with at least one input, got {np.shape(X)}")
    n_inputs, n_splits = np.shape(X)[-1], 2**depth - 1
    _check_parameter_count(n_inputs, n_outputs, n_trees, depth)
    kernel_key, bias_key, leaves_key = jax.random.split(key, 3)
    return {
        "kernel": _normal(kernel_key, n_inputs, n_splits, n_trees) * n_inputs**-0.5 * _INITIAL_SCALE,
        "bias": _normal(bias_key, n_splits, n_trees) * _INITIAL_SCALE / 2,
        # Leaves of 0 would give the layers below no gradient.
        "leaves": _normal(leaves_key, n_splits + 1, n_trees, n_outputs) * _INITIAL_SCALE / 2,
    }


def apply(parameters: Parameters, X: Array) -> Array:
    """The outputs of a layer of soft trees.

    Args:
        parameters: As `init` gives them.
        X: Inputs, of shape `(..., inputs)`, with no missing values.

    Returns:
        Outputs of shape `(..., outputs)`.
    """
    kernel, bias, leaves = parameters["kernel"], parameters["bias"], parameters["leaves"]
    n_inputs, (n_leaves, n_trees, n_outputs) = len(kernel), leaves.shape
    X = jnp.asarray(X)
    if X.shape[-1:] != (n_inputs,):
        raise ValueError(f"these parameters are for inputs of shape (..., {n_inputs}), got {X.shape}")

    def apply_to_block(rows: Array) -> Array:
        # With the rows last, each level of the trees is one contiguous slice.
        projections = matmul(kernel.reshape(n_inputs, -1).T, rows.T).reshape(*bias.shape, len(rows))
        return sum_of_complete_trees(jax.nn.sigmoid(_SPLIT_GAIN * (projections + bias[..., None])), leaves)

    sums: Array = map_row_blocks(apply_to_block, X.reshape(-1, n_inputs), 4 * n_leaves * n_trees, checkpoint=True)
    return sums.reshape(*X.shape[:-1], n_outputs) * (_LEAF_GAIN / n_trees**0.5)


def _normal(key: Array, *shape: int) -> Array:
    """The same draws in either precision."""
    return jax.random.normal(key, shape, jnp.float32).astype(float)


def _checked_size(n_trees: int, depth: int) -> tuple[int, int]:
    n_trees, depth = settings.count("n_trees", n_trees), settings.count("depth", depth, most=_MAX_DEPTH)
    if n_trees * 2**depth > _MAX_LEAVES:
        raise ValueError(
            f"lower n_trees or depth: every row would visit {n_trees * 2**depth:,} leaves, and the limit is "
            f"{_MAX_LEAVES:,}"
        )
    return n_trees, depth


def _check_parameter_count(n_inputs: int, n_outputs: int, n_trees: int, depth: int) -> None:
    n_parameters = n_trees * 2**depth * (n_inputs + n_outputs)
    if n_parameters > MAX_PARAMETERS:
        raise ValueError(
            f"lower n_trees or depth: with {n_inputs:,} inputs and {n_outputs:,} outputs, the trees would have "
            f"{n_parameters:,} parameters, and the limit is {MAX_PARAMETERS:,}"
        )


class SoftTrees(ScaledNetwork):
    n_trees: int = static(default=_N_TREES)
    depth: int = static(default=_DEPTH)

    def warm_start_from(self, earlier: Any, params: FittedNetwork) -> tuple[Learner, Learner]:
        if (self.n_trees, self.depth) != (earlier.n_trees, earlier.depth):
            raise ValueError(f"keep the n_trees and depth of init, which is a model of {brief(earlier)}")
        return super().warm_start_from(earlier, params)

    def _initial_parameters(self, key: Array, scaler: Scaler, n_scores: int) -> Parameters:
        """With leaves of 0, so that training starts from the best constant."""
        _check_parameter_count(len(scaler.units()), n_scores, self.n_trees, self.depth)
        kernel_key, bias_key = jax.random.split(key)
        shape = 2**self.depth - 1, self.n_trees
        return {
            "kernel": first_kernel(kernel_key, scaler, shape[0] * shape[1]).reshape(-1, *shape) * _INITIAL_SCALE,
            "bias": _normal(bias_key, *shape) * _INITIAL_SCALE / 2,
            "leaves": jnp.zeros((2**self.depth, self.n_trees, n_scores)),
        }

    def _outputs(self, parameters: Parameters, features: Array) -> Array:
        return apply(parameters, features)

    def _penalized_weights(self, parameters: Parameters) -> list[Array]:
        return [parameters["kernel"], parameters["leaves"]]

    def __repr__(self) -> str:
        return format_call(soft_trees, n_trees=self.n_trees, depth=self.depth, l2=self.l2, **self.settings)


@factory
@takes_settings_of(mlp, without=["hidden", "activation"])
def soft_trees(*, n_trees: int = _N_TREES, depth: int = _DEPTH, l2: Number = 1.0, **training_settings: Any) -> Learner:
    """An ensemble of soft oblique trees, all trained together by gradient descent, from the best constant.

    With `z` the standardised columns, and `units` the natural scale of each score:

        P(right) = sigmoid(10 * (z @ kernel + bias))
        output = 4 / sqrt(n_trees) * sum(P(leaf) * leaf)
        score = best_constant + units * output

    `P(leaf)` is the product of the probabilities on the path to a leaf, and the sum is over the leaves of all trees.
    Missing values, categories and early stopping are as in `mlp`.

    The trees are also a layer for your own network, whose inputs should have about unit variance:

        parameters = soft_trees.init(key, X, n_outputs=1, n_trees=32, depth=3)
        outputs = soft_trees.apply(parameters, X)  # from (..., inputs) to (..., n_outputs)

    Args:
        n_trees: The number of trees.
        depth: The number of splits from a root to a leaf, from 1 to 16. Each row visits all `n_trees * 2 ** depth`
            leaves, of which there may be about a million.
        l2: Adds `l2 / 2` times the squared kernels and leaves to the summed loss, in units of a typical row's loss.
        **training_settings: Those of `mlp`.

    Returns:
        A learner whose parameters are those of `network`. `model.params.parameters` is a dict of the `kernel`, of shape
        `(inputs, splits, trees)`; the `bias`, of shape `(splits, trees)`; and the `leaves`, of shape
        `(splits + 1, trees, scores)`.

    Example:
        >>> X = np.linspace(-1, 1, 32)[:, None]
        >>> model = je.fit(jax.random.key(0), je.soft_trees(n_trees=5, depth=2, n_epochs=5), X, X[:, 0] ** 2)
        >>> model.params.parameters["leaves"].shape
        (4, 5, 1)
        >>> je.soft_trees.apply(je.soft_trees.init(jax.random.key(0), X, n_outputs=3), X).shape
        (32, 3)

    References:
        Hazimeh, Ponomareva, Mol, Tan and Mazumder (2020). The tree ensemble layer: differentiability meets conditional
        computation. International Conference on Machine Learning 37. It has a smooth step in place of the sigmoid.
    """
    n_trees, depth = _checked_size(n_trees, depth)
    return SoftTrees(**fields_of(ScaledNetwork, mlp(l2=l2, **training_settings)), n_trees=n_trees, depth=depth)


vars(soft_trees).update(init=init, apply=apply)
