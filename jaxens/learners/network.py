"""Training any network by minibatch gradient descent, with early stopping."""

import abc
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxens.core import settings
from jaxens.core.blocks import map_row_blocks
from jaxens.core.capabilities import Capabilities
from jaxens.core.data import Data, warn_if_validation_is_stale
from jaxens.core.factory import factory
from jaxens.core.interfaces import MAX_PADDED_HISTORY, History, StopsEarly
from jaxens.core.learner import Learner
from jaxens.core.loss import Loss
from jaxens.core.mesh import by_row, fetch_rows
from jaxens.core.numerics.arrays import pad_rows
from jaxens.core.numerics.segments import Row
from jaxens.core.numerics.sums import total, weighted
from jaxens.core.programs import bounded_jit
from jaxens.core.pytree import PyTree, Struct, format_call, static
from jaxens.core.refitting import as_history
from jaxens.core.settings import Number, optional
from jaxens.core.stepping import SteppedLearner, scan_until
from jaxens.learners.optimizer import Optimizer, OptimizerLike, adam, skip_step, strongly_typed
from jaxens.learners.partition import (
    combine,
    has_bare_integers,
    partition,
    partitions_parameters,
    trained_part,
    with_trained_part,
)
from jaxens.learners.scored import ScoreLearner
from jaxens.sampling._folds import Folds
from jaxens.sampling._holdout import hold_out
from jaxens.sampling._minibatches import draw_epoch

# More epochs than this need a fit that the host can stop.
_MAX_RECORDED_EPOCHS = 10**7
# With Adam's state, the best epoch's copy and the gradients, each takes 20 bytes.
MAX_PARAMETERS = 10**9

Init = Callable[[Array, Array], PyTree]
Apply = Callable[[PyTree, Array], Array]


@partitions_parameters
class FittedNetwork(Struct):
    """A trained network.

    Attributes:
        parameters: What `apply` takes: those after `best_epoch`.
        fixed: What the network needs and training leaves alone, such as an MLP's scaling.
        train_loss: `(n_epochs,)`, the mean loss of each epoch's minibatches, and NaN for epochs not run.
        validation_loss: `(n_epochs,)`, the mean loss on held-out rows after each epoch, or None if there were none.
        best_epoch: A scalar, counted from 1. Without `patience` it is the last.
        epochs_run: A scalar, which is below `n_epochs` if training stopped early.
        loss: The loss that it was trained under.
    """

    parameters: PyTree
    fixed: PyTree
    train_loss: Array
    validation_loss: Array | None
    best_epoch: Array
    epochs_run: Array
    loss: Loss


class _State(NamedTuple):
    """What training carries from one epoch to the next."""

    key: Array
    held_out: Folds | None
    fixed: PyTree
    parameters: PyTree
    optimizer_state: PyTree
    best_parameters: PyTree
    best_loss: Array
    best_epoch: Array
    epochs_run: Array


class BaseNetwork(ScoreLearner, SteppedLearner, StopsEarly):
    """The training loop, whose steps are epochs. A subclass gives the architecture, by `build` and `scores`.

    `earlier` is the network that a warm start continues.
    """

    optimizer: Optimizer
    n_epochs: int = static(default=100)
    batch_size: int = static(default=64)
    sampling: str = static(default="uniform")
    patience: int | None = static(default=None)
    validation_fraction: Array | None = None
    earlier: FittedNetwork | None = None

    min_validation_rows = 10
    _refit_keeps_scores = True

    @property
    def capabilities(self) -> Capabilities:
        return super().capabilities.replace(shards_rows=True)

    def warm_start_from(self, earlier: Learner, params: FittedNetwork) -> tuple[Learner, Learner]:
        return self.replace(earlier=params), self

    @abc.abstractmethod
    def build(self, key: Array, prepared: PyTree, data: Data, loss: Loss) -> tuple[PyTree, PyTree]:
        """The initial parameters, and what stays fixed. If there is an `earlier` network, they come from that."""

    @abc.abstractmethod
    def scores(self, parameters: PyTree, fixed: PyTree, X: Array, loss: Loss) -> Array:
        """The forward pass: (rows,), or (rows, scores)."""

    def penalized(self, mean_loss: Array, parameters: PyTree, fixed: PyTree) -> Array:
        """The training objective: the mean loss, with any penalty."""
        return mean_loss

    @property
    def settings(self) -> dict[str, Any]:
        """As a factory's arguments, for printing."""
        shown = {name: getattr(self, name) for name in ("n_epochs", "batch_size", "sampling", "patience")}
        if self.patience is not None:
            shown["validation_fraction"] = self.validation_fraction
        return self.optimizer.settings | shown

    def count_steps(self, data: Data) -> int:
        return self.n_epochs

    @property
    def may_stop_early(self) -> bool:
        return self.patience is not None

    def is_done(self, state: _State) -> Array:
        # Without patience, the latest epoch always counts as the best.
        patience = min(self.patience or 1, self.n_epochs)
        return (state.epochs_run >= self.n_epochs) | (state.epochs_run - state.best_epoch >= patience)

    def holdout_key(self, key: Array) -> Array:
        return jax.random.fold_in(key, 2)

    def init(self, key: Array, prepared: PyTree, data: Data, loss: Loss) -> _State:
        warn_if_validation_is_stale(data)
        epochs_key, build_key = jax.random.fold_in(key, 0), jax.random.fold_in(key, 1)
        held_out = hold_out(self.holdout_key(key), self.validation_fraction, data, loss)
        parameters, fixed = self.build(build_key, prepared, _with_validation(data, held_out), loss)
        check_parameter_count(sum(leaf.size for leaf in jax.tree.leaves(parameters)))
        return _State(
            key=epochs_key,
            held_out=held_out,
            fixed=fixed,
            parameters=parameters,
            optimizer_state=self.optimizer.init(parameters),
            best_parameters=parameters,
            best_loss=jnp.array(jnp.inf, float),
            best_epoch=jnp.int32(0),
            epochs_run=jnp.int32(0),
        )

    def steps(self, state: _State, indices: Array, prepared: PyTree, data: Data, loss: Loss) -> tuple[_State, PyTree]:
        if len(indices) > _MAX_RECORDED_EPOCHS:
            raise ValueError(
                f"n_epochs must be at most {_MAX_RECORDED_EPOCHS:,} in an ensemble or under a trace, "
                f"got {self.n_epochs:,}"
            )
        run_epoch = partial(self._epoch, _with_validation(data, state.held_out), loss)
        return scan_until(self.is_done, run_epoch, state, indices)

    @bounded_jit
    def finish(self, state: _State, outputs: Array, data: Data, loss: Loss) -> FittedNetwork:
        n_recorded = self.n_epochs if self.n_epochs <= MAX_PADDED_HISTORY else len(outputs)
        was_run = jnp.arange(n_recorded) < state.epochs_run
        train_loss, *validation_losses = jnp.where(was_run[None], pad_rows(outputs, n_recorded).T, jnp.nan)
        if state.held_out is not None:
            # With nothing held out, the loss that was followed is of the training rows.
            validation_losses = [jnp.where(_has_enough_rows(state.held_out), validation_losses[0], jnp.nan)]
        # Early stopping would otherwise hide an epoch that failed.
        is_finite = jnp.isfinite(outputs).all()
        trained = jax.tree.map(lambda leaf: jnp.where(is_finite, leaf, jnp.nan), trained_part(state.best_parameters))
        return FittedNetwork(
            parameters=with_trained_part(state.best_parameters, trained),
            fixed=state.fixed,
            train_loss=train_loss,
            validation_loss=validation_losses[0] if validation_losses else None,
            best_epoch=state.best_epoch,
            epochs_run=state.epochs_run,
            loss=loss,
        )

    def _refit(self, key: Array, params: FittedNetwork, data: Data, loss: Loss) -> FittedNetwork:
        trained: FittedNetwork = self.replace(earlier=params).fit(key, None, data, loss)
        # The rows that early stopping held out may have been trained on before.
        return trained.replace(
            train_loss=as_history(trained.train_loss, params.train_loss),
            validation_loss=as_history(None, params.validation_loss),
        )

    def check_fit(self, params: FittedNetwork, data: Data, loss: Loss) -> None:
        if not all(np.isfinite(np.asarray(leaf)).all() for leaf in jax.tree.leaves(partition(params.parameters))):
            raise FloatingPointError(
                f"the network's loss under {loss} became NaN or infinite. Lower the learning rate, standardise X, and "
                "check that your own network can take any NaN in it."
            )

    def history(self, params: FittedNetwork) -> History:
        return History("epoch", params.train_loss, params.validation_loss, params.best_epoch)

    def predict_scores(self, params: FittedNetwork, X: Array, loss: Loss) -> Array:
        return self._all_scores(partition(params.parameters), params.fixed, X, loss)

    def _all_scores(self, parameters: PyTree, fixed: PyTree, X: Array, loss: Loss) -> Array:
        return by_row(BaseNetwork._scores_in_blocks, X, self, parameters, fixed, loss)

    def _scores_in_blocks(self, parameters: PyTree, fixed: PyTree, loss: Loss, X: Array) -> Array:
        return map_row_blocks(lambda X: self.scores(parameters, fixed, X, loss), X, 64 * X[0].size)

    def _epoch(self, data: Data, loss: Loss, state: _State, index: Array) -> tuple[_State, Array]:
        """The next state, and the epoch's training loss followed by its validation loss, if there is one."""
        parameters, optimizer_state, train_loss = self._train_on_minibatches(data, loss, state, index)
        losses = [train_loss]
        if (validation := data.validation) is not None:
            scores = self._scores_with_offset(parameters, state.fixed, validation, loss)
            losses.append(loss.mean(scores, validation.y, validation.weights_with_curvature()))
        monitored_loss = losses[-1]
        is_best = (monitored_loss < state.best_loss) | (self.patience is None)
        state = state._replace(
            parameters=parameters,
            optimizer_state=optimizer_state,
            best_parameters=jax.tree.map(partial(jnp.where, is_best), parameters, state.best_parameters),
            best_loss=jnp.where(is_best, monitored_loss, state.best_loss),
            best_epoch=jnp.where(is_best, index + 1, state.best_epoch),
            epochs_run=index + 1,
        )
        return state, jnp.stack(losses)

    def _train_on_minibatches(
        self, data: Data, loss: Loss, state: _State, index: Array
    ) -> tuple[PyTree, PyTree, Array]:
        """The parameters and the optimiser's state after epoch `index`, and the mean loss of its minibatches."""
        targets = Row(data.y, data.offset)
        weights = data.weights_with_curvature()
        importance = self._gradient_norms(state, data, loss) if self.sampling == "importance" else None
        batch_size = min(self.batch_size, len(weights))
        epoch = draw_epoch(jax.random.fold_in(state.key, index), weights, batch_size, importance, loss._queries(data.y))

        def train_on_batch(carry: PyTree, batch: Array) -> tuple[PyTree, Array]:
            parameters, optimizer_state = carry
            (X, batch_targets), factors = epoch.minibatch(batch, (data.X, targets))

            def batch_loss(parameters: PyTree) -> Array:
                scores = batch_targets.score(self.scores(parameters, state.fixed, X, loss))
                if loss.traits.couples_rows:
                    # Such a loss is no sum over rows. It gets the weights back on their own scale, as in a full fit.
                    batch_weights = factors * (total(weights) / epoch.n_batches)
                    return loss.mean(scores, batch_targets.y, batch_weights) * total(factors)
                return total(weighted(jax.vmap(loss)(scores, batch_targets.y), factors))

            def objective(parameters: PyTree) -> Array:
                return self.penalized(batch_loss(parameters), parameters, state.fixed)

            progress = (index + batch / jnp.maximum(epoch.n_batches, 1)) / self.n_epochs
            updated, optimizer_state, _ = self.optimizer.step(
                objective, parameters, optimizer_state, progress.astype(float)
            )
            return (updated, optimizer_state), batch_loss(parameters)

        def train_unless_padding(carry: PyTree, batch: Array) -> tuple[PyTree, Array]:
            return lax.cond(batch < epoch.n_batches, train_on_batch, skip_step, carry, batch)

        (parameters, optimizer_state), batch_losses = lax.scan(
            train_unless_padding, (state.parameters, state.optimizer_state), jnp.arange(len(epoch.rows))
        )
        return parameters, optimizer_state, total(batch_losses) / jnp.maximum(epoch.n_batches, 1)

    def _gradient_norms(self, state: _State, data: Data, loss: Loss) -> Array:
        """Each row's importance. The gradient at the output bounds that of all the parameters, for one forward pass."""
        scores = self._scores_with_offset(state.parameters, state.fixed, data, loss)
        gradients = lax.stop_gradient(jax.vmap(jax.grad(loss))(scores, data.y))
        norms: Array = jnp.linalg.norm(gradients.reshape(len(gradients), -1), axis=1)
        return norms

    def _scores_with_offset(self, parameters: PyTree, fixed: PyTree, data: Data, loss: Loss) -> Array:
        return Row(data.y, data.offset).score(self._all_scores(parameters, fixed, data.X, loss))


def _with_validation(data: Data, held_out: Folds | None) -> Data:
    """`data` with the held-out rows as its validation set. If they are too few, both sets have every row."""
    if held_out is None:
        return data
    is_enough = _has_enough_rows(held_out)
    train_weights = jnp.where(is_enough, held_out.train[0], data.weights)
    validation_weights = jnp.where(is_enough, held_out.test[0], data.weights)
    return data.replace(weights=train_weights, validation=data.replace(weights=validation_weights))


def _has_enough_rows(held_out: Folds) -> Array:
    return jnp.count_nonzero(held_out.test) >= BaseNetwork.min_validation_rows


class Network(BaseNetwork):
    """A network that a user defines by `init` and `apply`."""

    init_fn: Any = static(default=None)
    apply_fn: Any = static(default=None)

    @property
    def capabilities(self) -> Capabilities:
        return super().capabilities.replace(allows_shifts=False)

    def build(self, key: Array, prepared: PyTree, data: Data, loss: Loss) -> tuple[PyTree, None]:
        if self.earlier is not None:
            return partition(self.earlier.parameters), None
        return initial_parameters(self.init_fn, key, data), None

    def scores(self, parameters: PyTree, fixed: None, X: Array, loss: Loss) -> Array:
        scores = jnp.asarray(self.apply_fn(combine(parameters), X), float)
        wanted = (len(X), *loss.score_shape)
        if scores.shape not in (wanted, (len(X), loss.n_scores)):
            raise ValueError(f"under {loss}, apply must give scores of shape {wanted} here, but gave {scores.shape}")
        return scores.reshape(wanted)

    def __repr__(self) -> str:
        return format_call(network, self.init_fn, self.apply_fn, **self.settings)


def initial_parameters(init: Init, key: Array, data: Data) -> PyTree:
    """A user's `init`, on a batch that holds the first row of positive weight."""
    first_row = (data.weights > 0).argmax()
    parameters = partition(init(key, fetch_rows(data.X, first_row[None])))
    if has_bare_integers(combine(parameters)):
        raise TypeError("init returned an integer, which cannot be trained: write 0.0 for 0, or close over a constant")
    return strongly_typed(parameters)


def check_parameter_count(n_parameters: int) -> None:
    if n_parameters > MAX_PARAMETERS:
        raise ValueError(
            f"use narrower layers: the network would have {n_parameters:,} parameters, "
            f"and the limit is {MAX_PARAMETERS:,}"
        )


def checked_training_settings(
    n_epochs: int, batch_size: int, sampling: str, patience: int | None, validation_fraction: Number
) -> dict[str, Any]:
    """The fields of `BaseNetwork` that `network` and `mlp` set alike."""
    fraction = settings.proper_fraction("validation_fraction", validation_fraction)
    most_epochs = _MAX_RECORDED_EPOCHS if patience is None else 2**31 - 1
    return {
        "n_epochs": settings.count("n_epochs", n_epochs, most=most_epochs),
        "batch_size": settings.count("batch_size", batch_size),
        "sampling": settings.choice("sampling", sampling, ("uniform", "importance")),
        "patience": optional(settings.count, "patience", patience),
        "validation_fraction": None if patience is None else fraction,
    }


@factory
def network(
    init: Init,
    apply: Apply,
    *,
    optimizer: OptimizerLike = adam,
    learning_rate: Number | None = None,
    n_epochs: int = 100,
    batch_size: int = 64,
    sampling: str = "uniform",
    patience: int | None = None,
    validation_fraction: Number = 0.1,
) -> Learner:
    """Your own network, trained by minibatch gradient descent.

        objective = sum(weights * loss(apply(parameters, X) + offset, y)) / sum(weights)

    It sees `X` as it is, of any shape, and with any NaN. To scale the columns, wrap it in `standardize`.

    Args:
        init: `init(key, X)` returns the parameters, given a batch of one row. They are any pytree, such as an Equinox
            module, of which only the arrays of floats are trained.
        apply: `apply(parameters, X)` returns a batch's scores, such as logits, of shape `(n,)` or `(n, scores)`. Each
            must depend on its own row only.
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
        A learner. `model.params` has the trained `parameters`; `train_loss` and `validation_loss`, of shape
        `(n_epochs,)`, with NaN for epochs not run; and the scalars `best_epoch` and `epochs_run`. Without held-out
        rows, `validation_loss` is None.

    Example:
        >>> line = je.network(lambda key, X: jnp.zeros(X.shape[1]), lambda slopes, X: X @ slopes, learning_rate=0.2)
        >>> X = np.array([[1.0], [2.0], [3.0]])
        >>> round(float(je.fit(jax.random.key(0), line, X, 2 * X[:, 0]).params.parameters[0]), 1)
        2.0

    References:
        Katharopoulos and Fleuret (2018). Not all samples are created equal: deep learning with importance sampling.
        International Conference on Machine Learning 35.
    """
    if not (callable(init) and callable(apply)):
        raise TypeError(f"init and apply must be functions, got {init!r:.60} and {apply!r:.60}")
    training = checked_training_settings(n_epochs, batch_size, sampling, patience, validation_fraction)
    return Network(optimizer=Optimizer.checked(optimizer, learning_rate), **training, init_fn=init, apply_fn=apply)
