"""A batch's negatives, and the chance that each item had of being among them."""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import tensorflow as tf

from martlet.embeddings import workers
from martlet.models.core import Block
from martlet.models.core.config import register
from martlet.models.data import Dataset, unique_by_tag
from martlet.models.data.batch import MISSING, OFFSETS, keys_of, marks_missing, to_arrays
from martlet.models.data.encoded import take
from martlet.models.outputs.catalogue import Snapshot, Transient, encoded_tables
from martlet.models.outputs.counts import ItemCounts, count_ids
from martlet.models.outputs.samplers import InBatchSampler, PopularitySampler, as_samplers
from martlet.models.schema import ColumnSchema, Schema


class Draw(NamedTuple):
    """Sampled items as a batch of features, and each sampler with the sum of the weights that it drew by."""

    features: dict[str, tf.Tensor]
    totals: Sequence[tuple[PopularitySampler, tf.Tensor]]


@register
class Negatives(Block):
    """Holds a head's samplers, and the counts that they draw by."""

    saved_attributes: ClassVar[tuple[str, ...]] = ("samplers", "counts")
    _observed: Any = None  # the ids that may be drawn, and their features

    def __init__(self, samplers: Any, column: ColumnSchema, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.samplers = as_samplers(samplers)
        self.counts = ItemCounts.of_column(column)
        self.built = True

    @property
    def in_batch(self) -> bool:
        """Whether the batch's own items are among the negatives."""
        return any(isinstance(sampler, InBatchSampler) for sampler in self.samplers)

    @property
    def drawing(self) -> list[PopularitySampler]:
        """The samplers that draw from the catalogue."""
        return [sampler for sampler in self.samplers if isinstance(sampler, PopularitySampler)]

    def observe(self, dataset: Dataset, column: ColumnSchema, features: Schema, padding_id: Any) -> None:
        """Count the items in the training rows, and keep the other `features` of those that may be drawn."""
        counts, apart = count_ids(dataset, column), not workers.agree(dataset.fingerprint)
        if apart:
            counts = pd.concat(workers.gather(counts)).groupby(level=0).sum()
        counts = counts if padding_id is None else counts[counts.index != padding_id]
        if counts.empty:
            raise ValueError(f"Column {column.name!r} has no id in the training rows.")
        self.counts.assign(counts)
        if not self.drawing:
            return
        snapshot = self.counts.rows.snapshot()
        for sampler in self.drawing:
            sampler.choose(snapshot, np.zeros(1))  # Its errors are clearer here than inside a step.
        if features:
            tagged = Schema([column.with_tags("drawn_id"), *features])
            items = unique_by_tag(
                dataset, "drawn", "drawn_id", schema=Schema(c.with_tags("drawn") for c in tagged)
            )
            table = pa.concat_tables(encoded_tables(items, tagged))
            table = pa.concat_tables(workers.gather(table)) if apart else table
            positions, order = np.unique(snapshot.positions(table[column.name].to_numpy()), return_index=True)
            order = order[positions >= 0]
            self._observed = Transient(
                ids=snapshot.keys, features=take(table.select(features.column_names), order)
            )

    def _knows_features(self, snapshot: Snapshot) -> bool:
        """Resuming loads the counts anew. If they are for the same items, the features still hold."""
        seen = self._observed
        if seen is None or not (seen.ids is snapshot.keys or np.array_equal(seen.ids, snapshot.keys)):
            return False
        seen.ids = snapshot.keys
        return True

    def draw(self, column: ColumnSchema, features: Schema) -> Draw:
        """Return every sampler's items, as their id column and their other `features`."""
        types = {column.name: column.batch_dtype} | {
            key: np.dtype(
                bool if key.endswith(MISSING) else np.int64 if key.endswith(OFFSETS) else c.batch_dtype
            )
            for c in features
            for key in keys_of(c)
        }
        samplers, nullable = self.drawing, [c.name for c in features if marks_missing(c)]

        def choose(*randomness: np.ndarray) -> list[np.ndarray]:
            snapshot = self.counts.rows.snapshot()
            if not len(snapshot.keys) or (features and not self._knows_features(snapshot)):
                raise ValueError(
                    "Negatives are drawn from the training rows: call `fit`, or `head.observe(rows)`."
                )
            chosen, totals = zip(*map(lambda s, r: s.choose(snapshot, r), samplers, randomness), strict=True)
            positions = np.unique(np.concatenate(chosen))
            arrays = {column.name: snapshot.keys[positions]}
            if features:
                arrays |= to_arrays(take(self._observed.features, positions), nullable)
            return [np.array(totals, np.float32), *(arrays[key] for key in types)]

        tensor_types = [tf.float32, *(tf.as_dtype(dtype) for dtype in types.values())]
        totals, *values = tf.numpy_function(
            choose, [sampler.randomness() for sampler in samplers], tensor_types
        )
        return Draw(
            {key: tf.ensure_shape(value, [None]) for key, value in zip(types, values, strict=True)},
            list(zip(samplers, tf.unstack(tf.ensure_shape(totals, [len(samplers)])), strict=True)),
        )

    def log_chance(self, ids: tf.Tensor, batch_items: Any, draw: Draw | None, training: bool) -> tf.Tensor:
        """Return the log of each id's chance of coming up among `batch_items` or in `draw`."""
        counts, totals = self.counts(ids)
        total = tf.reduce_max(totals)
        if training:
            message = "The logQ correction needs the items' counts: call `fit`, or `head.observe(rows)`."
            with tf.control_dependencies([tf.debugging.Assert((total > 0) | (tf.size(ids) == 0), [message])]):
                total = tf.identity(total)
        counts = tf.maximum(counts, 1.0)
        tries = []
        if batch_items is not None:
            tries.append((tf.maximum(tf.cast(batch_items, tf.float32), 1.0), counts / tf.maximum(total, 1.0)))
        for sampler, weight in draw.totals if draw else ():
            tries.append((sampler.num_sampled, counts**sampler.exponent / weight))
        log_missed = tf.add_n([times * tf.math.log1p(-tf.minimum(share, 1.0)) for times, share in tries])
        return tf.math.log(-tf.math.expm1(log_missed))
