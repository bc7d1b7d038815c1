"""The only classes and functions that loading a file can reach, under the tags that files know them by.

The tags and the stored names of fields are the file format. The code's own names are not: to rename or drop a field,
say so in its class's entry here. `tests/storage/schema.json` records the format, and a test fails if it changes.
"""

import dataclasses
import datetime
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxens.api.conformal import JackknifeIntervals, SplitIntervals
from jaxens.api.model import Model
from jaxens.core.data import Data
from jaxens.core.kinds import Kinds
from jaxens.core.numerics.hashing import HashFilter
from jaxens.core.numerics.scaling import Missingness, OneHot, Scaler
from jaxens.core.numerics.segments import Row
from jaxens.core.solvers.glm import Glm
from jaxens.core.solvers.line_search import JointLineSearch, LineSearch
from jaxens.core.solvers.one_score import AllScores, OneScore
from jaxens.data.labels import Classes
from jaxens.data.schema import Schema
from jaxens.data.seen import HoldoutRecipe, RowHashes, SeenRows
from jaxens.data.shift import Shift
from jaxens.data.table import Table
from jaxens.ensembles.adaboost import Adaboost, FittedVotes
from jaxens.ensembles.averaging import Averaging, FittedAverage
from jaxens.ensembles.bagging import FittedMembers, Replicate
from jaxens.ensembles.boosting.booster import Boosting
from jaxens.ensembles.boosting.fitted import FittedRounds
from jaxens.ensembles.mixture import FittedMixture, MixtureOfExperts
from jaxens.ensembles.stacking.bagged import BaggedStacking
from jaxens.ensembles.stacking.bayesian import BayesianAveraging, Posterior
from jaxens.ensembles.stacking.calibrate import Affine, Calibrate, FittedAffine, FittedIsotonic, Isotonic
from jaxens.ensembles.stacking.combiners import Best, FittedBlend, Greedy, InverseError
from jaxens.ensembles.stacking.cross_fit import CrossFit
from jaxens.ensembles.stacking.folded import FoldFits
from jaxens.ensembles.stacking.selection import FittedSelection, Selection
from jaxens.ensembles.stacking.simplex import Simplex
from jaxens.ensembles.stacking.stack import FittedStack, Stacking
from jaxens.learners import embedded_mlp, soft_trees
from jaxens.learners.constant import Constant
from jaxens.learners.embedding import Embedding, Episodes
from jaxens.learners.frozen import Frozen
from jaxens.learners.linear import FittedLinear, Linear
from jaxens.learners.mlp import Mlp, Scaling, relu
from jaxens.learners.neighbors import FittedNeighbors, Neighbors
from jaxens.learners.network import FittedNetwork, Network
from jaxens.learners.oblique import FittedOblique, ObliqueTree
from jaxens.learners.oblivious import ObliviousTree
from jaxens.learners.optimizer import Optimizer, adam
from jaxens.learners.svm import FittedSvm, Landmarks, Svm
from jaxens.learners.tree import Tree
from jaxens.learners.user import UserLearner
from jaxens.losses._classification import Exponential, Hinge, Logistic, MultiLabel, Softmax
from jaxens.losses._coupled import Coupled, Cox
from jaxens.losses._custom import Custom, LogDensity
from jaxens.losses._location_scale import Normal, StudentT
from jaxens.losses._log_link import Gamma, Poisson, Tweedie
from jaxens.losses._negative_binomial import NegativeBinomial
from jaxens.losses._ranking import Lambdarank
from jaxens.losses._regression import AbsoluteError, EpsilonInsensitive, Huber, Quantile, SquaredError
from jaxens.metrics._classification import F1, Accuracy, Auc, AveragePrecision, Brier
from jaxens.metrics._concordance import Concordance
from jaxens.metrics._custom import CustomMetric
from jaxens.metrics._ndcg import Ndcg
from jaxens.metrics._regression import R2, Mae, Rmse
from jaxens.sampling._folds import FoldIds, ForwardFolds, GroupKfold, Holdout, Kfold, StratifiedKfold
from jaxens.transforms.honest import Honest
from jaxens.transforms.leaf_targets import FittedLeafTargets, LeafTargets
from jaxens.transforms.resample import Bootstrap, Subsample
from jaxens.transforms.softened import Softened
from jaxens.transforms.standardize import FittedStandardize, Standardize
from jaxens.transforms.subspace import FittedSubspace, Subspace
from jaxens.transforms.target_encode import Encoding, FittedTargetEncode, TargetEncode
from jaxens.transforms.transform import FittedTransform
from jaxens.trees.binning import Bins
from jaxens.trees.nodes import FittedTree, Nodes, ObliqueNodes
from jaxens.trees.soft import FittedSoftTree


@dataclasses.dataclass(frozen=True)
class Stored:
    """How a class appears in a file.

    Attributes:
        cls: A dataclass or a named tuple.
        renamed: From a field's name in a file to its name in the code, where they differ.
        dropped: Fields that earlier files hold and the class no longer has. Loading ignores them.
        transient: Fields that matter only during a fit. They are not written, and load as their defaults.
    """

    cls: Any
    renamed: Mapping[str, str] = dataclasses.field(default_factory=dict)
    dropped: tuple[str, ...] = ()
    transient: tuple[str, ...] = ()

    @property
    def fields(self) -> dict[str, str]:
        """From each field's name in a file to its name in the code."""
        is_tuple = issubclass(self.cls, tuple)
        names = self.cls._fields if is_tuple else [field.name for field in dataclasses.fields(self.cls)]
        # Private fields come last, wherever a base class puts them.
        names = sorted(names, key=lambda name: name.startswith("_"))
        stored_names = {name: stored for stored, name in self.renamed.items()}
        return {stored_names.get(name, name): name for name in names if name not in self.transient}

    def arguments(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        """A file's fields, under the names that the class takes."""
        fields = self.fields
        if unknown := sorted(set(stored).difference(fields, self.dropped)):
            raise ValueError(f"{self.cls.__name__} has no fields {unknown}")
        return {fields[name]: value for name, value in stored.items() if name in fields}


_WARM_START = ("_earlier_setup",)


def users_class(cls: type) -> Stored:
    """A user's own class is stored under its own field names, without the one that it may inherit from `Transform`."""
    return Stored(cls, transient=_WARM_START)


CLASSES = {
    # A model and what it remembers of its data.
    "Model": Stored(Model),
    "Schema": Stored(Schema),
    "Table": Stored(Table),
    "Shift": Stored(Shift),
    "Classes": Stored(Classes),
    "SeenRows": Stored(SeenRows),
    "HashFilter": Stored(HashFilter),
    "HoldoutRecipe": Stored(HoldoutRecipe),
    "RowHashes": Stored(RowHashes),
    "SplitIntervals": Stored(SplitIntervals),
    "JackknifeIntervals": Stored(JackknifeIntervals, renamed={"misses": "residuals"}),
    # Losses.
    "SquaredError": Stored(SquaredError),
    "AbsoluteError": Stored(AbsoluteError),
    "Huber": Stored(Huber),
    "EpsilonInsensitive": Stored(EpsilonInsensitive),
    "Quantile": Stored(Quantile),
    "Logistic": Stored(Logistic),
    "MultiLabel": Stored(MultiLabel),
    "Exponential": Stored(Exponential),
    "Hinge": Stored(Hinge),
    "Softmax": Stored(Softmax),
    "Poisson": Stored(Poisson),
    "Gamma": Stored(Gamma),
    "Tweedie": Stored(Tweedie),
    "Normal": Stored(Normal),
    "StudentT": Stored(StudentT),
    "NegativeBinomial": Stored(NegativeBinomial),
    "Cox": Stored(Cox),
    "Lambdarank": Stored(Lambdarank),
    "Coupled": Stored(Coupled),
    "Custom": Stored(Custom),
    "LogDensity": Stored(LogDensity),
    # Metrics.
    "Auc": Stored(Auc),
    "AveragePrecision": Stored(AveragePrecision),
    "Accuracy": Stored(Accuracy),
    "F1": Stored(F1),
    "Brier": Stored(Brier),
    "Rmse": Stored(Rmse),
    "Mae": Stored(Mae),
    "R2": Stored(R2),
    "Concordance": Stored(Concordance),
    "Ndcg": Stored(Ndcg),
    "CustomMetric": Stored(CustomMetric),
    # Trees.
    "Constant": Stored(Constant),
    "Tree": Stored(Tree),
    "ObliviousTree": Stored(ObliviousTree),
    "ObliqueTree": Stored(ObliqueTree),
    "LeafTargets": Stored(LeafTargets, transient=_WARM_START),
    "FittedTree": Stored(FittedTree, renamed={"leaf_curvatures": "leaf_hessians"}),
    "FittedOblique": Stored(FittedOblique),
    "FittedLeafTargets": Stored(FittedLeafTargets, renamed={"reached": "cumulative_shares"}),
    "Nodes": Stored(Nodes),
    "ObliqueNodes": Stored(ObliqueNodes),
    "Softened": Stored(Softened),
    "FittedSoftTree": Stored(FittedSoftTree),
    # Other learners.
    "Linear": Stored(Linear),
    "FittedLinear": Stored(FittedLinear),
    "Svm": Stored(Svm),
    "FittedSvm": Stored(FittedSvm),
    "Landmarks": Stored(Landmarks),
    "Glm": Stored(Glm, renamed={"gave_up": "hit_iteration_limit"}),
    "Scaler": Stored(Scaler, renamed={"gap_share": "missing_share", "indicates": "has_indicators"}),
    "OneHot": Stored(OneHot),
    "Mlp": Stored(Mlp),
    "SoftTrees": Stored(soft_trees.SoftTrees),
    "EmbeddedMlp": Stored(embedded_mlp.EmbeddedMlp),
    "Embeddings": Stored(embedded_mlp.Embeddings),
    "Ramps": Stored(embedded_mlp.Ramps),
    "MlpWeights": Stored(embedded_mlp.Weights),
    "Trajectory": Stored(embedded_mlp.Trajectory),
    "AveragedAdamw": Stored(embedded_mlp.AveragedAdamw),
    "Frame": Stored(Scaling),
    "Network": Stored(Network),
    "FittedNetwork": Stored(FittedNetwork),
    "Optimizer": Stored(Optimizer),
    "GradientTransformation": Stored(optax.GradientTransformation),
    "GradientTransformationExtraArgs": Stored(optax.GradientTransformationExtraArgs),
    "Neighbors": Stored(Neighbors),
    "FittedNeighbors": Stored(FittedNeighbors),
    "Row": Stored(Row),
    "Embedding": Stored(Embedding),
    "Episodes": Stored(Episodes),
    "Frozen": Stored(Frozen),
    "UserLearner": Stored(UserLearner),
    # Transforms.
    "FittedTransform": Stored(FittedTransform),
    "Bootstrap": Stored(Bootstrap, transient=_WARM_START),
    "Subsample": Stored(Subsample, transient=_WARM_START),
    "Honest": Stored(Honest, transient=_WARM_START),
    "Subspace": Stored(Subspace, renamed={"columns": "_earlier_setup"}),
    "FittedSubspace": Stored(FittedSubspace),
    "Standardize": Stored(Standardize, renamed={"scaler": "_earlier_setup"}),
    "FittedStandardize": Stored(FittedStandardize),
    "TargetEncode": Stored(TargetEncode, transient=_WARM_START),
    "FittedTargetEncode": Stored(FittedTargetEncode),
    "Encoding": Stored(Encoding),
    # Ensembles.
    "Replicate": Stored(Replicate),
    "FittedMembers": Stored(FittedMembers),
    "Boosting": Stored(Boosting),
    "FittedRounds": Stored(FittedRounds),
    "Adaboost": Stored(Adaboost),
    "FittedVotes": Stored(FittedVotes),
    "Averaging": Stored(Averaging),
    "FittedAverage": Stored(FittedAverage),
    "MixtureOfExperts": Stored(MixtureOfExperts),
    "FittedMixture": Stored(FittedMixture),
    # Stacking.
    "Stacking": Stored(Stacking),
    "BaggedStacking": Stored(BaggedStacking),
    "FittedStack": Stored(FittedStack),
    "FoldFits": Stored(FoldFits),
    "CrossFit": Stored(CrossFit),
    "Selection": Stored(Selection),
    "FittedSelection": Stored(FittedSelection),
    "BayesianAveraging": Stored(BayesianAveraging),
    "Calibrate": Stored(Calibrate),
    "Simplex": Stored(Simplex),
    "Best": Stored(Best),
    "Greedy": Stored(Greedy),
    "InverseError": Stored(InverseError),
    "Posterior": Stored(Posterior),
    "FittedBlend": Stored(FittedBlend),
    "Affine": Stored(Affine),
    "FittedAffine": Stored(FittedAffine, renamed={"level": "intercept", "softening": "smoothing"}),
    "Isotonic": Stored(Isotonic),
    "FittedIsotonic": Stored(FittedIsotonic),
    "Holdout": Stored(Holdout),
    "Kfold": Stored(Kfold),
    "StratifiedKfold": Stored(StratifiedKfold),
    "GroupKfold": Stored(GroupKfold),
    "ForwardFolds": Stored(ForwardFolds),
    "FoldIds": Stored(FoldIds),
    # What a user's learner is given, and so may keep among its parameters.
    "Data": Stored(
        Data, transient=("_is_stale", "_held_out", "_earlier_rows", "_counts", "_is_cross_validated", "_is_refit")
    ),
    "Kinds": Stored(Kinds),
    "Gaps": Stored(Missingness),
    "Bins": Stored(Bins),
    "LineSearch": Stored(LineSearch),
    "JointLineSearch": Stored(JointLineSearch),
    "OneScore": Stored(OneScore),
    "AllScores": Stored(AllScores),
}
TAGS = {stored.cls: tag for tag, stored in CLASSES.items()}

TIMES: dict[str, Any] = {"datetime": datetime.datetime, "date": datetime.date}

_ACTIVATIONS = "celu elu gelu hard_tanh identity leaky_relu mish relu relu6 selu sigmoid silu soft_sign softplus tanh"
_OPTIMIZERS = "adabelief adagrad adam adamw lion nadam radam rmsprop sgd yogi"

FUNCTIONS: dict[str, Callable[..., Any]] = {
    "relu": relu,
    "adam": adam,
    "soft_trees.init": soft_trees.init,
    "soft_trees.apply": soft_trees.apply,
    **{f"jax.nn.{name}": getattr(jax.nn, name) for name in _ACTIVATIONS.split()},
    **{f"jax.numpy.{name}": getattr(jnp, name) for name in ("exp", "expm1", "log", "log1p", "sin")},
    **{f"optax.{name}": getattr(optax, name) for name in _OPTIMIZERS.split()},
}
