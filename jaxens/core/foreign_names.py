"""Advice for a setting that does not exist: another library's name for one of ours, or a misspelling."""

import difflib
from collections.abc import Collection

# Each of our settings, with its names in scikit-learn, LightGBM, XGBoost, CatBoost and Keras.
_FOREIGN_NAMES = {
    "n_rounds": "n_estimators n_members max_iter iterations num_iterations num_boost_round num_round num_trees n_trees",
    "n_members": "n_estimators n_rounds num_trees n_trees num_parallel_tree",
    "n_epochs": "max_iter epochs max_epochs num_epochs",
    "learning_rate": "eta lr shrinkage shrinkage_rate learning_rate_init",
    "max_depth": "depth",
    "max_leaves": "num_leaves max_leaf_nodes",
    "min_leaf_weight": "min_samples_leaf min_child_samples min_data_in_leaf min_child_weight min_sum_hessian_in_leaf",
    "l2": "reg_lambda lambda lambda_l2 l2_regularization l2_leaf_reg weight_decay",
    "max_features": "feature_fraction feature_fraction_bynode colsample_bynode colsample_bylevel colsample_bytree rsm",
    "subsample": "bagging_fraction max_samples",
    "fraction": "subsample bagging_fraction max_samples",
    "n_bins": "max_bin max_bins border_count",
    "patience": "early_stopping early_stopping_round early_stopping_rounds n_iter_no_change od_wait",
    "validation_fraction": "validation_split",
    "metric": "eval_metric metrics scoring feval",
    "categorical": "categorical_feature categorical_features cat_features enable_categorical",
    "level_smoothing": "cat_smooth smooth",
    "monotone": "monotonic_cst monotone_constraints",
    "interactions": "interaction_cst interaction_constraints",
    "random_thresholds": "extra_trees splitter",
    "hidden": "hidden_layer_sizes",
    "optimizer": "solver",
    "intercept": "fit_intercept",
    "n_neighbors": "k",
    "weighting": "weights",
    "n_landmarks": "n_components",
    "folds": "cv n_folds n_splits",
    "learner": "estimator base_estimator",
    "learners": "estimators",
    "meta": "final_estimator",
    "combine": "voting",
}
_ARGUMENTS_OF_FIT = {
    "a key, such as jax.random.key(0),": "key random_state seed random_seed",
    "loss=": "loss objective criterion loss_function",
    "weights=": "weights weight sample_weight class_weight scale_pos_weight",
    "offset=": "offset init_score base_margin",
    "validation=": "validation eval_set valid_sets",
    "init=": "init warm_start init_model xgb_model",
    "progress=True": "progress verbose verbosity",
}


def advice(unknown: str, settings: Collection[str]) -> str:
    """A sentence, with a space before it, that says what to write in place of `unknown`. It may be empty."""
    for ours, theirs in _FOREIGN_NAMES.items():
        if ours in settings and unknown in theirs.split():
            return f" Use {ours}."
    if unknown == "C" and "l2" in settings:
        return " Use l2, which is 1 / C."
    for argument, theirs in _ARGUMENTS_OF_FIT.items():
        if unknown in theirs.split():
            return f" Pass {argument} to fit."
    # The name of a setting that this factory lacks is no misspelling of one that it has.
    is_known_elsewhere = any(unknown in (ours, *theirs.split()) for ours, theirs in _FOREIGN_NAMES.items())
    if not is_known_elsewhere and (close := difflib.get_close_matches(unknown, settings, n=1, cutoff=0.75)):
        return f" Did you mean {close[0]}?"
    return " A setting of the base learner goes in its own call." if "learner" in settings else ""
