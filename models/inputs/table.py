"""An embedding table that knows its columns."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import keras
import pandas as pd
import tensorflow as tf

import martlet.embeddings as de
from martlet.embeddings import workers
from martlet.embeddings.features import as_tensor
from martlet.models.core import call_layer, current_batch, decode_config, encode_config
from martlet.models.core.batch import as_batch_sum
from martlet.models.core.config import layer_name, register
from martlet.models.core.features import concat, prepare_features, read_column
from martlet.models.data import Dataset
from martlet.models.data.batch import MISSING
from martlet.models.inputs.base import check_combiner
from martlet.models.inputs.pretrained import TensorInitializer, as_pretrained
from martlet.models.schema import ColumnSchema, Schema, Tags, as_column


@register
class EmbeddingTable(de.DynamicEmbedding):
    """A dynamic table for one or more columns. On a dict it returns a dict of their rows.

    Args:
        dim: The width of a row.
        *col_schemas: The columns that share the table.
        embeddings_initializer: A Keras initializer, or pretrained vectors (see `TensorInitializer`).
        embeddings_regularizer: A penalty on the distinct rows that each batch reads.
        activity_regularizer: A penalty on the outputs, divided by the batch size.
        mask_zero: The same as `padding_id=0`.
        sequence_combiner: How lists are pooled: "mean", "sum", "sqrtn", "max", a layer, or None.
        trainable: A frozen table neither changes nor grows.
        l2_batch_regularization_factor: Adds this times the sum of the squared outputs to the loss.
        weights: Pretrained vectors, in a form that `TensorInitializer` takes.
        **kwargs: The options of `de.DynamicEmbedding`, such as `optimizer` and `seed`.
    """

    def __init__(
        self,
        dim: int,
        *col_schemas: Any,
        embeddings_initializer: Any = "uniform",
        embeddings_regularizer: Any = None,
        activity_regularizer: Any = None,
        mask_zero: bool = False,
        sequence_combiner: Any = None,
        trainable: bool = True,
        l2_batch_regularization_factor: float = 0.0,
        weights: Any = None,
        schema: Any = None,
        name: str | None = None,
        **kwargs: Any,
    ) -> None:
        columns = Schema(col_schemas) + schema
        pretrained = as_pretrained(embeddings_initializer)
        defaults = {
            "initializer": embeddings_initializer if pretrained is None else "uniform",
            "combiner": sequence_combiner if isinstance(check_combiner(sequence_combiner), str) else None,
            "padding_id": 0 if mask_zero else None,
            "key_dtype": _key_dtype(columns),
            "table_name": name or (columns.first.table_name if columns else None),
        }
        options = {**defaults, **kwargs}
        label = name or options["table_name"]
        super().__init__(
            dim,
            trainable=trainable,
            activity_regularizer=activity_regularizer,
            name=label and layer_name(label.replace("/", ".")),
            **options,
        )
        self.schema = columns
        self.sequence_combiner = sequence_combiner or options["combiner"]
        self.embeddings_regularizer = keras.regularizers.get(embeddings_regularizer)
        self.l2_batch_regularization_factor = float(l2_batch_regularization_factor or 0)
        if weights is not None:
            pretrained = weights if isinstance(weights, TensorInitializer) else TensorInitializer(weights)
        if pretrained is not None:
            self.table.assign(pretrained.keys_for(columns, dim), pretrained.rows)

    @classmethod
    def from_pretrained(
        cls, data: Any, trainable: bool = True, name: str | None = None, col_schema: Any = None, **kwargs: Any
    ) -> Self:
        """Make a table of vectors for the column `col_schema`, or else the column called `name`."""
        vectors = data if isinstance(data, TensorInitializer) else TensorInitializer(data)
        if col_schema is None:
            if name is None:
                raise ValueError("from_pretrained needs the column's `name` or its `col_schema`.")
            dtype = "int64" if vectors.keys is None else vectors.keys.to_numpy().dtype
            col_schema = ColumnSchema(name, tags=[Tags.CATEGORICAL], dtype=dtype)
        return cls(vectors.dim, col_schema, weights=vectors, trainable=trainable, name=name, **kwargs)

    @property
    def input_dim(self) -> int:
        """The number of keys so far."""
        return sum(workers.gather(len(self.table)))

    @property
    def col_schema(self) -> ColumnSchema:
        """The table's first column."""
        return self.schema.first

    @property
    def input_schema(self) -> Schema:
        """The columns that the table reads from a dict."""
        return self.schema

    def add_feature(self, column: Any) -> None:
        """Let another column share the table."""
        columns = self.schema + Schema([as_column(column)])
        _key_dtype(columns)
        self.schema = columns

    def to_df(self) -> pd.DataFrame:
        """Return the rows, indexed by key. With several workers, each must call this, and gets all."""
        return de.gather_table(self.table).to_df()

    def to_dataset(self) -> Dataset:
        """Return the rows as a `Dataset`, with the keys in its first column."""
        frame = self.to_df().rename(columns=str).rename_axis(self.col_schema.name if self.schema else "key")
        return Dataset(frame.reset_index())

    def call(self, inputs: Any, training: bool | None = None, mask: Any = None) -> Any:
        if isinstance(inputs, Mapping):
            features = prepare_features({name: as_tensor(ids) for name, ids in inputs.items()})
            columns = [column for column in self.schema if column.name in features] or list(self.schema)
            reads = [Read.of(self, column, features, self.sequence_combiner) for column in columns]
            return dict(
                zip((column.name for column in columns), embed(reads, training, own_call=True), strict=True)
            )
        ids = as_tensor(inputs)
        combiner = self.sequence_combiner if ids.shape.rank != 1 else None
        return embed([Read(self, ids, combiner, mask=mask)], training, own_call=True)[0]

    def compute_mask(self, inputs: Any, previous_mask: Any = None) -> Any:
        """Mask the padding of a tensor of ids that is not pooled."""
        unmasked = isinstance(inputs, Mapping) or self.sequence_combiner is not None
        return None if unmasked else super().compute_mask(inputs, previous_mask)

    def compute_output_spec(self, inputs: Any, training: bool | None = None, mask: Any = None) -> Any:
        """Return the shapes of a call's results."""
        if isinstance(inputs, Mapping):
            return {
                name: self.compute_output_spec(inputs[name])
                for name in self.schema.column_names
                if name in inputs
            }
        rows = super().compute_output_spec(inputs)
        return self.sequence_combiner.compute_output_spec(rows) if callable(self.sequence_combiner) else rows

    def get_config(self) -> dict[str, Any]:
        """Return the table's design, without its rows."""
        return {**super().get_config(), **{name: encode_config(getattr(self, name)) for name in _OWN_CONFIG}}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        """Make an empty table from the result of `get_config`."""
        return super().from_config({**config, **{name: decode_config(config[name]) for name in _OWN_CONFIG}})


_OWN_CONFIG = ("schema", "sequence_combiner", "embeddings_regularizer", "l2_batch_regularization_factor")


class Read(NamedTuple):
    """Ids to look up in a table."""

    table: EmbeddingTable
    ids: Any
    combiner: Any = None
    missing: Any = None
    name: str | None = None
    mask: Any = None

    @classmethod
    def of(
        cls, table: EmbeddingTable, column: ColumnSchema, features: Mapping[str, Any], combiner: Any
    ) -> "Read":
        """Return the read of a column of the batch. Only lists are pooled."""
        ids = read_column(features, column.name, column.is_list)
        if column.is_list:
            return cls(table, ids, combiner if ids.shape.rank != 1 else None, None, column.name)
        missing = read_column(features, column.name + MISSING) if column.name + MISSING in features else None
        return cls(table, ids, None, missing, column.name)


def embed(reads: Sequence[Read], training: bool | None, joined: bool = False, own_call: bool = False) -> Any:
    """Look all reads up in one op, and add their penalties. Returns a list, or one tensor if `joined`."""
    lookups = [
        de.Feature(
            read.table,
            read.ids,
            combiner=read.combiner if isinstance(read.combiner, str) else None,
            missing=read.missing,
            name=read.name,
            mask=read.mask,
        )
        for read in reads
    ]
    flat = all(isinstance(read.combiner, str) or read.ids.shape.rank == 1 for read in reads)
    if joined and flat:
        result = de.lookup(lookups, training=training, concat=True)
        outputs = None
    else:
        outputs = [
            call_layer(read.combiner, rows, training) if callable(read.combiner) else rows
            for read, rows in zip(reads, de.lookup(lookups, training=training), strict=True)
        ]
        result = concat(outputs) if joined else outputs
    if training is not False or current_batch() is not None:
        if any(
            read.table.l2_batch_regularization_factor or read.table.activity_regularizer for read in reads
        ):
            outputs = outputs or tf.split(result, [read.table.table.dim for read in reads], axis=1)
            for read, rows in zip(reads, outputs, strict=True):
                _penalize_outputs(read.table, rows, own_call)
        _penalize_rows(reads, training)
    return result


def _penalize_outputs(table: EmbeddingTable, rows: Any, own_call: bool) -> None:
    values = tf.cast(_flat(rows), tf.float32)
    if table.l2_batch_regularization_factor:
        table.add_loss(as_batch_sum(table.l2_batch_regularization_factor * tf.reduce_sum(tf.square(values))))
    # When the table itself is called, Keras applies this one.
    if table.activity_regularizer is not None and not own_call:
        count = rows.nrows() if isinstance(rows, tf.RaggedTensor) else tf.shape(rows)[0]
        table.add_loss(tf.math.divide_no_nan(table.activity_regularizer(values), tf.cast(count, tf.float32)))


def _penalize_rows(reads: Sequence[Read], training: bool | None) -> None:
    """Penalize each distinct row once, so that it gets the gradient of a penalty on the whole table."""
    ids_by_table: dict[int, tuple[EmbeddingTable, list[tf.Tensor]]] = {}
    for table, ids, _, missing, *_ in reads:
        if table.embeddings_regularizer is not None and table.trainable:
            keys = tf.reshape(_flat(ids), [-1])
            keys = keys if missing is None else tf.boolean_mask(keys, ~missing)
            keys = keys if keys.dtype in (tf.string, tf.uint64) else tf.cast(keys, tf.int64)
            ids_by_table.setdefault(id(table), (table, []))[1].append(keys)
    if ids_by_table:
        tables = list(ids_by_table.values())
        lookups = [
            de.Feature(table, workers.union(tf.concat(ids, 0)), counted=False) for table, ids in tables
        ]
        for (table, _), rows in zip(tables, de.lookup(lookups, training=training), strict=True):
            table.add_loss(table.embeddings_regularizer(tf.cast(rows, tf.float32)))


def _flat(value: Any) -> tf.Tensor:
    if isinstance(value, tf.RaggedTensor):
        return value.flat_values
    return value.values if isinstance(value, tf.SparseTensor) else value


def _key_dtype(columns: Schema) -> str | None:
    kinds = {
        column.name: "string" if column.is_string else "uint64" if column.dtype == "uint64" else "int64"
        for column in columns
    }
    if len(set(kinds.values())) > 1:
        raise ValueError(f"Columns that share a table need keys of one type, but they have {kinds}.")
    return next(iter(kinds.values()), None)
