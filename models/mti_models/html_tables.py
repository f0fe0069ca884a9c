"""HTML tables for display in notebooks."""

import html
from typing import Any

_MAX_ROWS = 60


def render_html_table(caption: str, columns: Any) -> str:
    """Render `columns`, any input of `pandas.DataFrame`, with HTML escaped and MathJax disabled."""
    import pandas as pd  # slow to import

    table = pd.DataFrame(columns).to_html(max_rows=_MAX_ROWS, float_format="{:.4g}".format, border=0)
    return f'<div class="tex2jax_ignore mathjax_ignore"><p>{html.escape(caption)}</p>{table}</div>'
