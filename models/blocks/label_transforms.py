"""Transforms of a batch that make labels: from a feature, or from made-up rows."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from martlet.models.blocks.mlp import check_count
from martlet.models.core import Block, current_batch
from martlet.models.core.config import register
from martlet.models.core.features import prepare_features
from martlet.models.data.batch import keys_of
from martlet.models.schema import Schema, Tags, as_schema


@register
class ToTarget(Block):
    """Moves features to the targets, as a loader's transform. Retrieval models do not need it.

    Args:
        schema: The data's columns.
        *target: Names, tags or columns.
        one_hot: Give each label as a one-hot row, as wide as its column's integer domain.

    >>> Loader(valid, 1024).map(ToTarget(schema, "item_id"))
    """

    def __init__(self, schema: Any, *target: Any, one_hot: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        schema = as_schema(schema)
        self.columns = Schema()
        for item in target:
            name = getattr(item, "name", item)
            found = schema.select_by_tag(item) if isinstance(item, Tags) else schema.select_by_name(name)
            if not found:
                raise ValueError(f"ToTarget found no column for {item!r} among {schema.column_names}.")
            self.columns += found
        if not self.columns:
            raise ValueError("ToTarget needs the name or tag of a column.")
        self.earlier_targets = tuple(schema.select_by_tag(Tags.TARGET).column_names)
        self.one_hot = one_hot
        for column in self.columns if one_hot else ():
            if column.is_list or column.int_domain is None or column.int_domain.max is None:
                raise ValueError(
                    f"`one_hot` needs single integers with a domain, which {column.name!r} lacks."
                )

    def compute_output_schema(self, schema: Schema) -> Schema:
        """Return the schema with the columns tagged as targets."""
        return Schema(c.with_tags(Tags.TARGET) if c.name in self.columns else c for c in schema)

    def call(self, inputs: Any, targets: Any = None, training: bool | None = None) -> tuple[Any, Any]:
        features, as_dict = dict(inputs), isinstance(targets, Mapping)
        labels = dict(targets) if as_dict else {}
        if targets is not None and not as_dict:
            labels[next(iter(self.earlier_targets), "target")] = targets
        for column in self.columns:
            labels |= {key: features.pop(key) for key in (column.name, *keys_of(column)) if key in features}
            if self.one_hot and column.name in labels:
                ids = tf.cast(labels[column.name], tf.int64)
                labels[column.name] = tf.one_hot(ids, column.int_domain.max + 1)  # type: ignore[union-attr]
        return features, next(iter(labels.values())) if len(labels) == 1 and not as_dict else labels


@register
class InBatchNegatives(Block):
    """Adds rows with the label 0, so that a ranker can learn from a log of positives alone.

    A new row is a positive row with the item columns of another row of the batch. It is dropped if the batch
    has that user with that item. It has the positive's sample weight, and only binary targets.

    As a model's first block it is saved with the model, and does nothing in `predict`. It also works as
    `fit(pre=...)` and in `Loader.map`.

    Args:
        schema: It needs an item id, and tells which columns belong to the item.
        n_per_positive: The rows to draw for each positive.
        run_when_testing: Whether evaluation gets negatives too. They are the same each time.
        prep_features: Return lists as ragged tensors even if they came as values and offsets.

    >>> Model(InBatchNegatives(schema, 4), InputBlock(schema), MLPBlock([64]), BinaryOutput("click"))
    """

    def __init__(
        self,
        schema: Any,
        n_per_positive: int,
        seed: int | None = None,
        run_when_testing: bool = True,
        prep_features: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        schema = as_schema(schema)
        singles = Schema(column for column in schema if not column.is_list)
        items, users = (singles.select_by_tag(tag).column_names for tag in (Tags.ITEM_ID, Tags.USER_ID))
        if len(items) != 1:
            raise ValueError(f"InBatchNegatives needs one item id among {schema.column_names}, not {items}.")
        self.item_id, self.user_id = items[0], next(iter(users), None)
        item_columns = schema.select_by_tag(Tags.ITEM).excluding_by_tag([Tags.SEQUENCE, Tags.TARGET])
        self.item_keys = frozenset(key for column in item_columns for key in (column.name, *keys_of(column)))
        targets = schema.select_by_tag(Tags.TARGET)
        self.other_targets = frozenset(targets.excluding_by_tag(Tags.BINARY).column_names)
        self.binary_targets = frozenset(targets.select_by_tag(Tags.BINARY).column_names)
        self.n_per_positive = check_count("n_per_positive", n_per_positive)
        self.run_when_testing, self.prep_features = run_when_testing, prep_features
        self.seed_generator = keras.random.SeedGenerator(seed)

    def trace_columns(self, available: set[str]) -> tuple[set[str], set[str]]:
        """Return the raw columns that pass, and those that are used up."""
        return available, set()

    def call(self, inputs: Any, targets: Any = ..., training: bool | None = None) -> Any:
        if targets is not ...:
            return self._extend(inputs, targets, training)
        if (batch := current_batch()) is None:
            return inputs
        weights = {} if batch.weights is None else {"__weights": batch.weights}
        batch.features, batch.targets = self._extend(inputs, batch.targets | weights, training)
        batch.weights = batch.targets.pop("__weights", None)
        return batch.features

    def _extend(self, inputs: Any, targets: Any, training: bool | None) -> tuple[Any, Any]:
        # A loader's transform is not told what it runs for, and gets `training=None`.
        if targets is None or (training is False and not self.run_when_testing):
            return inputs, targets
        features = prepare_features(inputs)
        labels = prepare_features(targets) if isinstance(targets, Mapping) else {"": targets}
        if self.item_id not in features:
            raise ValueError(f"InBatchNegatives needs the item id {self.item_id!r} among the model's inputs.")
        if "" not in labels and not self.binary_targets & labels.keys():  # The log has no labels at all.
            labels |= {name: tf.ones(tf.shape(features[self.item_id])[:1]) for name in self.binary_targets}
        binary = [name for name in labels if name in self.binary_targets] or [
            name for name in labels if name not in self.other_targets and not name.startswith("__")
        ]
        if not binary:
            raise ValueError(f"InBatchNegatives needs a binary target, but the batch has {list(labels)}.")
        is_positive = tf.reduce_any(
            [tf.reshape(tf.cast(labels[name], tf.float32), [-1]) > 0 for name in binary], 0
        )
        own, other = self._draw(features, is_positive, 0 if training is False else self.seed_generator)

        every = tf.range(tf.size(is_positive))
        own_rows, other_rows = tf.concat([every, own], 0), tf.concat([every, other], 0)
        extended = {}
        for name, values in features.items():
            values = tf.gather(values, other_rows if name in self.item_keys else own_rows)
            if name in inputs or self.prep_features:
                extended[name] = values
            else:
                extended |= {f"{name}__values": values.values, f"{name}__offsets": values.row_splits}
        for name, values in labels.items():
            added = tf.gather(values, other if name in self.item_keys else own)
            if name in binary or name in self.other_targets:
                added = tf.fill(tf.shape(added), tf.cast(0.0 if name in binary else np.nan, added.dtype))
            labels[name] = tf.concat([values, added], 0)
        return extended, labels if isinstance(targets, Mapping) else labels[""]

    def _draw(
        self, features: dict[str, Any], is_positive: tf.Tensor, seed: Any
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Return for each new row the row that it copies, and the row that it takes the item from."""
        count = tf.size(is_positive)
        own = tf.repeat(tf.cast(tf.where(is_positive)[:, 0], tf.int32), self.n_per_positive)
        other = keras.random.randint((tf.size(own),), 0, 2**31 - 1, seed=seed) % tf.maximum(count, 1)
        items = _codes(features[self.item_id])
        users = (
            _codes(features[self.user_id]) if self.user_id in features else tf.range(count, dtype=tf.int64)
        )
        users *= tf.cast(count, tf.int64)
        known = tf.unique(users + items).y
        codes = tf.unique(tf.concat([known, tf.gather(users, own) + tf.gather(items, other)], 0)).idx
        is_new = codes[tf.size(known) :] >= tf.size(known)
        return own[is_new], other[is_new]


def _codes(ids: tf.Tensor) -> tf.Tensor:
    return tf.unique(tf.reshape(ids, [-1]), tf.int64).idx
