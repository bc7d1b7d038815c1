"""Famous methods, as compositions."""

from jaxens.core.learner import Learner
from jaxens.core.settings import FeatureCount, Number
from jaxens.ensembles import resample
from jaxens.ensembles.boosting import Schedule, boosting
from jaxens.ensembles.replicate import bagging, replicate
from jaxens.learners.tree import tree


def random_forest(
    *,
    n_members: int = 100,
    max_features: FeatureCount | None = "sqrt",
    max_depth: int | None = None,
    max_leaves: int | None = None,
    min_leaf_weight: Number | None = None,
    n_bins: int = 255,
    combine: str = "mean",
) -> Learner:
    """Bagged trees that draw `max_features` columns at each split. The settings are those of `bagging` and `tree`.

    For regression, `max_features="third"` or more is often better than the default.
    """
    member = tree(
        max_features=max_features,
        max_depth=max_depth,
        max_leaves=max_leaves,
        min_leaf_weight=min_leaf_weight,
        n_bins=n_bins,
    )
    return bagging(member, n_members=n_members, combine=combine)


def extra_trees(
    *,
    n_members: int = 100,
    max_features: FeatureCount | None = "sqrt",
    max_depth: int | None = None,
    max_leaves: int | None = None,
    min_leaf_weight: Number | None = None,
    n_bins: int = 255,
    combine: str = "mean",
) -> Learner:
    """Trees with random thresholds, each on all the rows. The settings are those of `replicate` and `tree`."""
    member = tree(
        max_features=max_features,
        max_depth=max_depth,
        max_leaves=max_leaves,
        min_leaf_weight=min_leaf_weight,
        n_bins=n_bins,
        random_thresholds=True,
    )
    return replicate(member, n_members=n_members, combine=combine)


def gradient_boosting(
    *,
    n_rounds: int = 100,
    learning_rate: Number | Schedule = 0.1,
    max_depth: int | None = 6,
    max_leaves: int | None = None,
    min_leaf_weight: Number | None = None,
    max_features: FeatureCount | None = None,
    l2: Number = 1.0,
    n_bins: int = 255,
    subsample: Number | None = None,
    order: int = 2,
    patience: int | None = None,
    validation_fraction: Number = 0.1,
) -> Learner:
    """Boosted trees. The settings are those of `boosting` and `tree`; each tree sees a `subsample` fraction of rows."""
    member = tree(
        max_depth=max_depth,
        max_leaves=max_leaves,
        min_leaf_weight=min_leaf_weight,
        max_features=max_features,
        l2=l2,
        n_bins=n_bins,
    )
    return boosting(
        member if subsample is None else resample.subsample(member, fraction=subsample),
        n_rounds=n_rounds,
        learning_rate=learning_rate,
        order=order,
        patience=patience,
        validation_fraction=validation_fraction,
    )
