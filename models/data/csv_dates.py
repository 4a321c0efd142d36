"""Dates in text files. A spelling is accepted only when every date in the column leaves it one meaning."""

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

_ISO = "ISO 8601"
_DAYS = [
    *(f"%Y{mark}%m{mark}%d" for mark in "-/."),
    *(
        f"{first}{mark}{second}{mark}{year}"
        for mark in "/.-"
        for first, second in (("%d", "%m"), ("%m", "%d"))
        for year in ("%Y", "%y")
    ),
    *(
        day.replace("%b", month)
        for month in ("%b", "%B")
        for day in ("%d %b %Y", "%d-%b-%Y", "%d-%b-%y", "%b %d, %Y", "%b %d %Y")
    ),
]
_CLOCKS = ["", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p"]
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE_LIKE = (
    r"^(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/]\d\d?[-/](\d\d|\d{4})|\d\d?\.\d\d?\.\d{4}|\d\d\.\d\d\.\d\d"
    rf"|\d\d?(st|nd|rd|th)?[- ]{_MONTH}[- ]\d{{2,4}}|{_MONTH} \d\d?(st|nd|rd|th)?,? \d{{4}})(,?[ T]\d.*)?$"
)
_TYPE = pa.timestamp("us")


def is_date_like(cells: pa.Array, date_format: str | None) -> pa.Array:
    """Return which cells look like dates, or fit the user's format."""
    like = pc.match_substring_regex(cells, _DATE_LIKE)
    if date_format is None:
        return like
    parsed = pd.to_datetime(cells.to_pandas(), format=date_format, utc=True, errors="coerce")
    return pc.or_(like, pa.array(parsed.notna()))


class DateEvidence:
    """Keeps the spellings that fit every date seen so far."""

    def __init__(self, date_format: str | None) -> None:
        self._layouts = (
            [date_format] if date_format else [_ISO, *(day + clock for day in _DAYS for clock in _CLOCKS)]
        )

    def add(self, dates: pa.Array) -> None:
        for some in (dates[:1], dates):  # one date rules out most spellings cheaply
            fitting = []
            for layout in self._layouts:
                try:
                    parse_dates(some, layout)
                except ValueError:
                    continue
                fitting.append(layout)
                if layout == _ISO:  # it has one meaning, so no other spelling need be tried
                    break
            self._layouts = fitting

    def layout(self, name: str, example: str) -> str:
        """Return the spelling, or raise if there is none, or several with different meanings."""
        advice = f"Give their format, such as date_format='%d/%m/%Y', or pass dtypes={{{name!r}: str}}."
        if not self._layouts:
            raise ValueError(
                f"Column {name!r} holds dates, such as {example}, that no one format fits. {advice}"
            )
        if len({layout[:2] == "%m" for layout in self._layouts}) > 1:
            raise ValueError(
                f"Column {name!r} has dates like {example} that may start with day or month. {advice}"
            )
        return self._layouts[0]


def parse_dates(cells: pa.Array, layout: str) -> pa.Array:
    """Return timestamps, in UTC where the text has a zone. Raise `ValueError` if a cell does not fit."""
    if layout == _ISO:
        try:
            times = cells.cast(pa.timestamp("ns"))
        except pa.ArrowInvalid:
            times = cells.cast(pa.timestamp("ns", "UTC"))
        return times.cast(_TYPE, safe=False)
    # Arrow's own `strptime` takes 31 February and a two-digit %Y without complaint.
    coded = cells.dictionary_encode()
    times = pd.to_datetime(coded.dictionary.to_pandas(), format=layout, utc=True)
    return pa.array(times).cast(_TYPE, safe=False).take(coded.indices)
