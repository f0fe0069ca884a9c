"""The entry point of `mti`. Each command imports JAX when it runs, so that `--help` starts quickly."""

import io
import os
import sys
import warnings

import typer

from mti_jax.cli import startup
from mti_jax.cli.attack_commands import generate, sweep
from mti_jax.cli.attribution_commands import attribute
from mti_jax.cli.experiment_commands import report, run
from mti_jax.cli.model_commands import audit, demo, verify
from mti_jax.cli.task_commands import compare, evaluate
from mti_jax.core.formatting import escape_control_characters
from mti_models.errors import MTIError

app = typer.Typer(
    help="Study what a transformer does when its KV cache can't be trusted.",
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for _command in (demo, generate, sweep, evaluate, compare, attribute, run, report, audit, verify):
    app.command(short_help=_command.__doc__)(_command)  # the default truncates it


def main() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # its warnings don't apply to this library
    startup.raise_gc_threshold()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    warnings.formatwarning = lambda message, *args, **kwargs: (
        f"mti: {escape_control_characters(str(message))}\n"
    )
    try:
        exit_code = app(sys.argv[1:] or ["--help"], standalone_mode=False)
    except (MTIError, typer.TyperException) as error:
        message = getattr(error, "format_message", error.__str__)()
        print(f"mti: {escape_control_characters(message)}", file=sys.stderr)
        exit_code = 2
    sys.exit(exit_code or 0)
