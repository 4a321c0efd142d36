"""What the ranking models share."""

from typing import Any

import keras
import tensorflow as tf

from martlet.models.core.features import concat
from martlet.models.outputs.base import find_heads
from martlet.models.outputs.block import as_outputs
from martlet.models.outputs.scalar import ADDED_LOGIT, ScalarOutput
from martlet.models.schema import Schema, Tags, as_schema


def features_and_outputs(schema: Any, prediction_tasks: Any) -> tuple[Schema, keras.Layer]:
    """Return the columns that a model may read, and its heads."""
    outputs = as_outputs(schema, prediction_tasks)
    return without_targets(schema, outputs), outputs


def without_targets(schema: Any, outputs: keras.Layer) -> Schema:
    """Return a schema without the columns that are tagged as targets, or that the heads predict."""
    predicted = [head.target for head in find_heads(outputs) if head.target is not None]
    return as_schema(schema).excluding_by_tag(Tags.TARGET).excluding_by_name(predicted)


def join_sides(hidden: Any, terms: Any, add_terms: bool) -> Any:
    """Return what the heads get from a deep side's last layer and a shallow side's terms. Either may be None.

    One binary or regression head adds the terms to its logit, as the papers do. Other heads cannot share
    one sum, so each weighs the terms for itself.
    """
    if terms is None or not add_terms:
        return concat([concat(side) for side in (hidden, terms) if side is not None])
    logit = {ADDED_LOGIT: tf.reduce_sum(terms, 1, keepdims=True)}
    return logit if hidden is None else {"deep": concat(hidden), **logit}


def can_add_terms(outputs: keras.Layer) -> bool:
    """Return whether the outputs are one head with one logit."""
    return isinstance(outputs, ScalarOutput)
