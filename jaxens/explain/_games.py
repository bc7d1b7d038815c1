"""Cooperative games among the columns, and their Shapley values.

A game gives each row's output when only a coalition of the columns is known. Games are pytrees, so they pass through
`jit` and `lax.map`.
"""

import abc
import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxens.core.blocks import even_block, tuned_for_cpu
from jaxens.core.numerics.arrays import matmul
from jaxens.core.numerics.sums import segment_totals
from jaxens.core.programs import bounded_jit
from jaxens.core.pytree import Struct, static

MAX_ENUMERATED_COLUMNS = 6
"""Up to this many columns, every coalition is evaluated."""


class Game(Struct, abc.ABC):
    @abc.abstractmethod
    def outputs(self, known: Array, draw: Array) -> Array:
        """(coalitions * rows, ...), for `known` of (coalitions, columns) and the number of a background row."""

    @abc.abstractmethod
    def matters(self) -> Array:
        """(rows, columns): false where knowing the column is sure to change nothing."""

    @property
    def reads_background(self) -> bool:
        return False


class Additive(Game):
    """The output is `base`, of shape (...), plus the known columns' `values`, of shape (rows, columns, ...)."""

    values: Array
    base: Array

    def outputs(self, known: Array, draw: Array) -> Array:
        n_rows, n_columns, *shape = self.values.shape
        by_column = self.values.swapaxes(0, 1).reshape(n_columns, -1)
        sums = matmul(known.astype(by_column.dtype), by_column)
        return sums.reshape(len(known) * n_rows, *shape) + self.base[None]

    def matters(self) -> Array:
        return (self.values != 0).any(tuple(range(2, self.values.ndim)))


class Hybrids(Game):
    """The outputs are rows: those of `X` in the known columns, and one of `background` in the others."""

    X: Array
    background: Array

    reads_background = True

    def outputs(self, known: Array, draw: Array) -> Array:
        known = known.reshape(len(known), 1, -1, *(1,) * (self.X.ndim - 2))
        other = self.background[draw % len(self.background)]
        return jnp.where(known, self.X[None], other[None, None]).reshape(-1, *self.X.shape[1:])

    def matters(self) -> Array:
        return jnp.ones(self.X.shape[:2], bool)


class Mapped(Game):
    """A pytree `function` of the outputs of other games, row by row."""

    function: Callable[..., Array]
    games: tuple[Game, ...]

    def outputs(self, known: Array, draw: Array) -> Array:
        return self.function(*(game.outputs(known, draw) for game in self.games))

    def matters(self) -> Array:
        return jnp.stack([game.matters() for game in self.games]).any(0)

    @property
    def reads_background(self) -> bool:
        return any(game.reads_background for game in self.games)


class Stacked(Game):
    """Games of one structure, whose arrays and outputs have a leading axis of members."""

    games: Game

    def outputs(self, known: Array, draw: Array) -> Array:
        return jax.vmap(lambda game: game.outputs(known, draw))(self.games)

    def matters(self) -> Array:
        return jax.vmap(lambda game: game.matters())(self.games).any(0)

    @property
    def reads_background(self) -> bool:
        return self.games.reads_background


class Derived(Game):
    """A game among transformed columns, of which number `i` is known if the model's column `sources[i]` is."""

    game: Game
    sources: Array
    n_columns: int = static()

    def outputs(self, known: Array, draw: Array) -> Array:
        return self.game.outputs(known[:, self.sources], draw)

    def matters(self) -> Array:
        return sum_by_source(self.game.matters().astype(jnp.int32), self.sources, self.n_columns) > 0

    @property
    def reads_background(self) -> bool:
        return self.game.reads_background


def sum_by_source(values: Array, sources: Array, n_columns: int) -> Array:
    """Credit column `i` of `values`, (rows, columns, ...), to column `sources[i]` of `n_columns`."""
    if tuned_for_cpu():
        return jnp.zeros((len(values), n_columns, *values.shape[2:]), values.dtype).at[:, sources].add(values)
    # A float scatter on a GPU adds in no fixed order.
    sums = segment_totals(values.swapaxes(0, 1).reshape(len(sources), -1), sources.astype(jnp.int32), n_columns)
    return sums.astype(values.dtype).reshape(n_columns, len(values), *values.shape[2:]).swapaxes(0, 1)


class _Plan(NamedTuple):
    """Coalitions, of which the first is empty, and the differences between them that make up each column's value.

    Attributes:
        known: (coalitions, columns).
        with_column: (differences, columns), a coalition that has the column.
        without_column: (differences, columns), the same coalition without it.
        weights: (differences, columns), adding up to 1 for each column.
    """

    known: Array
    with_column: Array
    without_column: Array
    weights: Array


def _all_coalitions(n_columns: int) -> _Plan:
    numbers, bits = np.arange(2**n_columns), 2 ** np.arange(n_columns)
    known = numbers[:, None] & bits > 0
    without = np.stack([numbers[~column] for column in known.T], 1)
    weight_by_size = np.array([1 / (n_columns * math.comb(n_columns - 1, size)) for size in range(n_columns)])
    return _Plan(*map(jnp.asarray, (known, without + bits, without, weight_by_size[known.sum(1)[without]])))


def _order_and_reverse(ranks: Array) -> _Plan:
    """The columns join in the order of their `ranks`, and then leave in it. That is exact for interactions of two."""
    n_columns = len(ranks)
    has_joined = ranks[None] < jnp.arange(n_columns)[:, None]
    with_column = jnp.stack([ranks + 1, n_columns + ranks])
    without_column = jnp.stack([ranks, (n_columns + ranks + 1) % (2 * n_columns)])
    return _Plan(jnp.concatenate([has_joined, ~has_joined]), with_column, without_column, jnp.full((2, n_columns), 0.5))


@partial(bounded_jit, static_argnames="n_draws")
def shapley(game: Game, key: Array, n_draws: int) -> Additive:
    """The Shapley values, averaged over draws of a background row and, unless columns are few, of their order."""
    if isinstance(game, Additive):
        return game
    matters = game.matters()
    n_rows, n_columns = matters.shape
    is_enumerated = n_columns <= MAX_ENUMERATED_COLUMNS
    if is_enumerated and not game.reads_background:
        n_draws = 1

    def of_draw(draw: Array, noise: Array) -> Additive:
        plan = _all_coalitions(n_columns) if is_enumerated else _order_and_reverse(_ranks(noise))
        outputs = _outputs_in_blocks(game, plan.known, draw, n_rows)
        # A mixture of rows, or a sum of some of a member's values, may be outside a function's domain.
        outputs = jnp.where(jnp.isfinite(outputs) | _is_whole(plan.known, outputs), outputs, outputs[:1])
        differences = outputs[plan.with_column] - outputs[plan.without_column]
        values = jnp.sum(differences * _with_rank(plan.weights, differences.ndim), 0).swapaxes(0, 1)
        return Additive(jnp.where(_with_rank(matters, values.ndim), values, 0), base=outputs[0, 0])

    def add_draw(sums: Additive, draw_and_noise: tuple[Array, Array]) -> tuple[Additive, None]:
        return jax.tree.map(jnp.add, sums, of_draw(*draw_and_noise)), None

    draws, noise = jnp.arange(n_draws), jax.random.uniform(key, (n_draws, n_columns))
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(of_draw, draws[0], noise[0]))
    sums, _ = lax.scan(add_draw, zeros, (draws, noise))
    return Additive(sums.values / n_draws, sums.base / n_draws)


def _ranks(values: Array) -> Array:
    return jnp.zeros(len(values), jnp.int32).at[jnp.argsort(values)].set(jnp.arange(len(values), dtype=jnp.int32))


def _outputs_in_blocks(game: Game, known: Array, draw: Array, n_rows: int) -> Array:
    """(coalitions, rows, ...)."""
    rows_at_once = 2**11 if tuned_for_cpu() else 2**17
    size = even_block(len(known), max(1, rows_at_once // n_rows))
    blocks = jnp.pad(known, [(0, -len(known) % size), (0, 0)]).reshape(-1, size, known.shape[1])
    outputs = lax.map(lambda block: game.outputs(block, draw), blocks)
    return outputs.reshape(-1, n_rows, *outputs.shape[2:])[: len(known)].astype(float)


def _is_whole(known: Array, outputs: Array) -> Array:
    return _with_rank(known.all(1), outputs.ndim)


def _with_rank(array: Array, ndim: int) -> Array:
    return array.reshape(*array.shape, *(1,) * (ndim - array.ndim))
