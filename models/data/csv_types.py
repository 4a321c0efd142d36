"""Decides a text column's type from all of its cells, and converts them.

A column that is nearly numeric is never read as text: a model would embed it as a category without a word.
"""

import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from martlet.models.data.csv_dates import DateEvidence, is_date_like, parse_dates
from martlet.models.data.csv_layout import CsvOptions

Converter = Callable[[pa.Array], pa.Array]

_MISSING = ["", "-", "?", "#n/a", "<na>", "\\n", "n/a", "na", "nan", "nat", "none", "null"]  # except in text
_EXPONENT = r"([eE][-+]?\d+)?"
_GROUPS = r"\d{1,3}([,.'\pZ]\d{3})+"
_KINDS = {  # a cell is of the first kind that it matches
    "integer": r"[-+]?(0|[1-9]\d*)",
    "padded": r"0\d+",
    "point": rf"[-+]?((\d+\.\d*|\.\d+){_EXPONENT}|\d+[eE][-+]?\d+|(?i:inf|infinity))",
    "grouped": r"[-+]?[1-9]\d{0,2},\d{3}",  # a decimal comma, or a thousands separator
    "comma": rf"[-+]?\d*,\d+{_EXPONENT}",
    "boolean": r"(?i:true|false)",
    "formatted": rf"[-+(\x{{2212}}]?\p{{Sc}}? ?-?({_GROUPS}|\d+)([.,]\d+)?\pZ?[%\p{{Sc}}]?[-)]?",
}
_FIRST_CELLS = 64
_NUMBERS = ("integer", "point", "grouped", "comma", "formatted")


class ColumnEvidence:
    """Counts the kinds of cell in a column, over all files."""

    def __init__(self, name: str, options: CsvOptions) -> None:
        self.name, self._options = name, options
        self.counts: Counter[str] = Counter()
        self._examples: dict[str, str] = {}  # a cell of each kind, and where it is
        self._dates = DateEvidence(options.date_format)
        self._integer_types = [pa.int64(), pa.uint64()]  # those that every integer so far fits

    def add(self, cells: pa.Array, path: Path) -> None:
        """Take in cells that have been through `without_missing`."""
        if not self.counts and len(cells) > _FIRST_CELLS:  # these show which shortcut fits
            self.add(cells[:_FIRST_CELLS], path)
            cells = cells[_FIRST_CELLS:]
        if self._add_plain_numbers(cells, path):
            return
        coded = pc.value_counts(cells)
        values, counts = coded.field("values"), coded.field("counts").to_numpy()
        if self._options.thousands:
            values = self._ungrouped(values)
        tests = {"missing": _is_missing, **{kind: _matcher(pattern) for kind, pattern in _KINDS.items()}}
        tests["date"] = lambda rest: is_date_like(rest, self._options.date_format)
        for kind, test in {**tests, "text": pc.is_valid}.items():
            if not len(values):
                break
            found = test(values).to_numpy(zero_copy_only=False)
            if found.any():
                self._note(kind, values.filter(pa.array(found)), int(counts[found].sum()), path)
                values, counts = values.filter(pa.array(~found)), counts[~found]

    def _add_plain_numbers(self, cells: pa.Array, path: Path) -> bool:
        """The commonest cases, without hashing or regular expressions."""
        if self._options.thousands:
            return False
        kind, present = "point" if self.counts["point"] else "integer", cells.drop_null()
        if kind == "point":
            plain = _fits(present, pa.float64()) and not pc.any(pc.ascii_is_alpha(present)).as_py()
        else:
            padded = pc.and_(pc.starts_with(present, "0"), pc.not_equal(present, "0"))
            plain = pc.all(pc.ascii_is_decimal(present)).as_py() and not pc.any(padded).as_py()
        if not (plain and len(present)):
            return False
        self._note(kind, present, len(present), path)
        self.counts += Counter(missing=cells.null_count)
        return True

    def _note(self, kind: str, values: pa.Array, count: int, path: Path) -> None:
        self.counts[kind] += count
        self._examples.setdefault(kind, f"{values[0].as_py()!r} in {path}")
        if kind == "date":
            self._dates.add(values)
        if kind == "integer":
            digits = pc.max(pc.binary_length(values)).as_py()
            if digits > 18 or pc.any(pc.starts_with(values, "-")).as_py():
                self._integer_types = [kind for kind in self._integer_types if _fits(values, kind)]

    @property
    def complete_integers(self) -> bool:
        return set(self.counts) == {"integer"} and pa.int64() in self._integer_types

    def converter(self, decimal: str | None, declared: str | None) -> Converter:
        """Return the function that converts cells, or raise if the type is in doubt.

        `decimal` is the files' decimal mark, if known. `declared` is the kind of dtype that the user gave.
        """
        counts = self.counts - Counter(missing=self.counts["missing"])
        numbers = sum(counts[kind] for kind in _NUMBERS)
        if declared == "O":
            return lambda cells: cells
        if not counts:
            return lambda cells: pa.nulls(len(cells))
        if declared is None:
            declared = next(
                (
                    code
                    for kind, code in (("boolean", "b"), ("date", "M"))
                    if 2 * counts[kind] > counts.total()
                ),
                None,
            )
        if declared in ("b", "M"):
            kind = "boolean" if declared == "b" else "date"
            self._refuse_others(counts, {kind}, f"{kind}s")
            if declared == "b":
                return lambda cells: pc.equal(pc.utf8_lower(_blanked(cells)), "true")
            layout = self._dates.layout(self.name, self._examples["date"])
            return lambda cells: parse_dates(_blanked(cells), layout)
        # Leading zeros mark codes. So do more words than numbers.
        if declared is None and ((counts["padded"] and not counts["point"]) or 2 * numbers < counts.total()):
            return lambda cells: cells
        return self._number_converter(counts, decimal, declared)

    def _number_converter(self, counts: Counter[str], decimal: str | None, declared: str | None) -> Converter:
        as_text = f"dtypes={{{self.name!r}: str}}"
        self._refuse_others(counts, {*_NUMBERS, "padded"}, "numbers")
        if counts["formatted"]:
            raise ValueError(
                f"Column {self.name!r} holds formatted numbers, such as {self._examples['formatted']}. "
                f"Name the mark between thousands with thousands=, remove any units, or pass {as_text}."
            )
        commas = next((kind for kind in ("comma", "grouped") if counts[kind]), None)
        if commas and decimal != ",":
            raise ValueError(
                f"Column {self.name!r} holds numbers with commas, such as {self._examples[commas]}. "
                f"Say what the comma means with decimal=',' or thousands=',', or pass {as_text}."
            )
        if counts["point"] and decimal == ",":
            raise ValueError(
                f"Column {self.name!r} holds {self._examples['point']}, where the decimal mark is a comma. "
                f"If the point separates thousands, pass thousands='.'. Otherwise pass {as_text}."
            )
        fractions = commas or counts["point"]
        if declared in ("i", "u") and fractions:
            raise ValueError(f"dtypes= says that column {self.name!r} holds integers, but it has fractions.")
        if not fractions and not self._integer_types and declared != "f":
            return lambda cells: cells  # ids too long for 64 bits
        kind = pa.float64() if fractions or declared == "f" else self._integer_types[0]

        def convert(cells: pa.Array) -> pa.Array:
            cells = _blanked(cells) if self.counts["missing"] else cells
            cells = self._ungrouped(cells) if self._options.thousands else cells
            return _to_number(pc.replace_substring(cells, ",", ".") if commas else cells, kind)

        return convert

    def _refuse_others(self, counts: Counter[str], allowed: set[str], what: str) -> None:
        if other := next((kind for kind in counts if kind not in allowed), None):
            raise ValueError(
                f"Column {self.name!r} holds {what}, but also {self._examples[other]}. "
                "If that means a missing value, list it in na_values=. "
                "Drop titles and totals with skip_rows= and skip_footer=. "
                f"If the column is text, pass dtypes={{{self.name!r}: str}}."
            )

    def _ungrouped(self, cells: pa.Array) -> pa.Array:
        mark = self._options.thousands or ""
        grouped = _matcher(rf"[-+]?\d{{1,3}}({re.escape(mark)}\d{{3}})+([.,]\d+)?".replace("\\ ", " "))(cells)
        return pc.if_else(grouped, pc.replace_substring(cells, mark, ""), cells)


def without_missing(cells: pa.Array, options: CsvOptions) -> pa.Array:
    """Turn empty cells, and the user's `na_values`, into nulls."""
    marks = [options.na_values] if isinstance(options.na_values, str) else options.na_values
    missing = pc.is_in(cells, pa.array(["", *map(str, marks)])) if marks else pc.equal(cells, "")
    return _nulled(cells, missing)


def dtype_kind(name: str, dtype: object) -> str:
    """Return NumPy's letter for the kind of a type given in `dtypes=`."""
    try:
        kind = pd.api.types.pandas_dtype(dtype).kind
    except TypeError:
        kind = "?"
    if kind not in "iufbMOSUT":
        raise ValueError(f"dtypes= gives column {name!r} the type {dtype!r}. Use str, int, float or bool.")
    return "O" if kind in "SUT" else kind


def _matcher(pattern: str) -> Converter:
    return lambda cells: pc.match_substring_regex(cells, f"^(?:{pattern})$")


def _is_missing(cells: pa.Array) -> pa.Array:
    return pc.or_(cells.is_null(), pc.is_in(pc.ascii_lower(cells), pa.array(_MISSING)))


def _blanked(cells: pa.Array) -> pa.Array:
    return _nulled(cells, _is_missing(cells))


def _nulled(cells: pa.Array, where: pa.Array) -> pa.Array:
    if not pc.any(where).as_py():
        return cells
    # Not `if_else(where, None, cells)`, which garbles strings in pyarrow 14.
    return cells.take(pc.if_else(where, None, pa.array(np.arange(len(cells)))))


def _to_number(cells: pa.Array, kind: pa.DataType) -> pa.Array:
    try:
        return cells.cast(kind)
    except pa.ArrowInvalid:  # Arrow does not read a plus sign
        return pc.utf8_ltrim(cells, "+").cast(kind)


def _fits(cells: pa.Array, kind: pa.DataType) -> bool:
    try:
        _to_number(cells, kind)
    except pa.ArrowInvalid:
        return False
    return True
