"""Choosing a grower. Both grow the same tree, but for rounding."""

import jax
from jax import Array, lax

from jaxens.core.blocks import tuned_for_cpu
from jaxens.core.mesh import laid_out, on_shards
from jaxens.trees.levelwise import grow_levelwise
from jaxens.trees.problem import Problem
from jaxens.trees.queued import grow_from_queue
from jaxens.trees.table import Nodes, ObliqueNodes

_MAX_LEVEL_CELLS = 2**26


def suits_levelwise(problem: Problem) -> bool:
    """Whether a complete tree's histograms, over all features, are worth their cost."""
    depth, bins = problem.max_depth, problem.bins
    if problem.oblique is not None or problem.is_oblivious:
        return problem.is_oblivious
    if depth is None or depth > 12 or not problem.has_fixed_targets or (problem.max_leaves or 2**depth) < 2**depth:
        return False
    if 2 ** (depth - 1) * bins.n_features * bins.width * problem.padded_stats > _MAX_LEVEL_CELLS:
        return False
    fills_the_tree = problem.n_rows * problem.n_drawn >= 2**depth * bins.n_features * bins.width // 8
    return depth <= 6 or fills_the_tree or not tuned_for_cpu()


@jax.jit
def grow(problem: Problem) -> tuple[Nodes | ObliqueNodes, Array]:
    """The structure, which is a constant to autodiff, and the leaf of each row of positive weight."""
    choice, layout = grow_levelwise if suits_levelwise(problem) else grow_from_queue, laid_out.value

    def grower(problem: Problem) -> tuple[Nodes | ObliqueNodes, Array]:
        # A batching rule traces this again, perhaps after the fit has returned.
        with laid_out(layout):
            leaf, nodes = on_shards(lambda rows, rest: choice(rest.with_rows(rows))[::-1], *problem.parted())
        return nodes, leaf

    # On CPU a loop over a mapped axis is several times faster than batched scatters and lock-step loops.
    return (jax.custom_batching.sequential_vmap(grower) if tuned_for_cpu() else grower)(lax.stop_gradient(problem))
