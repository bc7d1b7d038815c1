"""Bayesian model averaging: members weighted by their posterior probabilities."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxens.core import settings
from jaxens.core.data import Data
from jaxens.core.factory import factory
from jaxens.core.learner import Learner, warn_if_weights_are_small
from jaxens.core.likelihood import as_likelihood
from jaxens.core.loss import Loss
from jaxens.core.numerics.sums import total, weighted_mean_or_zero
from jaxens.core.pytree import format_call, static
from jaxens.core.settings import Number
from jaxens.ensembles.committee import checked_learners
from jaxens.ensembles.stacking.combiners import Combiner, row_losses
from jaxens.ensembles.stacking.folded import FoldsLike, fold_settings
from jaxens.ensembles.stacking.stack import Stacking
from jaxens.sampling._draws import resample
from jaxens.sampling._units import Units


class Posterior(Combiner):
    """Weights in proportion to the prior times the likelihood of the rows."""

    prior: Array | None = None
    n_draws: int | None = static(default=None)

    def check_weights(self, weights: Array, loss: Loss) -> None:
        warn_if_weights_are_small(weights, "the posterior")

    def fit_weights(self, key: Array, data: Data, loss: Loss, member_losses: Array) -> Array:
        losses = row_losses(data, loss)
        units = Units.of(data.weights_with_curvature(), data.groups)
        # Subtracting the best member's losses row by row avoids rounding, which the number of rows would magnify.
        best_losses = lax.stop_gradient(losses[:, member_losses.argmin(), None])
        noise_exponent = as_likelihood(loss).noise_exponent

        def posterior(weights: Array) -> Array:
            # Each member's mean negative log-likelihood, minus the best member's.
            excess = weighted_mean_or_zero(losses - best_losses, weights)
            if noise_exponent is not None:
                # At each member's maximum-likelihood noise scale, it is `noise_exponent * log(loss / best_loss)`.
                best_loss = jnp.maximum(weighted_mean_or_zero(best_losses, weights), 1e-30)
                excess = noise_exponent * jnp.log1p(jnp.clip(excess / best_loss, -0.999999, 1e30))
            log_likelihood = -total(weights) * excess * as_likelihood(loss)._n_averaged
            log_prior = 0 if self.prior is None else jnp.log(self.prior)
            return jax.nn.softmax(log_likelihood + log_prior)

        if self.n_draws is None:
            return posterior(units.weights)

        def bootstrap_posterior(key: Array) -> Array:
            return posterior(resample(key, units, "bayesian", None))

        posteriors = lax.map(jax.checkpoint(bootstrap_posterior), jax.random.split(key, self.n_draws))
        return posteriors.mean(axis=0)


class BayesianAveraging(Stacking):
    """Stacking whose meta-learner is a `Posterior`."""

    def __repr__(self) -> str:
        return format_call(bayesian_averaging, self.learners, **vars(self.meta), folds=self.given_folds)


@factory
def bayesian_averaging(
    learners: Sequence[Learner],
    *,
    prior: Number | Sequence[float] | None = None,
    n_draws: int | None = None,
    folds: FoldsLike | None = None,
) -> Learner:
    """Average the learners, each weighted by its prior times its likelihood on held-out rows.

    The loss is taken as a negative log-likelihood, so a member with mean loss `L` on `n` rows has a weight in
    proportion to `prior * exp(-n * L)`. Losses with a free noise scale first get each member's maximum-likelihood
    scale, so the units of `y` do not matter. The weight is then in proportion to:

    - `prior * L ** (-n / 2)` under `squared_error`, `huber`, `gamma` or `tweedie`.
    - `prior * L ** -n` under `absolute_error`, `epsilon_insensitive` or `quantile`.

    Each column of `y` counts as `n` rows. With many rows, one member takes all the weight.

    Args:
        learners: The members, as a list of at least one learner.
        prior: Each member's prior probability, of shape `(members,)`, on any scale. By default they are equal.
        n_draws: Average the posterior over this many Bayesian bootstrap samples of the held-out rows or `groups`, which
            keeps a member with a small lead from taking all the weight. By default there is no bootstrap.
        folds: The held-out rows, as in `stacking`. By default, the `validation` rows if `fit` gets any, and otherwise 5
            folds.

    Returns:
        A learner. Its parameters have the posterior in `member_weights` and the mean held-out losses in
        `member_losses`, both of shape `(members,)`.

    Example:
        >>> je.bayesian_averaging([je.linear(), je.stump()], n_draws=1000)
        bayesian_averaging([linear(), tree(max_depth=1)], n_draws=1000)

    References:
        Yao, Vehtari, Simpson and Gelman (2018). Using stacking to average Bayesian predictive distributions. Bayesian
        Analysis 13.
    """
    members = checked_learners(learners)
    posterior = Posterior(
        prior=settings.optional(settings.member_weights, "prior", prior, length=len(members)),
        n_draws=settings.optional(settings.count, "n_draws", n_draws, most=10**6),
    )
    scheme, n_folds = fold_settings(folds)
    return BayesianAveraging(members, scheme=scheme, folds=n_folds, meta=posterior)
