"""Ensembles as pure functions, in JAX.

Public names are here and in `explain`, `losses`, `metrics`, `plot`, `sampling` and `sklearn`.
"""

from importlib import import_module as _import_module
from types import ModuleType as _ModuleType

from jaxens import explain, losses, metrics, sampling
from jaxens.api.conformal import jackknife_plus, split_conformal
from jaxens.api.cross_validation import cross_val_predict, out_of_fold
from jaxens.api.fit import fit
from jaxens.api.leaf_indices import leaf_indices
from jaxens.api.model import Model, encode, predict
from jaxens.api.predict import (
    evaluate,
    oob_evaluate,
    oob_predict,
    predict_gate,
    predict_labels,
    predict_members,
    predict_scores,
    replay_weights,
    staged_predict,
)
from jaxens.api.refit import refit
from jaxens.api.soften import soften, trainable
from jaxens.api.uncertainty import predict_quantiles, uncertainty
from jaxens.automatic import auto
from jaxens.core.capabilities import Capabilities
from jaxens.core.data import Data
from jaxens.core.learner import Learner
from jaxens.core.pytree import static
from jaxens.ensembles.adaboost import adaboost
from jaxens.ensembles.averaging import averaging, voting
from jaxens.ensembles.bagging import bagging, replicate
from jaxens.ensembles.boosting.booster import boosting
from jaxens.ensembles.stacking.bayesian import bayesian_averaging
from jaxens.ensembles.stacking.calibrate import calibrate
from jaxens.ensembles.stacking.combiners import greedy, inverse_error
from jaxens.ensembles.stacking.cross_fit import cross_fit
from jaxens.ensembles.stacking.selection import grid, selection
from jaxens.ensembles.stacking.simplex import simplex
from jaxens.ensembles.stacking.stack import stacking
from jaxens.interop.importing import import_model
from jaxens.interop.onnx_export import to_onnx
from jaxens.learners.constant import constant
from jaxens.learners.frozen import frozen
from jaxens.learners.linear import linear
from jaxens.learners.mlp import mlp
from jaxens.learners.neighbors import neighbors
from jaxens.learners.network import network
from jaxens.learners.oblique import oblique_stump, oblique_tree
from jaxens.learners.oblivious import oblivious_tree
from jaxens.learners.soft_trees import soft_trees
from jaxens.learners.svm import svm
from jaxens.learners.tree import stump, tree
from jaxens.learners.user import learner
from jaxens.recipes import (
    deep_ensemble,
    extra_trees,
    gradient_boosting,
    mixture_of_experts,
    oblique_forest,
    quantile_forest,
    random_forest,
)
from jaxens.storage import load, save
from jaxens.transforms.honest import honest
from jaxens.transforms.resample import bootstrap, subsample
from jaxens.transforms.standardize import standardize
from jaxens.transforms.subspace import subspace
from jaxens.transforms.target_encode import target_encode
from jaxens.transforms.transform import Transform
from jaxens.trees.kernels.library import kernels_enabled

__version__ = "0.1.0"

__all__ = [
    "Capabilities",
    "Data",
    "Learner",
    "Model",
    "Transform",
    "adaboost",
    "auto",
    "averaging",
    "bagging",
    "bayesian_averaging",
    "boosting",
    "bootstrap",
    "calibrate",
    "constant",
    "cross_fit",
    "cross_val_predict",
    "deep_ensemble",
    "encode",
    "evaluate",
    "explain",
    "extra_trees",
    "fit",
    "frozen",
    "gradient_boosting",
    "greedy",
    "grid",
    "honest",
    "import_model",
    "inverse_error",
    "jackknife_plus",
    "kernels_enabled",
    "leaf_indices",
    "learner",
    "linear",
    "load",
    "losses",
    "metrics",
    "mixture_of_experts",
    "mlp",
    "neighbors",
    "network",
    "oblique_forest",
    "oblique_stump",
    "oblique_tree",
    "oblivious_tree",
    "oob_evaluate",
    "oob_predict",
    "out_of_fold",
    "predict",
    "predict_gate",
    "predict_labels",
    "predict_members",
    "predict_quantiles",
    "predict_scores",
    "quantile_forest",
    "random_forest",
    "refit",
    "replay_weights",
    "replicate",
    "sampling",
    "save",
    "selection",
    "simplex",
    "soft_trees",
    "soften",
    "split_conformal",
    "stacking",
    "staged_predict",
    "standardize",
    "static",
    "stump",
    "subsample",
    "subspace",
    "svm",
    "target_encode",
    "to_onnx",
    "trainable",
    "tree",
    "uncertainty",
    "voting",
]


def __getattr__(name: str) -> _ModuleType:
    """These need extras, so they are imported on first use."""
    if name in ("plot", "sklearn"):
        return _import_module(f"jaxens.{name}")
    raise AttributeError(f"module 'jaxens' has no attribute {name!r}")
