"""Tree ensembles that other libraries trained, as models."""

import os
from pathlib import Path
from typing import Any

from jaxens.api.model import Model
from jaxens.core.extras import needing
from jaxens.interop import from_lightgbm, from_sklearn, from_xgboost
from jaxens.interop.assembling import assemble_model
from jaxens.interop.source import Source


def import_model(source: Any, *, X: Any = None) -> Model:
    """Convert a tree ensemble from LightGBM, XGBoost or scikit-learn to a model that predicts as it does.

    The model keeps the column names, the categories, the routes of missing values, the class labels and the best
    iteration, and its loss is the library's objective. What it cannot represent, such as linear trees, raises a
    `ValueError` that names it. It needs the extra `treelite`, and the library that trained the source.

    Imported under `jax_enable_x64`, every value takes the library's side of every threshold. Otherwise features are
    rounded to float32, and a value within that rounding of a float64 threshold may take the other side.

    Args:
        source: A `Booster` or a fitted scikit-learn wrapper of LightGBM or XGBoost; the path of a LightGBM text file or
            of an XGBoost JSON or UBJSON file; or scikit-learn's fitted `RandomForest`, `ExtraTrees`, `GradientBoosting`
            or `HistGradientBoosting` classifier or regressor.
        X: A pandas data frame with the training columns and their dtypes. Its rows are not read. It supplies what a
            booster did not record, such as the spaces in column names, which LightGBM replaces by underscores.

    Returns:
        A `Model` of `boosting` or, for scikit-learn's forests, of `replicate`. For two classes it predicts the
        probability of the second, and for more it predicts that of each.

    Example:
        >>> from sklearn.ensemble import GradientBoostingRegressor
        >>> X, y = np.arange(4.0)[:, None], np.array([0.0, 0.0, 2.0, 2.0])
        >>> model = je.import_model(GradientBoostingRegressor(n_estimators=2, learning_rate=0.5).fit(X, y))
        >>> jax.jit(je.predict)(model, X).tolist()
        [0.25, 0.25, 1.75, 1.75]
    """
    with needing("treelite", "import_model"):
        import treelite  # noqa: F401
    if X is not None and not ("pandas" in _libraries_of(X) and hasattr(X, "columns")):
        raise TypeError(f"X must be a pandas data frame with the training columns, got {type(X).__name__}")
    return assemble_model(_read(source, X))


def _read(source: Any, frame: Any) -> Source:
    if isinstance(source, str) and source.startswith(("tree\n", "tree\r\n", '{"', "{\n")):
        raise ValueError("source is the text of a model: pass the Booster itself, or the path of a file that it saved")
    if isinstance(source, str | os.PathLike):
        return _read_file(Path(source).expanduser(), frame)
    libraries = _libraries_of(source)
    # The boosters' wrappers also inherit from scikit-learn, so it comes last.
    if "lightgbm" in libraries:
        return from_lightgbm.read_object(source, frame)
    if "xgboost" in libraries:
        return from_xgboost.read_object(source, frame)
    if "sklearn" in libraries:
        return from_sklearn.read_object(source, frame)
    raise TypeError(
        "source must be a tree ensemble of LightGBM, XGBoost or scikit-learn, or the path of a booster's file, got "
        f"{type(source).__name__}"
    )


def _read_file(path: Path, frame: Any) -> Source:
    content = path.read_bytes()
    if content.startswith((b"tree\n", b"tree\r\n")):
        return from_lightgbm.read_file(path, content, frame)
    # UBJSON opens as JSON does.
    if content.startswith(b"{"):
        return from_xgboost.read_file(path, content, frame)
    raise ValueError(
        f"{path} is neither a LightGBM text file nor an XGBoost JSON or UBJSON file. If it is a pickle, load it and "
        "pass the object."
    )


def _libraries_of(value: Any) -> set[str]:
    """The packages that define its class and the base classes, found without importing any."""
    return {cls.__module__.partition(".")[0] for cls in type(value).__mro__}
