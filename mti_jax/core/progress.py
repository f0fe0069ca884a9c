"""Progress bars on a terminal or in a notebook. Only the outermost one is shown."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from time import monotonic

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress

_NOTEBOOK_REFRESH_SECONDS = 0.2

_is_inside_bar = ContextVar("is_inside_bar", default=False)


@contextmanager
def progress_bar(
    label: str, total: int, show: bool, delay_seconds: float = 0
) -> Iterator[Callable[[float], None]]:
    """Yield a function that advances a bar, which appears after `delay_seconds` and vanishes on exit."""
    refresh_time, console = monotonic() + delay_seconds, Console(stderr=True)
    is_hidden = _is_inside_bar.get() or not (show and (console.is_terminal or console.is_jupyter))
    bar = Progress(console=console, transient=True, disable=is_hidden)
    task, display_handle = bar.add_task(escape(label), total=total), None
    with ExitStack() as stack:
        stack.callback(_is_inside_bar.reset, _is_inside_bar.set(True))

        def advance(count: float) -> None:
            nonlocal refresh_time, display_handle
            bar.advance(task, count)
            if is_hidden or monotonic() < refresh_time:
                return
            if not console.is_jupyter:
                stack.enter_context(bar)
                refresh_time = math.inf  # rich's thread refreshes it
                return
            # rich's own display is a widget, which leaves the text "Output()" in a saved notebook.
            if display_handle is None:
                from IPython.display import display

                display_handle = display(bar, display_id=True)
                stack.callback(display_handle.update, {"text/plain": ""}, raw=True)
            else:
                display_handle.update(bar)
            refresh_time = monotonic() + _NOTEBOOK_REFRESH_SECONDS

        advance(0)
        yield advance
