"""What sources that read files have in common, and finding those files."""

import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path

import xxhash

from martlet.models.data.sources import Source

_PARQUET_SUFFIXES = {".parquet", ".parq", ".pq"}
_TEXT_SUFFIXES = {".csv", ".tsv"}
_SAMPLED_BYTES = 2**14


class FileSource(Source):
    """Rows in files, which must stay as they are while the dataset is in use."""

    def __init__(self, paths: list[Path]) -> None:
        super().__init__()
        self.paths = paths
        self._stamps = {path: _stamp(path) for path in paths}
        for path, (size, _) in self._stamps.items():
            if not size:
                raise ValueError(f"{path} is empty.")

    def refuse_changed(self, path: Path) -> None:
        """Raise if what is known of the file, such as its number of rows, may be out of date."""
        if _stamp(path) != self._stamps[path]:
            raise ValueError(f"{path} has changed since its Dataset was made. Make a new Dataset.")

    def fingerprint(self) -> str:
        # Contents, not paths or times, so that a job can resume on a copy of its data.
        digest = xxhash.xxh3_64(repr((self.column_names, self.part_rows)).encode())
        for path, (size, _) in self._stamps.items():
            digest.update(str(size).encode())
            with path.open("rb") as file:
                for position in (0, size // 2, max(0, size - _SAMPLED_BYTES)):
                    file.seek(position)
                    digest.update(file.read(_SAMPLED_BYTES))
        return digest.hexdigest()


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def find_files(place: str | os.PathLike) -> list[Path]:
    """Return the data files at a path, under a folder or matching a glob, with `part_2` before `part_10`."""
    path = Path(place).expanduser().absolute()
    if path.is_file():
        return [path]
    matches = [path] if path.is_dir() else [Path(match) for match in glob.glob(str(path), recursive=True)]
    if not matches:
        raise FileNotFoundError(f"There is no file or folder at {place}.")
    files = {file for match in matches for file in (_data_files(match) if match.is_dir() else [match])}
    # Names that start with an underscore or a dot are bookkeeping: `_metadata`, `_SUCCESS`, `.part.crc`.
    files = {file for file in files if not file.name.startswith(("_", ".")) and file.name != "schema.pbtxt"}
    if not files:
        raise FileNotFoundError(
            f"{place} holds no .parquet, .csv or .tsv files. For files with other endings, give a glob."
        )
    return sorted(files, key=lambda file: (natural_order(file), file))


def natural_order(path: Path) -> list[str | int]:
    """A sort key that compares the numbers in a path as numbers."""
    return [int(piece) if index % 2 else piece for index, piece in enumerate(re.split(r"(\d+)", str(path)))]


def _data_files(folder: Path) -> Iterator[Path]:
    for path in folder.iterdir():
        if path.name.startswith(("_", ".")):
            continue
        if path.is_dir():
            yield from _data_files(path)
        elif (_PARQUET_SUFFIXES | _TEXT_SUFFIXES) & set(map(str.lower, _endings(path))):
            yield path


def _endings(path: Path) -> list[str]:
    return path.suffixes[-2:] if path.suffix.lower() in (".gz", ".zst") else [path.suffix]


def is_parquet(path: Path) -> bool:
    """Whether the file is named like Parquet or starts like it."""
    if path.suffix.lower() in _PARQUET_SUFFIXES:
        return True
    with path.open("rb") as file:
        return file.read(5) == b"PAR1\x15"
