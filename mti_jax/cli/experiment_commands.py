"""The commands `run` and `report`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from mti_jax.cli import startup
from mti_jax.cli.display import print_table
from mti_jax.cli.options import Coordinator, Distributed, Process, Processes
from mti_jax.core.formatting import escape_control_characters
from mti_models.errors import MTIError


def run(
    file: Annotated[str, Argument(help="A YAML file, or the name of a built-in one, such as table4.")],
    out: Annotated[
        Path | None, Option(help="A new output directory, or one with this run, to resume it.")
    ] = None,
    overrides: Annotated[
        list[str] | None, Option("--set", help="key=value, or studies.NAME.key=value. Repeatable.")
    ] = None,
    limit: Annotated[int | None, Option(min=1, help="A seeded sample of this many examples.")] = None,
    data_dir: Annotated[
        Path | None,
        Option(
            exists=True, file_okay=False, help="A directory of files such as sst2.jsonl. By default, the hub."
        ),
    ] = None,
    paper: Annotated[bool, Option("--paper", help="Use the paper's models and sizes.")] = False,
    plugins: Annotated[
        list[Path] | None,
        Option(
            "--plugin",
            exists=True,
            dir_okay=False,
            help="A Python file with custom classes or functions. Repeatable.",
        ),
    ] = None,
    sources: Annotated[
        Path | None,
        Option(file_okay=False, help="A directory of trained persistence sources that runs share."),
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Only validate, and estimate work and memory.")
    ] = False,
    distributed: Distributed = False,
    coordinator: Coordinator = None,
    processes: Processes = None,
    process: Process = None,
) -> None:
    """Run an experiment, and write its rows, a summary and a report."""
    from mti_jax.runner.config_loader import read_experiment

    experiment = read_experiment(file, paper, [*(overrides or []), *([f"limit={limit}"] if limit else [])])
    if out is None and not dry_run:
        raise MTIError("give an output directory as --out, or only check the file with --dry-run")
    if not plugins:  # a plugin may import PyTorch
        startup.skip_pytorch_import()
    from mti_jax.runner import execution
    from mti_jax.runner.process_group import ProcessGroup

    if out is None or dry_run:
        estimates = execution.estimate_experiment(experiment, data_dir, plugins or [])
        print_table(estimates, f"{experiment.title}: valid. Work is an upper bound, and memory is rough.")
        return
    process_group, group_options = ProcessGroup(), (coordinator, processes, process)
    if distributed or group_options != (None, None, None):
        process_group.join(*group_options)
    if results := execution.run_experiment(experiment, out, data_dir, plugins or [], process_group, sources):
        _print_results(results, out)


def report(
    directory: Annotated[Path, Argument(exists=True, file_okay=False, help="The run's output directory.")],
) -> None:
    """Rebuild a run's summary and report from its rows."""
    from mti_jax.runner.report.page import write_report
    from mti_jax.runner.store import Store

    store = Store(directory)
    store.require_finished()
    with store.acquire_lock():
        _print_results(write_report(store), directory)


def _print_results(results: dict[str, Any], directory: Path) -> None:
    from mti_jax.runner.report.page import list_headlines

    for title, rows in list_headlines(results):
        print_table(rows, title)
    print(f"The report is {escape_control_characters(str(directory / 'report.html'))}")
