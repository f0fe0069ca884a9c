"""Read a task's records from the hub, a file, a Dataset, a DataFrame or a list."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, Union

import numpy as np

from mti_jax.io import table_readers
from mti_jax.io.file_contents import get_format_suffix
from mti_jax.io.table_readers import TABLE_SUFFIXES, Rows
from mti_jax.tasks.datasets.records import TEXT_COLUMNS, Record, Row, parse_passage, parse_text
from mti_models.errors import MTIError, get_first_line

if TYPE_CHECKING:
    from datasets import Dataset
    from pandas import DataFrame, Series

Data: TypeAlias = Union[
    str, os.PathLike, "Dataset", "DataFrame", "Series", Sequence[Mapping[str, Any]], Sequence[str], None
]

_PLAIN_TEXT_SUFFIXES = (".txt", ".raw", ".md")


@dataclass(frozen=True)
class DatasetSpec:
    """The format of a task's data, and its default source.

    Attributes:
        name: Its name in error messages.
        columns: The lower-case column names that identify a table's header.
        parse_row: Converts a row's location and cells to a record, or to None to skip the row. By default,
            a record has each of `columns` as non-empty text.
        hub_name: The data set on the Hugging Face hub, with `hub_config`, `split` and `revision`.
        accepts_plain_text: Whether a file may be plain text, with a row on each line.
        file_stem: The name of its file in a data directory. By default, `name`.
    """

    name: str
    columns: tuple[str, ...]
    parse_row: Callable[[str, Any], Record | None] | None = None
    _: KW_ONLY
    hub_name: str | None = None
    hub_config: str | None = None
    split: str = "validation"
    revision: str | None = None
    accepts_plain_text: bool = False
    file_stem: str | None = None

    def parse_text_columns(self, location: str, cells: Any) -> Record:
        row = Row(location, cells)
        return {name: row.get_text(name) for name in self.columns}


TEXT_DATASET = DatasetSpec("text", TEXT_COLUMNS, parse_text, accepts_plain_text=True)
PASSAGE_DATASET = DatasetSpec("passages", ("text", "title"), parse_passage, accepts_plain_text=True)


def read_records(dataset: DatasetSpec, data: Data) -> list[Record]:
    """Return validated records, which are the same for every format. With `data=None`, use the hub."""
    parse_row = dataset.parse_row or dataset.parse_text_columns
    source_name, rows = _read_rows(dataset, data)
    if not (records := [record for location, cells in rows if (record := parse_row(location, cells))]):
        raise MTIError(f"{source_name} has no examples; {dataset.name} needs at least one")
    return records


def find_data_file(directory: Path, dataset: DatasetSpec) -> Path:
    """Return the only file in `directory` that is named after `dataset`."""
    suffixes = [*TABLE_SUFFIXES, *(_PLAIN_TEXT_SUFFIXES if dataset.accepts_plain_text else ())]
    stem = dataset.file_stem or dataset.name
    names = {stem + suffix + compression for suffix in suffixes for compression in ("", ".gz")}
    try:
        matches = sorted(
            path for path in directory.iterdir() if path.name.lower() in names and path.is_file()
        )
    except OSError as error:
        raise MTIError(f"can't search {directory} for {stem}: {error.strerror}; pass a directory") from error
    if not matches:
        raise MTIError(f"{directory} has no data for {stem}; add {stem} as one of {', '.join(suffixes)}")
    if len(matches) > 1:
        file_names = " and ".join(path.name for path in matches)
        raise MTIError(f"{directory} has {file_names}; keep one file for {stem}")
    return matches[0]


def sample_indices(count: int, limit: int | None) -> np.ndarray:
    """Return the sorted indices of a fixed random sample, which is a subset of that for a larger `limit`."""
    # NumPy guarantees RandomState's stream across versions, but not Generator's.
    return np.sort(np.random.RandomState(0).permutation(count)[:limit])


def _read_rows(dataset: DatasetSpec, data: Data) -> tuple[str, Rows]:
    """Return the name of `data` in error messages, and its rows."""
    if isinstance(data, str | os.PathLike):
        return os.fspath(data), _read_file(dataset, os.fspath(data))
    if isinstance(data, list | tuple):
        return "the list", table_readers.enumerate_rows("the list", data)

    import pandas as pd

    if isinstance(data, pd.DataFrame | pd.Series):
        source_name = f"the {type(data).__name__}"
        return source_name, table_readers.read_pandas_rows(source_name, data)

    import datasets

    source_name, table = _download_dataset(dataset) if data is None else ("the Dataset", data)
    if isinstance(table, datasets.DatasetDict):
        raise MTIError(f"the data has the splits {', '.join(map(str, table))}; pass one of them")
    if not isinstance(table, datasets.Dataset):
        raise MTIError(
            f"data can't be a {type(data).__name__}; pass a file, a Dataset, a DataFrame or a list"
        )
    if table.format["type"] != "custom":  # undo a tensor format, but keep a user's transform
        table = table.with_format(None)
    return source_name, table_readers.read_dataset_rows(source_name, table, table.features)


def _read_file(dataset: DatasetSpec, name: str) -> Rows:
    path = Path(os.path.expanduser(name))
    if os.path.isdir(path) or not os.path.exists(path):
        raise MTIError(f"{name[:300]!r} is not a file; pass the path of one local file")
    if not dataset.accepts_plain_text and get_format_suffix(path) not in TABLE_SUFFIXES:
        raise MTIError(
            f"{path} has an unknown format; for {dataset.name}, use one of {', '.join(TABLE_SUFFIXES)}"
        )
    return table_readers.read_rows(path, dataset.columns)


def _download_dataset(dataset: DatasetSpec) -> "tuple[str, Dataset]":
    from datasets import load_dataset

    if dataset.hub_name is None:
        raise MTIError(f"{dataset.name} has no data set on the hub; pass a file or a list as the data")
    try:
        table = load_dataset(
            dataset.hub_name, dataset.hub_config, split=dataset.split, revision=dataset.revision
        )
    except Exception as error:  # the hub client, the network and the cache raise unrelated types
        raise MTIError(
            f"can't load {dataset.hub_name} from the hub ({get_first_line(error)}); "
            f"pass a file as the data for {dataset.name}"
        ) from error
    return f"{dataset.hub_name} ({dataset.split})", table
