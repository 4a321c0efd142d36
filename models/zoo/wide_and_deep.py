"""Wide & Deep."""

from typing import Any

import keras

from martlet.models.blocks import LinearBlock, MLPBlock
from martlet.models.core import Block, SequentialBlock, call_layer
from martlet.models.core.config import register
from martlet.models.inputs import InputBlock
from martlet.models.schema import Schema
from martlet.models.training import Model
from martlet.models.zoo.parts import can_add_terms, features_and_outputs, join_sides, without_targets

_DEFAULT: Any = object()


def WideAndDeepModel(
    schema: Any,
    deep_block: keras.Layer | None = _DEFAULT,
    wide_schema: Any = None,
    deep_schema: Any = None,
    wide_preprocess: Any = None,
    deep_input_block: keras.Layer | None = None,
    wide_input_block: keras.Layer | None = None,
    deep_regularizer: Any = None,
    wide_regularizer: Any = None,
    deep_dropout: float | None = None,
    wide_dropout: float | None = None,
    prediction_tasks: Any = None,
    pre: Any = None,
) -> Model:
    """A linear model plus an MLP, trained together: Cheng et al. 2016 (https://arxiv.org/abs/1606.07792).

    Args:
        schema: Any features.
        deep_block: The default is `MLPBlock([128, 64])`. None leaves only the wide side.
        wide_schema: The features of the wide side, a `LinearBlock`. The default is all. An empty schema
            leaves only the deep side.
        deep_schema: The features of the deep side. The default is all.
        wide_preprocess: `CategoryEncoding` and crosses, as a block or a list. The default is the
            `CategoryEncoding` of `wide_schema`.
        deep_input_block: The default is `InputBlock(deep_schema)`.
        wide_input_block: Like `wide_preprocess`, but it is then the whole wide side.
        deep_regularizer: A penalty on the deep side's output, divided by the batch size.
        wide_regularizer: The `regularizer` of `LinearBlock`.
        deep_dropout: The share of the deep side's outputs to drop in training.
        wide_dropout: The same for the wide side's terms.
        prediction_tasks: The heads. The default is `OutputBlock(schema)`.
        pre: A layer applied to each batch first.

    >>> crosses = HashedCross(schema.select_by_name(["education", "occupation"]))
    >>> model = WideAndDeepModel(schema, MLPBlock([64]), wide_preprocess=[CategoryEncoding(schema), crosses])
    """
    features, outputs = features_and_outputs(schema, prediction_tasks)
    wide_features = features if wide_schema is None else without_targets(wide_schema, outputs)
    deep_features = features if deep_schema is None else without_targets(deep_schema, outputs)

    wide = None
    if wide_input_block is not None:
        if wide_preprocess is not None:
            raise ValueError("Give Wide & Deep either `wide_preprocess` or `wide_input_block`.")
        wide = LinearBlock(Schema(), wide_input_block, wide_regularizer, wide_dropout, name="wide")
    elif wide_features or wide_preprocess is not None:
        wide = LinearBlock(wide_features, wide_preprocess, wide_regularizer, wide_dropout, name="wide")

    deep = None
    if deep_block is not None:
        deep = SequentialBlock(
            InputBlock(deep_features) if deep_input_block is None else deep_input_block,
            MLPBlock([128, 64]) if deep_block is _DEFAULT else deep_block,
            [keras.layers.Dropout(deep_dropout)] if deep_dropout else [],
            activity_regularizer=deep_regularizer,
            name="deep",
        )
    elif any(
        option is not None for option in (deep_schema, deep_input_block, deep_regularizer, deep_dropout)
    ):
        raise ValueError("With `deep_block=None` there is no deep side for the other `deep_` arguments.")
    elif wide is None:
        raise ValueError("Wide & Deep needs a wide feature or a `deep_block`.")
    return Model(WideAndDeep(wide, deep, can_add_terms(outputs)), outputs, schema=schema, pre=pre)


@register
class WideAndDeep(Block):
    """The body of `WideAndDeepModel`."""

    saved_attributes = ("wide", "deep", "add_terms")

    def __init__(self, wide: keras.Layer | None, deep: keras.Layer | None, add_terms: bool) -> None:
        super().__init__()
        self.wide = wide
        self.deep = deep
        self.add_terms = add_terms

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        hidden, terms = (
            None if side is None else call_layer(side, inputs, training) for side in (self.deep, self.wide)
        )
        return join_sides(hidden, terms, self.add_terms)
