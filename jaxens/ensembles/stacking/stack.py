"""Stacking: a meta-learner that is fitted to its members' out-of-fold predictions."""

import math
from collections.abc import Sequence
from operator import itemgetter

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxens.core import settings
from jaxens.core.capabilities import Capabilities
from jaxens.core.composite import Composite, Composition
from jaxens.core.constraints import Constraints, is_named, monotone_columns
from jaxens.core.data import Data
from jaxens.core.factory import factory
from jaxens.core.kinds import Kinds
from jaxens.core.learner import Learner, checked_learner, fold_hessian_into_weights, prepare
from jaxens.core.likelihood import as_likelihood
from jaxens.core.loss import Loss
from jaxens.core.pytree import PyTree, Struct, brief, format_call, static
from jaxens.core.refitting import refit_params
from jaxens.ensembles.committee import checked_learners
from jaxens.ensembles.composition import separate_members
from jaxens.ensembles.stacking.combiners import Best, Combiner, FittedBlend, mean_losses
from jaxens.ensembles.stacking.folded import Folded, FoldFits, FoldsLike, fold_settings
from jaxens.ensembles.stacking.simplex import Simplex
from jaxens.metrics._metric import allows_shifts


class FittedStack(Struct):
    """The members, the parameters of `meta`, and each member's mean loss on the held-out rows."""

    fits: FoldFits
    meta: PyTree
    member_losses: Array

    @property
    def member_weights(self) -> Array | None:
        """None unless `meta` is a combiner."""
        return self.meta.member_weights if isinstance(self.meta, FittedBlend) else None

    @property
    def member_metrics(self) -> Array | None:
        """Each member's held-out value of the metric by which `meta` chooses, or None if it has none."""
        return self.meta.member_metrics if isinstance(self.meta, FittedBlend) else None


class Stacking(Folded, Composite):
    meta: Learner = Simplex()
    passthrough: bool = static(default=False)
    use_scores: bool = static(default=False)

    @property
    def capabilities(self) -> Capabilities:
        members = super().capabilities
        meta = self.meta.capabilities
        is_plain_blend = isinstance(self.meta, Combiner) and allows_shifts(getattr(self.meta, "metric", None))
        return members.replace(
            honours_offset=members.honours_offset and meta.honours_offset,
            allows_shifts=members.allows_shifts and (is_plain_blend or meta.allows_shifts),
            shards_rows=members.shards_rows and meta.shards_rows,
            ignores_padding=members.ignores_padding and meta.ignores_padding,
        )

    def params_from_folds(self, key: Array, fits: FoldFits, held_out: Data, data: Data, loss: Loss) -> FittedStack:
        member_losses = mean_losses(held_out, loss)
        meta_data = self._meta_data(held_out, data, loss)
        return FittedStack(fits, self._fit_meta(key, meta_data, loss), member_losses)

    def _refit(self, key: Array, params: FittedStack, data: Data, loss: Loss) -> FittedStack:
        # The members' own splits and networks may have seen these rows, so `meta` learns from new fits to the folds.
        held_out, features = self.cross_validate(jax.random.clone(key), data, loss)
        meta_data = self._meta_data(held_out, features, loss)
        return params.replace(
            meta=self._refit_meta(self.meta_key(key), params.meta, meta_data, loss),
            fits=self.refit_folds(key, params.fits, data, loss).replace(n_held_out=jnp.count_nonzero(held_out.weights)),
            member_losses=mean_losses(held_out, loss),
        )

    def _refit_meta(self, key: Array, params: PyTree, meta_data: Data, loss: Loss) -> PyTree:
        return refit_params(self.meta, key, params, fold_hessian_into_weights(self.meta, meta_data), loss)

    def _fit_meta(self, key: Array, meta_data: Data, loss: Loss) -> PyTree:
        prepared = prepare(self.meta, meta_data)
        return self.meta.fit(key, prepared, fold_hessian_into_weights(self.meta, meta_data), loss)

    def _constraint_warning(self, members: Constraints) -> str | None:
        if isinstance(self.meta, Best) or is_named(self.meta, "constant"):
            return None
        if not self._keeps_monotone(members):
            return (
                "use meta=simplex() with constrained members, or make meta rise with each prediction: this stack's "
                f"{brief(self.meta)} can undo the monotone constraint"
            )
        if not self._keeps_interactions(members):
            use_linear = members.has_link and members.scale == "scores"
            advice = "meta=linear(), use_scores=True" if use_linear else "meta=simplex()"
            return f"use {advice} to keep the members' interactions constraint: {brief(self.meta)} undoes it"
        return super()._constraint_warning(members)

    def _keeps_monotone(self, members: Constraints) -> bool:
        """Whether `meta` rises with every prediction, and agrees with the members about the columns that it gets."""
        if isinstance(self.meta, Combiner):
            return True
        n_members = len(self.learners)
        meta_kinds = members.kinds.with_numeric_before(n_members) if self.passthrough else Kinds((0,) * n_members)
        meta_signs = monotone_columns(self.meta, meta_kinds)
        column_signs = {position - n_members: sign for position, sign in meta_signs.items() if position >= n_members}
        if not members.signs and not column_signs:
            return True
        rises = all(meta_signs.get(position) == 1 for position in range(n_members))
        return rises and (not self.passthrough or column_signs == members.signs)

    def _keeps_interactions(self, members: Constraints) -> bool:
        if isinstance(self.meta, Combiner):
            return not members.are_undone_by_sum_of("predictions")
        if is_named(self.meta, "linear"):
            return not members.are_undone_by_sum_of("scores" if self.use_scores else "predictions")
        return not members.has_interactions

    def _meta_data(self, held_out: Data, data: Data, loss: Loss) -> Data:
        """The rows that `meta` is fitted to, from the members' predictions in `held_out` and the features in `data`."""
        validation = None
        if held_out.validation is not None and data.validation is not None:
            features = self._meta_features(held_out.validation.X, data.validation.X, loss)
            validation = held_out.validation.replace(X=features)
        meta_data = held_out.replace(X=self._meta_features(held_out.X, data.X, loss), validation=validation)
        if self.passthrough and data.kinds is not None:
            n_prediction_columns = math.prod(held_out.X.shape[1:])
            meta_data = meta_data.replace(kinds=data.kinds.with_numeric_before(n_prediction_columns))
        return meta_data

    def check_weights(self, weights: Array, loss: Loss) -> None:
        super().check_weights(weights, loss)
        self.meta.check_weights(weights, loss)

    def check_fit(self, params: FittedStack, data: Data, loss: Loss) -> None:
        self.check_folds(params.fits, data)
        self.check_members(params.fits.members, data.replace(_is_cross_validated=True), loss)
        self.meta.check_fit(params.meta, data, loss)
        self.check_spread(params, data, loss)

    def check_spread(self, params: FittedStack, data: Data, loss: Loss) -> None:
        """A blend cannot widen its members' spread, so the heaviest answers for its own. There may be many blends."""
        if params.member_weights is None or data._is_cross_validated or not as_likelihood(loss)._may_predict_spread:
            return
        for blend, heaviest in np.ndenumerate(np.asarray(params.member_weights).argmax(-1)):
            self.check_member(jax.tree.map(itemgetter(blend), params.fits), int(heaviest), data, loss)

    def out_of_fold(self, params: FittedStack) -> Array:
        return params.fits.held_out

    def member_weights(self, params: FittedStack) -> Array | None:
        return params.member_weights

    def composition(self, params: FittedStack) -> Composition:
        members = separate_members(self, params.fits.members, params.fits.loss, params.fits.fold_weights)
        if isinstance(self.meta, Combiner):
            combine = "best" if isinstance(self.meta, Best) else "mean"
            metric = getattr(self.meta, "metric", None)
            values = None if metric is None or params.member_metrics is None else (metric.name, params.member_metrics)
            return Composition(members, combine, params.member_weights, losses=params.member_losses, metric=values)
        meta = jax.tree_util.Partial(Stacking._predict_by_meta, self, params.meta, params.fits.loss)
        return Composition(members, "meta", None, meta, self.passthrough, params.member_losses)

    def _predict_by_meta(self, meta: PyTree, loss: Loss, predictions: Array, X: Array) -> Array:
        return self.meta.predict(meta, self._meta_features(predictions, X, loss))

    def predict_members(self, params: FittedStack, X: Array) -> Array:
        return jnp.moveaxis(self.member_features(params.fits, X), 1, 0)

    def predict(self, params: FittedStack, X: Array) -> Array:
        return self.meta.predict(params.meta, self._meta_input(params, X))

    def predict_scores(self, params: FittedStack, X: Array, loss: Loss) -> Array:
        return self.meta.predict_scores(params.meta, self._meta_input(params, X), loss)

    def __repr__(self) -> str:
        return format_call(
            stacking,
            self.learners,
            meta=None if isinstance(self.meta, Simplex) else self.meta,
            folds=self.given_folds,
            refit=self.refit,
            passthrough=self.passthrough,
            use_scores=self.use_scores,
        )

    def _meta_input(self, params: FittedStack, X: Array) -> Array:
        """`meta`'s features for new rows."""
        predictions = self.member_features(params.fits, X)
        return self._meta_features(predictions, X, params.fits.loss)

    def _meta_features(self, predictions: Array, X: Array, loss: Loss) -> Array:
        """A combiner takes `predictions` as they are, (rows, members, ...). Any other learner takes a matrix."""
        if self.meta.capabilities.combines_members:
            return predictions
        if self.use_scores:
            predictions = loss.link(predictions)
        columns = predictions.reshape(len(X), -1)
        if self.passthrough:
            return jnp.concatenate([columns, X.reshape(len(X), -1)], axis=1)
        return columns


@factory
def stacking(
    learners: Sequence[Learner],
    *,
    meta: Learner | None = None,
    folds: FoldsLike | None = 5,
    refit: bool = True,
    passthrough: bool = False,
    use_scores: bool = False,
) -> Learner:
    """Stacked generalisation: fit a meta-learner to the members' out-of-fold predictions.

    `out_of_fold(model)` gives those predictions, with shape `(n, members, ...)`. For multi-level stacking, use a stack
    as a member or as `meta`.

    Args:
        learners: The members, as a list of at least one learner.
        meta: The meta-learner: `simplex()` by default; `greedy()` or `inverse_error()`; or any other learner, such as
            `linear()`, which gets the predictions side by side as its columns.
        folds: A number of folds, a scheme from `sampling`, or each row's fold id, of shape `(n,)`. A number gives
            shuffled folds that keep `groups` whole or, without groups, are stratified by class or event. Rows in no
            test fold do not reach `meta`. None uses the `validation` rows in place of folds if `fit` gets any, and
            otherwise 5 folds.
        refit: Predict with members fitted again to all the rows. Otherwise average each member's fold models.
        passthrough: Give `meta` the columns of `X` too, after the predictions.
        use_scores: Give `meta` scores in place of predictions. `linear` needs that under `poisson`, `gamma` or
            `tweedie`, where it would otherwise exponentiate the members' means.

    Returns:
        A learner. Its parameters have each member's mean held-out loss in `member_losses`, of shape `(members,)`, and
        the meta-learner's parameters in `meta`. `member_weights` has shape `(members,)` if `meta` is `simplex`,
        `greedy` or `inverse_error`, and is otherwise None. Under `greedy(metric=...)`, so has `member_metrics`.

    Example:
        >>> X = np.arange(20.0)[:, None] // 10
        >>> model = je.fit(jax.random.key(0), je.stacking([je.constant(), je.stump()]), X, X[:, 0])
        >>> [round(weight, 2) for weight in model.params.member_weights.tolist()]
        [0.0, 1.0]

    References:
        Wolpert (1992). Stacked generalization. Neural Networks 5.
    """
    meta = Simplex() if meta is None else checked_learner(meta, "meta")
    passthrough, use_scores = settings.flag("passthrough", passthrough), settings.flag("use_scores", use_scores)
    if (passthrough or use_scores) and meta.capabilities.combines_members:
        raise ValueError(
            f"passthrough or use_scores needs another meta, such as linear(): {brief(meta)} only weighs members"
        )
    members = checked_learners(learners)
    scheme, n_folds = fold_settings(folds)
    return Stacking(
        members,
        scheme=scheme,
        folds=n_folds,
        refit=settings.flag("refit", refit),
        meta=meta,
        passthrough=passthrough,
        use_scores=use_scores,
    )
