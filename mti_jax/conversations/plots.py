"""Plot a transcript's attention mask."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.patches import Patch

from mti_jax.conversations.transcript import Transcript
from mti_jax.inputs.chat_turns import TEMPLATE
from mti_jax.inputs.spans import GENERATED
from mti_jax.plotting.style import get_axes
from mti_models.errors import MTIError

_COLORS = {"future": "white", "hidden": "#e69f00", "read": "#0072b2"}


def plot_mask(row: Transcript, ax: Axes | None) -> Axes:
    if not len(row):
        raise MTIError("the row is empty, so it has no mask to plot; add text with append or tell")
    ax, causal_mask = get_axes(ax), np.tri(len(row), dtype=np.uint8)
    colormap = ListedColormap(list(_COLORS.values()))
    ax.imshow(causal_mask + row.mask, cmap=colormap, vmin=0, vmax=2, interpolation="nearest")
    # "generated" comes first, so that a reply's specific name overwrites it.
    labels = {
        (span.start + span.stop - 1) / 2: name
        for name in sorted(row.spans, key=lambda name: name != GENERATED)
        for span in row.spans[name]
        if span and name != TEMPLATE
    }
    ax.set_yticks(list(labels), list(labels.values()), parse_math=False, fontsize=8)
    ax.set(xlabel="entry, by ordinal", ylabel="query")
    ax.legend(handles=[Patch(color=_COLORS[name], label=name) for name in ("read", "hidden")], frameon=False)
    return ax
