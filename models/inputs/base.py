"""What the blocks that read columns share."""

from collections.abc import Mapping
from typing import Any, ClassVar

import tensorflow as tf

from martlet.models.core import Block, ConcatFeatures, StackFeatures
from martlet.models.core.aggregation import get_aggregation
from martlet.models.core.calling import call_keeping_names
from martlet.models.core.combinators import as_block, finish
from martlet.models.core.features import as_features, concat
from martlet.models.schema import Schema, Tags


class ColumnBlock(Block):
    """Reads columns of a batch, and returns a dict with a tensor for each, or their aggregation.

    A subclass can usually compute the concatenation of its outputs much faster than the outputs one by
    one. That path is taken for the aggregations `"concat"` and `"stack"`, and when called with `joined=True`.

    Attributes:
        schema: The schema that the block was given.
        input_schema: The columns that it reads, in the order of their names.
    """

    saved_attributes: ClassVar[tuple[str, ...]] = ("schema", "input_schema", "pre", "post", "aggregation")

    def __init__(
        self,
        schema: Schema,
        columns: Schema,
        pre: Any = None,
        post: Any = None,
        aggregation: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.schema = schema
        self.input_schema = by_name(columns)
        self.pre = as_block(pre)
        self.post = as_block(post)
        self.aggregation = get_aggregation(aggregation)

    def by_column(self, features: dict[str, Any], training: bool | None) -> dict[str, Any]:
        """Return the outputs by name. A subclass writes this method, or `joined` and `common_width`."""
        names = self.output_names()
        return dict(zip(names, tf.split(self.joined(features, training), len(names), axis=-1), strict=True))

    def output_names(self) -> list[str]:
        """Return the names of the outputs, in order."""
        return self.input_schema.column_names

    def joined(self, features: dict[str, Any], training: bool | None) -> Any:
        """Return the outputs side by side, in the order of their names."""
        return concat(self.by_column(features, training))

    def common_width(self) -> int | None:
        """Return the width that all outputs have, if there is one and none is a sequence."""
        return None

    def call(self, inputs: Any, training: bool | None = None, joined: bool = False) -> Any:
        features = as_features(inputs, type(self).__name__)
        if self.pre is not None:
            features = call_keeping_names(self.pre, features, training)
        if self.post is None:
            if type(self.aggregation) is ConcatFeatures or (joined and self.aggregation is None):
                return self.joined(features, training)
            stacks = type(self.aggregation) is StackFeatures and self.aggregation.axis in (1, -2)
            if stacks and (width := self.common_width()):
                rows = self.joined(features, training)
                return tf.reshape(rows, [-1, rows.shape[-1] // width, width])
        outputs = finish(self.by_column(features, training), self.post, self.aggregation, training)
        return concat(outputs) if joined else outputs


def by_name(columns: Schema) -> Schema:
    """Return the columns in the order of their names."""
    return columns.select_by_name(sorted(columns.column_names))


def feature_columns(schema: Schema, tags: Any, reader: str) -> Schema:
    """Return the features with any of the tags or, if there are none, those that have no kind at all."""
    features = schema.excluding_by_tag(Tags.TARGET)
    kinds = [Tags.CATEGORICAL, Tags.CONTINUOUS, Tags.EMBEDDING, Tags.ID]
    columns = features.select_by_tag(tags) or features.excluding_by_tag(kinds)
    if not columns:
        raise ValueError(f"{reader} found no {tags[0].value} feature among {schema.column_names}.")
    return columns


def check_column_keys(options: Mapping[str, Any], columns: Schema) -> None:
    """Refuse an option given as a dict with a key that names no column or table."""
    known = {name for column in columns for name in (column.name, column.table_name)}
    for option, value in options.items():
        if isinstance(value, Mapping) and (unknown := [key for key in value if key not in known]):
            raise ValueError(f"`{option}` names {unknown}, but the columns are {columns.column_names}.")


def check_combiner(combiner: Any) -> Any:
    """Return a `sequence_combiner` if it is one."""
    if combiner in (None, "mean", "sum", "sqrtn", "max") or callable(combiner):
        return combiner
    raise ValueError(
        f"`sequence_combiner` is 'mean', 'sum', 'sqrtn', 'max', a layer or None, not {combiner!r}."
    )
