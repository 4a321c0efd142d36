"""Labels, weights and validation rows that come as arguments of `fit`, beside its data."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import keras
import numpy as np
import tensorflow as tf

from martlet.models.data import Dataset, Loader, as_dataset
from martlet.models.data.memory import MemorySource
from martlet.models.outputs.catalogue import encoded_tables
from martlet.models.schema import ColumnSchema, Schema
from martlet.models.training.steps import SAMPLE_WEIGHT

if TYPE_CHECKING:
    from martlet.models.training.model import Model


def is_batched(data: Any) -> bool:
    listed = isinstance(data, list) and bool(data) and isinstance(data[0], tuple)
    return listed or isinstance(data, tf.data.Dataset | keras.utils.PyDataset)


def read_by(model: "Model", dataset: Dataset) -> Dataset:
    """The same rows, in which a text file's ids stay strings if they are that to the model."""
    schemas = (dataset.schema if dataset.has_schema else (), model.label_schema, model.input_schema)
    return Dataset(dataset, Schema({column.name: column for schema in schemas for column in schema}))


def with_columns(model: "Model", x: Any, y: Any, sample_weight: Any) -> tuple[Any, str | None]:
    """The data with labels and weights that were given beside it, and the name of the weights' column."""
    added = {} if y is None else _by_target(model, y)
    if sample_weight is not None and not isinstance(sample_weight, str):
        added[SAMPLE_WEIGHT], sample_weight = sample_weight, SAMPLE_WEIGHT
    if not added:
        return x, sample_weight
    if isinstance(x, Loader) or is_batched(x):
        raise ValueError("With a Loader or batches, `y` and the sample weights must be columns of the data.")
    dataset = as_dataset(x)
    for name, values in added.items():
        column = np.asarray(values)
        added[name] = column = column[:, 0] if column.shape[1:] == (1,) else column
        if column.shape != (dataset.num_rows,):
            argument = "sample_weight" if name == SAMPLE_WEIGHT else "y"
            raise ValueError(f"`{argument}` has shape {column.shape}, but x has {dataset.num_rows} rows.")
    source = dataset.source
    if not isinstance(source, MemorySource):
        source = MemorySource(read_by(model, dataset).to_arrow())
    return Dataset(source.with_columns(added), dataset.schema if dataset.has_schema else None), sample_weight


def _by_target(model: "Model", y: Any) -> dict[str, Any]:
    targets = {head.full_name: head.target or "target" for head in model.heads}
    if not hasattr(y, "columns") and not isinstance(y, Mapping):
        if len(targets) > 1:
            raise ValueError(
                f"y: the model has the targets {list(targets.values())}, so give a dict or DataFrame of them."
            )
        return dict.fromkeys(targets.values(), y)
    given = {targets.get(name, name): values for name, values in dict(y).items()}
    known = {*targets.values(), *model.label_schema.column_names, *model.schema.column_names}
    if model.schema and (unknown := [name for name in given if name not in known]):
        raise ValueError(f"y names {unknown}, but the model's targets are {list(targets.values())}.")
    return given


def check_weights(dataset: Dataset, column: ColumnSchema) -> None:
    for table in encoded_tables(dataset, Schema([column])):
        weights = table[column.name].to_numpy()
        if (wrong := weights[~(weights >= 0)]).size:
            where = "it" if column.name == SAMPLE_WEIGHT else f"column {column.name!r}"
            raise ValueError(
                f"sample_weight: {where} holds {wrong[0]:g}, but a weight cannot be missing or negative."
            )


def split_off_validation(data: Any, share: float) -> tuple[Dataset, Dataset]:
    """As in Keras, the last rows are held out."""
    if not 0 < share < 1 or isinstance(data, Loader) or is_batched(data):
        raise ValueError("validation_split takes a share between 0 and 1 of data that is not in batches.")
    return as_dataset(data).split(share, shuffle=False)
