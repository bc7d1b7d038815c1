"""A binary tree of text boxes, laid out by their measured sizes so that none overlaps another."""

from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path

from jaxens.plot._axes import axes_or_new

# Lengths are in points, at the full size of the font.
_FONT_SIZE = 8
_LINE_HEIGHT = 1.3 * _FONT_SIZE
_COLUMN_GAP = 12
_ROW_GAP = 36
_MARGIN = 12
_TITLE_HEIGHT = 20
_POINTS_PER_INCH = 72
_MAX_INCHES = 300


class Box(NamedTuple):
    text: str
    children: list["Box"]


class _Layout(NamedTuple):
    """A subtree's boxes in preorder, with its root at 0, and how far each of its rows reaches to either side."""

    boxes: list[tuple[Box, int, float]]
    left_edges: np.ndarray
    right_edges: np.ndarray


def draw_boxes(root: Box, title: str, ax: Axes | None) -> Axes:
    layout = _lay_out(root)
    heights = np.zeros(len(layout.left_edges))
    for box, depth, _ in layout.boxes:
        heights[depth] = max(heights[depth], _LINE_HEIGHT * (1 + box.text.count("\n")))
    bottoms = np.cumsum(heights + _ROW_GAP) - _ROW_GAP
    rows = bottoms - heights / 2
    title_half_width = _width(title) / 2
    left = min(layout.left_edges.min(), -title_half_width) - _MARGIN
    right = max(layout.right_edges.max(), title_half_width) + _MARGIN
    top, bottom = -_MARGIN - _TITLE_HEIGHT * bool(title), bottoms[-1] + _MARGIN
    needed = np.array([right - left, bottom - top]) / _POINTS_PER_INCH

    if ax is None:
        ax = axes_or_new(None, tuple(np.clip(needed, 2, _MAX_INCHES)))
        ax.set_position((0, 0, 1, 1))
    available = np.array(ax.get_window_extent().size) / ax.figure.dpi
    style = {"ha": "center", "va": "center", "fontsize": _FONT_SIZE * min(1, *available / needed), "parse_math": False}

    def draw(boxes: list[tuple[Box, int, float]], parent_x: float | None, answer: str) -> None:
        box, depth, x = boxes.pop(0)
        if parent_x is not None:
            ax.plot([parent_x, x], [rows[depth - 1], rows[depth]], color="0.6", lw=1)
            if depth == 1:
                y = bottoms[0] + _ROW_GAP / 2
                label_x = np.interp(y, rows[:2], [parent_x, x])
                ax.text(label_x, y, answer, bbox={"facecolor": "white", "edgecolor": "none", "pad": 1}, **style)
        frame = {"boxstyle": "round", "facecolor": "white" if box.children else "#dbe9f6", "edgecolor": "0.4"}
        ax.text(x, rows[depth], box.text, bbox=frame, **style)
        for answer in ("yes", "no")[: len(box.children)]:
            draw(boxes, x, answer)

    draw(list(layout.boxes), None, "")
    if title:
        ax.text(0, -_TITLE_HEIGHT, title, **style)
    ax.set(xlim=(left, right), ylim=(bottom, top))
    ax.set_axis_off()
    return ax


def _lay_out(box: Box) -> _Layout:
    """Two subtrees move as close as their rows allow, and their parent is midway between their roots."""
    half_width = _width(box.text) / 2
    if not box.children:
        return _Layout([(box, 0, 0.0)], np.array([-half_width]), np.array([half_width]))
    first, second = map(_lay_out, box.children)
    n_shared = min(len(first.right_edges), len(second.left_edges))
    shift = ((first.right_edges[:n_shared] - second.left_edges[:n_shared]).max() + _COLUMN_GAP) / 2
    boxes = [(box, 0, 0.0)]
    for side, sign in (first, -1), (second, 1):
        boxes += [(each, depth + 1, x + sign * shift) for each, depth, x in side.boxes]
    left_edges = np.r_[-half_width, first.left_edges - shift, second.left_edges[n_shared:] + shift]
    right_edges = np.r_[half_width, second.right_edges + shift, first.right_edges[n_shared:] - shift]
    return _Layout(boxes, left_edges, right_edges)


def _width(text: str) -> float:
    font = FontProperties(size=_FONT_SIZE)
    widths = [text_to_path.get_text_width_height_descent(line, font, ismath=False)[0] for line in text.split("\n")]
    # Hinting at a screen's resolution makes text a little wider.
    return 1.05 * float(max(widths))
