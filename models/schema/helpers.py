"""Merlin's shorthands for writing a schema by hand."""

from typing import Any

from martlet.models.schema.column import ColumnSchema
from martlet.models.schema.tags import Tags, as_tags


def create_categorical_column(
    name: str,
    num_items: int,
    dtype: Any = "int32",
    domain_name: str | None = None,
    tags: Any = None,
    min_value_count: int | None = None,
    max_value_count: int | None = None,
) -> ColumnSchema:
    """Describe a column of ids from 0 to `num_items`. Columns with one `domain_name` share a table."""
    domain = {"min": 0, "max": num_items, "name": domain_name or name}
    is_list = min_value_count is not None or max_value_count is not None
    dims = (None, (min_value_count, max_value_count)) if is_list else None
    return ColumnSchema(name, [Tags.CATEGORICAL, *as_tags(tags)], {"domain": domain}, dtype, dims=dims)


def create_continuous_column(
    name: str,
    dtype: Any = "float32",
    tags: Any = None,
    min_value: float | None = None,
    max_value: float | None = None,
) -> ColumnSchema:
    """Describe a column of numbers, which a model takes unscaled."""
    bounded = min_value is not None or max_value is not None
    properties = {"domain": {"min": min_value, "max": max_value}} if bounded else {}
    return ColumnSchema(name, [Tags.CONTINUOUS, *as_tags(tags)], properties, dtype)
