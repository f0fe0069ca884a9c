"""Write and read checkpoints of arrays and JSON metadata with orbax. Writing is atomic."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import jax
import numpy as np

from mti_jax.core.errors import translate_errors
from mti_jax.core.model_identity import compute_weights_fingerprint, describe_model, find_different_key
from mti_models.errors import MTIError
from mti_models.language_model import LanguageModel

Tree = TypeVar("Tree")

FORMAT = 1
_SEARCH_KIND = "unfinished search"
_TEMPORARY_PREFIX = ".unfinished-"


def write_checkpoint(
    lm: LanguageModel,
    directory: str | os.PathLike[str],
    kind: str,
    metadata: Any,
    arrays: Mapping[str, Any],
    files: Mapping[str, bytes] | None = None,
) -> None:
    """Write to `directory`, which must be new or empty. `files` are extra files' contents, by name."""
    import orbax.checkpoint as ocp  # slow to import

    path = _get_absolute_path(directory)
    header = {
        "format": FORMAT,
        "kind": kind,
        "model": lm.name,
        "weights": compute_weights_fingerprint(lm),
        "notes": metadata,
        "identity": describe_model(lm),
    }
    content = ocp.args.Composite(
        about=ocp.args.JsonSave(header), arrays=ocp.args.PyTreeSave(jax.device_get(dict(arrays)))
    )
    with translate_errors(f"can't write {directory}", OSError, ValueError):
        if (exists := os.path.lexists(path)) and not _is_empty_directory(path):
            raise MTIError(
                f"{directory} exists already, and isn't an empty directory; give a new or empty one"
            )
        path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(
            prefix=_TEMPORARY_PREFIX, dir=path if exists else path.parent
        ) as temporary_directory:
            with ocp.Checkpointer(ocp.CompositeCheckpointHandler()) as checkpointer:
                checkpointer.save(temporary_path := Path(temporary_directory, "checkpoint"), content)
            for name, data in (files or {}).items():
                (temporary_path / name).write_bytes(data)
            if exists:  # it may be a mount point or the working directory, and can't be replaced
                for entry in sorted(temporary_path.iterdir(), key=lambda entry: entry.name == "about"):
                    entry.rename(path / entry.name)  # "about" is last, since reading starts with it
            else:
                temporary_path.rename(path)


def _is_empty_directory(path: Path) -> bool:
    return path.is_dir() and all(entry.name.startswith(_TEMPORARY_PREFIX) for entry in path.iterdir())


def read_checkpoint(
    lm: LanguageModel, directory: str | os.PathLike[str], kind: str
) -> tuple[Any, dict[str, Any]]:
    """Return the metadata and the arrays. Raise `MTIError` unless `lm` and `kind` match the stored ones."""
    import orbax.checkpoint as ocp

    def restore_item(name: str, restore_args: Any) -> Any:
        # orbax and tensorstore raise many types, plain Exception among them.
        with (
            translate_errors(f"{directory} is damaged, or holds no saved {kind}", Exception),
            ocp.Checkpointer(ocp.CompositeCheckpointHandler()) as checkpointer,
        ):
            content = ocp.args.Composite(**{name: restore_args})
            return checkpointer.restore(_get_absolute_path(directory), content)[name]

    header = restore_item("about", ocp.args.JsonRestore())
    if not isinstance(header, dict) or header.get("kind") != kind:
        raise MTIError(f"{directory} holds no saved {kind}")
    if header["format"] != FORMAT:
        raise MTIError(
            f"{directory} has format {header['format']!r}, and this version reads {FORMAT}; upgrade mti_jax"
        )
    if header["weights"] != compute_weights_fingerprint(lm):
        raise MTIError(
            f"{directory} was made with {header['model']}, whose weights or dtype differ; load that one"
        )
    # The first checkpoints of format 1 have no "identity".
    if key := find_different_key(stored := header.get("identity", {}), current := describe_model(lm)):
        raise MTIError(
            f"{directory} was made with {header['model']}, whose {key} is {stored[key]!r:.60}, but that of "
            f"{lm.name} is {current[key]!r:.60}; load the model with the same config and tokenizer"
        )
    return header["notes"], restore_item("arrays", ocp.args.PyTreeRestore())


def save_search(
    lm: LanguageModel,
    directory: Path,
    update_count: int,
    tree: Any,
    settings: Mapping[str, Any] | None = None,
) -> None:
    """Write the leaves of `tree` atomically, and then delete the earlier checkpoints in `directory`."""
    leaves = (jax.random.key_data(leaf) if _is_prng_key(leaf) else leaf for leaf in jax.tree.leaves(tree))
    arrays = {str(index): np.asarray(leaf) for index, leaf in enumerate(leaves)}
    write_checkpoint(lm, directory / str(update_count), _SEARCH_KIND, settings, arrays)
    for path in _list_checkpoints(directory)[:-1]:
        shutil.rmtree(path)


def restore_search(
    lm: LanguageModel, directory: Path, initial: Tree, settings: Mapping[str, Any] | None = None
) -> Tree:
    """Return the latest checkpoint with the tree structure of `initial`, or `initial` if there is none.

    Raise `MTIError` if it was saved with other `settings`, which are JSON values.
    """
    if not (paths := _list_checkpoints(directory)):
        return initial
    stored_settings, arrays = read_checkpoint(lm, paths[-1], _SEARCH_KIND)
    for name, value in (settings or {}).items():
        if (stored := (stored_settings or {}).get(name)) != value:
            raise MTIError(
                f"{directory} holds a checkpoint with other settings: {name} was {stored!r:.40}, and is now "
                f"{value!r:.40}; repeat the earlier call, or give another directory"
            )
    leaves, treedef = jax.tree.flatten(initial)
    restored = (
        jax.random.wrap_key_data(arrays[str(index)], impl=jax.random.key_impl(leaf))
        if _is_prng_key(leaf)
        else arrays[str(index)]
        for index, leaf in enumerate(leaves)
    )
    return jax.tree.unflatten(treedef, restored)


def _is_prng_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _list_checkpoints(directory: Path) -> list[Path]:
    """List the complete checkpoints, oldest first. An incomplete one has a temporary, non-numeric name."""
    paths = directory.iterdir() if directory.is_dir() else ()
    return sorted((path for path in paths if path.name.isdigit()), key=lambda path: int(path.name))


def _get_absolute_path(directory: str | os.PathLike[str]) -> Path:
    """An absolute path also keeps orbax from interpreting `directory` as a URL."""
    return Path(directory).expanduser().absolute()
