"""Connections to DuckDB, which parses text files and sorts what does not fit in memory."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

import duckdb
import pyarrow as pa

_SETTINGS = {
    "autoinstall_known_extensions": False,
    "enable_external_file_cache": False,
    "memory_limit": "1GB",  # past this, DuckDB spills to disk
}


@contextmanager
def connect(threads: int | None = None) -> Iterator[duckdb.DuckDBPyConnection]:
    """Open a private database in memory that downloads nothing, prints nothing and leaves no files."""
    with tempfile.TemporaryDirectory(prefix="martlet-") as spill:
        config = {**_SETTINGS, "temp_directory": spill, **({"threads": threads} if threads else {})}
        with duckdb.connect(config=config) as connection:  # type: ignore[arg-type]
            connection.execute("SET enable_progress_bar = false")
            yield connection


def stream(query: duckdb.DuckDBPyRelation, rows: int) -> Iterator[pa.Table]:
    """Give a query's result, `rows` at a time."""
    for batch in query.to_arrow_reader(rows):
        yield pa.Table.from_batches([batch])
