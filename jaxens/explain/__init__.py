"""Feature importance, SHAP values, partial dependence, tables of members and nodes, and diagnostics of diversity."""

from jaxens.explain._dependence import Dependence, partial_dependence
from jaxens.explain._importance import Importance, gain_importance, permutation_importance
from jaxens.explain._leaderboard import members
from jaxens.explain._members import Decomposition, bias_variance_diversity, error_correlation, majority_error
from jaxens.explain._nodes import nodes
from jaxens.explain._shap import Shap, shap_values

__all__ = [
    "Decomposition",
    "Dependence",
    "Importance",
    "Shap",
    "bias_variance_diversity",
    "error_correlation",
    "gain_importance",
    "majority_error",
    "members",
    "nodes",
    "partial_dependence",
    "permutation_importance",
    "shap_values",
]
