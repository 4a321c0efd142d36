"""A tower: from raw columns to one vector a row."""

from typing import Any, ClassVar

import keras
import numpy as np
import pandas as pd
import pyarrow as pa

import martlet.embeddings as de
from martlet.embeddings import progress
from martlet.models.blocks.sequences import QueryVectors
from martlet.models.core import Block, copy_layer
from martlet.models.core.combinators import as_layers
from martlet.models.core.config import register
from martlet.models.core.features import read_column
from martlet.models.data import Dataset, as_dataset
from martlet.models.data.encoding import encode
from martlet.models.inputs import InputBlock
from martlet.models.schema import ColumnSchema, Schema, Tags, as_schema
from martlet.models.training import Model


class Vectors(Dataset):
    """A dataset of ids, in its first column, and their vectors, in the columns "0", "1", ..."""

    def compute(self) -> pd.DataFrame:
        """Return the vectors, indexed by id."""
        return super().compute().set_index(self.column_names[0])

    to_pandas = compute

    def head(self, n: int = 5) -> pd.DataFrame:
        """Return the first vectors, indexed by id."""
        return super().head(n).set_index(self.column_names[0])


@register
class Encoder(Model):
    """One tower of a retrieval model, in which it is fitted. Alone, it can predict, save and export.

    A dict of outputs is concatenated, and of a sequence the last step is the vector.

    Args:
        inputs: A schema, whose features all go into an `InputBlock`, or a block that reads columns.
        *blocks: What follows.
        pre, post: Layers before the inputs, and on the vectors.

    >>> users = Encoder(schema.select_by_tag(Tags.USER), MLPBlock([64, 32]))
    """

    def __init__(self, inputs: Any, *blocks: Any, pre: Any = None, post: Any = None, **kwargs: Any) -> None:
        layers = as_layers([inputs if isinstance(inputs, keras.Layer) else InputBlock(inputs), *blocks])
        ending = [] if isinstance(layers[-1], QueryVectors) else [QueryVectors()]
        super().__init__(*layers, *ending, pre=pre, post=post, **kwargs)
        if self.heads:
            raise ValueError(f"An Encoder has no head, but was given {self.heads[0].full_name!r}.")

    def encode(self, dataset: Any = None, index: Any = None, batch_size: int | None = None) -> Vectors:
        """Return each row's vector beside its id.

        Args:
            dataset: The rows. A tower that reads only an id needs none, and encodes all ids that it knows.
            index: The id's name, tag or column. By default, the one id that the tower reads.
            batch_size: Rows to encode at a time.
        """
        column = self._index_column(index, dataset)
        ids, vectors = self.vectors_by_id(dataset, column, batch_size)
        columns = {str(position): values for position, values in enumerate(np.ascontiguousarray(vectors.T))}
        return Vectors(pa.table({column.name: ids, **columns}))

    def vectors_by_id(
        self, data: Any, column: ColumnSchema, batch_size: int | None
    ) -> tuple[Any, np.ndarray]:
        """Return a column of ids, as an Arrow array, and the vector of each row."""
        data = self._known_ids(column) if data is None else data
        ids = read_ids(data, column)
        with progress.showing(f"Encoding each {column.name}", len(ids), "rows"):
            return ids, self.predict(data, batch_size=batch_size)

    def snapshot(self) -> "Encoder":
        """Return a copy with the present weights and tables, which further training leaves as it is."""
        twin = copy_layer(self)
        twin.set_weights(self.get_weights())
        return twin

    def name_outputs(self, outputs: Any) -> dict[str, Any]:
        """Return the vectors under the name that the export gives them."""
        return {"embedding": outputs}

    def _index_column(self, index: Any, data: Any) -> ColumnSchema:
        known = self.schema + self.input_schema
        if index is None or isinstance(index, Tags):
            tagged = (self.input_schema if index is None else known).select_by_tag(index or Tags.ID)
            found = [column for column in tagged if not column.is_list]
        elif isinstance(index, str):
            found = [known[index]] if index in known else []
        else:
            found = list(as_schema(index))
        if not found and data is not None and index is not None:  # The tower need not read the id.
            own = as_dataset(data).schema
            found = list(own.select_by_tag(index) if isinstance(index, Tags) else own.select_by_name(index))
        if len(found) != 1:
            raise ValueError(
                f"`index` must name one id column, but {index!r} gives {[c.name for c in found]}."
            )
        return found[0]

    def _known_ids(self, column: ColumnSchema) -> pa.Table:
        layers = de.embedding_layers(self)
        if self.input_schema.column_names != [column.name] or not layers:
            raise ValueError(
                f"The tower reads {self.input_schema.column_names}, so it needs such a row for "
                f"each {column.name!r}. `unique_by_tag(data, Tags.ITEM)` makes them from a log."
            )
        keys = de.gather_table(layers[0].table).keys()
        if not len(keys):
            raise ValueError(f"The table of {column.name!r} is empty: fit the model first.")
        return pa.table({column.name: keys})


@register
class TableRows(Block):
    """Reads one id a row from a table, whatever columns that table was made for."""

    saved_attributes: ClassVar[tuple[str, ...]] = ("tables", "input_schema")

    def __init__(self, table: de.DynamicEmbedding, column: ColumnSchema, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.tables = (table,)
        self.input_schema = Schema([single(column)])

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        name = self.input_schema.first.name
        return de.lookup([de.Feature(self.tables[0], read_column(inputs, name), name=name)], training)[0]


def table_encoder(table: de.DynamicEmbedding, column: ColumnSchema) -> Encoder:
    """Return the item tower of a tied head: its table."""
    return Encoder(TableRows(table, column), schema=[single(column)])


def single(column: ColumnSchema) -> ColumnSchema:
    """Return the description of one id of a column, which may hold lists of them."""
    plain = column.with_shape((None,)).without_tags([Tags.LIST, Tags.SEQUENCE, Tags.TARGET])
    return plain.with_tags(Tags.ID).replace(nullable=False)


def read_ids(data: Any, column: ColumnSchema) -> pa.Array:
    """Return a column of the data, as the model's tables take it."""
    return encode(column, Dataset(as_dataset(data), Schema([column])).to_arrow([column.name])[column.name])
