"""Writes rows as Parquet, all or nothing."""

import contextlib
import errno
import itertools
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from martlet.models.schema import Schema
from martlet.models.schema.merlin_files import write_schema

_GROUPS_PER_FILE = 16
_OWN_FILE = re.compile(r"part_\d+\.parquet|\.merlin|schema\.pbtxt|_metadata(\.json)?|_file_list\.txt")


def write_parquet(groups: Iterator[pa.Table], path: Path, schema: Schema | None) -> None:
    """Write one file if `path` ends in `.parquet`, otherwise a folder that Merlin can read too."""
    path = path.expanduser().resolve()
    if path.is_dir():
        if other := next((entry for entry in path.iterdir() if not _OWN_FILE.fullmatch(entry.name)), None):
            raise FileExistsError(
                f"{path} holds other files, such as {other.name}. Write to a folder of its own."
            )
    elif path.exists() and path.suffix != ".parquet":
        raise FileExistsError(f"{path} is a file. Give a folder, or a name that ends in .parquet.")
    path.parent.mkdir(parents=True, exist_ok=True)

    first = next(groups)
    types = first.schema.remove_metadata()
    groups = itertools.chain([first], groups)
    del first
    with tempfile.TemporaryDirectory(prefix=".writing-", dir=path.parent) as scratch:
        new = Path(scratch, "new")
        if path.suffix == ".parquet" and not path.is_dir():
            _write_file(groups, new, types)
        else:
            new.mkdir()
            for index, head in enumerate(groups):
                rest = itertools.islice(groups, _GROUPS_PER_FILE - 1)
                _write_file(itertools.chain([head], rest), new / f"part_{index}.parquet", types)
            if schema is not None:
                write_schema(schema, new)
        _swap_in(new, path, Path(scratch, "old"))


def _swap_in(new: Path, path: Path, old: Path) -> None:
    # Workers that run the same script all write here. Whichever comes last replaces the others' copy.
    while True:
        try:
            new.replace(path)
            return
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
        shutil.rmtree(old, ignore_errors=True)
        with contextlib.suppress(FileNotFoundError):
            path.rename(old)


def _write_file(groups: Iterator[pa.Table], path: Path, types: pa.Schema) -> None:
    with pq.ParquetWriter(path, types) as writer:
        for table in groups:
            writer.write_table(table.cast(types))
