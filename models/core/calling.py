"""Calling any layer on what the block before it returned."""

import inspect
from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf
from keras import layers

from martlet.models.core.features import concat, map_rows, sorted_values

_MERGES = (
    layers.Add,
    layers.Average,
    layers.Concatenate,
    layers.Dot,
    layers.Maximum,
    layers.Minimum,
    layers.Multiply,
    layers.Subtract,
)
_ON_STEPS = (
    layers.Bidirectional,
    layers.GlobalAveragePooling1D,
    layers.GRU,
    layers.LSTM,
    layers.SimpleRNN,
)
_ROW_WISE = (
    layers.Activation,
    layers.AlphaDropout,
    layers.BatchNormalization,
    layers.Dense,
    layers.Dropout,
    layers.ELU,
    layers.GaussianDropout,
    layers.GaussianNoise,
    layers.LayerNormalization,
    layers.LeakyReLU,
    layers.PReLU,
    layers.ReLU,
    layers.RMSNormalization,
    layers.UnitNormalization,
)


def call_layer(layer: keras.Layer, inputs: Any, training: bool | None = None) -> Any:
    """Call a layer as the combinators do, so that plain Keras layers fit anywhere.

    Every layer gets its own copy of a dict. Keras's merging layers get its values in key order, and
    `Dense`, RNNs and their like get them concatenated. Ragged sequences go step by step through those
    that work on rows, and are padded and masked for layers that take a mask, such as `LSTM`.
    """
    if isinstance(inputs, Mapping):
        if isinstance(layer, _MERGES):
            return layer(sorted_values(inputs))
        inputs = concat(inputs) if _works_on_rows(layer) or isinstance(layer, _ON_STEPS) else dict(inputs)
    if isinstance(inputs, tf.RaggedTensor):
        if _works_on_rows(layer):
            return map_rows(lambda rows: layer(rows, training=training), inputs)
        if type(layer).__module__.startswith("keras.") and "mask" in inspect.signature(layer.call).parameters:
            layer.supports_masking = True  # Keras's RNNs honour a mask, yet warn that they lose it.
            lengths = inputs.row_lengths()
            longest = tf.maximum(tf.reduce_max(lengths), 1)  # They fail on a batch with no step at all.
            padded = inputs.to_tensor()
            more = [0, tf.cast(longest, tf.int32) - tf.shape(padded)[1]]
            padded = tf.pad(padded, [[0, 0], more, *[[0, 0]] * (inputs.shape.rank - 2)])
            padded.set_shape(inputs.shape)
            return layer(padded, mask=tf.sequence_mask(lengths, longest), training=training)
    return layer(inputs, training=training)


def call_keeping_names(layer: keras.Layer, inputs: Any, training: bool | None = None) -> Any:
    """Call a `pre` or `post` layer. One without weights, such as `Dropout`, acts on each feature."""
    weightless = (layers.Activation, layers.Dropout, layers.GaussianNoise, layers.UnitNormalization)
    if isinstance(inputs, Mapping) and isinstance(layer, weightless):
        return {name: call_layer(layer, inputs[name], training) for name in sorted(inputs)}
    return call_layer(layer, inputs, training)


def _works_on_rows(layer: keras.Layer) -> bool:
    if isinstance(layer, keras.Sequential):
        return all(_works_on_rows(part) for part in layer.layers)
    return isinstance(layer, _ROW_WISE)
