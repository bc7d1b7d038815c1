"""`auto`: a stack for any table."""

from typing import Any

from jaxens.core.factory import factory
from jaxens.core.learner import Learner
from jaxens.ensembles.boosting.booster import boosting
from jaxens.ensembles.stacking.combiners import greedy
from jaxens.ensembles.stacking.stack import stacking
from jaxens.learners.linear import linear
from jaxens.learners.mlp import mlp
from jaxens.learners.oblivious import oblivious_tree
from jaxens.learners.tree import tree
from jaxens.recipes import extra_trees
from jaxens.transforms.target_encode import target_encode


@factory
def auto() -> Learner:
    """A strong model of a table, with nothing to tune: a stack of boosters, forests, a linear model and a network.

    Each is fitted to six folds, and the fold models are kept and averaged, so nothing is fitted again. The
    members may change between releases.

    Returns:
        A learner whose parameters are those of `stacking`.
    """
    searched: dict[str, Any] = {"max_features": "half", "sketch_size": 2}
    rounds: dict[str, Any] = {"n_rounds": 400, "patience": 30, "joint": True}
    members = [
        boosting(tree(max_depth=6, min_leaf_weight=5, l2=3, **searched), learning_rate=0.09, **rounds),
        boosting(oblivious_tree(l2=3, **searched), learning_rate=0.14, **rounds),
        # Forests that differ only in a number compile once.
        *(extra_trees(n_members=12, max_features="half", min_leaf_weight=least) for least in (1, 5)),
        linear(),
        mlp(hidden=(128, 128), batch_size=128, n_epochs=60, learning_rate=0.008, patience=30),
    ]
    return stacking([target_encode(each, min_levels=64) for each in members], meta=greedy(), folds=6, refit=False)
