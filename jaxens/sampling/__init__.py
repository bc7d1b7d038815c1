"""Resampling as weights: bootstraps, subsamples and folds.

Every draw is made among the rows of positive weight, so rows of weight 0 change nothing, and keeps `groups` whole.
"""

from jaxens.sampling._draws import bootstrap_indices, bootstrap_weights, subsample_weights
from jaxens.sampling._folds import Folds, forward_folds, group_kfold, holdout, kfold, split, stratified_kfold

__all__ = [
    "Folds",
    "bootstrap_indices",
    "bootstrap_weights",
    "forward_folds",
    "group_kfold",
    "holdout",
    "kfold",
    "split",
    "stratified_kfold",
    "subsample_weights",
]
