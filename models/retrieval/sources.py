"""Where a top-k model gets its query tower, its candidates' vectors and queries to tune on."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

import martlet.embeddings as de
from martlet.models.core import ParallelBlock, walk
from martlet.models.data import as_dataset, sample_arrays
from martlet.models.data.batch import VALUES
from martlet.models.inputs import EmbeddingTable
from martlet.models.outputs import ContrastiveOutput
from martlet.models.outputs.contrastive import item_column
from martlet.models.retrieval.encoder import Encoder, Vectors, read_ids, table_encoder
from martlet.models.schema import ColumnSchema, Schema, Tags
from martlet.models.schema.values import is_missing
from martlet.models.training import Model

TUNING_QUERIES = 512


class Towers(NamedTuple):
    """The live parts of a trained model."""

    query: Encoder
    candidate: Encoder | None
    head: ContrastiveOutput | None = None

    @classmethod
    def of(cls, model: Model) -> "Towers":
        """Return the parts of a `RetrievalModel`, or of any model that ends in a head tied to a table."""
        model.ensure_built()
        if hasattr(model, "candidate_encoder"):
            return cls(model.query_encoder, model.candidate_encoder, model.last)
        last = model.last
        ends = last.branches if isinstance(last, ParallelBlock) and last.pre is None else [last]
        heads: list[Any] = [
            head for head in ends if isinstance(head, ContrastiveOutput) and head.items is not None
        ]
        if len(heads) != 1 or len(model.blocks) < 2:
            raise ValueError("A top-k model needs a RetrievalModel, or a model that ends in one tied head.")
        (head,) = heads
        blocks = [*model.blocks[:-1], *([] if head.pre is None else [head.pre])]
        query = Encoder(*blocks, pre=model.pre, schema=model.input_schema)
        return cls(query, table_encoder(head.tables[0], head.column), head)


def find_item_id(schema: Schema, name: str | None, candidates: Any) -> ColumnSchema:
    """Return the item id's column: from the towers' schema, or else from the candidates."""
    known = schema.select_by_name(name) if name else schema.select_by_tag(Tags.ITEM_ID)
    if not known and candidates is not None:
        data = as_dataset(candidates)
        name = name or (data.column_names[0] if isinstance(data, Vectors) else None)
        known = Schema.infer(data.to_arrow([name]), item_id=name) if name else known
    if (column := item_column(known, name)) is None:
        raise ValueError("TopKEncoder found no item id: name it with `target=`.")
    return column


def candidate_vectors(
    candidates: Any, encoder: Encoder | None, column: ColumnSchema, dim: int, batch_size: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return ids and vectors: those in the columns "0", "1", ... or else those that the tower gives."""
    names = [str(position) for position in range(dim)]
    data = None if candidates is None else as_dataset(candidates)
    if data is not None and set(names) <= set(data.column_names) and not _reads(encoder, names):
        if str(dim) in data.column_names:
            raise ValueError(f"The candidates' vectors are wider than the queries', which have {dim} values.")
        table = data.to_arrow(names)
        ids, vectors = read_ids(data, column), np.stack([table[name].to_numpy() for name in names], 1)
    elif encoder is None:
        raise ValueError(
            f"There is no item tower here, so the candidates need vectors in the columns '0' to '{dim - 1}'. "
            "To encode them, pass the retrieval model too, as `model=`."
        )
    else:
        ids, vectors = encoder.vectors_by_id(candidates, column, batch_size)
    if is_missing(ids).any():
        raise ValueError(f"Some candidates have no {column.name!r}.")
    keys = ids.to_numpy(zero_copy_only=False)
    if (repeated := pd.Index(keys, keys.dtype).duplicated()).any():
        raise ValueError(
            f"The candidates have {column.name!r} {keys[repeated][0]} more than once. "
            "`unique_by_tag(data, Tags.ITEM)` gives one row for each item."
        )
    return keys, vectors


def _reads(encoder: Encoder | None, names: list[str]) -> bool:
    return encoder is not None and any(name in encoder.input_schema for name in names)


def tuning_vectors(encoder: Encoder, queries: Any) -> np.ndarray:
    """Return the vectors of some of the queries or, without any, of rows made from known ids."""
    rng = np.random.default_rng(0)
    if queries is not None:
        data = as_dataset(queries)
        share = min(1, TUNING_QUERIES / data.num_rows)
        tables = data.batches(columns=encoder.input_schema.column_names)
        return encoder.predict(
            pa.concat_tables(table.filter(rng.random(len(table)) < share) for table in tables)
        )
    arrays = sample_arrays(encoder.input_schema, TUNING_QUERIES)
    for layer in walk(encoder):
        if isinstance(layer, EmbeddingTable) and len(keys := de.gather_table(layer.table).keys()):
            for name in (column.name + VALUES * column.is_list for column in layer.schema):
                if name in arrays:
                    arrays[name] = rng.choice(keys, len(arrays[name])).astype(arrays[name].dtype)
    return np.asarray(encoder(arrays, training=False))
