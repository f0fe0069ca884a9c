"""The command behind `make reproduce`."""

import json
import subprocess
import sys
from argparse import ArgumentParser
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from mti_jax.cli.startup import skip_pytorch_import
from mti_jax.core.formatting import serialize_json
from mti_jax.runner.config_loader import read_experiment
from mti_models.errors import MTIError
from reproduce.rendering import TEMPLATE_SUFFIX, Record, render_template, write_block

_ROOT = Path(__file__).parents[1]


def list_templates(root: Path) -> dict[str, list[Path]]:
    """Return each experiment's templates, which are named `EXPERIMENT[.PART].md.jinja`."""
    templates = defaultdict(list)
    for path in sorted(root.glob(f"reproduce/templates/[!_]*{TEMPLATE_SUFFIX}")):
        templates[path.name.partition(".")[0]].append(path)
    return dict(templates)


def run_experiment(file: Path, output_directory: Path, data_directory: Path | None) -> None:
    """Start or resume `mti run` in a subprocess, whose exit frees the models and the compiled programs."""
    command: list[str | Path] = [Path(sys.executable).with_name("mti"), "run", file]
    command += ["--out", output_directory, "--sources", output_directory.with_name("sources")]
    if data_directory:
        command += ["--data-dir", data_directory]
    if status := subprocess.call(command):
        raise MTIError(f"`mti run` exited with status {status}")


def require_current_settings(file: Path, summary: Record, data_directory: Path | None) -> None:
    """Raise `MTIError` unless the settings in `summary` equal those of `file`, with defaults resolved."""
    from mti_jax.runner.context import RunContext
    from mti_jax.runner.study import Study

    experiment = read_experiment(str(file))
    context = RunContext(experiment.directory, data_directory=data_directory)
    stored = {name: study["settings"] for name, study in summary["studies"].items()}
    differences = [f"the study {name!r}" for name in sorted(stored.keys() ^ experiment.studies.keys())]
    for name, config in experiment.studies.items():
        if name in stored:
            manifest = Study(name, config, context).build_manifest(lambda model, revision: "")
            settings = json.loads(serialize_json(manifest["settings"]))
            differences += [
                f"{key} of {name!r}" for key in settings if settings[key] != stored[name].get(key)
            ]
    if differences:
        raise MTIError(
            f"the stored run differs from {file.name} in {', '.join(differences)}; delete it and rerun"
        )


def main(arguments: Sequence[str] | None = None, root: Path = _ROOT) -> int:
    """Run and render the selected experiments of the repository at `root`. Return the exit status."""
    templates = list_templates(root)
    parser = ArgumentParser(
        prog="python -m reproduce", description="Run experiments, and write their tables."
    )
    parser.add_argument("experiments", nargs="*", help="by default, every experiment that has a template")
    parser.add_argument("--results", type=Path, default=root / "results", help="the directory of the runs")
    parser.add_argument("--data-dir", type=Path, help="as for `mti run`")
    parser.add_argument("--no-run", action="store_true", help="only render the finished runs")
    parser.add_argument(
        "--unchecked",
        action="store_true",
        help="only print the finished runs' tables, whatever their settings",
    )
    options = parser.parse_args(arguments)
    if unknown_names := sorted(set(options.experiments) - templates.keys()):
        parser.error(f"{', '.join(unknown_names)} has no template; use any of {', '.join(templates)}")

    pages, status = [*root.glob("README.md"), *root.glob("docs/*.md")], 0
    for name in options.experiments or templates:
        file, summary_path = root / "experiments" / f"{name}.yaml", options.results / name / "summary.json"
        try:
            if not (options.no_run or options.unchecked or summary_path.exists()):
                run_experiment(file, summary_path.parent, options.data_dir)
            if not summary_path.exists():
                print(f"{name}: no finished run, so its tables are unchanged")
                continue
            summary = json.loads(summary_path.read_bytes())
            blocks = {
                path.name.removesuffix(TEMPLATE_SUFFIX): render_template(path, summary)
                for path in templates[name]
            }
            if options.unchecked:
                print(*blocks.values(), sep="\n\n", end="\n\n")
                continue
            require_current_settings(file, summary, options.data_dir)
            for block_name, text in blocks.items():
                write_block(pages, block_name, text)
            print(f"{name}: wrote its tables")
        except MTIError as error:  # the other experiments don't depend on this one
            print(f"{name}: {error}", file=sys.stderr)
            status = 1
    return status


if __name__ == "__main__":
    skip_pytorch_import()
    sys.exit(main())
