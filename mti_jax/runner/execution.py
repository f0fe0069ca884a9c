"""Run an experiment into an output directory, or resume it there."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
import pandas as pd
from rich.console import Console

from mti_jax.core.formatting import escape_control_characters, serialize_json
from mti_jax.core.library_digest import compute_library_digest
from mti_jax.core.progress import progress_bar
from mti_jax.engine.release import LOWER_BATCH_SIZE, guard_memory
from mti_jax.persistence.task import SOURCES_DIRECTORY
from mti_jax.runner.config_loader import Experiment
from mti_jax.runner.context import RunContext
from mti_jax.runner.migrations import LIBRARY_DIGEST, PLUGIN_VALUE_DIGEST, Manifest
from mti_jax.runner.plugins import Plugins, load_plugins
from mti_jax.runner.process_group import ProcessGroup
from mti_jax.runner.report.page import write_report
from mti_jax.runner.store import FORMAT, Store
from mti_jax.runner.study import Study
from mti_models.errors import MTIError
from mti_models.language_model import LanguageModel
from mti_models.loading.checkpoint_files import CheckpointFiles

_LIBRARIES = (
    *("mti-jax", "jax", "jaxlib", "flax", "optax", "transformers", "tokenizers"),
    *("datasets", "numpy", "scipy", "rouge-score", "bm25s", "pillow"),
)


def estimate_experiment(
    experiment: Experiment, data_directory: Path | None, plugin_files: Sequence[Path]
) -> list[dict[str, Any]]:
    """Validate every study without reading weights, and return the estimate of each."""
    studies = _build_studies(experiment, data_directory, load_plugins(plugin_files))
    return [study.describe_estimate() for study in studies]


@guard_memory(LOWER_BATCH_SIZE)
def run_experiment(
    experiment: Experiment,
    output_directory: Path,
    data_directory: Path | None,
    plugin_files: Sequence[Path],
    process_group: ProcessGroup,
    sources_directory: Path | None = None,
) -> dict[str, Any] | None:
    """Validate every study, and then run them. Return the summary in the leader, and None elsewhere."""
    with ExitStack() as exit_stack:
        with process_group.synchronize_processes():
            plugins, store = load_plugins(plugin_files), Store(output_directory)
            studies = _build_studies(experiment, data_directory, plugins, output_directory, sources_directory)
            for study in () if store.is_finished else studies:
                study.check_memory()
            manifest = _build_manifest(experiment, studies, plugins)
            if process_group.is_leader:
                exit_stack.enter_context(store.acquire_lock())
                store.register_manifest(manifest)
        # A plugin's values may include machine-specific paths.
        process_group.require_same_manifest(serialize_json(manifest | {PLUGIN_VALUE_DIGEST: None}).encode())
        with process_group.synchronize_processes():
            store.require_started()
        model_cache: dict[str, LanguageModel] = {}
        for index, study in enumerate(() if store.is_finished else studies):
            with study.prefix_errors():
                _run_study(study, index, store, model_cache, _assign_chunks(studies, index, process_group))
        process_group.disconnect()
        if not process_group.is_leader:
            return None
        if not store.is_finished:
            _merge_chunks(studies, store)
        store.remove_temporary_files()
        if store.read_manifest().get(LIBRARY_DIGEST) != manifest[LIBRARY_DIGEST]:
            notice = (
                f"Another version of mti_jax computed the rows in {output_directory}; "
                "to recompute them, give a new --out"
            )
            Console(stderr=True).out(escape_control_characters(notice), highlight=False)
        return write_report(store)


def _build_studies(
    experiment: Experiment,
    data_directory: Path | None,
    plugins: Plugins,
    output_directory: Path | None = None,
    sources_directory: Path | None = None,
) -> list[Study]:
    context = RunContext(
        experiment.directory,
        experiment.command_line_images,
        sources_directory,
        data_directory=data_directory,
        plugins=plugins.definitions,
        output_directory=output_directory,
    )
    return [Study(name, config, context) for name, config in experiment.studies.items()]


def _build_manifest(experiment: Experiment, studies: list[Study], plugins: Plugins) -> Manifest:
    hash_checkpoint = cache(lambda name, revision: CheckpointFiles.resolve(name, revision).sha256())
    return {
        "format": FORMAT,
        "title": experiment.title,
        "description": experiment.description,
        "studies": {study.name: study.build_manifest(hash_checkpoint) for study in studies},
        "plugins_sha256": plugins.file_digests,
        "plugin_modules_sha256": plugins.module_digests,
        PLUGIN_VALUE_DIGEST: plugins.value_digest,
        LIBRARY_DIGEST: compute_library_digest(),
        "libraries": {name: version(name) for name in _LIBRARIES},
        "backend": jax.default_backend(),
    }


def _assign_chunks(studies: list[Study], study_index: int, process_group: ProcessGroup) -> list[int]:
    """Return the indices of this process's chunks: round-robin, except that rank 0 does all timing."""
    offset, study = sum(len(study.plan.chunks) for study in studies[:study_index]), studies[study_index]
    return [
        index
        for index in range(len(study.plan.chunks))
        if process_group.rank == (0 if study.config.timed else (offset + index) % process_group.size)
    ]


def _run_study(
    study: Study, study_index: int, store: Store, model_cache: dict[str, LanguageModel], assigned: list[int]
) -> None:
    """Compute the `assigned` chunks that `store` lacks. `model_cache` holds only the last loaded model."""
    plan = study.plan
    missing = store.find_missing_chunks(study_index, len(plan.chunks))
    pending = [index for index in assigned if index in missing]
    if not (missing if plan.needs_all_processes else pending):
        return
    if (key := repr((study.config.model, study.load_arguments))) not in model_cache:
        model_cache.clear()
        model_cache[key] = study.load_model()
    compute_rows, console = plan.build_worker(model_cache[key]), Console(stderr=True)
    label = escape_control_characters(study.name)
    total_count = sum(len(plan.chunks[index]) for index in assigned)
    completed_count = total_count - sum(len(plan.chunks[index]) for index in pending)
    with progress_bar(label, total_count, show=True) as advance:
        advance(completed_count)
        for index in pending:
            rows = compute_rows(plan.chunks[index], advance)
            for source_directory in study.list_shared_images(rows):  # the report reads them
                store.copy_directory(source_directory, SOURCES_DIRECTORY)
            store.write_chunk(study_index, index, rows)
            completed_count += len(plan.chunks[index])
            if not console.is_terminal:  # a log file shows no progress bar
                console.out(f"{label}: {completed_count} of {total_count} {plan.unit_name}", highlight=False)
    plan.release_models()


def _merge_chunks(studies: list[Study], store: Store) -> None:
    rows: list[pd.DataFrame] = []
    timings: list[pd.DataFrame] = []
    for index, study in enumerate(studies):
        if store.find_missing_chunks(index, len(study.plan.chunks)):
            raise MTIError(
                f"another process didn't finish its share of study {study.name!r}; see its stderr. "
                "Finished work is kept, and the same command resumes"
            )
        (timings if study.config.timed else rows).append(study.label_rows(store.read_chunks(index)))
    store.write_results(rows, timings)
