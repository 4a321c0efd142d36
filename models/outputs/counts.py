"""How often each item is the target in the training rows."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import pyarrow as pa
import tensorflow as tf

import martlet.embeddings as de
from martlet.embeddings.columns import key_array
from martlet.models.core import Block
from martlet.models.core.config import layer_name, register
from martlet.models.data import Dataset
from martlet.models.outputs.catalogue import SortedRows, encoded_tables, key_dtype
from martlet.models.schema import ColumnSchema, Schema
from martlet.models.schema.values import is_missing, unpack


@register
class StateTable(de.DynamicEmbedding):
    """A table that is assigned to and never trained, so that state of any size is saved with its model."""

    never_learns = True

    @classmethod
    def named(cls, table_name: str, dim: int, dtype_of_keys: str | None) -> "StateTable":
        """Return an empty one."""
        name = layer_name(table_name.replace("/", "."))
        options: dict[str, Any] = {
            "key_dtype": dtype_of_keys,
            "table_name": table_name,
            "name": name,
            "dtype": "float32",
        }
        return cls(dim, "zeros", seed=0, trainable=False, **options)

    @property
    def trainable(self) -> bool:
        """False, also when the model around it is unfrozen."""
        return False

    @trainable.setter
    def trainable(self, value: bool) -> None:
        pass


@register
class ItemCounts(Block):
    """A count for each id, in a frozen table, so that it is saved with the model."""

    saved_attributes: ClassVar[tuple[str, ...]] = ("rows",)

    def __init__(self, table_name: str, dtype_of_keys: str | None = None, **kwargs: Any) -> None:
        super().__init__(**{"dtype": "float32", **kwargs})
        self.rows = SortedRows(StateTable.named(table_name, 2, dtype_of_keys))  # the count, and their sum
        self.built = True

    @classmethod
    def of_column(cls, column: ColumnSchema) -> "ItemCounts":
        """Return empty counts for a column of ids."""
        return cls(f"counts/{column.name}", key_dtype(column))

    def to_series(self) -> pd.Series:
        """Return the counts by id, sorted by id."""
        snapshot = self.rows.snapshot()
        return pd.Series(snapshot.rows[:, 0].astype(float), snapshot.index)

    def assign(self, counts: pd.Series) -> None:
        """Replace the counts."""
        values = counts.to_numpy(float)
        self.rows.assign(counts.index.to_numpy(), np.c_[values, np.full(len(values), values.sum())])

    def call(self, ids: Any) -> tuple[tf.Tensor, tf.Tensor]:
        """Return each id's count and the sum of all counts. Both are 0 for an unknown id."""
        rows = tf.stop_gradient(de.lookup([de.Feature(self.rows.layer, ids)], training=False)[0])
        return rows[..., 0], rows[..., 1]


def count_ids(dataset: Dataset, column: ColumnSchema) -> pd.Series:
    """Return how often each id occurs in a column, in memory that grows only with the distinct ids."""
    counted: list[pa.Table] = []
    for table in encoded_tables(dataset, Schema([column])):
        ids = unpack(column.name, table[column.name])[0]
        found = ids.filter(pa.array(~is_missing(ids))).value_counts()
        counted.append(pa.table({"id": found.field("values"), "count": found.field("counts")}))
        if sum(map(len, counted)) > 4 * len(counted[0]):
            counted = [_summed(counted)]
    if not counted:
        return pd.Series([], dtype=float)
    total = counted[0] if len(counted) == 1 else _summed(counted)
    return pd.Series(total["count"].to_numpy(), pd.Index(total["id"].to_numpy(), column.batch_dtype))


def _summed(tables: list[pa.Table]) -> pa.Table:
    sums = pa.concat_tables(tables).group_by("id", use_threads=False).aggregate([("count", "sum")])
    return pa.table({"id": sums["id"], "count": sums["count_sum"]})


def as_frequencies(item_freq_probs: Any) -> pd.Series:
    """Return counts or shares by id, from a dict, a Series, or an array for the ids 0, 1, ..."""
    if isinstance(item_freq_probs, Mapping):
        item_freq_probs = pd.Series(list(item_freq_probs.values()), key_array(list(item_freq_probs)))
    given = item_freq_probs if isinstance(item_freq_probs, pd.Series) else np.asarray(item_freq_probs)
    frequencies = pd.Series(given, dtype=float)
    if not (np.isfinite(frequencies) & (frequencies >= 0)).all() or not frequencies.sum() > 0:
        raise ValueError("`item_freq_probs` must be finite, not negative, and not all zero.")
    return frequencies


@register
class PopularityLogitsCorrection(Block):
    """As a contrastive head's `post`, replaces the head's own logQ correction by one from given frequencies.

    Called on `(logits, ids)`, it returns `logits - reg_factor * log(share of the id)`.

    Args:
        item_freq_probs: Counts or shares by id: a dict, a Series, or an array for the ids 0, 1, ...
            An id that has none is taken to be as rare as the rarest.
        is_prob_distribution: Insist that they sum to 1.
        reg_factor: The strength of the correction.
        schema: If given, the frequencies must be for the kind of id that its item id holds.
    """

    saved_attributes: ClassVar[tuple[str, ...]] = ("counts", "reg_factor", "least_share")

    def __init__(
        self,
        item_freq_probs: Any,
        is_prob_distribution: bool = False,
        reg_factor: float = 1.0,
        schema: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{"dtype": "float32", **kwargs})
        frequencies = as_frequencies(item_freq_probs)
        if is_prob_distribution and not np.isclose(frequencies.sum(), 1, atol=1e-3):
            raise ValueError(
                f"`item_freq_probs` should be a distribution, but sums to {frequencies.sum():g}."
            )
        ids = Schema() if schema is None else Schema(schema).select_by_tag("item_id")
        self.counts = ItemCounts("counts/given", key_dtype(ids.first) if ids else None)
        self.counts.assign(frequencies)
        self.reg_factor = float(reg_factor)
        self.least_share = float(frequencies[frequencies > 0].min() / frequencies.sum())

    def call(self, logits: Any, ids: Any) -> Any:
        shares = tf.maximum(tf.math.divide_no_nan(*self.counts(ids)), self.least_share)
        return logits - self.reg_factor * tf.math.log(shares)
