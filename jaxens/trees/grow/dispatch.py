"""Choosing a grower. All grow the same tree, but for rounding."""

import jax
import numpy as np
from jax import Array, lax

from jaxens.core.blocks import tuned_for_cpu
from jaxens.core.mesh import current_layout, divides_rows, on_shards
from jaxens.core.modes import standard_modes
from jaxens.core.programs import bounded_jit
from jaxens.core.pytree import PyTree
from jaxens.trees.grow.depthwise import grow_depthwise
from jaxens.trees.grow.queued import grow_from_queue
from jaxens.trees.kernels import calls
from jaxens.trees.kernels.primitive import run_kernel
from jaxens.trees.nodes import Nodes, ObliqueNodes
from jaxens.trees.predict import find_binned_leaves
from jaxens.trees.problem import Problem

_MAX_CELLS_PER_DEPTH = 2**26


def grow(problem: Problem) -> tuple[Nodes | ObliqueNodes, Array]:
    """The tree's structure, which is a constant to autodiff, and each row's leaf.

    A row of weight 0 gets its own leaf only if `problem.routes_all_rows`.
    """
    if not problem.has_fixed_targets or divides_rows():
        return grow_in_jax(lax.stop_gradient(problem))
    return run_kernel(grow_in_kernel, grow_in_jax, problem)


def suits_depthwise(problem: Problem) -> bool:
    """Whether a complete tree's histograms, over all features, are worth their cost. If so, its nodes form a heap."""
    if problem.is_oblivious:
        return True
    if problem.oblique is not None:
        return False
    depth = problem.max_depth
    if depth is None or depth > 12 or not problem.has_fixed_targets:
        return False
    if problem.max_leaves is not None and problem.max_leaves < 2**depth:
        return False
    bins_per_node = problem.bins.n_features * problem.bins.width
    if 2 ** (depth - 1) * bins_per_node * problem.n_stats > _MAX_CELLS_PER_DEPTH:
        return False
    fills_the_tree = problem.n_rows * problem.n_drawn >= 2**depth * bins_per_node // 8
    return depth <= 6 or fills_the_tree


@bounded_jit
def grow_in_jax(problem: Problem) -> tuple[Nodes | ObliqueNodes, Array]:
    grower = grow_depthwise if suits_depthwise(problem) else grow_from_queue

    def grow_one(problem: Problem) -> tuple[Array, Nodes | ObliqueNodes]:
        nodes: PyTree
        nodes, leaf = grower(problem)
        if problem.routes_all_rows and grower is grow_from_queue:
            # The work queue never visits rows of weight 0.
            leaf = lax.cond(problem.weights.min() > 0, lambda: leaf, lambda: find_binned_leaves(nodes, problem.bins))
        return leaf, nodes

    def grow_on_shard(row_arrays: PyTree, rest: Problem) -> tuple[Array, Nodes | ObliqueNodes]:
        layout = current_layout.value

        def in_context(problem: Problem) -> tuple[Array, Nodes | ObliqueNodes]:
            # A batching rule traces this again, perhaps after the fit has returned.
            with current_layout(layout), standard_modes():
                return grow_one(problem)

        # On CPU a loop over a mapped axis is several times faster than batched scatters and lock-step loops.
        # It is inside `on_shards` so that a device loops over only its own members.
        mapped = jax.custom_batching.sequential_vmap(in_context) if tuned_for_cpu() else grow_one
        return mapped(rest.with_rows(row_arrays))

    leaf, nodes = on_shards(grow_on_shard, *problem.split_off_rows())
    return nodes, leaf


def grow_in_kernel(problem: Problem, n_threads: int = 0) -> tuple[Nodes | ObliqueNodes, Array]:
    is_heap = suits_depthwise(problem)
    leaf, left, features, slopes, threshold, missing_right, levels = calls.grow_tree(problem, is_heap, n_threads)
    if problem.oblique is not None:
        return ObliqueNodes(features, slopes, threshold, left, problem.oblique.features.shape[1]), leaf
    bins = problem.bins
    nodes = Nodes(
        feature=features[:, 0].astype(np.min_scalar_type(bins.n_features - 1)),
        threshold=threshold.astype(bins.upper.dtype),
        missing_right=missing_right,
        left=left,
        levels=levels if problem.level_words else None,
        n_features=bins.n_features,
        heap_depth=problem.max_depth if is_heap else None,
    )
    return nodes, leaf
