"""A run's output directory. Every write is atomic, so a run can be interrupted at any time."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from uuid import uuid4

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock, Timeout

from mti_jax.core.errors import translate_errors
from mti_jax.core.formatting import serialize_json
from mti_jax.core.prng import build_seed_array
from mti_jax.metrics.metric import TIMING_METRICS
from mti_jax.runner.migrations import LIBRARY_DIGEST, PLUGIN_VALUE_DIGEST, Manifest, migrate_manifest
from mti_models.errors import MTIError, get_first_line

FORMAT = 1

ROWS, TIMINGS, SUMMARY, REPORT = "rows.parquet", "timings.parquet", "summary.json", "report.html"

_MANIFEST_FILE, _LOCK_FILE = "manifest.json", ".lock"
_CHUNK_DIRECTORY, _TEMPORARY_PREFIX = "parts", ".unfinished"
_KEY_COLUMNS = ["study", "arm", "setting", "seed", "example"]
_TIMING_COLUMNS = [prefix + metric.name for prefix in ("", "clean_") for metric in TIMING_METRICS]
_METADATA_KEY = b"mti_jax"


class Store:
    """Reads and writes a run's files.

    An unfinished run has a manifest file and a Parquet file per completed chunk of rows. A finished run has
    one rows file, with the manifest in its metadata.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    @property
    def is_finished(self) -> bool:
        return (self.directory / ROWS).exists()

    @property
    def _is_started(self) -> bool:
        # List the directory, since a network file system may cache a failed lookup of a name.
        return any(path.name in (_MANIFEST_FILE, ROWS) for path in self.directory.glob("*"))

    def require_finished(self) -> None:
        if not self.is_finished:
            raise MTIError(f"{self.directory} contains no finished run; start or resume one with `mti run`")

    def require_started(self) -> None:
        if not self._is_started:
            raise MTIError(
                f"this process finds no run in {self.directory}; --out must be a directory that all "
                "processes share"
            )

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Create the directory and hold its lock, which the OS releases if the process dies."""
        try:
            names = {path.name for path in self.directory.iterdir()} if self.directory.exists() else set()
            foreign_names = [name for name in names if not name.startswith((_LOCK_FILE, _TEMPORARY_PREFIX))]
            if self._is_started:
                self.read_manifest()  # rejects another program's file of the same name
            elif foreign_names:
                raise MTIError(
                    f"{self.directory} contains {min(foreign_names)} but no run; set --out to a new or empty "
                    "directory"
                )
            self.directory.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.directory / _LOCK_FILE).acquire(blocking=False)
        except Timeout:
            raise MTIError(
                f"another run is writing to {self.directory}; wait for it, or set --out to another directory"
            ) from None
        except OSError as error:
            raise MTIError(f"can't write to {self.directory}: {get_first_line(error)}") from error
        with lock:
            yield

    def register_manifest(self, manifest: Manifest) -> None:
        """Write `manifest`, or raise `MTIError` if the directory has results from a different one."""
        current = json.loads(serialize_json(manifest))
        stored = migrate_manifest(self.read_manifest()) if self._is_started else {}
        if stored.get(PLUGIN_VALUE_DIGEST, "") is None:  # not recorded, so it can't be compared
            stored[PLUGIN_VALUE_DIGEST] = current[PLUGIN_VALUE_DIGEST]
        if self.is_finished:  # no rows are added, so the environment may differ
            current |= {key: stored[key] for key in (LIBRARY_DIGEST, "libraries", "backend")}
        elif stored and stored[LIBRARY_DIGEST] != current[LIBRARY_DIGEST]:
            stored, current = ({"the source of mti_jax": run[LIBRARY_DIGEST]} for run in (stored, current))
        stored = {key: stored[key] for key in current if key in stored} | stored  # in the order of `current`
        if not (difference := _describe_first_difference(stored, current)):
            return
        if self.is_finished or any((self.directory / _CHUNK_DIRECTORY).glob("*")):
            raise MTIError(
                f"{self.directory} contains a different run ({difference}); set --out to another directory"
            )
        self.write_file(_MANIFEST_FILE, serialize_json(manifest).encode())

    def read_manifest(self) -> Manifest:
        """Read the manifest, and check its format version."""
        path = self.directory / (ROWS if self.is_finished else _MANIFEST_FILE)
        try:
            manifest = json.loads(
                pq.read_schema(path).metadata[_METADATA_KEY] if self.is_finished else path.read_bytes()
            )
            version, _ = manifest["format"], manifest["libraries"]["mti-jax"]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise MTIError(f"{path} is damaged, or not from `mti run`: {get_first_line(error)}") from error
        if version != FORMAT:
            raise MTIError(f"{path} has format {version!r}, and this version reads {FORMAT}; upgrade mti_jax")
        return manifest

    def find_missing_chunks(self, study_index: int, chunk_count: int) -> set[int]:
        """Return the indices of a study's chunks that haven't been written."""
        # List the directory, since a network file system may cache a failed lookup of a name.
        names = {f"{_CHUNK_DIRECTORY}/{path.name}" for path in self._list_chunk_files(study_index)}
        return {index for index in range(chunk_count) if _get_chunk_name(study_index, index) not in names}

    def write_chunk(self, study_index: int, chunk_index: int, rows: pd.DataFrame) -> None:
        try:
            content = rows.to_parquet(index=False)
        except pa.ArrowException as error:
            raise MTIError(f"the task's rows can't be stored ({error}); give each column one type") from error
        self.write_file(_get_chunk_name(study_index, chunk_index), content)

    def read_chunks(self, study_index: int) -> pd.DataFrame:
        """Read and concatenate a study's chunks, in index order."""
        return pd.concat(map(_read_parquet, self._list_chunk_files(study_index)), ignore_index=True)

    def _list_chunk_files(self, study_index: int) -> list[Path]:
        paths = (self.directory / _CHUNK_DIRECTORY).glob(f"{study_index}-*.parquet")
        return sorted(paths, key=lambda path: (len(path.name), path.name))

    def write_results(self, rows: list[pd.DataFrame], timings: list[pd.DataFrame]) -> None:
        """Write the tables of the untimed and the timed studies, with the manifest as their metadata.

        The timing columns of an untimed study go to the timings file, so that the rows file is reproducible.
        """
        timings, rows = list(timings), list(rows)
        for index, table in enumerate(rows):
            if set(_TIMING_COLUMNS).issubset(table):
                timings.append(table[_KEY_COLUMNS + _TIMING_COLUMNS])
                rows[index] = table.drop(columns=_TIMING_COLUMNS)
        manifest = serialize_json(self.read_manifest())
        # The rows file is written last, since it marks the run as finished.
        for name, frames in [(TIMINGS, timings), (ROWS, rows)] if timings else [(ROWS, rows)]:
            frame = _concatenate_rows(frames) if frames else timings[0].filter(_KEY_COLUMNS)[:0]
            table, buffer = pa.Table.from_pandas(frame, preserve_index=False), pa.BufferOutputStream()
            pq.write_table(table.replace_schema_metadata({_METADATA_KEY: manifest}), buffer)
            self.write_file(name, buffer.getvalue().to_pybytes())

    def remove_temporary_files(self) -> None:
        """Delete the chunks, the manifest file and any interrupted writes of a finished run."""
        shutil.rmtree(self.directory / _CHUNK_DIRECTORY, ignore_errors=True)
        for path in (self.directory / _MANIFEST_FILE, *self.directory.glob(f"{_TEMPORARY_PREFIX}-*")):
            path.unlink(missing_ok=True)

    def read_rows(self) -> pd.DataFrame:
        """Read a finished run's rows, with their timing columns and with those of timed studies."""
        tables = [_read_parquet(path) for name in (ROWS, TIMINGS) if (path := self.directory / name).exists()]
        rows = _concatenate_rows(tables)
        # Only a study in both files has split rows. Those of another study may lack `_KEY_COLUMNS`.
        split_studies = set(tables[0]["study"]) & set(tables[1]["study"]) if len(tables) > 1 else set()
        if not (is_split := rows["study"].isin(split_studies)).any():
            return rows
        # `first` takes each column's non-null value.
        joined = rows[is_split].groupby(_KEY_COLUMNS, sort=False, as_index=False).first()
        return _concatenate_rows([joined, rows[~is_split]])

    def copy_directory(self, source: Path, parent_name: str) -> None:
        """Copy `source` atomically into the subdirectory `parent_name`, unless that has it already."""
        if (path := self.directory / parent_name / source.name).exists():
            return
        with translate_errors(f"can't copy {source} to {path}", OSError):
            path.parent.mkdir(exist_ok=True)
            with TemporaryDirectory(prefix=_TEMPORARY_PREFIX, dir=path.parent) as temporary_directory:
                copy = shutil.copytree(source, Path(temporary_directory, source.name), symlinks=True)
                copy.rename(path)

    def write_file(self, name: str, content: bytes) -> None:
        """Write `content` atomically to the relative path `name`."""
        path, temporary_path = self.directory / name, self.directory / f"{_TEMPORARY_PREFIX}-{uuid4().hex}"
        try:
            path.parent.mkdir(exist_ok=True)
            with temporary_path.open("xb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            temporary_path.replace(path)
        except OSError as error:
            raise MTIError(
                f"can't write {path}: {error.strerror}. Completed chunks are kept; rerun to resume"
            ) from error


def _concatenate_rows(tables: list[pd.DataFrame]) -> pd.DataFrame:
    return pd.concat(tables).assign(seed=build_seed_array(seed for table in tables for seed in table["seed"]))


def _get_chunk_name(study_index: int, chunk_index: int) -> str:
    return f"{_CHUNK_DIRECTORY}/{study_index}-{chunk_index}.parquet"


def _read_parquet(path: Path) -> pd.DataFrame:
    try:
        return pq.ParquetFile(path).read().to_pandas()
    except (OSError, ValueError) as error:
        hint = "delete it and rerun" if path.parent.name == _CHUNK_DIRECTORY else "rerun with a new --out"
        raise MTIError(f"{path} is damaged ({get_first_line(error)}); {hint}") from error


def _describe_first_difference(stored: Any, current: Any, key_path: str = "") -> str | None:
    """Describe the first value that differs between two manifests. Return None if they are equal."""
    if isinstance(stored, dict) and isinstance(current, dict):
        if list(stored) == list(current):  # order matters, since chunks are named by study index
            differences = (
                _describe_first_difference(stored[key], current[key], f"{key_path}.{key}") for key in stored
            )
            return next(filter(None, differences), None)
        return f"{key_path[1:] or 'the manifest'} had the keys {list(stored)}, and now has {list(current)}"
    return None if stored == current else f"{key_path[1:]} was {stored!r:.70}, and is now {current!r:.70}"
