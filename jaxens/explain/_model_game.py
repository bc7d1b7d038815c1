"""A fitted model as a game among its columns.

Trees and linear models become additive games of their exact SHAP values, and other learners those of sampled values.
Ensembles combine their members' games as they combine predictions. While that is linear, the result stays additive.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial

from jaxens.core.composite import Composite, Composition, FoldModels
from jaxens.core.interfaces import MemberStack
from jaxens.core.learner import has_layer
from jaxens.core.loss import ClassificationLoss, Loss, as_votes, has_identity_link, pools_by_mean
from jaxens.core.numerics.sums import weighted_mean
from jaxens.core.programs import bounded_jit
from jaxens.core.pytree import PyTree, Struct, is_traced, static
from jaxens.core.walk import Part
from jaxens.explain._games import (
    MAX_ENUMERATED_COLUMNS,
    Additive,
    Derived,
    Game,
    Hybrids,
    Mapped,
    Stacked,
    shapley,
    sum_by_source,
)
from jaxens.explain._parts import composition_of, first_member, stack_of, used_members
from jaxens.explain._tree_shap import tree_shap
from jaxens.learners.constant import Constant
from jaxens.learners.linear import Linear
from jaxens.learners.scored import ScoreLearner
from jaxens.learners.tree import Tree
from jaxens.losses import squared_error
from jaxens.transforms.subspace import Subspace
from jaxens.transforms.transform import Transform

# What each way of combining averages.
_AVERAGED = {"mean": "predictions", "scores": "scores", "vote": "votes"}
_N_CONTROL_ROWS = 3


class Request(Struct):
    """What to explain. `X` holds the rows to explain, then the background, and then the rows that were drawn from it.

    They travel as one array, so that each transform changes them all.

    Attributes:
        loss: The loss that the learner was fitted under.
        key: For the orders of the columns.
        draws: The positions in `X` of the background rows that sampling uses.
        share: Those of the `draws` that are left to this learner, if it is one of many that are alike.
        n_rows: The number of rows to explain.
        n_background: The number of rows of the background.
        scale: `"predictions"`, `"scores"` or `"votes"`.
    """

    loss: Loss
    key: Array
    draws: Array
    share: Array
    n_rows: int = static()
    n_background: int = static()
    scale: str = static()


def natural_scale(part: Part, loss: Loss) -> str:
    """`"scores"` if the members add up on that scale, and otherwise `"predictions"`."""
    return "scores" if not has_identity_link(loss) and _adds_up_to_scores(part) else "predictions"


def _adds_up_to_scores(part: Part) -> bool:
    part = part.innermost()
    if (stack := stack_of(part)) is not None:
        combine, members = stack.combine, [first_member(part, stack)]
    elif (composition := composition_of(part)) is not None:
        combine, members = composition.combine, list(used_members(part, composition).values())
    else:
        return isinstance(part.learner, ScoreLearner)
    if combine == "scores":
        # A single tree's leaves can be turned into scores, and what is sampled can be sampled on any scale.
        return all(_is_exact(each.innermost()) or not _has_exact(each) or _adds_up_to_scores(each) for each in members)
    return combine == "steps" or (combine in ("best", "calibration") and all(map(_adds_up_to_scores, members)))


def needs_background(part: Part) -> bool:
    """Whether anything but trees and constants reads the columns."""
    return not all(each is not None and isinstance(each.learner, Tree | Constant) for each in _readers(part))


def _has_exact(part: Part) -> bool:
    return any(each is not None and _is_exact(each) for each in _readers(part))


def _is_exact(part: Part) -> bool:
    is_linear = type(part.learner) is Linear and part.X.ndim == 2
    return is_linear or isinstance(part.learner, Tree) or type(part.learner) is Constant


def _readers(part: Part) -> Iterator[Part | None]:
    """The learners whose games make up this one's, with None for any that cannot be reached on its own."""
    part = part.innermost()
    if part.mixed_by is not None:
        yield None
    elif (stack := stack_of(part)) is not None and stack.combine != "adaboost":
        yield from _readers(first_member(part, stack))
    elif (composition := composition_of(part)) is not None:
        if composition.passthrough:
            yield None
        for member in used_members(part, composition).values():
            yield from _readers(member)
    else:
        yield part


def game_of(learner: Any, params: PyTree, X: Array, request: Request) -> Game:
    """The game of a fitted learner, on the scale of the request."""
    inner = learner
    while isinstance(inner, Transform):
        inner = inner.learner
    # A list of members is walked on the host if it can be, so that those of weight 0 are not even compiled.
    return (_game if isinstance(inner, Composite) else _compiled_game)(learner, params, X, request)


def _game(learner: Any, params: PyTree, X: Array, request: Request) -> Game:
    outer = Part(learner, params, X)
    part = outer.innermost()
    game = None if part.mixed_by is not None else _game_by_structure(part._replace(columns=None), request)
    if game is None:
        return _sampled_game(learner, params, X, request)
    if part.columns is None:
        return game
    if isinstance(game, Additive):
        return game.replace(values=sum_by_source(game.values, part.columns, X.shape[1]))
    return Derived(game, part.columns, X.shape[1])


_compiled_game = bounded_jit(_game)


def _game_by_structure(part: Part, request: Request) -> Game | None:
    """None where sampling the learner as a whole is better, or is all that can be done."""
    if _is_exact(part):
        return _exact_game(part, request)
    if (stack := stack_of(part)) is not None and stack.combine != "adaboost":
        is_booster = stack.combine == "steps"
        if _has_exact(part) or isinstance(part.learner, FoldModels):
            return (_booster_game if is_booster else _bagged_game)(stack, part.X, request)
        if not is_booster and _is_linear(stack.combine, request):
            return _bagged_game(stack, part.X, request)
    elif (composition := composition_of(part)) is not None and (composition.meta is None or _has_exact(part)):
        return _composite_game(part, composition, request)
    return None


def _is_linear(combine: str, request: Request) -> bool:
    """Whether the requested output is the weighted mean of what the ensemble averages."""
    if combine == "scores":
        return _are_one_scale("scores", request.scale, request.loss)
    return pools_by_mean(request.loss) and _are_one_scale("predictions", request.scale, request.loss)


# Learners with no members.


def _exact_game(part: Part, request: Request) -> Game:
    X = part.X[: request.n_rows]
    if isinstance(part.learner, Tree):
        leaves = _convert("predictions", request.scale, request.loss, part.params.leaf_values)
        values, base = tree_shap(part.learner, part.params.replace(leaf_values=leaves.reshape(len(leaves), -1)), X)
        return Additive(values.reshape(*X.shape, *leaves.shape[1:]), base.reshape(leaves.shape[1:]))
    if isinstance(part.learner, Constant):
        base = _convert("predictions", request.scale, request.loss, part.params[None])[0]
        return Additive(jnp.zeros((*X.shape[:2], *base.shape)), base)
    return _on_scale(_linear_game(part, request), "scores", request)


def _linear_game(part: Part, request: Request) -> Additive:
    """A column's value is its term of the score, less the mean of that term over the background."""
    scaler, glm = part.params.scaler, part.params.glm
    n_rows, n_columns = request.n_rows, part.X.shape[1]
    features = scaler.features(part.X[: n_rows + request.n_background])
    means = features[n_rows:].mean(0, keepdims=True)
    columns = jnp.arange(n_columns)
    levels = [] if scaler.one_hot is None else [scaler.one_hot.column]
    sources = jnp.concatenate([columns, *levels, *[columns] * scaler.has_indicators])
    values = sum_by_source((features[:n_rows] - means)[..., None] * glm.slopes[None], sources, n_columns)
    base = glm.scores(means)[0]
    return Additive(values.reshape(n_rows, n_columns, *base.shape), base)


def _sampled_game(learner: Any, params: PyTree, X: Array, request: Request) -> Additive:
    function = Partial(_OUTPUTS[request.scale], learner, params, request.loss)

    def sampled(rows: Array, draws: Array) -> Additive:
        return shapley(Mapped(function, (Hybrids(rows, X[draws]),)), request.key, len(draws))

    n_rows = request.n_rows
    if len(request.share) == len(request.draws):
        return sampled(X[:n_rows], request.draws)
    # A share of the background errs mostly by a constant for each column, which a few rows that meet all of it measure.
    controls = X[request.draws[:_N_CONTROL_ROWS]]
    rough, precise = sampled(jnp.concatenate([X[:n_rows], controls]), request.share), sampled(controls, request.draws)
    corrections = (precise.values - rough.values[n_rows:]).mean(0, keepdims=True)
    return Additive(rough.values[:n_rows] + corrections, precise.base)


def _predictions(learner: Any, params: PyTree, loss: Loss, X: Array) -> Array:
    return jnp.asarray(learner.predict(params, X))


def _scores(learner: Any, params: PyTree, loss: Loss, X: Array) -> Array:
    return jnp.asarray(learner.predict_scores(params, X, loss))


def _votes(learner: Any, params: PyTree, loss: Loss, X: Array) -> Array:
    return _convert("predictions", "votes", loss, learner.predict(params, X))


_OUTPUTS = {"predictions": _predictions, "scores": _scores, "votes": _votes}


# Ensembles.


def _booster_game(stack: MemberStack, X: Array, request: Request) -> Game:
    # Each member was fitted to pseudo-residuals, whatever the booster's own loss.
    of_steps = request.replace(loss=squared_error(), scale="predictions")

    def of_member(member: PyTree, index: Array) -> Game:
        own = of_steps.replace(key=jax.random.fold_in(request.key, index))
        return shapley(game_of(stack.learner, member, X, own), own.key, len(request.draws))

    by_score = jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), (stack.params, stack.weights))
    sums = lax.map(lambda each: _weighted_sum(of_member, *each), by_score)
    # A round has one member for each score, or one member with an output for each. Either way they become one axis.
    start = cast(Array, stack.start)
    values = jnp.moveaxis(sums.values, 0, 2).reshape(request.n_rows, X.shape[1], *start.shape)
    return _on_scale(Additive(values, sums.base.reshape(start.shape) + start), "scores", request)


def _bagged_game(stack: MemberStack, X: Array, request: Request) -> Game:
    n_draws, weights = len(request.share), stack.weights / stack.weights.sum()
    # Fits of one learner to the same columns are alike, so each needs only its share of the draws.
    are_alike = not has_layer(stack.learner, Subspace)
    n_each = -(-n_draws // len(weights)) if are_alike and X.shape[1] > MAX_ENUMERATED_COLUMNS else n_draws

    def of_member(member: PyTree, index: Array) -> Game:
        share = request.share[(index * n_each + jnp.arange(n_each)) % n_draws]
        own = request.replace(key=jax.random.fold_in(request.key, index), share=share, scale=_AVERAGED[stack.combine])
        return game_of(stack.learner, member, X, own)

    is_additive = isinstance(jax.eval_shape(of_member, stack.member(0), jnp.int32(0)), Additive)
    if is_additive and (stack.combine == "scores" or pools_by_mean(request.loss)):
        average: Game = _weighted_sum(of_member, stack.params, weights)
    else:
        items = weights, stack.params, jnp.arange(len(weights), dtype=jnp.int32)
        games = lax.map(lambda item: _unless_unused(item[0], partial(of_member, *item[1:])), items)
        average = Mapped(_pooling(stack.combine, weights, request.loss), (Stacked(games),))
    return _on_scale(average, "scores" if stack.combine == "scores" else "predictions", request)


def _weighted_sum(game_of_member: Callable[[PyTree, Array], Game], members: PyTree, weights: Array) -> Additive:
    """Of additive games, one member at a time."""

    def add_member(sums: Additive, item: tuple[PyTree, Array, Array]) -> tuple[Additive, None]:
        member, index, weight = item

        def add() -> PyTree:
            return jax.tree.map(lambda so_far, term: so_far + weight * term, sums, game_of_member(member, index))

        return lax.cond(weight == 0, lambda: sums, add), None

    items = members, jnp.arange(len(weights), dtype=jnp.int32), weights
    member, index, _ = jax.tree.map(lambda leaf: leaf[0], items)
    sums, _ = lax.scan(add_member, jax.tree.map(jnp.zeros_like, jax.eval_shape(game_of_member, member, index)), items)
    return cast(Additive, sums)


def _unless_unused(weight: Array, make_game: Callable[[], Game]) -> Game:
    """The game or, for a traced weight of 0, zeros of its structure at no cost."""
    if not is_traced(weight):
        return make_game()
    shapes = jax.eval_shape(make_game)
    game: Game = lax.cond(weight == 0, lambda: jax.tree.map(jnp.zeros_like, shapes), make_game)
    return game


def _composite_game(part: Part, composition: Composition, request: Request) -> Game:
    combine, members = composition.combine, used_members(part, composition)
    member_scale = request.scale if combine == "best" else _AVERAGED.get(combine, "predictions")

    def of_member(position: int) -> Game:
        own = request.replace(key=jax.random.fold_in(request.key, position), scale=member_scale)
        return game_of(members[position].learner, members[position].params, part.X, own)

    if composition.meta is not None:
        games = tuple(map(of_member, members))
        if composition.passthrough:
            hybrids = Hybrids(part.X[: request.n_rows], part.X[request.draws])
            by_meta = Mapped(Partial(_with_columns, composition.meta), (hybrids, *games))
        else:
            by_meta = Mapped(Partial(_without_columns, composition.meta), games)
        return _on_scale(by_meta, "scores" if combine == "calibration" else "predictions", request)

    all_weights = cast(Array, composition.weights)
    games = tuple(_unless_unused(all_weights[position], partial(of_member, position)) for position in members)
    weights = jnp.stack([all_weights[position] for position in members])
    is_mean = combine in ("best", "scores") or pools_by_mean(request.loss)
    if is_mean and all(isinstance(game, Additive) for game in games):
        average: Game = _mean_game(games, weights)
    else:
        average = Mapped(Partial(_of_stacked, _pooling(combine, weights, request.loss)), games)
    return _on_scale(average, "predictions" if combine == "vote" else member_scale, request)


@bounded_jit
def _mean_game(games: tuple[Game, ...], weights: Array) -> Additive:
    return cast(Additive, jax.tree.map(lambda *leaves: weighted_mean(jnp.stack(leaves), weights), *games))


def _pooling(combine: str, weights: Array, loss: Loss) -> Partial:
    return Partial(_mean, weights) if combine in ("best", "scores") else Partial(_pool, loss, weights)


def _mean(weights: Array, outputs: Array) -> Array:
    return weighted_mean(outputs, weights)


def _pool(loss: Loss, weights: Array, predictions: Array) -> Array:
    return loss.pool(predictions, weights)


def _of_stacked(function: Callable[[Array], Array], *outputs: Array) -> Array:
    return function(jnp.stack(outputs))


def _with_columns(meta: Callable[[Array, Array], Array], X: Array, *predictions: Array) -> Array:
    return meta(jnp.stack(predictions, 1), X)


def _without_columns(meta: Callable[[Array, Array], Array], *predictions: Array) -> Array:
    return _with_columns(meta, jnp.zeros((len(predictions[0]), 0)), *predictions)


# Scales.


def _are_one_scale(first: str, second: str, loss: Loss) -> bool:
    return first == second or (has_identity_link(loss) and "votes" not in (first, second))


def _convert(source: str, target: str, loss: Loss, outputs: Array) -> Array:
    if _are_one_scale(source, target, loss):
        return outputs
    predictions = loss.inverse_link(outputs) if source == "scores" else outputs
    if target == "votes":
        return as_votes(cast(ClassificationLoss, loss), predictions)
    return loss.link(predictions) if target == "scores" else predictions


class _Conversion(Struct):
    loss: Loss
    source: str = static()
    target: str = static()

    def __call__(self, outputs: Array) -> Array:
        return _convert(self.source, self.target, self.loss, outputs)


def _on_scale(game: Game, scale: str, request: Request) -> Game:
    """From a game whose outputs are on `scale`, the one that was requested."""
    if _are_one_scale(scale, request.scale, request.loss):
        return game
    return Mapped(_Conversion(request.loss, scale, request.scale), (game,))
