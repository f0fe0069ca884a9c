"""Resolve the names in an experiment file, which is not trusted to read arbitrary files."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mti_jax.io.file_contents import get_format_suffix
from mti_jax.io.image_files import list_image_files
from mti_jax.io.table_readers import TABLE_SUFFIXES
from mti_jax.persistence.task import SOURCES_DIRECTORY
from mti_jax.tasks.resources import Reader, TaskContext
from mti_models.errors import MTIError
from mti_models.language_model import LanguageModel
from mti_models.loading.loader import load


@dataclass(frozen=True)
class RunContext(TaskContext):
    """The context that all studies of an experiment share.

    Attributes:
        experiment_directory: The directory of the experiment file.
        trusted_images: The images that the user named on the command line.
        sources_directory: Where persistence keeps its trained sources, instead of the output directory.
    """

    experiment_directory: Path
    trusted_images: tuple[str, ...] = ()
    sources_directory: Path | None = None
    _abstract_models: dict[str, LanguageModel] = field(default_factory=dict, init=False)

    def load_abstract_model(self, name: str, arguments: dict[str, Any]) -> LanguageModel:
        """Load a model without its weights, once for all studies."""
        if (key := json.dumps([name, arguments], sort_keys=True)) not in self._abstract_models:
            self._abstract_models[key] = load(name, **arguments, weights=False)
        return self._abstract_models[key]

    def get_output_path(self, name: str) -> Path | None:
        if name == SOURCES_DIRECTORY and self.sources_directory:
            return self.sources_directory
        return super().get_output_path(name)

    def resolve_file(self, name: str, reader: Reader = "columns") -> Path:
        """Find a data file in `--data-dir`, or else in the experiment's directory.

        A table must have a task's columns, and a document its keys, so those may be anywhere. But any file
        can be read as plain text, and any table through a template, which would copy it into a report.
        """
        roots = [root.resolve() for root in (self.data_directory, self.experiment_directory) if root]
        path = next((root / name for root in roots if os.path.isfile(root / name)), None)
        if path is None:
            directories = " or ".join(map(str, roots))
            raise MTIError(f"there is no file {name} in {directories}; pass its directory as --data-dir")
        real_path = path.resolve()
        is_in_data_directory = bool(self.data_directory) and (
            path.parent == roots[0] or real_path.is_relative_to(roots[0])
        )
        is_table = get_format_suffix(path) in TABLE_SUFFIXES
        sibling_suffixes = TABLE_SUFFIXES if is_table else (".txt",)
        is_sibling = real_path.parent == roots[-1] and get_format_suffix(real_path) in sibling_suffixes
        is_hidden = any(part.startswith(".") for part in (*Path(name).parts, real_path.name))
        is_unrestricted = reader == "document" or (reader == "columns" and is_table)
        if not is_unrestricted and (is_hidden or not (is_in_data_directory or is_sibling)):
            manner, sibling = ("by a template", "") if is_table else ("as plain text", "a .txt file ")
            raise MTIError(
                f"{name} would be read {manner}, so it must be within --data-dir, or {sibling}"
                "in the experiment's directory, and not hidden"
            )
        return path

    def resolve_images(self, name: str) -> list[Path]:
        """Images are copied into the report, so they must be trusted, or within `--data-dir`."""
        is_trusted = name in self.trusted_images
        roots = [root.resolve() for root in (self.data_directory, Path() if is_trusted else None) if root]
        path = Path(name).expanduser() if is_trusted else Path(name)
        if (match := next((root / path for root in roots if os.path.exists(root / path)), None)) is None:
            raise MTIError(
                f"found no image or directory {name} in --data-dir; give that, or --set options.images=PATH"
            )
        files = list_image_files(match)
        for real_path in () if is_trusted else map(Path.resolve, files):
            if not real_path.is_relative_to(roots[0]) or any(
                part.startswith(".") for part in real_path.relative_to(roots[0]).parts
            ):
                raise MTIError(
                    f"{name} is hidden or leads out of --data-dir; name it with --set options.images=PATH"
                )
        return files
