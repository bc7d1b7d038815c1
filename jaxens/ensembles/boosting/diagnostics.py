"""What can go wrong in a fit of a booster, judged afterwards from its parameters, which may be a stack."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxens.core.checks import known
from jaxens.core.data import Data
from jaxens.core.interfaces import PiecewiseConstant
from jaxens.core.likelihood import as_likelihood
from jaxens.core.loss import Loss
from jaxens.core.messages import warn
from jaxens.core.numerics.hashing import hash_rows
from jaxens.core.programs import bounded_jit
from jaxens.ensembles.boosting.fitted import FittedRounds
from jaxens.metrics._metric import Metric

# Beyond this many degrees of freedom for each row and score, a predicted band is clearly too narrow for new rows.
_MAX_FREEDOM_PER_ROW = 0.04
# In nats for each row.
_MAX_RISE_IN_VALIDATION_LOSS = 0.05


def check_rounds(params: FittedRounds, data: Data, loss: Loss, metric: Metric | None, stops_early: bool) -> None:
    """Raise if a round failed, and warn if the model is useless or overconfident."""
    if metric is not None and not data._is_refit:
        _check_metric(params, data, loss, metric, stops_early)
    _require_finite_losses(params, data, loss, stops_early and not data._is_refit)
    if not loss.traits.smooth and _is_stuck(params, data):
        warn(
            "Try deeper trees, or set max_features: no round changed the loss, so boosting learned nothing. On a kink "
            f"of {loss}, the best split may move neither leaf."
        )
    if data._is_cross_validated:
        # A member that learned too little or too much is for its stack to weigh.
        return
    if stops_early and not np.asarray(params.best_round).any() and data.has_varied_targets():
        progress = "lowered the validation loss" if metric is None else f"improved the validation {metric.name}"
        warn(
            f"Lower the learning rate, or raise patience or validation_fraction: no round {progress}, so none is kept "
            "and the booster is a constant. X may also say nothing about y."
        )
    if not stops_early and as_likelihood(loss)._may_predict_spread and _has_fitted_noise(params, data):
        warn(
            "Set patience, or use fewer rounds or shallower trees: this booster overfits its training rows, so the "
            "spread that it predicts is too small for new ones."
        )


def _check_metric(params: FittedRounds, data: Data, loss: Loss, metric: Metric, stops_early: bool) -> None:
    """For a metric that is NaN where the loss is not."""
    last_round = np.asarray(params.rounds_run)[..., None] - 1

    def is_nan_at_end(history: Array | None) -> np.ndarray:
        return np.isnan(np.take_along_axis(np.asarray(history), last_round, -1))

    has_held_out = stops_early or data.validation is not None
    values = params.validation_metric if has_held_out else params.train_metric
    losses = params.validation_loss if has_held_out else params.train_loss
    # A user's transform may have hidden the validation rows.
    if values is None or not (is_nan_at_end(values) & ~is_nan_at_end(losses)).any():
        return
    metric._check_targets(loss, data)
    if stops_early and np.isnan(np.asarray(params.start)).any():
        raise ValueError(
            f"patience cannot follow {metric.name}, which is undefined on the held-out rows: it needs {metric._needs}. "
            "Raise validation_fraction, pass other validation rows, or leave metric out."
        )
    if not stops_early:
        warn(f"{metric.name} is undefined on these rows, so its history is NaN: it needs {metric._needs}")


def _require_finite_losses(params: FittedRounds, data: Data, loss: Loss, stops_early: bool) -> None:
    history = np.asarray(params.train_loss)
    history = history.reshape(-1, history.shape[-1])
    was_run = np.arange(history.shape[1]) < np.asarray(params.rounds_run).reshape(-1, 1)
    # An imported round's loss is NaN too, but only a failure makes the initial scores NaN.
    failed = was_run & (np.isinf(history) | (np.isnan(history) & np.isnan(np.asarray(params.start)).any()))
    if failed.any():
        first_failure = failed.any(axis=0).argmax() + 1
        raise FloatingPointError(
            f"boosting failed in round {first_failure}: the loss {loss}, its gradient or the base "
            "learner's prediction is NaN or infinite. Check the loss at every score, and lower the rate."
        )
    # `fit` checks a holdout that it chose. If that is empty, the rounds have followed the training loss.
    expects_validation = stops_early and (data._held_out is None or not np.asarray(params.best_round).any())
    if expects_validation and not np.isfinite(np.asarray(params.validation_loss)).any():
        raise ValueError(
            "patience has no validation loss to follow: there are too few rows or groups to hold any out, or the "
            "loss is not finite on them"
        )


def _is_stuck(params: FittedRounds, data: Data) -> bool:
    """Whether several small steps all left the loss as it was. After one full step, there may be no more to gain."""
    history = np.asarray(params.train_loss)
    is_unchanged = np.all((history == history[..., :1]) | np.isnan(history))
    ran_several_rounds = np.asarray(params.rounds_run).min() > 1
    steps_were_small = 0 < np.asarray(params.step_sizes).max() < 1
    return bool(is_unchanged and ran_several_rounds and steps_were_small and data.has_varied_targets())


def _has_fitted_noise(params: FittedRounds, data: Data) -> bool:
    """By the validation loss if there is one, and otherwise by the number of leaves beside the number of rows."""
    if data.validation is not None and not data._validates_on_own_rows():
        history = np.asarray(params.validation_loss)[..., : np.asarray(params.best_round).max()]
        return bool(np.mean(history[..., -1] - np.nanmin(history, -1)) > _MAX_RISE_IN_VALIDATION_LOSS)
    max_freedom = _MAX_FREEDOM_PER_ROW * int((known(data.weights) > 0).sum())
    # Splits that only repeat each other cannot give a model more values than there are distinct rows.
    return _degrees_of_freedom(params) > max_freedom and int(_count_distinct_rows(data.X)) > max_freedom


@bounded_jit
def _count_distinct_rows(X: Array) -> Array:
    return 1 + jnp.count_nonzero(jnp.diff(jnp.sort(hash_rows(X))))


def _degrees_of_freedom(params: FittedRounds) -> float:
    """Roughly, for each score: the trees' splits, each times its step size. Other members count for nothing."""

    def is_tree(node: object) -> bool:
        return isinstance(node, PiecewiseConstant)

    step_sizes = np.asarray(params.stored_step_sizes)
    trees = filter(is_tree, jax.tree.leaves(params.members, is_leaf=is_tree))
    # A member may itself be a stack of trees.
    n_splits = [np.asarray(tree.n_leaves).reshape(*step_sizes.shape, -1).mean(-1) - 1 for tree in trees]
    return float(np.mean(np.sum(step_sizes * np.mean(n_splits, 0), -2))) if n_splits else 0.0
