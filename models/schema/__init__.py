"""Columns, their tags, and how they are inferred from data. Nothing here knows of TensorFlow."""

from martlet.models.schema.column import ColumnSchema, as_column
from martlet.models.schema.helpers import create_categorical_column, create_continuous_column
from martlet.models.schema.schema import Schema, as_schema
from martlet.models.schema.tags import Tags, as_tag

__all__ = [
    "ColumnSchema",
    "Schema",
    "Tags",
    "as_column",
    "as_schema",
    "as_tag",
    "create_categorical_column",
    "create_continuous_column",
]
