"""The colors, legends and file output that all charts share."""

import base64
import io
import os
import warnings
from collections.abc import Callable, Iterator
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mti_models.errors import MTIError, get_first_line

# Okabe and Ito's palette, which stays distinct under color blindness.
COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_MARKERS = "os^vDP"


def get_axes(ax: Axes | None) -> Axes:
    """Return `ax`, or the axes of a new pyplot figure."""
    if ax is not None:
        return ax
    from matplotlib import pyplot  # selects a display backend, which saving to a file doesn't need

    return pyplot.subplots(layout="constrained")[1]


def cycle_line_styles() -> Iterator[dict[str, Any]]:
    """Yield a style for each curve. Markers distinguish them without color too."""
    for color, marker in zip(cycle(COLORS), cycle(_MARKERS), strict=False):
        yield {"color": color, "marker": marker, "markersize": 5, "fillstyle": "none"}


def add_legend(ax: Axes, *entries: Any, title: str | None = None) -> None:
    """Add a legend to the right of `ax`. Its labels may be a user's text, so they aren't parsed as math."""
    legend = ax.legend(*entries, title=title, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)


def mark_nonfinite(ax: Axes, positions: Any) -> None:
    """Draw a cross along the top edge at each x position whose value isn't finite."""
    if len(positions):
        transform = ax.get_xaxis_transform()
        ax.plot(
            positions, np.ones(len(positions)), "kx", transform=transform, clip_on=False, label="not finite"
        )


def render_svg(draw: Callable[..., Any], width: float, height: float) -> str:
    """Call `draw(ax=...)` on a figure of this size in inches, and return it as a base64 SVG."""
    figure, buffer = Figure(figsize=(width, height)), io.BytesIO()
    draw(ax=figure.subplots())
    # The browser draws the text, so glyphs that matplotlib's font lacks don't matter.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}), warnings.catch_warnings(action="ignore"):
        figure.savefig(buffer, format="svg", bbox_inches="tight", metadata={"Date": None})
    return base64.b64encode(buffer.getvalue()).decode()


def save_plot(draw: Callable[..., Axes], title: str, path: str | os.PathLike[str]) -> None:
    """Call `draw(ax=...)` on a new figure, and save it in the format that `path`'s suffix names."""
    figure = Figure(figsize=(7, 4), layout="constrained")
    draw(ax=figure.subplots()).set_title(title, parse_math=False)
    try:
        figure.savefig(path, dpi=150)
    except (OSError, ValueError) as error:
        raise MTIError(f"can't save the plot as {path}: {get_first_line(error)}") from error
