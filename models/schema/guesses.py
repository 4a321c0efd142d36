"""Turns a column's summary into its schema."""

import re
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from martlet.models.schema.column import ColumnSchema
from martlet.models.schema.statistics import MAX_CLASSES, ColumnSummary
from martlet.models.schema.tags import Tags
from martlet.models.schema.values import count_true, is_text, label_key

# Integers may count things or name them. The last word of the column's name is the best evidence.
_ENTITIES = (
    "account|ad|advertiser|album|app|article|artist|author|book|brand|campaign|cat|categorie|category|channel|"
    "citie|city|class|cluster|country|customer|department|device|domain|game|gender|genre|group|hotel|item|"
    "language|member|merchant|movie|occupation|page|product|publisher|region|segment|seller|session|shop|site|"
    "song|state|store|tag|topic|track|type|user|vendor|video"
)
_ID_WORD = re.compile(rf"(({_ENTITIES}|[ui]|uu|gu)?id|idx|key|hash|sku|isbn|ean|upc|(zip|post)?code|zip)s?")
_ENTITY_WORD = re.compile(rf"({_ENTITIES})s?|history")
_TIME_WORD = re.compile(r"timestamp|ts|time|date|datetime|at|created|updated|modified|epoch")
_TIME_UNITS = ("s", "sec", "ms", "millis", "us", "ns", "utc", "unix")
_QUANTITY_WORD = re.compile(
    r"(age|amount|avg|cnt|cost|count|day|distance|duration|height|hour|income|length|max|mean|min|minute|num|"
    r"price|qty|quantity|score|second|size|sum|total|weight|width|year)s?"
)
_FEW_VALUES = 32
_HASH_SIZED = 2**40  # beyond any count or price, though not beyond a time in milliseconds


def _words(name: str) -> list[str]:
    words = [word.lower() for word in re.findall(r"[A-Z]+s?(?![a-z])|[A-Z]?[a-z]+", name)]
    return [word for word in words if word not in ("seq", "list")] or [""]


def looks_like_time(summary: ColumnSummary) -> bool:
    """Whether the column holds times, as such or as seconds and finer since 1970."""
    words = [word for word in _words(summary.name) if word not in _TIME_UNITS] or [""]
    return summary.is_time or bool(_TIME_WORD.fullmatch(words[-1]) and summary.high > 1e8)


def looks_categorical(summary: ColumnSummary) -> bool:
    """Guess whether the values name things, rather than measure them."""
    words = _words(summary.name)
    named_id = bool(_ID_WORD.fullmatch(words[-1]))
    if is_text(summary.type):
        if not named_id:
            _refuse_numbers_in_text(summary)
        return True
    if named_id or pa.types.is_boolean(summary.type):
        return True
    if looks_like_time(summary) or summary.inexact:
        return False
    if _QUANTITY_WORD.fullmatch(words[-1]) or (
        words[0] in ("n", "num", "number", "total") and len(words) > 1
    ):
        return False
    if _ENTITY_WORD.fullmatch(words[-1]):
        return True
    is_vector = summary.is_list and summary.lengths[0] == summary.lengths[1] > 1
    if pa.types.is_floating(summary.type) and (
        is_vector or not summary.has_missing
    ):  # not forced to be floats
        return False
    if summary.is_list or max(-summary.low, summary.high) >= _HASH_SIZED:
        return True
    return summary.distinct <= min(_FEW_VALUES, summary.count / 4)


def _refuse_numbers_in_text(summary: ColumnSummary) -> None:
    sample = summary.sample.drop_null()
    fractions = pc.match_substring_regex(sample, r"^\s*-?\d+[.,]\d+\s*$")
    if summary.distinct > _FEW_VALUES and 2 * count_true(fractions) > len(sample):
        raise ValueError(
            f"Column {summary.name!r} holds numbers as text, such as {sample.filter(fractions)[0]}. "
            "Convert it to numbers, or list it in categorical= or ignore=."
        )


def categorical_column(summary: ColumnSummary) -> ColumnSchema:
    """Describe a column of keys."""
    if summary.inexact:
        raise ValueError(
            f"Column {summary.name!r} holds {summary.inexact}. "
            "If it measures something, list it in continuous=."
        )
    kind = summary.type
    dtype = "string" if is_text(kind) else str(kind) if str(kind) in ("bool", "uint64") else "int64"
    return _column(summary, [Tags.CATEGORICAL], dtype, {"cardinality": summary.distinct})


def continuous_column(summary: ColumnSummary, may_be_vector: bool) -> ColumnSchema:
    """Describe a column of numbers, or of vectors if they are float lists of one length."""
    _require_numbers(summary)
    shortest, longest = summary.lengths
    if may_be_vector and summary.is_list and shortest == longest > 1 and not looks_like_time(summary):
        return ColumnSchema(summary.name, [Tags.EMBEDDING], dims=(None, longest))
    tags = [Tags.CONTINUOUS, Tags.TIME] if looks_like_time(summary) else [Tags.CONTINUOUS]
    return _column(summary, tags, "float32", {"scaling": summary.scaling(), "quantiles": summary.quantiles()})


def target_column(summary: ColumnSummary, categorical: bool | None) -> ColumnSchema:
    """Describe a label. `categorical` is the user's word on whether it names classes, if they gave one."""
    text, classes = is_text(summary.type), summary.classes
    binary = [Tags.TARGET, Tags.CLASSIFICATION, Tags.BINARY]
    if categorical is not False and classes is not None and classes <= {0, 1}:
        return _column(summary, binary, "float32", {})
    if categorical is None:
        categorical = text or (summary.distinct == 2 and not summary.inexact)
    if not categorical:
        _require_numbers(summary)
        return _column(summary, [Tags.TARGET, Tags.REGRESSION], "float32", {"scaling": summary.scaling()})

    if classes is None:
        raise ValueError(
            f"Target {summary.name!r} has over {MAX_CLASSES:,} classes. To predict ids, name it as item_id=."
        )
    # Of several spellings of one label, the shortest stands for all.
    labels = [label.decode() if isinstance(label, bytes) else label for label in classes]
    spellings: dict[Any, Any] = {
        label_key(label): label for label in sorted(labels, key=lambda x: (len(str(x)), x), reverse=True)
    }
    spellings.pop(None, None)
    if len(spellings) < 2:
        raise ValueError(f"Target {summary.name!r} needs at least two classes, but has only {labels}.")
    ordered = [spellings[key] for key in sorted(spellings)]
    if not text and not summary.inexact:
        ordered = [int(label) for label in ordered]
    tags = binary if len(ordered) == 2 else [Tags.TARGET, Tags.CLASSIFICATION, Tags.MULTI_CLASS]
    dtype = "string" if text else "float32" if summary.inexact else "int64"
    return _column(summary, tags, dtype, {"classes": ordered})


def _require_numbers(summary: ColumnSummary) -> None:
    if is_text(summary.type):
        examples = pc.unique(summary.sample.drop_null())[:3].to_pylist()
        raise ValueError(f"Column {summary.name!r} should hold numbers, but holds text such as {examples}.")
    if summary.has_infinity:
        raise ValueError(
            f"Column {summary.name!r} holds an infinity, or a number too large for float32. "
            "Replace it with a number, or with NaN for a missing value."
        )


def _column(summary: ColumnSummary, tags: list[Tags], dtype: str, properties: dict) -> ColumnSchema:
    if not summary.is_list:
        return ColumnSchema(summary.name, tags, properties, dtype, nullable=summary.has_missing)
    dims = (None, (min(summary.lengths), summary.lengths[1]))
    return ColumnSchema(summary.name, [*tags, Tags.LIST], properties, dtype, is_ragged=True, dims=dims)
