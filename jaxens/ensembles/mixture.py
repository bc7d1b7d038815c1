"""A mixture of experts, fitted by expectation maximisation (EM)."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxens.core.blocks import map_in_blocks
from jaxens.core.capabilities import Capabilities
from jaxens.core.composite import Composite, Composition
from jaxens.core.constraints import Constraints, MayUndoConstraints, is_named
from jaxens.core.data import Data
from jaxens.core.interfaces import Gated
from jaxens.core.learner import Learner, predict_by_row, prepare
from jaxens.core.likelihood import as_likelihood
from jaxens.core.loss import Loss, losses_of_predictions
from jaxens.core.mesh import by_row, fetch_rows
from jaxens.core.numerics.arrays import divide, matmul, take, true_positions
from jaxens.core.numerics.scaling import Scaler
from jaxens.core.numerics.sums import unfused, weighted_mean_or_zero
from jaxens.core.programs import bounded_jit
from jaxens.core.pytree import PyTree, Struct, static
from jaxens.core.refitting import Refitting
from jaxens.core.stepping import SteppedLearner
from jaxens.ensembles.committee import Committee, Members, working_bytes
from jaxens.ensembles.composition import separate_members
from jaxens.losses import softmax
from jaxens.sampling._draws import choose
from jaxens.sampling._units import Units

# Every expert keeps a little weight on every row, so none is ever left with nothing to fit.
_MIN_RESPONSIBILITY = 1e-6
# Runs that reach the same optimum differ by rounding, which must not choose among them.
_LOG_LIKELIHOOD_TOLERANCE = 1e-4
_KMEANS_ITERATIONS = 10
_KMEANS_INVERSE_TEMPERATURE = 2
# EM starts from softer clusters, since a gate that starts out confident seldom moves.
_INITIAL_INVERSE_TEMPERATURE = 0.3


class FittedMixture(Struct):
    """The experts, the gate, and the mean log-likelihood after each round, up to a constant."""

    members: Members
    gate: PyTree
    log_likelihood: Array
    loss: Loss


class _EmState(NamedTuple):
    """`responsibilities` are the posterior probabilities that each expert generated each row.

    They have shape (experts, rows), for the training rows and then for any validation rows.
    """

    experts: Members
    gate: PyTree
    responsibilities: list[Array]


class _EmRun(NamedTuple):
    """The result of EM from one start. `log_likelihood` has an entry for each round."""

    experts: Members
    gate: PyTree
    log_likelihood: Array


class MixtureOfExperts(Committee, SteppedLearner, Gated, Composite, MayUndoConstraints):
    """`learners` are the experts. A step is a whole run of EM from one random start."""

    gate: Learner
    n_rounds: int = static(default=30)
    n_starts: int = static(default=4)

    steps_are_independent = True
    _refit_keeps_scores = True

    @property
    def capabilities(self) -> Capabilities:
        experts = super().capabilities
        allows_shifts = experts.allows_shifts and self.gate.capabilities.allows_shifts
        shards_rows = experts.shards_rows and self.gate.capabilities.shards_rows
        return experts.replace(allows_shifts=allows_shifts, shards_rows=shards_rows, ignores_padding=False)

    def prepare(self, data: Data) -> list[PyTree]:
        """An entry for each batch of experts, and then one for the gate."""
        prepared_experts = super().prepare(data)
        gate_data = self._gate_data(data, responsibilities=jnp.ones((len(self.learners), 1)))
        return [*prepared_experts, prepare(self.gate, gate_data)]

    def _select_columns(self, prepared: list[PyTree], columns: Array, narrowed: Data) -> list[PyTree]:
        return prepare(self, narrowed)

    def _constraint_warning(self, members: Constraints) -> str | None:
        if not members.names or (is_named(self.gate, "constant") and not members.are_undone_by_sum_of("predictions")):
            return None
        return f"use averaging to keep the experts' {members.names} constraint: a mixture's gate can undo it"

    def count_steps(self, data: Data) -> int:
        return self.n_starts

    def steps(self, state: Array, indices: Array, prepared: PyTree, data: Data, loss: Loss) -> tuple[Array, PyTree]:
        def run(index: Array) -> _EmRun:
            return self._run_em(jax.random.fold_in(state, index), prepared, data, loss)

        return state, map_in_blocks(run, indices, 2 * len(self.learners) * working_bytes(prepared, data, loss))

    @bounded_jit
    def finish(self, state: Array, outputs: _EmRun, data: Data, loss: Loss) -> FittedMixture:
        """Keep the first run that ends with the highest likelihood."""
        final = jnp.nan_to_num(outputs.log_likelihood[:, -1], nan=-jnp.inf)
        best_index = jnp.argmax(final >= final.max() - _LOG_LIKELIHOOD_TOLERANCE)
        best = jax.tree.map(lambda leaf: leaf[best_index], outputs)
        return FittedMixture(members=best.experts, gate=best.gate, log_likelihood=best.log_likelihood, loss=loss)

    def _run_em(self, key: Array, prepared: PyTree, data: Data, loss: Loss) -> _EmRun:
        fit_key, kmeans_key = jax.random.split(key)
        em_round = partial(self._em_round, fit_key, prepared, data, loss)
        # Experts that started with equal responsibilities would stay equal.
        responsibilities = _soft_kmeans(kmeans_key, data, len(self.learners))

        # A round reads only the responsibilities, but the scan's carry needs the parameters' shapes from the start.
        shapes, _ = jax.eval_shape(em_round, responsibilities)
        experts, gate = jax.tree.map(jnp.zeros_like, (shapes.experts, shapes.gate))
        initial = _EmState(experts, gate, responsibilities)

        step = jax.checkpoint(lambda state, _: em_round(state.responsibilities), prevent_cse=False)
        final, log_likelihood = lax.scan(step, initial, length=self.n_rounds)
        return _EmRun(final.experts, final.gate, log_likelihood)

    def _refit(self, key: Array, params: FittedMixture, data: Data, loss: Loss) -> FittedMixture:
        """One more run of EM, from the model as it is."""
        nothing_prepared = [None] * (len(params.members) + 1)

        def em_round(state: _EmState, _: None) -> tuple[_EmState, Array]:
            refitting = self.replace(gate=Refitting(self.gate, state.gate))
            return refitting._em_round(key, nothing_prepared, data, loss, state.responsibilities, state.experts)

        predictions, priors = (
            self._predict_by_row(params.members, data.X),
            predict_by_row(self.gate, params.gate, data.X).T,
        )
        initial, _ = self._e_step(params.members, params.gate, predictions, priors, data, loss)
        final, log_likelihood = lax.scan(jax.checkpoint(em_round, prevent_cse=False), initial, length=self.n_rounds)
        return FittedMixture(final.experts, final.gate, log_likelihood, loss)

    @bounded_jit
    def _em_round(
        self,
        key: Array,
        prepared: PyTree,
        data: Data,
        loss: Loss,
        responsibilities: list[Array],
        earlier: Members | None = None,
    ) -> tuple[_EmState, Array]:
        """An M step and then an E step. Gives the new state, and the mean log-likelihood."""
        *prepared_experts, prepared_gate = prepared
        n_experts = len(self.learners)

        # M step: fit each expert to the rows, weighted by its responsibilities, and the gate to predict those.
        experts, predictions = self.fit_members(key, prepared_experts, data, loss, responsibilities, earlier)
        gate_key = jax.random.fold_in(key, n_experts)
        gate_data = self._gate_data(data.replace(weights=data.weights_with_curvature()), responsibilities[0])
        gate = self.gate.fit(gate_key, prepared_gate, gate_data, softmax(n_experts))
        return self._e_step(experts, gate, predictions, responsibilities[0], data, loss)

    def _e_step(
        self, experts: Members, gate: PyTree, predictions: Array, shares: Array, data: Data, loss: Loss
    ) -> tuple[_EmState, Array]:
        """By Bayes' rule, a responsibility is proportional to the gate's probability times the likelihood.

        `shares`, of shape (experts, rows), weight the rows from which each expert's noise is estimated.
        """
        weights = data.weights_with_curvature()
        losses = _expert_losses(loss, predictions, data)
        noise = _noise_scales(losses, weights, shares)

        def log_joint_of(rows: Data, losses: Array) -> Array:
            log_priors = jnp.log(jnp.maximum(predict_by_row(self.gate, gate, rows.X).T, _MIN_RESPONSIBILITY))
            noise_exponent, n_averaged = as_likelihood(loss).noise_exponent, as_likelihood(loss)._n_averaged
            return log_priors - (
                n_averaged * losses if noise_exponent is None else noise_exponent * (losses / noise + jnp.log(noise))
            )

        log_joint = log_joint_of(data, losses)
        responsibilities = [_posteriors(log_joint, weights)]
        if (validation := data.validation) is not None:
            # An expert that stops early must be judged on its own share of these rows.
            validation_losses = _expert_losses(loss, self._predict_by_row(experts, validation.X), validation)
            responsibilities.append(_posteriors(log_joint_of(validation, validation_losses), validation.weights))

        log_likelihood = weighted_mean_or_zero(jax.nn.logsumexp(log_joint, axis=0), weights)
        return _EmState(experts, gate, responsibilities), log_likelihood

    def _predict_by_row(self, experts: Members, X: Array) -> Array:
        """`map_members`, on each device's own rows if they are sharded."""

        def rows_first(mixture: MixtureOfExperts, experts: Members, X: Array) -> Array:
            return mixture.map_members(experts, X).swapaxes(0, 1)

        return by_row(rows_first, X, self, experts).swapaxes(0, 1)

    def _gate_data(self, data: Data, responsibilities: Array) -> Data:
        """Soft labels for any learner: a copy of each row for each expert, with that class and its responsibility."""
        n_rows, n_experts = len(data.X), len(self.learners)
        # A gate that resamples must keep the copies of a row together.
        groups = jnp.arange(n_rows, dtype=jnp.int32) if data.groups is None else data.groups
        return Data(
            X=jnp.repeat(data.X, n_experts, axis=0),
            y=jnp.tile(jnp.arange(n_experts, dtype=float), n_rows),
            weights=(responsibilities * data.weights[None]).T.ravel(),
            groups=jnp.repeat(groups, n_experts),
            kinds=data.kinds,
            n_padding=n_experts * data.n_padding,
            _counts=None if data._counts is None else jnp.repeat(data._counts, n_experts),
        )

    def check_fit(self, params: FittedMixture, data: Data, loss: Loss) -> None:
        if not np.isfinite(np.asarray(params.log_likelihood)).all():
            raise FloatingPointError(f"the gate, an expert or the loss {loss} gave NaN or infinity")
        self.check_members(params.members, data, loss)

    def predict_members(self, params: FittedMixture, X: Array) -> Array:
        return self.map_members(params.members, X)

    @bounded_jit
    def predict_gate(self, params: FittedMixture, X: Array) -> Array:
        return self.gate.predict(params.gate, X)

    def predict(self, params: FittedMixture, X: Array) -> Array:
        return self._pool(params, jnp.moveaxis(self.predict_members(params, X), 0, 1), X)

    def composition(self, params: FittedMixture) -> Composition:
        pool = jax.tree_util.Partial(MixtureOfExperts._pool, self, params.replace(members=()))
        return Composition(separate_members(self, params.members, params.loss), "meta", None, pool, passthrough=True)

    def _pool(self, params: FittedMixture, predictions: Array, X: Array) -> Array:
        """The experts' `predictions`, (rows, experts, ...), weighted by the gate."""
        pooled = jax.vmap(params.loss.pool)(predictions, self.gate.predict(params.gate, X))
        # Under a trace a failed fit cannot raise, so it predicts NaN.
        return pooled * jnp.where(jnp.isfinite(params.log_likelihood).all(), 1, jnp.nan)


def _expert_losses(loss: Loss, predictions: Array, data: Data) -> Array:
    """(experts, rows)."""
    return jax.vmap(partial(losses_of_predictions, loss), in_axes=(0, None, None))(predictions, data.y, data.offset)


def _posteriors(log_joint: Array, weights: Array) -> Array:
    return jnp.where(weights[None] > 0, jnp.maximum(jax.nn.softmax(log_joint, axis=0), _MIN_RESPONSIBILITY), 1)


def _noise_scales(losses: Array, weights: Array, responsibilities: Array) -> Array:
    """(experts, 1), for a loss with a free scale: each expert's mean loss, weighted by its responsibilities."""
    noise = jax.vmap(weighted_mean_or_zero)(losses, responsibilities * weights[None])[:, None]
    # Without a floor, an expert that fits its rows exactly would have an infinite likelihood.
    min_noise = 1e-8 * weighted_mean_or_zero(losses.max(axis=0), weights) + 1e-30
    return jnp.maximum(noise, min_noise)


def _soft_kmeans(key: Array, data: Data, n_clusters: int) -> list[Array]:
    """The responsibilities, as in `_EmState`, of soft k-means on the standardised features, started at random rows."""
    X, weights = lax.stop_gradient((data.X, data.weights))
    scaler = Scaler.fit(X, weights, data.kinds)
    features = scaler.features(X)

    def responsibilities_of(features: Array, centres: Array, inverse_temperature: float) -> Array:
        # Minus the squared distance, without the row's own squared norm, which the softmax ignores.
        logits = 2 * unfused(matmul(centres, features.T)) - jnp.sum(centres**2, axis=1, keepdims=True)
        return jnp.maximum(jax.nn.softmax(inverse_temperature * logits, axis=0), _MIN_RESPONSIBILITY)

    def update_centres(_: Array, centres: Array) -> Array:
        cluster_weights = responsibilities_of(features, centres, _KMEANS_INVERSE_TEMPERATURE) * weights[None]
        return divide(matmul(cluster_weights, features), cluster_weights.sum(axis=1, keepdims=True))

    units = Units.of(weights, None)
    is_drawn = units.reweight(choose(key, units, jnp.minimum(n_clusters, units.count))) > 0
    drawn_rows, n_drawn = true_positions(is_drawn, n_clusters)
    # If there are fewer rows than clusters, some are used again.
    initial_rows = take(drawn_rows, jnp.arange(n_clusters) % jnp.maximum(n_drawn, 1))
    centres = lax.fori_loop(0, _KMEANS_ITERATIONS, update_centres, fetch_rows(features, initial_rows))
    held_out = [] if data.validation is None else [scaler.features(lax.stop_gradient(data.validation.X))]
    return [responsibilities_of(each, centres, _INITIAL_INVERSE_TEMPERATURE) for each in (features, *held_out)]
