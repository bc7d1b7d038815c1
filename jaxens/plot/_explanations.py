"""Plots of the results of `explain`."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable

from jaxens.core import settings
from jaxens.explain import Dependence, Importance, Shap
from jaxens.plot._axes import axes_or_new, column_title, label_axes, label_ticks, select_output

_MAX_UNROTATED_CHARACTERS = 40
_DENSITY_BINS = 80
_MAX_JITTER = 0.38
_GREY = (0.5, 0.5, 0.5, 1)


def importance(importance: Importance, *, max_columns: int = 20, ax: Axes | None = None) -> Axes:
    """A bar chart of the most important columns.

    Args:
        importance: The result of `explain.gain_importance` or `explain.permutation_importance`.
        max_columns: The most columns to show, chosen by the absolute value of their importance.
        ax: The Matplotlib axes to draw on. By default those of a new figure.

    Returns:
        The axes, with the largest bar at the top. For permutation importance, error bars show the `spread`.
    """
    _check_type(importance, Importance, "gain_importance or permutation_importance")
    values = np.asarray(importance.values)
    ax, columns = _axes_for_top_columns(np.abs(values), importance.names, max_columns, ax)
    is_gain = importance.spread is None
    ax.barh(range(len(columns)), values[columns], xerr=None if is_gain else importance.spread[columns])
    return label_axes(ax, importance.measure or "importance", "")


def partial_dependence(
    dependence: Dependence, *, n_individual: int = 50, output: int | None = None, ax: Axes | None = None
) -> Axes:
    """The partial dependence curve, on top of some rows' individual conditional expectation (ICE) curves.

    Args:
        dependence: The result of `explain.partial_dependence`.
        n_individual: The most ICE curves to draw, for a fixed random sample of the rows, by their weights. It may be 0.
        output: If the model has several outputs, such as classes, the position of the one to draw.
        ax: The Matplotlib axes to draw on. By default those of a new figure.

    Returns:
        The axes, with lines for a numeric column, and unconnected markers for the levels of a categorical one.
    """
    _check_type(dependence, Dependence, "partial_dependence")
    average = select_output(dependence.average, 1, output)
    individual = select_output(dependence.individual, 2, output)
    n_individual = settings.count("n_individual", n_individual, least=0)
    curves = individual[_sample_rows(len(individual), dependence._weights, n_individual)]
    if dependence.is_categorical:
        x = np.arange(len(average))
        individual_style, average_style = "_", "o"
    else:
        x = dependence.grid
        individual_style, average_style = "-", ".-"

    ax = axes_or_new(ax)
    if len(curves):
        ax.plot(x, curves.T, individual_style, color="C0", alpha=0.2, lw=0.7, markersize=14)
    ax.plot(x, average, average_style, color="C1", lw=2.5, label="average")
    if dependence.is_categorical:
        label_ticks(ax.xaxis, dependence.grid)
    if _has_long_tick_labels(dependence):
        for label in ax.get_xticklabels():
            label.set(rotation=45, ha="right", rotation_mode="anchor")
    ax.legend()
    return label_axes(ax, column_title(dependence.name), "score" if dependence._holds_scores else "prediction")


def _sample_rows(n_rows: int, weights: np.ndarray | None, size: int) -> np.ndarray:
    """Up to `size` rows of positive weight, drawn without replacement and in proportion to their weights."""
    weights = np.ones(n_rows) if weights is None else weights
    rows = np.flatnonzero(weights > 0)
    arrival_times = np.random.default_rng(0).exponential(size=len(rows)) / weights[rows]
    return rows[np.argsort(arrival_times)[:size]]


def _has_long_tick_labels(dependence: Dependence) -> bool:
    if dependence.is_categorical:
        return sum(len(str(level)) + 2 for level in dependence.grid) > _MAX_UNROTATED_CHARACTERS
    return np.issubdtype(dependence.grid.dtype, np.datetime64)


def shap_summary(shap: Shap, *, max_columns: int = 20, output: int | None = None, ax: Axes | None = None) -> Axes:
    """A beeswarm plot of SHAP values, with a dot for each row and column.

    A dot's colour is the rank of the row's value in that column. It is grey for a missing value or a category.

    Args:
        shap: The result of `explain.shap_values`.
        max_columns: The most columns to show, chosen by their mean absolute SHAP value.
        output: If the model has several outputs, such as classes, the position of the one to draw.
        ax: The Matplotlib axes to draw on. By default those of a new figure.

    Returns:
        The axes, with the most important column at the top. Its figure gets a colour bar.
    """
    _check_type(shap, Shap, "shap_values")
    values = select_output(shap.values, 2, output)
    ax, columns = _axes_for_top_columns(np.abs(values).mean(0), shap.names, max_columns, ax)
    rng = np.random.default_rng(0)
    colour_scale = ScalarMappable(cmap="coolwarm")
    colour_scale.set_clim(0, 1)
    for tick, column in enumerate(columns):
        feature = np.asarray(shap.features)[:, column]
        is_grey = np.isnan(feature) | (column in shap.categorical)
        colours = np.where(is_grey[:, None], _GREY, colour_scale.to_rgba(_percentile_ranks(feature)))
        # The swarm is widest where the dots are densest.
        bins = np.digitize(values[:, column], np.linspace(values.min(), values.max(), _DENSITY_BINS))
        counts = np.bincount(bins)
        density = counts[bins] / counts.max()
        jitter = _MAX_JITTER * density**0.5 * rng.uniform(-1, 1, len(values))
        ax.scatter(values[:, column], tick + jitter, s=7, c=colours, lw=0)
    ax.axvline(0, color="0.7", lw=0.8, zorder=0)
    colour_bar = ax.figure.colorbar(colour_scale, ax=ax, aspect=40, label="the column's value")
    colour_bar.set_ticks([0, 1], labels=["low", "high"])
    return label_axes(ax, f"SHAP value (effect on the {shap.scale.removesuffix('s')})", "")


def _percentile_ranks(feature: np.ndarray) -> np.ndarray:
    """From 0 to 1 among the values that are not missing. Ties get their middle rank."""
    known = np.sort(feature[~np.isnan(feature)])
    n_below = np.searchsorted(known, feature)
    n_up_to = np.searchsorted(known, feature, "right")
    return (n_below + n_up_to) / max(2 * len(known), 1)


def _axes_for_top_columns(sizes: np.ndarray, names: Any, max_columns: int, ax: Axes | None) -> tuple[Axes, np.ndarray]:
    """Axes with a y tick for each of the largest columns, and those columns from the bottom tick up."""
    largest_first = np.argsort(-sizes, kind="stable")[: settings.count("max_columns", max_columns)]
    columns = largest_first[::-1]
    ax = axes_or_new(ax, (6.4, 1.4 + 0.3 * len(columns)))
    label_ticks(ax.yaxis, [column_title(names[column]) for column in columns])
    return ax, columns


def _check_type(result: Any, expected: type, source: str) -> None:
    if not isinstance(result, expected):
        raise TypeError(f"this draws the result of explain.{source}, not a {type(result).__name__}")
