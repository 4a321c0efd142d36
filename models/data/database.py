"""Connections to DuckDB, which parses text files and sorts what does not fit in memory."""

import functools
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import duckdb
import pyarrow as pa

_SETTINGS: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    "enable_external_file_cache": False,
    "memory_limit": "1GB",  # past this, DuckDB spills to disk
}


@contextmanager
def connect(**settings: Any) -> Iterator[duckdb.DuckDBPyConnection]:
    """Open a private database for a large query. It leaves no files behind."""
    with (
        tempfile.TemporaryDirectory(prefix="martlet-") as spill,
        _open(temp_directory=spill, **settings) as connection,
    ):
        yield connection


def parser() -> duckdb.DuckDBPyConnection:
    """Return a connection that runs on its caller's thread. It is cheap to open, so each file gets one."""
    return _quiet(_shared(os.getpid()).cursor())


@functools.cache
def _shared(process: int) -> duckdb.DuckDBPyConnection:
    return _open(threads=1, temp_directory="")


def _open(**settings: Any) -> duckdb.DuckDBPyConnection:
    return _quiet(duckdb.connect(config={**_SETTINGS, **settings}))


def _quiet(connection: duckdb.DuckDBPyConnection) -> duckdb.DuckDBPyConnection:
    # In Jupyter without ipywidgets the bar is off already, and DuckDB refuses any attempt to set it.
    if connection.execute("SELECT current_setting('enable_progress_bar')").fetchall() == [(True,)]:
        connection.execute("SET enable_progress_bar = false")
    return connection


def stream(query: duckdb.DuckDBPyRelation, rows: int) -> Iterator[pa.Table]:
    """Give a query's result, `rows` at a time."""
    for batch in query.to_arrow_reader(rows):
        yield pa.Table.from_batches([batch])
