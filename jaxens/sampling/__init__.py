"""Bootstraps, subsamples, cross-validation folds and balanced classes, expressed as row weights.

A row that is left out gets weight 0, so shapes never change and these functions work under `jit` and `vmap`. Every draw
is made among the rows of positive weight, so rows of weight 0 change nothing. Rows that share a label in `groups` stay
together.
"""

from jaxens.sampling._balance import balanced_weights
from jaxens.sampling._draws import bootstrap_indices, bootstrap_weights, subsample_weights
from jaxens.sampling._folds import Folds, forward_folds, group_kfold, holdout, kfold, split, stratified_kfold

__all__ = [
    "Folds",
    "balanced_weights",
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
