"""Read an experiment file, apply its overrides, and resolve what studies and arms inherit."""

import copy
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mti_jax.core.limits import validate_setting_count
from mti_jax.io import yaml_loader
from mti_jax.runner.schema import Arm, ExperimentFile, Study
from mti_models.errors import MTIError, suggest_alternatives

_PACKAGE_DIRECTORY = Path(__file__).parent.parent
# In a wheel, and in a source checkout.
_BUILTIN_DIRECTORIES = (_PACKAGE_DIRECTORY / "experiments", _PACKAGE_DIRECTORY.parent / "experiments")

StudyFields = dict[str, Any]  # the fields of a `Study` that were set explicitly


@dataclass(frozen=True)
class Experiment:
    """An experiment file after overrides and inheritance."""

    title: str
    description: str | None
    studies: dict[str, Study]  # each has at least one arm, with its inherited fields set
    directory: Path  # the directory that contains the file
    command_line_images: tuple[str, ...] = ()  # the image paths that the user passed with --set


def list_builtin_experiments() -> dict[str, Path]:
    """Return the path of each built-in experiment, by name."""
    directory = next(filter(Path.is_dir, _BUILTIN_DIRECTORIES))
    return {path.stem: path for path in sorted(directory.glob("*.yaml"))}


def read_experiment(file: str, paper: bool = False, overrides: Sequence[str] = ()) -> Experiment:
    """Read and validate an experiment.

    In increasing precedence, a study's values come from the file's top level, the study, the top level's
    `paper` key, the study's `paper` key, and the command line.

    Args:
        file: The path of a YAML file, or the name of a built-in experiment.
        paper: Whether to apply the `paper` keys.
        overrides: The `key=value` arguments of --set, in order.

    Raises:
        MTIError: If the file or an override is invalid, or every study is skipped.
    """
    path = _find_experiment_file(file)
    content, line_numbers = yaml_loader.read_yaml_file(path)
    root = yaml_loader.validate_document(ExperimentFile, content, str(path), line_numbers)
    declared_studies = root.studies or {root.task or "study": ExperimentFile()}
    if paper and not any(study.paper.model_fields_set for study in (root, *declared_studies.values())):
        raise MTIError(f"--paper is not allowed for {path}, which has no `paper` keys")
    study_fields = {
        name: _merge_studies([root, study, root.paper, study.paper] if paper else [root, study])
        for name, study in declared_studies.items()
    }
    image_paths: list[str] = []
    for override in overrides:
        value = _apply_override(override, study_fields)
        if "options.images=" in override:
            image_paths += map(str, value if isinstance(value, list) else [value])
    studies = {
        name: _resolve_arms(name, Study.model_validate(fields))
        for name, fields in study_fields.items()
        if not fields.get("skip")
    }
    if not studies:
        raise MTIError(f"every study of {path} has `skip: true`; enable at least one")
    return Experiment(root.title or path.stem, root.description, studies, path.parent, tuple(image_paths))


def _find_experiment_file(file: str) -> Path:
    if (path := Path(file)).is_file():
        return path
    if file not in (builtin_paths := list_builtin_experiments()):
        raise MTIError(
            f"{file} is neither a file nor a built-in experiment; {suggest_alternatives(file, builtin_paths)}"
        )
    return builtin_paths[file]


def _merge_studies(studies: Sequence[Study]) -> StudyFields:
    """Merge the explicitly set fields, and `options` key by key. Later studies take precedence."""
    merged: StudyFields = {"options": {}}
    for study in studies:
        fields = study.model_dump(include=set(Study.model_fields), exclude_unset=True)
        merged |= fields | {"options": merged["options"] | fields.get("options", {})}
    return merged


def _apply_override(override: str, studies: dict[str, StudyFields]) -> Any:
    """Apply `[studies.NAME.][arms.NAME.]field[.subkey]=value` to `studies` in place, and return the value."""
    key, separator, value_text = override.partition("=")
    if not separator:
        raise MTIError(f"--set {override!r} is not allowed; use key=value, as in seeds=3")
    origin, selected_studies, target_arm = f"--set {key}", list(studies.values()), None
    if key.startswith("studies."):
        study_name, key = _split_name(key.removeprefix("studies."), studies, origin)
        selected_studies = [studies[study_name]]
    if key.startswith("arms."):
        arm_names = dict.fromkeys(name for study in selected_studies for name in study.get("arms", {}))
        target_arm, key = _split_name(key.removeprefix("arms."), arm_names, origin)
    (field, _, subkey), value = key.partition("."), yaml_loader.parse_yaml(value_text, origin)[0]
    yaml_loader.validate_document(
        Arm if target_arm else Study, {field: {subkey: value} if subkey else value}, origin
    )

    def update_value(old_value: Any) -> Any:
        return (old_value or {}) | {subkey: value} if subkey else value

    for study in selected_studies:
        for arm_name, arm in study.get("arms", {}).items():
            # A value set in an arm would otherwise silently take precedence over its study's override.
            shadows_override = not target_arm and field in arm and (not subkey or subkey in arm[field])
            if shadows_override or arm_name == target_arm:
                arm[field] = update_value(arm.get(field, study.get(field)))
        if not target_arm:
            study[field] = copy.deepcopy(update_value(study.get(field)))
    return value


def _split_name(key: str, valid_names: Collection[str], origin: str) -> tuple[str, str]:
    """Split `key` after the longest matching name, since a name may contain dots."""
    matches = [name for name in valid_names if key.startswith(f"{name}.")]
    if not matches:
        name = key.partition(".")[0]
        raise MTIError(
            f"{origin}: found no {name!r} followed by a key; {suggest_alternatives(name, valid_names)}"
        )
    name = max(matches, key=len)
    return name, key.removeprefix(f"{name}.")


def _resolve_arms(study_name: str, study: Study) -> Study:
    """Return `study` with at least one arm, and with its arms' inherited fields set."""
    for key in ("model", "task"):
        if getattr(study, key) is None:
            raise MTIError(f"the study {study_name!r} names no {key}; set `{key}:` in it or at the top level")
    inherited = study.model_dump(include=set(Arm.model_fields))
    default_name = " + ".join(filter(None, [*study.attack, *study.defense, study.reuse])) or "no attack"
    arms = study.arms or {default_name: Arm()}
    arms = {name: Arm(**inherited | arm.model_dump(exclude_unset=True)) for name, arm in arms.items()}
    validate_setting_count(f"the study {study_name!r}", sum(map(_count_settings, arms.values())))
    return study.model_copy(update={"arms": arms})


def _count_settings(arm: Arm) -> int:
    seed_count = arm.seeds if isinstance(arm.seeds, int) else len(arm.seeds)
    return seed_count * math.prod(map(len, arm.over.values()))
