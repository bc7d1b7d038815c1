"""Cross-fitting: one model for each fold, averaged."""

import jax.numpy as jnp
from jax import Array

from jaxens.core.composite import Composite, Composition
from jaxens.core.data import Data
from jaxens.core.factory import factory
from jaxens.core.learner import Learner, checked_learner
from jaxens.core.loss import Loss
from jaxens.core.pytree import format_call
from jaxens.ensembles.composition import separate_members
from jaxens.ensembles.stacking.folded import Folded, FoldFits, FoldsLike, fold_settings


class CrossFit(Folded, Composite):
    """A committee of one learner, so its methods drop the members' axis."""

    def params_from_folds(self, key: Array, fits: FoldFits, held_out: Data, data: Data, loss: Loss) -> FoldFits:
        return fits

    def _refit(self, key: Array, params: FoldFits, data: Data, loss: Loss) -> FoldFits:
        return self.refit_folds(key, params, data, loss)

    def check_fit(self, params: FoldFits, data: Data, loss: Loss) -> None:
        self.check_folds(params, data)
        self.check_members(params.members, data, loss)

    def out_of_fold(self, params: FoldFits) -> Array:
        return params.held_out[:, 0]

    def composition(self, params: FoldFits) -> Composition:
        members = separate_members(self, params.members, params.loss, params.fold_weights)
        return Composition(members, "best", jnp.ones(1))

    def predict_members(self, params: FoldFits, X: Array) -> Array:
        return self.predict_folds(params, X)[:, 0]

    def predict(self, params: FoldFits, X: Array) -> Array:
        return self.member_features(params, X)[:, 0]

    def __repr__(self) -> str:
        return format_call(cross_fit, self.learners[0], folds=self.given_folds)


@factory
def cross_fit(learner: Learner, *, folds: FoldsLike = 5) -> Learner:
    """Fit `learner` once for each fold, and predict the average of those fits.

    `out_of_fold(model)` gives each training row's prediction by the fit that did not see it, and `predict_members`
    gives each fold model's predictions.

    Args:
        learner: The learner to cross-validate.
        folds: A number of folds, a scheme from `sampling`, or each row's fold id, as in `stacking`. It cannot be None.

    Returns:
        A learner. Its parameters have `fold_weights`, of shape `(folds,)`, which is 1 for each fold that had rows to
        train on, and otherwise 0.

    Example:
        >>> X, y = np.zeros((4, 1)), np.array([1.0, 3.0, 5.0, 7.0])
        >>> model = je.fit(jax.random.key(0), je.cross_fit(je.constant(), folds=[0, 0, 1, 1]), X, y)
        >>> je.out_of_fold(model).tolist(), model(X[:1]).tolist()
        ([6.0, 6.0, 2.0, 2.0], [4.0])
    """
    if folds is None:
        raise TypeError("folds must be a count, a scheme or fold ids, got None")
    members = (checked_learner(learner),)
    scheme, n_folds = fold_settings(folds)
    return CrossFit(members, scheme=scheme, folds=n_folds, refit=False)
