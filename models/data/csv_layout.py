"""Finds the separator and the header of a text file from its first lines.

DuckDB's own detection takes a title for the header, and reads one column when a line holds only spaces.
"""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa

_SEPARATORS = ("\t", "::", ";", ",", "|")  # of equally good ones, the first wins
_SAMPLE_CHARACTERS, _SAMPLE_LINES = 2**20, 200
_LOOKS_LIKE_DATA = re.compile(r"[-+]?[\d.,]*\d|\d{4}-\d\d-\d\d.*")


@dataclass(frozen=True)
class CsvOptions:
    """What a user may say about text files. See "CSV and TSV" in the manual."""

    names: Sequence[str] | None = None
    header: bool | None = None
    sep: str | None = None
    quote: str = '"'
    encoding: str = "utf-8"
    skip_rows: int | None = None
    skip_footer: int | None = None
    na_values: str | Sequence[str] = ()
    decimal: str | None = None
    thousands: str | None = None
    date_format: str | None = None
    dtypes: Mapping[str, Any] = field(default_factory=dict)
    lists: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.header is False and self.names is None:
            raise ValueError("header=False needs names=, the names of the columns.")
        if self.encoding not in ("utf-8", "utf-16", "latin-1"):
            raise ValueError(f"encoding must be 'utf-8', 'utf-16' or 'latin-1', not {self.encoding!r}.")
        if self.decimal not in (None, ".", ",") or (self.decimal and self.decimal == self.thousands):
            raise ValueError(f"decimal must be '.' or ',' and differ from thousands, not {self.decimal!r}.")
        if isinstance(self.names, str):
            raise ValueError(f"names must be a list with a name for each column, not {self.names!r}.")
        if min(self.skip_rows or 0, self.skip_footer or 0) < 0:
            raise ValueError("skip_rows and skip_footer cannot be negative.")


@dataclass(frozen=True)
class Layout:
    """How one file is laid out. `names` has "" for a column without a name, which is not read."""

    sep: str
    skipped_lines: int  # above the header, or above the data if there is no header
    header: list[str] | None
    names: list[str]


def open_text(path: Path, encoding: str) -> io.TextIOWrapper:
    """Open a text file, which may be compressed."""
    return io.TextIOWrapper(pa.input_stream(path), "utf-8-sig" if encoding == "utf-8" else encoding)


def find_layout(path: Path, options: CsvOptions) -> Layout:
    """Work out the layout, or raise an error that names the option that would settle it."""
    lines = _first_lines(path, options)
    sep = options.sep or _find_separator(path, lines, options)
    rows = _split(lines, sep, options.quote)
    if not rows:
        raise ValueError(f"{path} is empty.")
    offset = options.skip_rows or 0
    if options.names is not None:
        names = [str(name) for name in options.names]
        wanted = [name.casefold() for name in names]
        start = next(
            (line for line, row in rows.items() if [cell.casefold() for cell in row] == wanted), None
        )
        if options.header is False or (start is None and not options.header):
            start = None
        elif start is None:
            start = _find_header(rows, options)
        if not _filled_width(rows) <= len(names) <= _usual_width(rows):
            width = _usual_width(rows)
            raise ValueError(f"names= has {len(names)} names, but the rows of {path} have {width} values.")
        layout = Layout(sep, offset + (start or 0), None if start is None else rows[start], names)
    else:
        start = _find_header(rows, options)
        if not options.header:
            _refuse_data_as_header(path, start, rows, offset)
        layout = Layout(sep, offset + start, rows[start], rows[start])
    if repeated := [name for name, count in Counter(layout.names).items() if name and count > 1]:
        raise ValueError(
            f"{path} has several columns named {repeated[0]!r}. Rename them with names= and header=True."
        )
    return layout


def _first_lines(path: Path, options: CsvOptions) -> list[str]:
    try:
        with open_text(path, options.encoding) as file:
            for _ in range(options.skip_rows or 0):
                file.readline()
            lines = file.readlines(_SAMPLE_CHARACTERS // 16)
            lines += file.readlines(_SAMPLE_CHARACTERS) if len(lines) < 8 else []
    except UnicodeError as error:
        raise ValueError(
            f"{path} is not {options.encoding} text ({error}). Say what it is with encoding=."
        ) from None
    except OSError as error:
        raise ValueError(f"{path} cannot be read: {error}") from None
    if any("\0" in line for line in lines[:_SAMPLE_LINES]):
        raise ValueError(
            f"{path} is neither Parquet nor {options.encoding} text. For other text, set encoding=."
        )
    return lines[:_SAMPLE_LINES]


def split_lines(lines: Iterable[str], sep: str, quote: str, strict: bool = False) -> Any:
    """Return a `csv.reader` of the lines, in whose cells a separator shows as the unit separator."""
    return csv.reader(
        (line.replace(sep, "\x1f") for line in lines),  # this parser takes one character only
        delimiter="\x1f",
        quotechar=quote or None,
        quoting=csv.QUOTE_MINIMAL if quote else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=strict,
    )


def _split(lines: list[str], sep: str, quote: str) -> dict[int, list[str]]:
    """Return the rows that are not blank, by the line on which each starts."""
    reader = split_lines(lines, sep, quote)
    rows, line = {}, 0
    try:
        for row in reader:
            if any(cells := [cell.replace("\x1f", sep).strip() for cell in row]):
                rows[line] = cells
            line = reader.line_num
    except csv.Error:  # a cell too long for this parser: the rows above it are sample enough
        pass
    return rows


def _trimmed(row: list[str]) -> list[str]:
    return row[: max(index + 1 for index, cell in enumerate(row) if cell)]


def _usual_width(rows: dict[int, list[str]]) -> int:
    """Return the commonest number of cells in a row, preferring any to a title's one."""
    counts = Counter(map(len, rows.values()))
    return max(counts, key=lambda width: (counts[width] * (width > 1), width))


def _filled_width(rows: dict[int, list[str]]) -> int:
    return _usual_width({line: _trimmed(row) for line, row in rows.items()})


def _find_separator(path: Path, lines: list[str], options: CsvOptions) -> str:
    def agreement(sep: str) -> float:
        rows = _split(lines, sep, options.quote)
        if not rows or (width := _usual_width(rows)) == 1:
            return 0
        fitting = sum(len(row) == width for row in rows.values())
        return fitting / len(rows) + (options.names is not None and width == len(options.names))

    scores = {sep: agreement(sep) for sep in _SEPARATORS}
    best = max(scores, key=scores.__getitem__)
    filled = [line.strip() for line in lines if line.strip()]
    if scores[best] > 0.5 or (scores[best] and (len(filled) < 8 or best in filled[0])):
        return best
    if len(filled) > 1 and all(" " in line for line in filled):
        raise ValueError(
            f"{path} has no commas, tabs, semicolons or bars between its values. "
            "Give the separator with sep=, or sep=',' if there is only one column."
        )
    return ","


def _find_header(rows: dict[int, list[str]], options: CsvOptions) -> int:
    """Return the line of the first row that names all columns. Titles above it fill fewer."""
    if options.skip_rows is None:
        least, most = _filled_width(rows), _usual_width(rows)
        for line, row in rows.items():
            cells = _trimmed(row)
            if least <= len(cells) <= most and all(cells[1:]):  # pandas gives its index, the first, no name
                return line
    return next(iter(rows))


def _refuse_data_as_header(path: Path, start: int, rows: dict[int, list[str]], offset: int) -> None:
    below = [row for line, row in rows.items() if line > start and row != rows[start]]
    for index, cell in enumerate(rows[start]):
        if cell and (
            _LOOKS_LIKE_DATA.fullmatch(cell) or any(row[index : index + 1] == [cell] for row in below)
        ):
            raise ValueError(
                f"{path} seems to have no header: line {offset + start + 1} holds {cell!r}. Name the columns "
                "with names=[...]. If that line is the header, pass header=True; if another is, skip_rows=."
            )
