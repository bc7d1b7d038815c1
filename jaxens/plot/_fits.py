"""Plots of how well a model fits."""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from jaxens.api.model import Model, checked_model, host_features, placeholder_row, predict, require_part
from jaxens.api.predict import evaluate, predict_labels
from jaxens.core import settings
from jaxens.core.checks import ArrayLike
from jaxens.core.interfaces import Iterative
from jaxens.core.kinds import Column, find_column
from jaxens.core.loss import ClassificationLoss, is_multilabel
from jaxens.explain._placed_trees import heaviest_with, root_place
from jaxens.losses._ranking import Lambdarank
from jaxens.plot._axes import add_legend, axes_or_new, column_title, label_axes

_GRID_SIZE = 200


class _Observed(NamedTuple):
    """Each row's prediction, its target or class code, and its weight."""

    predictions: np.ndarray
    outcomes: np.ndarray
    weights: np.ndarray


def learning_curve(model: Model, *, ax: Axes | None = None) -> Axes:
    """The training and validation loss after each round of a booster, or each epoch of a network.

    Args:
        model: A fitted booster or network, which may be inside transforms such as `standardize`. Of a stack or an
            average, it draws the first fit of the heaviest member that is one, which the title names.
        ax: The Matplotlib axes to draw on. By default those of a new figure.

    Returns:
        The axes, with a line for each loss that was recorded. A dotted line marks the best round or epoch, unless that
        is the last. A booster's `metric` is a dashed line, on a second vertical axis.
    """
    place = heaviest_with(root_place(model), Iterative, through_bags=True)
    part = place.part.find(Iterative) or require_part(
        model, placeholder_row(model), Iterative, "learning_curve needs a booster or a network"
    )
    history = part.learner.history(part.params)
    ax = axes_or_new(ax)
    for name, losses in ("training", history.train_loss), ("validation", history.validation_loss):
        if losses is not None:
            ax.plot(1 + np.arange(len(losses)), losses, label=name)
    if int(history.best) < len(history.train_loss):
        ax.axvline(int(history.best), color="0.5", ls=":", label=f"best {history.unit}")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    if place.path:
        ax.set_title(" / ".join(place.path), fontsize="medium", parse_math=False)
    top, lines = ax, list(ax.lines)
    if history.metric is not None:
        top = cast(Axes, ax.twinx())
        top.set_ylabel(history.metric, parse_math=False)
        for name, values in ("training", history.train_metric), ("validation", history.validation_metric):
            if values is not None:
                lines += top.plot(
                    1 + np.arange(len(values)), values, "--", color="C2", label=f"{name} {history.metric}"
                )
    add_legend(top, lines, [line.get_label() for line in lines])
    return label_axes(ax, history.unit, "mean loss")


def decision_boundary(
    model: Model, X: ArrayLike, y: ArrayLike = None, *, columns: Sequence[Column] = (0, 1), ax: Axes | None = None
) -> Axes:
    """The predicted class, or the prediction, over two numeric columns, with the rows of `X` as dots.

    Any other column is held at its median, or its commonest level.

    Args:
        model: A fitted model of classes, or of one score.
        X: Rows of shape `(n, columns)`, which also set the range of the plot.
        y: Their targets, of shape `(n,)`, which colour the dots. Without them the dots are white.
        columns: The names or positions of the numeric columns on the horizontal and the vertical axis.
        ax: The Matplotlib axes to draw on. By default those of a new figure.

    Returns:
        The axes, with a legend of the classes, or else with a colour bar on its figure.
    """
    _require_one_label(model, "decision_boundary")
    features = host_features(model, X).astype(float)
    table = model._schema.table
    pair = [find_column("columns", column, table.names, features.shape[1]) for column in columns]
    are_numeric = all(table.levels[column] is None and table.origins[column] is None for column in pair)
    if len(set(pair)) != 2 or not are_numeric:
        raise ValueError(f"columns must be two numeric columns, got {list(columns)}")
    x_grid, y_grid = (_axis_grid(features[:, column]) for column in pair)
    typical_row = [
        _typical_value(values, is_categorical=levels is not None)
        for values, levels in zip(features.T, table.levels, strict=True)
    ]
    points = np.tile(typical_row, (_GRID_SIZE**2, 1))
    points[:, pair] = np.stack(np.meshgrid(x_grid, y_grid), -1).reshape(-1, 2)

    ax = axes_or_new(ax)
    classes = model.classes
    dot_colours: Any = "white"
    if classes is None:
        if model.loss.score_shape:
            raise ValueError(f"decision_boundary needs classes or one score, but the loss is {model.loss}")
        mesh = ax.pcolormesh(x_grid, y_grid, predict(model, points).reshape(_GRID_SIZE, -1), rasterized=True)
        ax.figure.colorbar(mesh, ax=ax, label="prediction")
        if y is not None:
            dot_colours = mesh.to_rgba(np.ravel(y).astype(float))
    else:
        palette = _class_palette(len(classes))
        codes = np.searchsorted(classes, predict_labels(model, points)).reshape(_GRID_SIZE, -1)
        pale = ListedColormap(0.35 * palette + 0.65)
        ax.pcolormesh(x_grid, y_grid, codes, cmap=pale, vmin=-0.5, vmax=len(classes) - 0.5, rasterized=True)
        add_legend(ax, [Line2D([], [], marker="o", ls="", color=colour) for colour in palette], classes)
        if y is not None:
            dot_colours = palette[_observed(model, features, y, weights=None).outcomes.astype(int)]
    x_column, y_column = pair
    ax.scatter(features[:, x_column], features[:, y_column], c=dot_colours, s=14, edgecolors="black", lw=0.3)
    return label_axes(ax, column_title(table.labels[x_column]), column_title(table.labels[y_column]))


def calibration(
    model: Model,
    X: ArrayLike,
    y: ArrayLike,
    weights: ArrayLike | None = None,
    *,
    offset: ArrayLike | None = None,
    n_bins: int = 10,
    ax: Axes | None = None,
) -> Axes:
    """A calibration curve, or reliability diagram: mean outcomes against mean predictions, in bins of equal weight.

    With many classes, it compares the probability of the likeliest class with how often that class is right.

    Args:
        model: A fitted model that predicts probabilities, or one mean.
        X: Rows that the model has not seen, of shape `(n, columns)`.
        y: Their targets, of shape `(n,)`.
        weights: The rows' weights, of shape `(n,)`. By default 1.
        offset: Added to each row's scores, as in `predict`.
        n_bins: The most bins of the predictions. Tied predictions may leave fewer.
        ax: The Matplotlib axes to draw on. By default those of a new figure.

    Returns:
        The axes, with a point for each bin, and the dotted diagonal on which a calibrated model lies.
    """
    _require_one_label(model, "calibration")
    loss = model.loss
    predicts_margins = isinstance(loss, ClassificationLoss) and not loss.predicts_probabilities
    if predicts_margins or isinstance(loss, Lambdarank) or (loss.score_shape and model.classes is None):
        raise ValueError(f"calibration needs probabilities or one predicted mean, but the loss is {loss}")
    predictions, outcomes, weights = _observed(model, X, y, weights, offset)
    if predictions.ndim == 2:
        outcomes = predictions.argmax(1) == outcomes
        predictions = predictions.max(1)
    probabilities = np.arange(1, settings.count("n_bins", n_bins)) / n_bins
    edges = np.quantile(predictions, probabilities, weights=weights, method="inverted_cdf")
    bins = np.searchsorted(edges, predictions)
    mean_predictions = _bin_means(predictions, bins, weights)
    mean_outcomes = _bin_means(outcomes, bins, weights)

    ax = axes_or_new(ax)
    both = np.concatenate([mean_predictions, mean_outcomes])
    diagonal = [both.min(), both.max()]
    ax.plot(diagonal, diagonal, ":", color="0.5", label="perfect")
    ax.plot(mean_predictions, mean_outcomes, "o-", label="model")
    ax.legend()
    if model.classes is None:
        return label_axes(ax, "mean prediction", "mean outcome")
    return label_axes(ax, "predicted probability", "observed frequency")


def _require_one_label(model: Model, plot: str) -> None:
    loss = checked_model(model).loss
    if is_multilabel(loss):
        raise ValueError(
            f"{plot} draws one label a row, but the model predicts {loss.n_scores}. Fit a model to one column of y."
        )


def _bin_means(values: np.ndarray, bins: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The weighted mean in each bin that has any weight."""
    bin_weights = np.bincount(bins, weights)
    has_weight = bin_weights > 0
    return np.bincount(bins, weights * values)[has_weight] / bin_weights[has_weight]


def _observed(model: Model, X: ArrayLike, y: ArrayLike, weights: Any, offset: Any = None) -> _Observed:
    # `evaluate` checks and encodes the rows for its metric, and this metric hands them back.
    arrays = evaluate(model, X, y, weights, offset=offset, metric=lambda *arguments: arguments)
    return _Observed._make(np.asarray(array, float) for array in arrays)


def _class_palette(n_classes: int) -> np.ndarray:
    """RGBA colours, (classes, 4)."""
    if n_classes <= 10:
        return colormaps["tab10"](np.arange(n_classes))
    return colormaps["turbo"](np.linspace(0, 1, n_classes))


def _axis_grid(values: np.ndarray) -> np.ndarray:
    """Evenly spaced points over the range of the finite values, and a margin."""
    finite = values[np.isfinite(values)]
    low, high = finite.min(), finite.max()
    margin = 0.05 * (high - low) or 0.5
    return np.linspace(low - margin, high + margin, _GRID_SIZE)


def _typical_value(values: np.ndarray, is_categorical: bool) -> float:
    known = values[np.isfinite(values)]
    if not len(known):
        return np.nan
    if not is_categorical:
        return float(np.median(known))
    codes, counts = np.unique(known, return_counts=True)
    return float(codes[counts.argmax()])
