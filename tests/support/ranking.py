"""Small data with a planted signal, and ways to look inside blocks."""

import json

import keras
import numpy as np
import pandas as pd
import tensorflow as tf

import martlet.models as mm
from martlet.embeddings.anchor import Anchor


def clicks(rows=400, seed=0):
    """Integer and string ids, a list, a heavy-tailed number with gaps, and three kinds of target."""
    rng = np.random.default_rng(seed)
    user, item = rng.integers(0, 20, rows), rng.integers(0, 12, rows)
    price = np.exp(rng.normal(3, 1.5, rows))
    score = 2.0 * (user % 2) - 2.0 * (item % 3 == 0) + 0.5 * (np.log(price) - 3)
    return pd.DataFrame(
        {
            "user": user + 2**41,
            "item": [f"item-{number}" for number in item],
            "genres": [list(rng.integers(0, 6, rng.integers(0, 4))) for _ in range(rows)],
            "price": np.where(rng.random(rows) < 0.05, np.nan, price),
            "click": (score + rng.logistic(0, 0.5, rows) > 0.3).astype(int),
            "stars": 3 + 0.5 * score + rng.normal(0, 0.7, rows),
            "device": np.array(["phone", "tablet", "tv"])[np.where(rng.random(rows) < 0.8, user % 3, 0)],
        }
    )


def clicks_schema(frame, targets=("click",)):
    others = [name for name in ("click", "stars", "device") if name not in targets]
    return mm.Schema.infer(frame, user_id="user", item_id="item", targets=list(targets), ignore=others)


def category(name, dtype="int64", tags=(), **options):
    return mm.ColumnSchema(name, [mm.Tags.CATEGORICAL, *tags], dtype=dtype, **options)


def number(name, tags=(), **properties):
    return mm.ColumnSchema(name, [mm.Tags.CONTINUOUS, *tags], properties)


def target(name, tag=mm.Tags.BINARY, **properties):
    return mm.ColumnSchema(name, [mm.Tags.TARGET, tag], properties)


def batch(**columns):
    """Tensors from Python values. Lists of lists become ragged."""
    return {
        name: tf.ragged.constant(values) if isinstance(values[0], list) else tf.constant(values)
        for name, values in columns.items()
    }


def randomize(layer, seed=0):
    """Give every dense weight, biases included, random values."""
    rng = np.random.default_rng(seed)
    for weight in layer.trainable_variables:
        if not isinstance(weight, Anchor):
            weight.assign(rng.normal(0, 0.4, weight.shape).astype("float32"))


def fill(table, keys, seed=0):
    """Give the keys random rows, and return them by key."""
    rows = np.random.default_rng(seed).normal(0, 0.5, (len(keys), table.table.dim)).astype("float32")
    table.table.assign(np.array(keys), rows)
    return dict(zip(keys, rows, strict=True))


def inside(layer, kind):
    return [part for part in mm.walk(layer) if isinstance(part, kind)]


def dense(layer, x):
    """What a Dense layer computes before its activation, in NumPy."""
    return x @ layer.kernel.numpy() + (layer.bias.numpy() if layer.use_bias else 0)


def relu_mlp(block, x):
    for layer in block:
        x = np.maximum(dense(layer, x), 0)
    return x


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def through_json(layer):
    """The layer as its saved config brings it back."""
    config = json.loads(json.dumps(keras.saving.serialize_keras_object(layer)))
    return keras.saving.deserialize_keras_object(config)
