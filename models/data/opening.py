"""Decides what kind of source a user's object is."""

import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from martlet.models.data.csv_layout import CsvOptions
from martlet.models.data.csv_source import CsvSource
from martlet.models.data.file_source import find_files, is_parquet
from martlet.models.data.memory import MemorySource
from martlet.models.data.parquet import ParquetSource
from martlet.models.data.sources import Source, StreamSource
from martlet.models.schema import Schema, as_schema
from martlet.models.schema.merlin_files import read_schema
from martlet.models.schema.values import element_type, is_text


def is_place(data: Any) -> bool:
    """Whether `data` is a path or a list of paths."""
    places = data if isinstance(data, list | tuple) else [data]
    return bool(places) and all(isinstance(place, str | os.PathLike) for place in places)


def open_files(data: Any, engine: str | None, csv_options: dict[str, Any]) -> Source:
    """Open a file, folder or glob, or a list of them."""
    if engine not in (None, "parquet", "csv"):
        raise ValueError(f"engine must be 'parquet' or 'csv', not {engine!r}.")
    places = data if isinstance(data, list | tuple) else [data]
    paths = [path for place in places for path in find_files(place)]
    parquet = [path for path in paths if is_parquet(path)]
    if not parquet and engine != "parquet":
        return CsvSource(paths, CsvOptions(**csv_options))
    if len(parquet) < len(paths) and parquet:
        other = next(path for path in paths if path not in parquet)
        raise ValueError(
            f"{parquet[0]} is Parquet but {other} is not. Choose with a glob, such as '*.parquet'."
        )
    if csv_options or engine == "csv":
        raise ValueError(
            f"{next(iter(csv_options), 'engine')}= is set for text files, but {paths[0]} is Parquet."
        )
    folder = Path(places[0]).expanduser().absolute()
    root = (
        folder
        if len(places) == 1 and folder.is_dir()
        else Path(os.path.commonpath([p.parent for p in paths]))
    )
    return ParquetSource(paths, root)


def open_object(data: Any) -> Source:
    """Open data that is already a Python object."""
    if isinstance(data, Source):
        return data
    if isinstance(data, pd.DataFrame | pa.Table):
        return MemorySource(data)
    if isinstance(data, pa.RecordBatch):
        return MemorySource(pa.Table.from_batches([data]))
    if isinstance(data, Mapping):
        return MemorySource(pd.DataFrame({name: _series(name, values) for name, values in data.items()}))
    if hasattr(data, "to_ddf"):  # merlin.io.Dataset
        frame = data.to_ddf()
        return StreamSource([partial(_partition, frame, index) for index in range(frame.npartitions)])
    if hasattr(data, "__arrow_c_stream__"):  # Polars, DuckDB and others
        return MemorySource(pa.table(data))
    raise TypeError(
        "Data must be a DataFrame, an Arrow table, a dict of columns, a Dataset, or the path of "
        f"Parquet or CSV files, not {type(data).__name__}."
    )


def _series(name: str, values: Any) -> Any:
    if isinstance(values, str | bytes) or not hasattr(values, "__len__"):
        raise TypeError(f"Column {name!r} must hold a value for each row, not the single value {values!r}.")
    if isinstance(values, list | tuple):
        # Left to pandas, integers beside None would become floats.
        return pd.Series(values, dtype=object if any(value is None for value in values) else None).array
    if isinstance(values, pd.Series):
        return values.array
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values.to_pandas(integer_object_nulls=True).array
    array = np.asarray(values)
    return list(array) if array.ndim > 1 else array


def _partition(frame: Any, index: int) -> list[pa.Table]:
    part = frame.get_partition(index).compute(scheduler="synchronous")
    source = MemorySource(part if isinstance(part, pd.DataFrame) else part.to_arrow())  # cuDF
    return list(source.scan(source.column_names))


def stored_schema(data: Any, source: Source) -> Schema | None:
    """Return the schema that comes with the data, if it says what the columns are for."""
    if isinstance(source, ParquetSource):
        schema = read_schema(source.root)
    else:
        schema = as_schema(data.schema) if hasattr(data, "to_ddf") else None
    if not schema or not any(column.tags for column in schema):
        return None
    # Merlin's schemas do not record strings, booleans or the lack of a sign.
    names = [column.name for column in schema if column.name in source.column_names and column.holds_keys]
    for field in next((table.schema for table in source.scan(names)), ()) if names else ():
        kind = element_type(field.type)
        if is_text(kind) or str(kind) in ("bool", "uint64"):
            schema[field.name] = schema[field.name].with_dtype(str if is_text(kind) else str(kind))
    return schema
