"""An ordered collection of columns."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, ClassVar, overload

import pandas as pd

from martlet.models.schema.column import ColumnSchema, as_column
from martlet.models.schema.display import describe, html_table, text_table
from martlet.models.schema.inference import Roles, Rows, infer_columns
from martlet.models.schema.tags import as_tags

Names = str | Iterable[str] | None


class Schema:
    """The columns of a dataset and what each is for. Models build themselves from it.

    Make one with `Schema.infer`, or from a list of `ColumnSchema`. Selections return new schemas.

    >>> schema = Schema([ColumnSchema("user", tags=["user_id", "categorical"]), ColumnSchema("price")])
    >>> schema.select_by_tag("user").column_names
    ['user']
    """

    # Turns a user's data into rows. The data package, which builds on this one, supplies it.
    _open_data: ClassVar[Callable[[Any], Rows]]

    def __init__(self, column_schemas: Iterable[Any] | Mapping[str, Any] | None = None) -> None:
        if isinstance(column_schemas, Mapping):
            column_schemas = column_schemas.values()
        self.column_schemas: dict[str, ColumnSchema] = {}
        for column in map(as_column, column_schemas or ()):
            if self.column_schemas.setdefault(column.name, column) != column:
                raise ValueError(f"The schema has two different columns named {column.name!r}.")

    @classmethod
    def infer(
        cls,
        data: Any,
        *,
        user_id: str | None = None,
        item_id: str | None = None,
        targets: Names = None,
        user: Names = None,
        item: Names = None,
        categorical: Names = None,
        continuous: Names = None,
        ignore: Names = None,
    ) -> "Schema":
        """Work out a schema from training data, in one pass and bounded memory. Print it to see the guesses.

        It learns which columns are categories and which are numbers, how to scale the numbers, and which
        columns have one value for each user or item. A column that gives a target away is refused, unless
        it is listed in one of the arguments.

        Args:
            data: Anything that `Dataset` takes.
            user_id, item_id: The columns of ids.
            targets: The labels. Two values make a binary target, text makes classes, other numbers a
                regression. List a target in `categorical` or `continuous` to say otherwise.
            user, item: Features that belong to that tower although they vary for one id.
            categorical, continuous: Overrule the guess, which for integers goes by name and variety.
            ignore: Columns to leave out.

        >>> rows = {"user": [1, 1, 2], "film": ["a", "b", "a"], "age": [30, 30, 41], "liked": [1, 0, 0]}
        >>> Schema.infer(rows, user_id="user", item_id="film", targets=["liked"])["age"].tags
        {continuous, user}
        """
        listed = user_id, item_id, targets, user, item, categorical, continuous, ignore
        return cls(infer_columns(Schema._open_data(data), Roles(*map(as_names, listed))))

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
        return Schema(self[name] for name in as_names(names) if name in self)

    def excluding_by_name(self, names: str | Iterable[str]) -> "Schema":
        """Return all but the named columns."""
        unwanted = set(as_names(names))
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


def as_names(names: Names) -> list[str]:
    """Return no, one or several column names as a list."""
    if names is None:
        return []
    return [names] if isinstance(names, str) else [getattr(name, "name", name) for name in names]
