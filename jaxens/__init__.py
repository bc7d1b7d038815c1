"""Ensembles as pure functions, in JAX. The names here, in `losses` and in `sampling` are the public interface."""

from jaxens import losses, sampling
from jaxens.api.ask import (
    evaluate,
    oob_evaluate,
    oob_predict,
    predict_labels,
    predict_members,
    predict_scores,
    staged_predict,
)
from jaxens.api.fit import fit
from jaxens.api.model import Model, predict
from jaxens.core.data import Data
from jaxens.core.learner import Learner
from jaxens.core.pytree import static
from jaxens.ensembles.boosting import boosting
from jaxens.ensembles.replicate import bagging, replicate
from jaxens.ensembles.resample import bootstrap, subsample
from jaxens.ensembles.subspace import subspace
from jaxens.learners.constant import constant
from jaxens.learners.tree import stump, tree
from jaxens.learners.user import learner
from jaxens.recipes import extra_trees, gradient_boosting, random_forest

__version__ = "0.1.0"

__all__ = [
    "Data",
    "Learner",
    "Model",
    "bagging",
    "boosting",
    "bootstrap",
    "constant",
    "evaluate",
    "extra_trees",
    "fit",
    "gradient_boosting",
    "learner",
    "losses",
    "oob_evaluate",
    "oob_predict",
    "predict",
    "predict_labels",
    "predict_members",
    "predict_scores",
    "random_forest",
    "replicate",
    "sampling",
    "staged_predict",
    "static",
    "stump",
    "subsample",
    "subspace",
    "tree",
]
