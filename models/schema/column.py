"""The description of one column."""

import json
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from martlet.models.schema.tags import Tags, TagSet, as_tags

_EXCLUSIVE_TAGS = [
    (Tags.CATEGORICAL, Tags.CONTINUOUS),
    (Tags.CATEGORICAL, Tags.EMBEDDING),
    (Tags.CONTINUOUS, Tags.EMBEDDING),
    (Tags.ID, Tags.CONTINUOUS),
    (Tags.ID, Tags.EMBEDDING),
]


class Domain(NamedTuple):
    """A range of values or of list lengths. Columns whose domains have the same name share a table."""

    min: Any = None
    max: Any = None
    name: str | None = None


@dataclass(frozen=True, init=False)
class ColumnSchema:
    """A column's name, tags, type and properties. It is immutable: the `with_` methods return copies.

    Args:
        name: The column's name in the data.
        tags: `Tags` members or strings.
        properties: Plain JSON values, such as `{"domain": {"min": 0, "max": 99, "name": "item"}}`.
        dtype: The type of a value, or of a list's elements. Strings are `str`, and read back as
            `np.dtype(object)`. The default is int64 for ids and categories, otherwise float32.
        is_list: Whether each row holds a list.
        is_ragged: Whether the lists differ in length.
        dims: The shape with the batch first: `(None, 4)` for lists of four, `(None, (1, 4))` for one to four.
        nullable: Whether values may be missing. Such an integer category is served with `<name>__missing`.

    >>> ColumnSchema("movie", tags=[Tags.ITEM_ID, Tags.CATEGORICAL], dtype=str).is_string
    True
    """

    name: str
    tags: TagSet
    properties: dict[str, Any]
    dtype: np.dtype
    is_list: bool
    is_ragged: bool
    nullable: bool

    def __init__(
        self,
        name: str,
        tags: Any = (),
        properties: dict[str, Any] | None = None,
        dtype: Any = None,
        is_list: bool | None = None,
        is_ragged: bool | None = None,
        dims: Any = None,
        nullable: bool = False,
    ) -> None:
        if not isinstance(name, str):
            raise TypeError(f"A column's name is a string, not {name!r}.")
        tags = TagSet(tags)
        for first, second in _EXCLUSIVE_TAGS:
            if first in tags and second in tags:
                raise ValueError(f"Column {name!r} cannot be both {first.value} and {second.value}.")
        properties = _plain(name, properties or {})
        if dims is not None:
            if len(dims) > 2:
                raise ValueError(f"Column {name!r} has dims {dims}, but lists of lists are not supported.")
            properties.pop("value_count", None)
            if len(dims) == 2:
                low, high = dims[1] if isinstance(dims[1], tuple | list) else (dims[1], dims[1])
                properties["value_count"] = _plain(name, {"min": low or 0, "max": high})
        count = properties.get("value_count")
        if is_list is None:
            is_list = count is not None or bool(is_ragged) or (dims is None and Tags.LIST in tags)
        if not is_list and (is_ragged or count is not None):
            raise ValueError(f"Column {name!r} is ragged or has a value count, so it must be a list.")
        if is_ragged is None:
            is_ragged = is_list and not (count and count.get("max") and count.get("min") == count["max"])
        if dtype is None:
            dtype = "int64" if Tags.CATEGORICAL in tags or Tags.ID in tags else "float32"
        self.__dict__.update(
            name=name,
            tags=tags,
            properties=properties,
            dtype=_numpy_dtype(name, dtype),
            is_list=bool(is_list),
            is_ragged=bool(is_ragged),
            nullable=bool(nullable),
        )

    def __hash__(self) -> int:
        return hash((self.name, self.tags, self.dtype))

    @property
    def is_string(self) -> bool:
        """Whether the values are text."""
        return self.dtype == object

    @property
    def holds_keys(self) -> bool:
        """Whether a batch carries the column as keys, rather than as float32 numbers or labels."""
        tags = self.tags
        if Tags.TARGET in tags:
            is_label = "classes" in self.properties or Tags.BINARY in tags or Tags.REGRESSION in tags
            return Tags.ID in tags or (Tags.CATEGORICAL in tags and not is_label)
        if Tags.CONTINUOUS in tags or Tags.EMBEDDING in tags:
            return False
        return Tags.CATEGORICAL in tags or Tags.ID in tags or self.dtype.kind in "iuO"

    @property
    def batch_dtype(self) -> np.dtype:
        """The type that the column has in a batch: int64, uint64 or object for keys, otherwise float32."""
        if not self.holds_keys:
            return np.dtype("float32")
        return self.dtype if self.is_string or self.dtype == np.uint64 else np.dtype("int64")

    @property
    def int_domain(self) -> Domain | None:
        """The declared range of an integer column. It is a hint for widths, never a limit on keys."""
        return self._domain("domain") if self.dtype.kind in "iu" else None

    @property
    def float_domain(self) -> Domain | None:
        """The declared range of a float column."""
        return self._domain("domain") if self.dtype.kind == "f" else None

    @property
    def value_count(self) -> Domain | None:
        """The least and greatest length of a list column, where known."""
        return self._domain("value_count")

    @property
    def shape(self) -> tuple[int | None, ...]:
        """`(None,)` for single values, `(None, None)` for ragged lists and `(None, n)` for lists of n."""
        if not self.is_list:
            return (None,)
        return (None, self.value_count.max if self.value_count and not self.is_ragged else None)

    @property
    def cardinality(self) -> int | None:
        """About how many distinct values there are: as counted by `Schema.infer`, or the domain's size."""
        if "cardinality" in self.properties:
            return int(self.properties["cardinality"])
        if "classes" in self.properties:
            return len(self.properties["classes"])
        domain = self.int_domain
        return None if domain is None or domain.max is None else int(domain.max) + 1

    @property
    def table_name(self) -> str:
        """The name of the column's embedding table: its domain's, or else its own."""
        return (self.properties.get("domain") or {}).get("name") or self.name

    def with_name(self, name: str) -> "ColumnSchema":
        """Return a copy under another name."""
        return self.replace(name=name)

    def with_tags(self, tags: Any) -> "ColumnSchema":
        """Return a copy with these tags added."""
        return self.replace(tags=[*self.tags, *as_tags(tags)])

    def without_tags(self, tags: Any) -> "ColumnSchema":
        """Return a copy with these tags removed."""
        return self.replace(tags=self.tags - TagSet(tags))

    def with_properties(self, properties: dict[str, Any]) -> "ColumnSchema":
        """Return a copy with these properties added."""
        shape = {"is_list": None, "is_ragged": None} if "value_count" in properties else {}
        return self.replace(properties={**self.properties, **properties}, **shape)

    def with_dtype(
        self, dtype: Any, is_list: bool | None = None, is_ragged: bool | None = None
    ) -> "ColumnSchema":
        """Return a copy of another type."""
        if is_list is None and is_ragged is None:
            return self.replace(dtype=dtype)
        column = self.with_shape((None,)) if is_list is False else self
        return column.replace(dtype=dtype, is_list=is_list is not False, is_ragged=is_ragged)

    def with_shape(self, shape: Any) -> "ColumnSchema":
        """Return a copy of another shape, given as the constructor's `dims`."""
        return self.replace(dims=shape, is_list=None, is_ragged=None)

    def replace(self, **changes: Any) -> "ColumnSchema":
        """Return a copy with some of the constructor's arguments changed."""
        return ColumnSchema(**{**self.__dict__, **changes})

    def to_dict(self) -> dict[str, Any]:
        """Return plain JSON values from which `from_dict` makes an equal column."""
        config = {
            "name": self.name,
            "dtype": "string" if self.is_string else self.dtype.name,
            "tags": self.tags.to_list(),
            "properties": _plain(self.name, self.properties),
            "is_list": self.is_list,
            "is_ragged": self.is_ragged,
            "nullable": self.nullable,
        }
        return {key: value for key, value in config.items() if value or key == "name"}

    @classmethod
    def from_dict(cls, config: dict[str, Any]) -> "ColumnSchema":
        """Make a column from the result of `to_dict`."""
        return cls(**{"is_list": False, "is_ragged": False, **config})

    def _domain(self, key: str) -> Domain | None:
        entry = self.properties.get(key)
        return Domain(entry.get("min"), entry.get("max"), entry.get("name")) if entry else None


def as_column(column: Any) -> ColumnSchema:
    """Return a `ColumnSchema` for one of ours, one of merlin-core's, or a bare name."""
    if isinstance(column, ColumnSchema):
        return column
    if isinstance(column, str):
        return ColumnSchema(column)
    if not all(hasattr(column, field) for field in ("name", "tags", "properties", "dtype", "is_list")):
        raise TypeError(f"Expected a ColumnSchema, not {type(column).__name__}.")
    properties = dict(column.properties)
    nullable = properties.pop("nullable", False)
    dtype = None if column.dtype.name == "unknown" else column.dtype.name
    return ColumnSchema(
        column.name, list(column.tags), properties, dtype, column.is_list, column.is_ragged, nullable=nullable
    )


def _numpy_dtype(name: str, dtype: Any) -> np.dtype:
    # The types of TensorFlow, pandas and merlin-core all have a name that NumPy reads.
    label = getattr(dtype, "name", dtype)
    if isinstance(label, str):
        label = {"string": "object", "boolean": "bool"}.get(label, label.replace("Int", "int"))
    try:
        result = dtype if isinstance(dtype, np.dtype) else np.dtype(label)
    except TypeError:
        raise TypeError(f"Column {name!r} has the unknown dtype {dtype!r}.") from None
    return np.dtype(object) if result.kind in "OSUT" else result


def _plain(name: str, properties: dict[str, Any]) -> dict[str, Any]:
    """Return a deep copy made of JSON values, so that a saved column equals the original."""

    def convert(value: Any) -> Any:
        if isinstance(value, np.generic | np.ndarray):
            return value.tolist()
        raise TypeError(f"The properties of column {name!r} must be plain values, not {value!r}.")

    return json.loads(json.dumps(properties, default=convert))
