"""An ordered collection of columns."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, overload

import pandas as pd

from martlet.models.schema.column import ColumnSchema, as_column
from martlet.models.schema.display import describe, html_table, text_table
from martlet.models.schema.tags import as_tags


class Schema:
    """The columns of a dataset and what each is for. Models build themselves from it.

    Make one with `Schema.infer`, or from a list of `ColumnSchema`. Selections return new schemas.

    >>> schema = Schema([ColumnSchema("user", tags=["user_id", "categorical"]), ColumnSchema("price")])
    >>> schema.select_by_tag("user").column_names
    ['user']
    """

    def __init__(self, column_schemas: Iterable[Any] | Mapping[str, Any] | None = None) -> None:
        if isinstance(column_schemas, Mapping):
            column_schemas = column_schemas.values()
        self.column_schemas: dict[str, ColumnSchema] = {}
        for column in map(as_column, column_schemas or ()):
            if self.column_schemas.setdefault(column.name, column) != column:
                raise ValueError(f"The schema has two different columns named {column.name!r}.")

    @property
    def column_names(self) -> list[str]:
        """The names, in order."""
        return list(self.column_schemas)

    @property
    def first(self) -> ColumnSchema:
        """The first column."""
        if not self:
            raise ValueError("The schema has no columns.")
        return next(iter(self))

    def get(self, name: str, default: Any = None) -> Any:
        """Return the column of that name, or `default`."""
        return self.column_schemas.get(name, default)

    def select_by_tag(self, tags: Any, pred_fn: Callable[[Iterable[bool]], bool] | None = None) -> "Schema":
        """Return the columns that have any of the tags, or with `pred_fn=all` every one."""
        wanted = as_tags(tags)
        return Schema(column for column in self if (pred_fn or any)([tag in column.tags for tag in wanted]))

    def excluding_by_tag(
        self, tags: Any, pred_fn: Callable[[Iterable[bool]], bool] | None = None
    ) -> "Schema":
        """Return the columns that `select_by_tag` leaves."""
        return self - self.select_by_tag(tags, pred_fn)

    def select_by_name(self, names: str | Iterable[str]) -> "Schema":
        """Return the named columns in the order given. As in Merlin, unknown names are skipped."""
        return Schema(self[name] for name in _as_list(names) if name in self)

    def excluding_by_name(self, names: str | Iterable[str]) -> "Schema":
        """Return all but the named columns."""
        unwanted = set(_as_list(names))
        return Schema(column for column in self if column.name not in unwanted)

    remove_by_tag = excluding_by_tag
    without = remove_col = excluding_by_name

    def copy(self) -> "Schema":
        """Return a schema of the same columns."""
        return Schema(self)

    def to_dict(self) -> dict[str, Any]:
        """Return plain JSON values from which `from_dict` makes an equal schema."""
        return {"columns": [column.to_dict() for column in self]}

    @classmethod
    def from_dict(cls, config: dict[str, Any]) -> "Schema":
        """Make a schema from the result of `to_dict`."""
        return cls(ColumnSchema.from_dict(column) for column in config["columns"])

    def to_pandas(self) -> pd.DataFrame:
        """Return a DataFrame with a row for each column, and its properties spread out."""
        rows = [
            {
                "name": column.name,
                "tags": tuple(column.tags),
                "dtype": column.dtype,
                "is_list": column.is_list,
                "is_ragged": column.is_ragged,
                "nullable": column.nullable,
                "properties": column.properties,
            }
            for column in self
        ]
        return pd.json_normalize(rows)

    @overload
    def __getitem__(self, key: str) -> ColumnSchema: ...
    @overload
    def __getitem__(self, key: list[str] | tuple[str, ...]) -> "Schema": ...
    def __getitem__(self, key: str | list[str] | tuple[str, ...]) -> "ColumnSchema | Schema":
        if isinstance(key, list | tuple):
            return Schema(self[name] for name in key)
        if key not in self.column_schemas:
            raise KeyError(f"The schema has no column {key!r}. It has {self.column_names}.")
        return self.column_schemas[key]

    def __setitem__(self, name: str, column: Any) -> None:
        self.column_schemas[name] = as_column(column).with_name(name)

    def __contains__(self, column: Any) -> bool:
        return getattr(column, "name", column) in self.column_schemas

    def __iter__(self) -> Iterator[ColumnSchema]:
        return iter(self.column_schemas.values())

    def __len__(self) -> int:
        return len(self.column_schemas)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Schema) and self.column_schemas == other.column_schemas

    def __add__(self, other: Any) -> "Schema":
        """Join two schemas. A column in both gets the tags and properties of both, the right one winning."""
        columns = dict(self.column_schemas)
        for column in as_schema(other) if other is not None else ():
            if earlier := columns.get(column.name):
                inherited = earlier if column.is_list else earlier.with_shape((None,))
                properties = {**inherited.properties, **column.properties}
                column = column.with_tags(earlier.tags).replace(properties=properties)
            columns[column.name] = column
        return Schema(columns)

    def __radd__(self, other: Any) -> "Schema":
        return self.copy() if other is None or other == 0 else as_schema(other) + self

    def __sub__(self, other: Any) -> "Schema":
        return self.excluding_by_name(as_schema(other).column_names if other is not None else ())

    def __repr__(self) -> str:
        return text_table(describe(self)) if self else "Schema([])"

    def _repr_html_(self) -> str:
        return html_table(describe(self))


def as_schema(schema: Any) -> Schema:
    """Return a `Schema` for one of ours, one of merlin-core's, a column, or a list of columns."""
    if isinstance(schema, Schema):
        return schema
    if hasattr(schema, "column_schemas"):
        return Schema(schema.column_schemas)
    if isinstance(schema, list | tuple):
        return Schema(schema)
    if hasattr(schema, "tags") and hasattr(schema, "properties"):
        return Schema([schema])
    raise TypeError(f"Expected a Schema, not {type(schema).__name__}. `Schema.infer(data, ...)` makes one.")


def _as_list(names: str | Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)
