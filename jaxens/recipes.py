"""Famous methods, as compositions."""

from collections.abc import Sequence
from typing import Any, cast

from jaxens.core import settings
from jaxens.core.factory import factory, takes_settings_of
from jaxens.core.learner import Learner, checked_learner
from jaxens.core.settings import FeatureCount, Number
from jaxens.ensembles.bagging import bagging, replicate
from jaxens.ensembles.boosting.booster import Schedule, boosting
from jaxens.ensembles.committee import checked_learners
from jaxens.ensembles.mixture import MixtureOfExperts
from jaxens.learners.default_depth import DEFAULT_DEPTH, warn_if_default_depth_binds
from jaxens.learners.linear import linear
from jaxens.learners.mlp import mlp
from jaxens.learners.oblique import oblique_tree
from jaxens.learners.tree import Tree, tree
from jaxens.metrics import Metric
from jaxens.transforms import resample
from jaxens.transforms.leaf_targets import LeafTargets


@factory
@takes_settings_of(tree)
def random_forest(
    *, n_members: int = 100, max_features: FeatureCount | None = "sqrt", combine: str = "mean", **tree_settings: Any
) -> Learner:
    """Bagged trees that draw `max_features` columns at each split: `bagging(tree(max_features=...))`.

    Args:
        n_members: The number of trees.
        max_features: The columns that compete for a split, as in `tree`. For regression, `"third"` or more is often
            better than the default.
        combine: How to average the trees: `"mean"`, `"scores"` or `"vote"`, as in `replicate`.
        **tree_settings: Those of `tree`.

    Returns:
        A learner whose parameters are those of `replicate`.

    Example:
        >>> je.random_forest(n_members=50, max_depth=8)
        replicate(bootstrap(tree(max_depth=8, max_features='sqrt')), n_members=50)

    References:
        Breiman (2001). Random forests. Machine Learning 45.
    """
    return bagging(tree(max_features=max_features, **tree_settings), n_members=n_members, combine=combine)


@factory
@takes_settings_of(tree)
def extra_trees(
    *,
    n_members: int = 100,
    max_features: FeatureCount | None = "sqrt",
    random_thresholds: bool = True,
    combine: str = "mean",
    **tree_settings: Any,
) -> Learner:
    """Trees with random thresholds, each fitted to all the rows: `replicate(tree(random_thresholds=True))`.

    Args:
        n_members: The number of trees.
        max_features: The columns that compete for a split, as in `tree`.
        random_thresholds: Try one random threshold for each column. If not, only the drawn columns differ.
        combine: How to average the trees: `"mean"`, `"scores"` or `"vote"`, as in `replicate`.
        **tree_settings: Those of `tree`.

    Returns:
        A learner whose parameters are those of `replicate`.

    References:
        Geurts, Ernst and Wehenkel (2006). Extremely randomized trees. Machine Learning 63.
    """
    member = tree(max_features=max_features, random_thresholds=random_thresholds, **tree_settings)
    return replicate(member, n_members=n_members, combine=combine)


@factory
@takes_settings_of(tree)
def quantile_forest(
    *,
    n_members: int = 100,
    max_features: FeatureCount | None = 0.5,
    min_leaf_weight: Number | None = 5,
    **tree_settings: Any,
) -> Learner:
    """A random forest that keeps its leaves' targets, so that `predict_quantiles` can give any level afterwards.

    A row's distribution function is the mean, over the trees, of that of the training targets in its leaf. `predict` is
    the usual forest's.

    Args:
        n_members: The number of trees.
        max_features: The columns that compete for a split, as in `tree`.
        min_leaf_weight: The least total row weight in a leaf. Larger leaves give smoother quantiles.
        **tree_settings: Those of `tree`.

    Returns:
        A learner for a `y` of shape `(n,)`, whose parameters are those of `replicate`.

    Example:
        >>> X, y = np.zeros((100, 1)), np.arange(100.0) // 10
        >>> model = je.fit(jax.random.key(0), je.quantile_forest(), X, y)
        >>> je.predict_quantiles(model, X[:1], [0.15, 0.95]).tolist()
        [[1.0, 9.0]]

    References:
        Meinshausen (2006). Quantile regression forests. Journal of Machine Learning Research 7.
    """
    member = tree(max_features=max_features, min_leaf_weight=min_leaf_weight, **tree_settings)
    return bagging(LeafTargets(cast(Tree, member)), n_members=n_members)


@factory
@takes_settings_of(oblique_tree)
def oblique_forest(
    *,
    n_members: int = 100,
    max_features: FeatureCount | None = "sqrt",
    n_bins: int = 63,
    n_projections: int = 4,
    combine: str = "mean",
    **tree_settings: Any,
) -> Learner:
    """Bagged trees that split on linear combinations of columns: `bagging(oblique_tree(...))`.

    Args:
        n_members: The number of trees.
        max_features: How many columns each node draws to make its candidates from, as in `oblique_tree`.
        n_bins: The most bins along each candidate.
        n_projections: The number of random combinations that each node tries.
        combine: How to average the trees: `"mean"`, `"scores"` or `"vote"`, as in `replicate`.
        **tree_settings: Those of `oblique_tree`.

    Returns:
        A learner whose parameters are those of `replicate`.
    """
    member = oblique_tree(max_features=max_features, n_bins=n_bins, n_projections=n_projections, **tree_settings)
    return bagging(member, n_members=n_members, combine=combine)


@factory
@takes_settings_of(mlp)
def deep_ensemble(*, n_members: int = 5, combine: str = "mean", **mlp_settings: Any) -> Learner:
    """Networks that differ in their first weights and their minibatches: `replicate(mlp(...))`.

    Under `losses.normal()`, `uncertainty` then separates the noise in `y` from the networks' disagreement.

    Args:
        n_members: The number of networks.
        combine: How to average them: `"mean"`, `"scores"` or `"vote"`, as in `replicate`.
        **mlp_settings: Those of `mlp`.

    Returns:
        A learner whose parameters are those of `replicate`.

    References:
        Lakshminarayanan, Pritzel and Blundell (2017). Simple and scalable predictive uncertainty estimation using deep
        ensembles. Advances in Neural Information Processing Systems 30.
    """
    return replicate(mlp(**mlp_settings), n_members=n_members, combine=combine)


@factory
def mixture_of_experts(
    experts: Sequence[Learner], *, gate: Learner | None = None, n_rounds: int = 30, n_starts: int = 4
) -> Learner:
    """Experts that each learn a region of `X`, and a gate that learns which to trust where.

    It starts from k-means. Each round refits the experts to the rows, weighted by their responsibilities, and the gate
    to predict those. The new responsibilities are proportional to `gate(x) * likelihood(y)`, with likelihoods as in
    `bayesian_averaging`. An expert that can fit any row, such as a full tree, takes them all.

    Args:
        experts: At least two learners.
        gate: `linear()`, or any learner. It is fitted under `softmax`, to a weighted copy of the rows for each expert.
        n_rounds: The rounds of expectation maximisation.
        n_starts: Each run finds only a local optimum, so the likeliest of this many is kept.

    Returns:
        A learner. Its parameters have `log_likelihood`, of shape `(n_rounds,)`, and `predict_gate` gives the gate.

    References:
        Jacobs, Jordan, Nowlan and Hinton (1991). Adaptive mixtures of local experts. Neural Computation 3.
    """
    members = checked_learners(experts, "experts")
    if len(members) < 2:
        raise ValueError("experts must hold at least two learners")
    gate = linear() if gate is None else checked_learner(gate, "gate")
    n_rounds = settings.count("n_rounds", n_rounds, most=10**7)
    return MixtureOfExperts(members, gate, n_rounds, settings.count("n_starts", n_starts))


@factory
@takes_settings_of(tree)
def gradient_boosting(
    *,
    n_rounds: int = 100,
    learning_rate: Number | Schedule = 0.1,
    max_depth: int | None = DEFAULT_DEPTH,
    max_features: FeatureCount | None = "half",
    l2: Number = 5.0,
    subsample: Number | None = None,
    sketch_size: int | None = None,
    order: int = 2,
    patience: int | None = None,
    validation_fraction: Number = 0.1,
    metric: Metric | str | None = None,
    **tree_settings: Any,
) -> Learner:
    """Gradient-boosted trees: `boosting(tree(...))`, with defaults that suit a table.

    A leaf whose rows' gradients add up to `G`, and their hessians to `H`, moves their scores by
    `-learning_rate * G / (H + l2 * h)`, where `h` is the mean hessian of a row.

    Args:
        n_rounds: The most rounds. Each adds one tree for each score.
        learning_rate: The share of each step taken: a number, or an optax schedule of the round number from 0.
        max_depth: The most splits from the root to a leaf. The default allows 64 leaves, so set it to None beside a
            larger `max_leaves`.
        max_features: The columns that compete for a split, as in `tree`.
        l2: Shrinks each leaf's step as that many more rows with no gradient would.
        subsample: The share of the rows, or of the `groups`, that each tree sees.
        sketch_size: Fit one tree a round to all the scores, and search for its splits on this many random combinations
            of them.
        order: 2 for Newton's steps, or 1 to find the splits from gradients alone.
        patience: Stop after this many rounds without a lower validation loss, and keep the best round.
        validation_fraction: The share of rows or groups that `patience` holds out if `fit` gets no `validation`.
        metric: One of `metrics`, or its name, to record after each round, and for `patience` to follow.
        **tree_settings: Those of `tree`.

    Returns:
        A learner whose parameters are those of `boosting`.

    Example:
        >>> X = np.arange(100.0)[:, None]
        >>> model = je.fit(jax.random.key(0), je.gradient_boosting(), X, X[:, 0] > 60, loss=je.losses.logistic())
        >>> je.predict_labels(model, [[10.0], [90.0]]).tolist()
        [False, True]

    References:
        Friedman (2001). Greedy function approximation: a gradient boosting machine. Annals of Statistics 29.
    """
    member = tree(max_depth=max_depth, max_features=max_features, l2=l2, sketch_size=sketch_size, **tree_settings)
    warn_if_default_depth_binds(member, max_depth, may_be_none=True)
    return boosting(
        member if subsample is None else resample.subsample(member, fraction=subsample),
        n_rounds=n_rounds,
        learning_rate=learning_rate,
        order=order,
        patience=patience,
        validation_fraction=validation_fraction,
        metric=metric,
        joint=sketch_size is not None,
    )
