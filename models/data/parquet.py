"""Parquet files, read a row group at a time."""

import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from martlet.models.data.file_source import FileSource
from martlet.models.schema.values import element_type, is_list

_PANDAS_INDEX = re.compile(r"__index_level_\d+__|__null_dask_index__")


class ParquetSource(FileSource):
    """Each row group is a part. Files may order their columns differently, and differ in a column's width.

    Folders named `key=value`, as Spark and Hive write them, add a column.
    """

    def __init__(self, paths: list[Path], root: Path) -> None:
        super().__init__(paths)
        self.root = root
        self._constants = _partition_values(paths, root)
        self._groups: list[tuple[Path, int]] = []
        self._group_rows: list[int] = []
        self._types: dict[str, dict[pa.DataType, Path]] = {}  # each type that a column has, and where
        self._absent: dict[str, Path] = {}
        self._may_have_nulls: set[str] = set()
        self._values = 0
        for path in paths:
            with _open(path) as file:
                self._read_footer(path, file)

    def _read_footer(self, path: Path, file: pq.ParquetFile) -> None:
        types = {
            field.name: field.type for field in file.schema_arrow if not _PANDAS_INDEX.fullmatch(field.name)
        }
        for name, value in self._constants[path].items():
            if name not in types:
                types[name] = value.type
                self._may_have_nulls.add(name)
        for name in self._types.keys() ^ types.keys() if path != self.paths[0] else ():
            self._absent.setdefault(name, self.paths[0] if name in types else path)
        for name, kind in types.items():
            self._types.setdefault(name, {}).setdefault(kind, path)
        for index in range(file.num_row_groups):
            group = file.metadata.row_group(index)
            self._groups.append((path, index))
            self._group_rows.append(group.num_rows)
            for chunk in map(group.column, range(group.num_columns)):
                self._values += chunk.num_values
                statistics = chunk.statistics
                if statistics is None or not statistics.has_null_count or statistics.null_count:
                    self._may_have_nulls.add(chunk.path_in_schema)

    @property
    def column_names(self) -> list[str]:
        return list(self._types)

    @property
    def part_rows(self) -> list[int]:
        return self._group_rows

    @property
    def values_per_row(self) -> float:
        return self._values / max(sum(self._group_rows), 1)

    def complete_integers(self, name: str) -> bool:
        return pa.types.is_signed_integer(self._common_type(name)) and name not in self._may_have_nulls

    def read(self, part: int, columns: Sequence[str], rows: int, text: Collection[str]) -> Iterator[pa.Table]:
        path, group = self._groups[part]
        self.refuse_changed(path)
        types = {name: self._common_type(name) for name in columns}
        types |= {
            name: pa.string() for name in text if name in self._constants[path]
        }  # as a folder spells it
        with _open(path) as file:
            stored = set(file.schema_arrow.names)
            wanted = [name for name in columns if name in stored]
            try:
                for batch in file.iter_batches(rows, [group], wanted, use_threads=False):
                    arrays = {
                        name: batch[name]
                        if name in stored
                        else pa.repeat(self._constants[path][name], len(batch))
                        for name in columns
                    }
                    yield pa.table({name: _cast(name, arrays[name], types[name], path) for name in columns})
            except (pa.ArrowException, OSError) as error:
                raise ValueError(f"{path} is damaged: {error}") from None

    def _common_type(self, name: str) -> pa.DataType:
        if name in self._absent:
            raise ValueError(f"Column {name!r} is in some of the files, but not in {self._absent[name]}.")
        found = self._types[name]
        if len(found) == 1:
            return next(iter(found))
        kinds = [pa.large_list(element_type(kind)) if is_list(kind) else element_type(kind) for kind in found]
        if pa.uint64() in kinds and all(map(pa.types.is_integer, kinds)):
            return pa.uint64()
        try:
            schemas = [pa.schema({name: kind}) for kind in kinds]
            common = pa.unify_schemas(schemas, promote_options="permissive").field(0).type
        except pa.ArrowException:
            places = " and ".join(f"{kind} in {path}" for kind, path in found.items())
            raise ValueError(f"Column {name!r} has types that do not go together: {places}.") from None
        return common


def _open(path: Path) -> pq.ParquetFile:
    try:
        # With a buffer, pages are read as needed. Without, each column of a row group is read whole.
        return pq.ParquetFile(path, buffer_size=2**16, pre_buffer=False)
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"{path} cannot be read as Parquet: {error}") from None


def _cast(name: str, array: pa.Array, kind: pa.DataType, path: Path) -> pa.Array:
    try:
        return array if array.type == kind else array.cast(kind)
    except pa.ArrowException as error:
        raise ValueError(
            f"Column {name!r} is {kind} in other files, which {path} does not fit: {error}"
        ) from None


def _partition_values(paths: list[Path], root: Path) -> dict[Path, dict[str, pa.Scalar]]:
    """Return the `key=value` folders between `root` and each file, as integers where all values are."""
    found = {}
    for path in paths:
        pairs = (folder.partition("=") for folder in path.parent.relative_to(root).parts)
        found[path] = {unquote(key): unquote(text) for key, equals, text in pairs if equals}
    values: dict[Path, dict[str, pa.Scalar]] = {path: {} for path in paths}
    for key in dict.fromkeys(key for folders in found.values() for key in folders):
        texts = {path: folders[key] for path, folders in found.items() if key in folders}
        given = {path: text for path, text in texts.items() if text != "__HIVE_DEFAULT_PARTITION__"}
        integers = all(re.fullmatch(r"0|-?[1-9]\d{0,17}", text) for text in given.values())
        for path in texts:
            values[path][key] = pa.scalar(given.get(path), pa.string()).cast(
                pa.int64() if integers else pa.string()
            )
    return values
