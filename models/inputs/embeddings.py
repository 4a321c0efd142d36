"""Embeddings for all categorical columns of a schema."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, ClassVar

import keras

import martlet.embeddings as de
from martlet.models.core import copy_layer, walk
from martlet.models.core.config import register
from martlet.models.inputs.base import ColumnBlock, check_column_keys, check_combiner, feature_columns
from martlet.models.inputs.pretrained import TensorInitializer, as_pretrained
from martlet.models.inputs.table import EmbeddingTable, Read, embed
from martlet.models.schema import ColumnSchema, Tags, as_column, as_schema

_UNKNOWN_CARDINALITY = 10_000
_MAX_INFERRED_DIM = 256


def infer_embedding_dim(col_schema: Any, multiplier: float = 2.0, ensure_multiple_of_8: bool = True) -> int:
    """Return `multiplier * cardinality ** 0.25`, rounded up, and at most 256.

    A column of unknown cardinality counts as one of 10,000 keys.
    """
    cardinality = as_column(col_schema).cardinality or _UNKNOWN_CARDINALITY
    step = 8 if ensure_multiple_of_8 else 1
    return min(math.ceil(multiplier * cardinality**0.25 / step) * step, _MAX_INFERRED_DIM)


@register
class Embeddings(ColumnBlock):
    """A dynamic table for each categorical column, all read by one op. Index it by table or column name.

    Columns whose domains have the same name share a table. `dim`, `sequence_combiner` and each option of
    `EmbeddingTable` take one value, or a dict by column.

    Args:
        schema: Its categorical features are embedded.
        dim: The width of the rows.
        infer_dim_fn: Gives the width for a column that has none in `dim`.
        sequence_combiner: How lists are pooled: "mean", "sum", "sqrtn", "max", a layer, or None to keep
            them as ragged sequences.
        table_cls: A subclass of `EmbeddingTable` to use.
        tables: Existing tables to use for their columns, so as to share them with another block.
        table_prefix: Goes before the tables' names, where a model has two tables for one column.
        **kwargs: Table options such as `optimizer`, `seed` and `padding_id`.

    >>> Embeddings(schema, dim={"userId": 32}, sequence_combiner="sum", aggregation="concat")
    """

    saved_attributes: ClassVar[tuple[str, ...]] = ("tables", "table_positions", "combiners")

    def __init__(
        self,
        schema: Any,
        dim: int | Mapping[str, int] | None = None,
        infer_dim_fn: Callable[[ColumnSchema], int] = infer_embedding_dim,
        sequence_combiner: Any = "mean",
        embeddings_initializer: Any = None,
        embeddings_regularizer: Any = None,
        activity_regularizer: Any = None,
        trainable: bool | Mapping[str, bool] | None = None,
        table_cls: type[EmbeddingTable] = EmbeddingTable,
        pre: Any = None,
        post: Any = None,
        aggregation: Any = None,
        block_name: str = "embeddings",
        l2_batch_regularization_factor: float | Mapping[str, float] = 0.0,
        *,
        tables: Iterable[EmbeddingTable] = (),
        table_prefix: str = "",
        **kwargs: Any,
    ) -> None:
        schema = as_schema(schema)
        options = {
            "dim": dim,
            "embeddings_initializer": embeddings_initializer,
            "embeddings_regularizer": embeddings_regularizer,
            "activity_regularizer": activity_regularizer,
            "trainable": trainable,
            "l2_batch_regularization_factor": l2_batch_regularization_factor,
            **{
                name: kwargs.pop(name)
                for name in (*de.TABLE_OPTIONS, "mask_zero", "weights")
                if name in kwargs
            },
        }
        columns = feature_columns(schema, [Tags.CATEGORICAL, Tags.ID], type(self).__name__)
        check_column_keys({**options, "sequence_combiner": sequence_combiner}, columns)
        super().__init__(schema, columns, pre, post, aggregation, **{"name": block_name, **kwargs})

        given = {name: table for table in tables for name in table.schema.column_names}
        groups: dict[str, list[ColumnSchema]] = {}
        for column in self.input_schema.excluding_by_name(given):
            groups.setdefault(self._table_name(column), []).append(column)
        for name, group in groups.items():
            chosen = {option: _table_option(option, value, group) for option, value in options.items()}
            chosen = {option: value for option, value in chosen.items() if value is not None}
            width = chosen.pop("dim", None)
            width = _default_dim(chosen, group, infer_dim_fn) if width is None else width
            table = table_cls(width, *group, table_name=table_prefix + name, **chosen)
            given |= dict.fromkeys((column.name for column in group), table)
        by_column = [given[name] for name in self.input_schema.column_names]
        positions = {key: position for position, key in enumerate(dict.fromkeys(map(id, by_column)))}
        self.tables = tuple({id(table): table for table in by_column}.values())
        self.table_positions = tuple(positions[id(table)] for table in by_column)
        self.combiners = tuple(_combiner(sequence_combiner, column) for column in self.input_schema)

    def by_column(self, features: dict[str, Any], training: bool | None) -> dict[str, Any]:
        """Return each column's rows."""
        rows = embed(self.reads(features), training)
        return dict(zip(self.input_schema.column_names, rows, strict=True))

    def joined(self, features: dict[str, Any], training: bool | None) -> Any:
        """Return all rows side by side, as the lookup writes them."""
        return embed(self.reads(features), training, joined=True)

    def reads(self, features: dict[str, Any]) -> list[Read]:
        """Return what to look up for each column."""
        parts = zip(self.input_schema, self.table_positions, self.combiners, strict=True)
        return [
            Read.of(self.tables[position], column, features, combiner) for column, position, combiner in parts
        ]

    def common_width(self) -> int | None:
        """Return the width that all outputs have, if there is one and none is a sequence."""
        widths = {table.table.dim for table in self.tables}
        plain = not self.keeps_sequences and not any(map(callable, self.combiners))
        return widths.pop() if len(widths) == 1 and plain else None

    @property
    def keeps_sequences(self) -> bool:
        """Whether some list column keeps its time axis."""
        pairs = zip(self.input_schema, self.combiners, strict=True)
        return any(column.is_list and combiner is None for column, combiner in pairs)

    def trace_columns(self, available: set[str]) -> tuple[set[str], set[str]]:
        """Return the raw columns that pass, and those that are used up."""
        return set(), set(self.input_schema.column_names)

    def select_by_name(self, name: str) -> EmbeddingTable | None:
        """Return the table of that name or of that column, or None."""
        for column, position in zip(self.input_schema, self.table_positions, strict=True):
            if name in (column.name, self._table_name(column), self.tables[position].name):
                return self.tables[position]
        return None

    def select_by_tag(self, tags: Any) -> "Embeddings | None":
        """Return a block for the columns with any of the tags, which shares their tables, or None."""
        columns = self.input_schema.select_by_tag(tags)
        combiners = dict(zip(self.input_schema.column_names, self.combiners, strict=True))
        if not columns:
            return None
        tables = [self[name] for name in columns.column_names]
        unique = list({id(table): table for table in tables}.values())
        return self.replace(
            input_schema=columns,
            tables=unique,
            table_positions=[unique.index(table) for table in tables],
            combiners=[combiners[name] for name in columns.column_names],
        )

    def __getitem__(self, name: str) -> EmbeddingTable:
        table = self.select_by_name(name)
        if table is None:
            raise KeyError(f"There is no table for {name!r}, only for {self.input_schema.column_names}.")
        return table

    def __contains__(self, name: str) -> bool:
        return self.select_by_name(name) is not None

    def __iter__(self) -> Iterator[EmbeddingTable]:
        return iter(self.tables)

    def __len__(self) -> int:
        return len(self.tables)

    def _table_name(self, column: ColumnSchema) -> str:
        return column.table_name


def split_embeddings_on_size(
    embeddings: keras.Layer, threshold: int
) -> tuple[list[EmbeddingTable], list[EmbeddingTable]]:
    """Return a block's tables as `(large, small)`. A large one holds or expects `threshold` keys."""
    large: list[EmbeddingTable] = []
    small: list[EmbeddingTable] = []
    for table in walk(embeddings):
        if isinstance(table, EmbeddingTable):
            size = max([table.input_dim, *(column.cardinality or 0 for column in table.schema)])
            (large if size >= threshold else small).append(table)
    return large, small


def _table_option(option: str, value: Any, columns: list[ColumnSchema]) -> Any:
    if not isinstance(value, Mapping):
        return value
    keys = dict.fromkeys(name for column in columns for name in (column.name, column.table_name))
    found = [value[key] for key in keys if key in value]
    if any(other is not found[0] and (hasattr(other, "shape") or other != found[0]) for other in found):
        raise ValueError(
            f"Columns {[c.name for c in columns]} share a table, so they need the same `{option}`."
        )
    return found[0] if found else None


def _default_dim(
    options: dict[str, Any], columns: list[ColumnSchema], infer_dim_fn: Callable[..., int]
) -> int:
    if "weights" in options and not isinstance(options["weights"], TensorInitializer):
        options["weights"] = TensorInitializer(options["weights"])
    pretrained = options.get("weights") or as_pretrained(options.get("embeddings_initializer"))
    return pretrained.dim if pretrained else max(map(infer_dim_fn, columns))


def _combiner(value: Any, column: ColumnSchema) -> Any:
    if isinstance(value, Mapping):
        combiner = check_combiner(value.get(column.name, value.get(column.table_name, "mean")))
    else:
        # One layer cannot serve columns of different widths.
        combiner = copy_layer(value) if callable(value) and column.is_list else check_combiner(value)
    return combiner if column.is_list else None
