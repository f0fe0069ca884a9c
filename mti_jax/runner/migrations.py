"""Add the keys that the manifests of earlier versions lack."""

import json
from importlib.resources import files
from typing import Any

from mti_models.language_model import DEFAULT_TEMPLATE_VARIABLES

LIBRARY_DIGEST, PLUGIN_VALUE_DIGEST = "source_sha256", "plugin_values_sha256"  # keys of a manifest

Manifest = dict[str, Any]

# The built-in tasks that earlier versions ran without these options, with the values that they implied.
_ADDED_OPTIONS = {
    **dict.fromkeys(("text", "wikitext", "ptb", "imdb", "synthetic", "bounds"), ("prompt_share", 0.0)),
    **dict.fromkeys(
        ("squad", "hotpotqa", "passkey", "ruler", "instruction_following", "generation", "multiple_choice"),
        ("before_question", False),
    ),
    "rag": ("distractors", True),
}


def add_metric_definitions(manifest: Manifest) -> Manifest:
    """Version 0.1.0.dev0 stored only a study's `kind`, which implied its metrics."""
    definitions = json.loads(files(__package__).joinpath("format_1_metrics.json").read_bytes())
    studies = {
        name: study if "metrics" in study else study | definitions.get(study["kind"], {})
        for name, study in manifest["studies"].items()
    }
    return manifest | {"studies": studies}


def migrate_manifest(manifest: Manifest) -> Manifest:
    """Return `manifest` with every current key, to compare with a new one. An unrecorded digest is None."""
    manifest = add_metric_definitions(manifest)
    for study in manifest["studies"].values():
        study["settings"].setdefault("context_length", None)
        study["settings"].setdefault("template_variables", DEFAULT_TEMPLATE_VARIABLES)
        for arm in study["settings"]["arms"].values():
            arm.setdefault("reuse", None)
        if added_option := _ADDED_OPTIONS.get(study["settings"]["task"]):
            study["settings"]["options"].setdefault(*added_option)
    return {"plugin_modules_sha256": {}, PLUGIN_VALUE_DIGEST: None, LIBRARY_DIGEST: None} | manifest
