"""Which rows of a log say that the user wanted the item."""

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from martlet.models.data import Dataset
from martlet.models.data.memory import MemorySource
from martlet.models.data.splits import SubsetSource
from martlet.models.outputs.catalogue import encoded_tables
from martlet.models.schema import ColumnSchema, Schema, Tags

# Each column, with the least value that makes a row count. With none, all rows do.
Conditions = list[tuple[ColumnSchema, float]]


def as_conditions(positives: Any, schema: Schema) -> Conditions | None:
    """Check a model's `positives` against its schema. None means that nothing is known of the targets."""
    targets = Schema(c for c in schema.select_by_tag(Tags.TARGET) if Tags.ID not in c.tags)
    named = [positives] if isinstance(positives, str) else positives if isinstance(positives, Mapping) else []
    deciding = targets if positives is None else schema.select_by_name(list(named))
    if lists := [column.name for column in deciding if column.is_list]:
        raise ValueError(
            f"{lists} hold a value for each step, so they cannot say which rows count. Keep only the "
            "positive events before `to_sequences`, and leave those columns out of the targets."
        )
    if positives is None:
        if len(targets) == 1 and _is_binary(targets.first):
            return as_conditions(targets.first.name, schema)
        if targets:
            name = targets.first.name
            example = repr(name) if _is_binary(targets.first) else f"{{{name!r}: 4}} for values of at least 4"
            raise ValueError(
                f"Retrieval learns that each row's user wanted its item, but the schema has the targets "
                f"{targets.column_names}. Say which rows count: positives={example}, or positives='all'."
            )
        return None
    if isinstance(positives, str):
        if positives == "all" and "all" not in schema:
            return []
        column = schema.get(positives) or ColumnSchema(positives, [Tags.TARGET, Tags.BINARY])
        if Tags.TARGET in column.tags and not _is_binary(column):
            raise ValueError(
                f"positives: {positives!r} is not binary. Give its least value, as {{{positives!r}: 4}}."
            )
        as_label = ColumnSchema(positives, [Tags.TARGET, Tags.BINARY])
        return [(column if Tags.TARGET in column.tags else as_label, 0.5)]
    if not isinstance(positives, Mapping) or not all(isinstance(x, numbers.Real) for x in positives.values()):
        raise ValueError(
            f"`positives` is 'all', a binary column's name, or least values by name, not {positives!r}."
        )
    return [(ColumnSchema(name, [Tags.CONTINUOUS]), float(least)) for name, least in positives.items()]


def positive_rows(dataset: Dataset, conditions: Conditions | None) -> Dataset:
    """Return the rows that count."""
    return kept_rows(dataset, positive_mask(dataset, conditions))


def positive_mask(dataset: Dataset, conditions: Conditions | None, labels_optional: bool = False) -> Any:
    """Return whether each row counts, or None if all do.

    Without conditions, the dataset's own schema decides, if it was given one. With `labels_optional`, data
    that has none of the columns is taken to be a list of positives.
    """
    if conditions is None and dataset.has_schema:
        conditions = as_conditions(None, dataset.schema)
    if (
        not conditions
        or not dataset.num_rows
        or (labels_optional and not any(c.name in dataset.column_names for c, _ in conditions))
    ):
        return None
    tables = encoded_tables(dataset, Schema(column for column, _ in conditions))
    keep = np.concatenate(
        [np.all([t[c.name].to_numpy() >= np.float32(least) for c, least in conditions], 0) for t in tables]
    )
    if not keep.any():
        raise ValueError(f"No row is a positive, going by {[column.name for column, _ in conditions]}.")
    return None if keep.all() else keep


def kept_rows(dataset: Dataset, keep: np.ndarray | None) -> Dataset:
    """Return the rows in a result of `positive_mask`. Files stay on disk."""
    if keep is None:
        return dataset
    source = dataset.source
    kept = (
        source.filter(keep)
        if isinstance(source, MemorySource)
        else SubsetSource(source, np.packbits(keep, bitorder="little"))
    )
    return Dataset(kept, dataset.schema if dataset.has_schema else None)


def _is_binary(column: ColumnSchema) -> bool:
    plain = Tags.REGRESSION not in column.tags and (column.cardinality == 2 or column.dtype == bool)
    return not column.is_list and (Tags.BINARY in column.tags or plain)
