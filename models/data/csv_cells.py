"""Splits a text file into cells with DuckDB, and refuses rows that are not data."""

import csv
import functools
import glob
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import duckdb
import pyarrow as pa
import pyarrow.compute as pc

from martlet.models.data.csv_layout import CsvOptions, find_layout, open_text, split_lines
from martlet.models.data.database import connect, parser, stream
from martlet.models.data.sources import join

_SPARE = 2  # cells read past the last column: one for a separator that ends the line, one to see more
_TOTAL = re.compile(r"(grand |sub-?)?totals?:?|sum:?|average:?", re.IGNORECASE)
_QUERY = """SELECT * FROM read_csv(
    $path, columns = $columns, delim = $sep, quote = $quote, escape = $quote, encoding = $encoding,
    skip = $skip, strict_mode = $strict, auto_detect = false, header = false, null_padding = true,
    nullstr = chr(1), parallel = $parallel, hive_partitioning = false,
    buffer_size = 4194304, max_line_size = 2097152)"""


class CsvFile:
    """One text file. Its cells come trimmed, without blank rows, repeats of the header, or the footer."""

    def __init__(self, path: Path, options: CsvOptions) -> None:
        self.path, self._options = path, options
        self.layout = find_layout(path, options)
        self.positions = {name: index for index, name in enumerate(self.layout.names) if name}

    def cells(self, rows: int) -> Iterator[pa.Table]:
        """Give tables of strings, with a column for each of the layout's names."""
        footer = self._options.skip_footer or 0
        held: pa.Table | None = None  # the last rows, until more follow
        count = 0
        for table in map(self._without_filler, self._parse(rows)):
            table = table if held is None else join([held, table])
            cut = max(0, len(table) - max(footer, 1))
            table, held = table.slice(0, cut), table.slice(cut)
            if len(table):
                yield self._whole_rows(table, count)
                count += len(table)
        if held is not None and len(held) and not footer:
            if count and self._options.skip_footer is None:
                self._refuse_footer([column[0].as_py() for column in held.columns])
            yield self._whole_rows(held, count)

    @functools.cached_property
    def _modes(self) -> dict[str, bool]:
        """Choose among DuckDB's parsers.

        Only the lenient one takes mixed line ends, but it misreads stray quotes. Only the sequential one
        takes line breaks inside quotes. All take a quote that never closes for the end of the file.
        So doubtful quoting is checked here first.
        """
        quote, quoted, open_ended = self._options.quote, False, False
        with open_text(self.path, self._options.encoding) as file:
            while quote and (text := file.read(2**20) + file.readline()):
                if quote in text:
                    quoted = True
                    open_ended = open_ended or any(line.count(quote) % 2 for line in text.split("\n"))
            mixed = isinstance(file.newlines, tuple)
        if open_ended or (quoted and mixed):
            with open_text(self.path, self._options.encoding) as file:
                lines = itertools.islice(file, self.layout.skipped_lines, None)
                for _ in split_lines(lines, self.layout.sep, quote, strict=True):
                    pass
        return {"strict": quoted and not mixed, "parallel": not open_ended}

    def _parse(self, rows: int) -> Iterator[pa.Table]:
        layout, options = self.layout, self._options
        columns = {f"c{index}": "VARCHAR" for index in range(len(layout.names) + _SPARE)}
        try:
            arguments = {
                "path": glob.escape(str(self.path)),
                "columns": columns,
                "sep": layout.sep,
                "quote": options.quote,
                "encoding": options.encoding,
                "skip": layout.skipped_lines,
                **self._modes,
            }
            # The sequential parser keeps all that it has read, until its database reaches its limit.
            with parser() if self._modes["parallel"] else connect(threads=1, memory_limit="64MB") as database:
                yield from stream(database.sql(_QUERY, params=arguments), rows)
        except (duckdb.Error, csv.Error, pa.ArrowException, OSError, UnicodeError) as error:
            raise ValueError(f"{self.path} {_explain(error, options)}") from None

    def _without_filler(self, table: pa.Table) -> pa.Table:
        """Trim the cells, and drop the rows that are blank, a rule of dashes, or the header."""
        table = pa.table([pc.utf8_trim_whitespace(column) for column in table.columns], table.column_names)
        table = _drop_rows(
            table, lambda index, cells: pc.equal(pc.utf8_ltrim(cells, "-"), "").fill_null(True)
        )
        if header := self.layout.header:
            names = header + [""] * table.num_columns
            table = _drop_rows(table, lambda index, cells: pc.equal(cells.fill_null(""), names[index]))
        return table

    def _whole_rows(self, table: pa.Table, rows_before: int) -> pa.Table:
        width = len(self.layout.names)
        short = table.column(max(self.positions.values())).is_null()
        long = pc.or_(
            pc.not_equal(table.column(width), "").fill_null(False), table.column(width + 1).is_valid()
        )
        for wrong, advice in (
            (
                short,
                "too few values. Close any open quote, or drop notes with skip_rows= or skip_footer=",
            ),
            (long, f"too many values. Put quotes around those that hold {self.layout.sep!r}, or set sep="),
        ):
            if (row := pc.index(wrong, True).as_py()) >= 0:
                line = self._line([column[row].as_py() for column in table.columns])
                raise ValueError(f"Row {rows_before + row + 1} of {self.path}, {line!r}, has {advice}.")
        return table

    def _refuse_footer(self, cells: Sequence[str | None]) -> None:
        filled = [cell for cell in cells if cell]
        if _TOTAL.fullmatch(filled[0]) or (len(filled) == 1 and len(self.positions) > 2):
            raise ValueError(
                f"The last row of {self.path}, {self._line(cells)!r}, looks like a total or a note. "
                "Pass skip_footer=1 to drop it, or skip_footer=0 if it is data."
            )

    def _line(self, cells: Sequence[str | None]) -> str:
        return self.layout.sep.join(cell for cell in cells if cell is not None)[:200]


def _drop_rows(table: pa.Table, test: Callable[[int, pa.ChunkedArray], pa.ChunkedArray]) -> pa.Table:
    """Drop the rows in which every cell passes the test. The first column usually shows that none does."""
    matches = pa.scalar(True)
    for index, cells in enumerate(table.columns):
        matches = pc.and_(matches, test(index, cells))
        if not pc.any(matches).as_py():
            return table
    return table.filter(pc.invert(matches))


def _explain(error: Exception, options: CsvOptions) -> str:
    text = str(error).split("\nPossible")[0].strip().replace("\n", ". ")[:400]
    if isinstance(error, UnicodeError) or "unicode" in text:
        return f"is not {options.encoding} text ({text}). Say what it is with encoding=."
    if isinstance(error, csv.Error) or "quote" in text or "invalid state" in text:
        return f"has a stray quote ({text}). If quotes in it are ordinary characters, pass quote=''."
    return f"cannot be read as text separated into columns: {text}"
