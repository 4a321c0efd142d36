"""A model with blocks and functions that exist only in the process that made it."""

import pickle

from support.doors import rows, train
from support.state import full_state

CELL = """
import keras, tensorflow as tf, martlet.models as mm
from support.doors import schema
FACTOR = 3.0

class Gate(keras.Layer):
    def __init__(self, units, **kwargs):
        super().__init__(**kwargs)
        self.dense = keras.layers.Dense(units, activation=squash)

    def build(self, shape):
        self.dense.build(shape)

    def call(self, x):
        return self.dense(x) * FACTOR

class Greedy(mm.Block):
    def call(self, features):
        return tf.cast(features.pop("user") % 2, tf.float32)[:, None]

def squash(x):
    return tf.tanh(x / FACTOR)

def huber(labels, predictions):
    return keras.losses.huber(labels, predictions, delta=1 / FACTOR)

model = mm.Model(
    mm.ParallelBlock({"a": Greedy(), "b": mm.InputBlock(schema())}, aggregation="concat"),
    Gate(4),
    mm.MLPBlock([4], activation=squash),
    keras.layers.Lambda(lambda x: tf.sin(x) * FACTOR),
    keras.layers.Lambda(lambda x: x / 2),
    mm.BinaryOutput("click"),
)
model.compile("adam", loss=huber)
"""


def run_cell():
    namespace = {"__name__": "__main__"}
    exec(CELL, namespace)
    return namespace["model"]


def train_on(pickled):
    model = pickle.loads(pickled)
    train(model, day=1)
    return full_state(model), model.predict(rows()).tolist()
