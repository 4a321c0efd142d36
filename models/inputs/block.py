"""All features of a schema as one block."""

import enum
from typing import Any

import keras

from martlet.models.core import ConcatFeatures, ParallelBlock, call_layer
from martlet.models.core.aggregation import get_aggregation
from martlet.models.core.config import register
from martlet.models.core.features import concat
from martlet.models.inputs.base import ColumnBlock
from martlet.models.inputs.bins import BinEmbeddings, binned_columns
from martlet.models.inputs.continuous import Continuous
from martlet.models.inputs.embeddings import Embeddings
from martlet.models.inputs.options import EmbeddingOptions
from martlet.models.inputs.vectors import PretrainedEmbeddings
from martlet.models.schema import Schema, Tags, as_schema

_BIN_DIM = 8


@register
class InputBlock(ParallelBlock):
    """Embeds a schema's categorical features, scales its numbers and reads its vectors. Targets are left out.

    Concatenated, the branches follow each other, each with its columns in the order of their names.

    Args:
        schema: The columns.
        categorical: The tags, names or schema of the columns to embed, a ready layer, or None for none.
        continuous: The same for numbers.
        pretrained_embeddings: The same for vector columns.
        aggregation: How the features become one tensor. None gives a dict.
        bin_dim: The width of the `BinEmbeddings` beside each number that has quantiles, or 0 for none.
            The default is 8 when the features are concatenated, and otherwise 0.
        embeddings: Merlin's older name for `categorical`.
        embedding_options: Merlin's older way to describe the embeddings.
        **branches: Further layers, which get the whole batch.

    >>> inputs = InputBlock(schema, categorical=Embeddings(schema, dim=32))
    >>> inputs["categorical"]["movieId"].to_df()
    """

    saved_attributes = ()

    def __init__(
        self,
        schema: Any,
        categorical: Any = Tags.CATEGORICAL,
        continuous: Any = Tags.CONTINUOUS,
        pretrained_embeddings: Any = Tags.EMBEDDING,
        pre: Any = None,
        post: Any = None,
        aggregation: Any = "concat",
        *,
        bin_dim: int | None = None,
        embeddings: Any = None,
        embedding_options: EmbeddingOptions | None = None,
        name: str | None = None,
        **branches: Any,
    ) -> None:
        schema = as_schema(schema)
        if unknown := [key for key, branch in branches.items() if not isinstance(branch, keras.Layer)]:
            raise TypeError(
                f"InputBlock got the unknown keywords {unknown}. An extra branch must be a layer."
            )
        if embeddings is not None and categorical is not Tags.CATEGORICAL:
            raise ValueError("`embeddings` is an older name for `categorical`: give only one.")
        categorical = _select(schema, categorical if embeddings is None else embeddings, Tags.CATEGORICAL)
        if isinstance(categorical, Schema):
            categorical = (embedding_options.to_embeddings if embedding_options else Embeddings)(categorical)
        elif embedding_options is not None:
            raise ValueError(
                "`embedding_options` has no effect unless InputBlock makes the embeddings itself."
            )
        if bin_dim and isinstance(continuous, keras.Layer):
            raise ValueError(
                "`bin_dim` has no effect with a ready `continuous` layer: add `BinEmbeddings` as a branch."
            )
        sequential = getattr(categorical, "keeps_sequences", False)
        combiner = None if sequential else "mean"
        aggregation = get_aggregation(aggregation)
        if bin_dim is None:
            bin_dim = _BIN_DIM if isinstance(aggregation, ConcatFeatures) and not sequential else 0

        bins = None
        continuous = _select(schema, continuous, Tags.CONTINUOUS)
        if isinstance(continuous, Schema):
            bins = BinEmbeddings(continuous, bin_dim) if bin_dim and binned_columns(continuous) else None
            continuous = Continuous(continuous, sequence_combiner=combiner)
        vectors = _select(schema, pretrained_embeddings, Tags.EMBEDDING)
        if isinstance(vectors, Schema):
            vectors = PretrainedEmbeddings(vectors, sequence_combiner=combiner)

        parts = {
            "categorical": categorical,
            "continuous": continuous,
            "bins": bins,
            "pretrained_embeddings": vectors,
        }
        parts = {key: part for key, part in {**parts, **branches}.items() if part is not None}
        if not parts:
            raise ValueError(
                f"None of {schema.column_names} is a feature tagged CATEGORICAL, CONTINUOUS or EMBEDDING. "
                "Schema.infer adds these tags."
            )
        super().__init__(parts, pre=pre, post=post, aggregation=aggregation, schema=schema, name=name)

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        if self.post is not None or type(self.aggregation) is not ConcatFeatures:
            return super().call(inputs, training)
        features = self.prepare(inputs, training)
        return concat([call_joined(branch, features, training) for branch in self.branches])


InputBlockV2 = InputBlock


def call_joined(layer: keras.Layer, features: dict[str, Any], training: bool | None) -> Any:
    """Return a layer's outputs side by side, the fast way if it has one."""
    if isinstance(layer, ColumnBlock):
        return layer(features, training=training, joined=True)
    return concat(call_layer(layer, features, training))


def _select(schema: Schema, choice: Any, kind: Tags) -> Any:
    """Return a ready layer as it is, the columns that tags, names or a schema stand for, or None."""
    if choice is None or isinstance(choice, keras.Layer):
        return choice
    items = list(choice) if isinstance(choice, list | tuple) else [choice]
    other_kinds = [tag for tag in (Tags.CATEGORICAL, Tags.CONTINUOUS, Tags.EMBEDDING) if tag != kind]
    if all(isinstance(item, str | enum.Enum) for item in items):
        named = schema.select_by_name([item for item in items if isinstance(item, str)])
        tags = [item for item in items if not (isinstance(item, str) and item in named)]
        if unknown := [tag for tag in tags if isinstance(tag, str) and not schema.select_by_tag(tag)]:
            raise ValueError(f"InputBlock found no column or tag {unknown} among {schema.column_names}.")
        if wrong := named.select_by_tag([*other_kinds, Tags.TARGET]).column_names:
            raise ValueError(f"The schema does not make {wrong} {kind.value} features. Tell Schema.infer.")
        choice = named + schema.select_by_tag(tags)
    columns = as_schema(choice).excluding_by_tag(Tags.TARGET)
    return Schema(column.with_tags(kind) for column in columns.excluding_by_tag(other_kinds)) or None
