"""CSV and TSV files as typed tables."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from martlet.models.data.csv_cells import CsvFile
from martlet.models.data.csv_layout import CsvOptions
from martlet.models.data.csv_types import ColumnEvidence, Converter, dtype_kind, without_missing
from martlet.models.data.database import parser
from martlet.models.data.file_source import FileSource
from martlet.models.schema.values import one_array

_SURVEY_CELLS = 2**19


@dataclass
class _Survey:
    """What one pass over all the files found."""

    rows: list[int] = field(default_factory=list)
    cells: dict[str, ColumnEvidence] = field(default_factory=dict)
    elements: dict[str, ColumnEvidence] = field(default_factory=dict)  # of the columns that hold lists


class CsvSource(FileSource):
    """Each file is a part. The first use reads all files once, to count rows and settle each column's type.

    `User ID` in a header matches `userId`. A column whose type is in doubt raises only when it is read.
    """

    def __init__(self, paths: list[Path], options: CsvOptions) -> None:
        super().__init__(paths)
        self._options = options
        self._files = [CsvFile(path, options) for path in paths]
        self._names = list(self._files[0].positions)
        for file in self._files[1:]:
            self._names += [name for name in file.positions if _match(name, self._names) is None]
        self._dtypes = {self.find(name): dtype_kind(name, dtype) for name, dtype in options.dtypes.items()}
        self._lists = {self.find(name): sep for name, sep in options.lists.items()}

    @property
    def column_names(self) -> list[str]:
        return self._names

    @property
    def num_parts(self) -> int:
        return len(self._files)

    @property
    def part_rows(self) -> list[int]:
        return self._survey.rows

    @property
    def values_per_row(self) -> float:
        elements = sum(evidence.counts.total() for evidence in self._survey.elements.values())
        return 2 * (len(self._names) + elements / max(sum(self.part_rows), 1))  # text is bulkier

    def find(self, name: str) -> str:
        return _match(name, self._names) or super().find(name)

    def complete_integers(self, name: str) -> bool:
        everywhere = all(_match(name, file.positions) for file in self._files)
        plain = name not in self._dtypes and name not in self._lists
        return everywhere and plain and self._survey.cells[name].complete_integers

    def read(self, part: int, columns: Sequence[str], rows: int, text: Collection[str]) -> Iterator[pa.Table]:
        file = self._files[part]
        self.refuse_changed(file.path)
        converters = {name: self._converter(name, name in text) for name in columns}
        if absent := [name for name in columns if not _match(name, file.positions)]:
            raise ValueError(f"Column {absent[0]!r} is in some of the files, but not in {file.path}.")
        for cells in self._cells(file, columns, rows):
            yield pa.table({name: convert(cells[name]) for name, convert in converters.items()})

    def _cells(self, file: CsvFile, columns: Sequence[str], rows: int) -> Iterator[dict[str, pa.Array]]:
        positions = {name: file.positions[own] for name in columns if (own := _match(name, file.positions))}
        for table in file.cells(rows):
            cells = {name: one_array(table.column(position)) for name, position in positions.items()}
            yield {name: without_missing(column, self._options) for name, column in cells.items()}

    @cached_property
    def _survey(self) -> _Survey:
        survey = _Survey(cells={name: ColumnEvidence(name, self._options) for name in self._names})
        may_be_lists = [name for name in self._names if name in self._lists or self._dtypes.get(name) != "O"]
        survey.elements = {name: ColumnEvidence(name, self._options) for name in may_be_lists}
        for file in self._files:
            rows = 0
            for cells in self._cells(file, self._names, max(256, _SURVEY_CELLS // len(self._names))):
                rows += len(next(iter(cells.values())))
                for name, column in cells.items():
                    if name in survey.elements and (name in self._lists or _in_brackets(column)):
                        survey.elements[name].add(self._split(name, column).flatten(), file.path)
                    else:
                        survey.elements.pop(name, None)
                    survey.cells[name].add(column, file.path)
            survey.rows.append(rows)
        for name in may_be_lists:
            if name not in self._lists and not survey.cells[name].counts["text"]:  # nothing but empty cells
                survey.elements.pop(name, None)
        return survey

    @cached_property
    def _decimal(self) -> str | None:
        if self._options.decimal or self._options.thousands in (".", ","):
            return self._options.decimal or {".": ",", ",": "."}[str(self._options.thousands)]
        # "3,5" can only be a decimal comma, unless commas separate the columns and it is a quoted list.
        numeric = [e for e in self._survey.cells.values() if e.counts["comma"] and not e.counts["text"]]
        free = [evidence for evidence in numeric if evidence.name not in {*self._lists, *self._dtypes}]
        return "," if free and all(file.layout.sep != "," for file in self._files) else None

    def _converter(self, name: str, as_text: bool) -> Converter:
        declared = "O" if as_text else self._dtypes.get(name)
        if name not in self._survey.elements:
            return self._survey.cells[name].converter(self._decimal, declared)
        convert = self._survey.elements[name].converter(None, declared)

        def convert_lists(cells: pa.Array) -> pa.Array:
            lists = self._split(name, cells)
            return pa.ListArray.from_arrays(lists.offsets, convert(lists.values), mask=lists.is_null())

        return convert_lists

    def _split(self, name: str, cells: pa.Array) -> pa.ListArray:
        if name in self._lists:
            lists = pc.split_pattern(cells, self._lists[name])
        else:
            lists = _parse_bracketed(name, cells)
        values = without_missing(pc.utf8_trim_whitespace(lists.values), self._options)
        return pa.ListArray.from_arrays(lists.offsets, values, mask=lists.is_null())


def _match(name: str, names: Collection[str]) -> str | None:
    """Return the one of `names` that is `name`, or the only one that differs in case and spacing alone."""
    if name in names:
        return name
    similar = [own for own in names if _bare(own) == _bare(name)]
    return similar[0] if len(similar) == 1 else None


def _bare(name: str) -> str:
    return re.sub(r"[\s_-]", "", str(name)).casefold()


def _in_brackets(cells: pa.Array) -> bool:
    bracketed = pc.and_(pc.starts_with(cells, "["), pc.ends_with(cells, "]"))
    return pc.all(bracketed, min_count=0).as_py()


def _parse_bracketed(name: str, cells: pa.Array) -> pa.ListArray:
    """Read lists as pandas writes them: `[1, 2]` and `['a', 'b']`, or without commas from NumPy arrays."""
    cells = pc.replace_substring_regex(
        cells, r"""np\.\w+\(('[^']*'|"[^"]*"|[^()]*)\)""", r"\1"
    )  # np.int64(1)
    numbers = pc.match_substring_regex(cells, r"^\[[-+\d.ena\s]*\]$")
    cells = pc.if_else(numbers, pc.replace_substring_regex(cells, r"([^\s\[])\s+", r"\1,"), cells)
    cells = pc.replace_substring_regex(cells, r"""(['"])\s+(['"])""", r"\1, \2")
    with parser() as database:
        database.register("cells", pa.table({"cell": pc.replace_substring_regex(cells, r",\]$", "]")}))
        lists = one_array(database.sql("SELECT try_cast(cell AS VARCHAR[]) FROM cells").to_arrow_table()[0])
    if (row := pc.index(pc.and_(lists.is_null(), cells.is_valid()), True).as_py()) >= 0:
        raise ValueError(
            f"Column {name!r} holds {cells[row].as_py()!r}, which is not a valid list. "
            f"If the column is text, pass dtypes={{{name!r}: str}}."
        )
    return lists
