"""Layers and models whose state or design is not where Martlet's own keep theirs."""

import copy

import keras
import numpy as np
import pytest
import tensorflow as tf
from support.doors import rows, schema
from support.state import full_state

import martlet.embeddings as de
import martlet.models as mm


class Shift(keras.Layer):
    amount = 0.0

    def call(self, inputs):
        return inputs + self.amount

    def save_own_variables(self, store):
        store["amount"] = self.amount

    def load_own_variables(self, store):
        self.amount = float(np.asarray(store["amount"]))


class Ranker(mm.Model):
    def __init__(self, columns, width=3):
        dense, scaler = keras.layers.Dense(width, name="hidden"), keras.layers.Normalization()
        super().__init__(mm.InputBlock(columns), dense, scaler, Shift(), mm.BinaryOutput("click"))


@pytest.mark.parametrize("name", ["m.keras", "m.martlet", "run [1]", "copy"])
def test_a_subclass_comes_back_with_its_layers_own_state(name, tmp_path):
    model = Ranker(schema(), width=5)
    model.blocks[2].adapt(np.random.default_rng(0).normal(1, 0.1, (50, 5)))
    model.blocks[3].amount = 9.0
    model.compile("adam")
    model.fit(rows(), verbose=0)
    model.freeze_blocks("hidden")
    if name == "copy":
        twin = copy.deepcopy(model)
    else:
        model.save(tmp_path / name)
        twin = mm.Model.load(tmp_path / name, {"Ranker": Ranker, "Shift": Shift})
    np.testing.assert_array_equal(twin.predict(rows()), model.predict(rows()))
    for each in (model, twin):
        each.fit(rows(), verbose=0)
    assert full_state(twin) == full_state(model)


def test_a_vocabulary_comes_back_from_an_export(tmp_path):
    def make(words):
        text, lookup = keras.Input((), dtype="string"), keras.layers.StringLookup()
        lookup.adapt(words)
        return keras.Model(text, de.DynamicEmbedding(2)(lookup(text)))

    model, other = make(["a", "a", "b"]), make(["b", "b", "a"])
    model.layers[-1].table.assign([1, 2], [[1, 1], [2, 2]])
    de.export(model, tmp_path / "export")
    de.load_weights(other, tmp_path / "export")
    assert other(tf.constant(["a", "b"])).numpy().tolist() == [[1, 1], [2, 2]]


def test_two_classes_of_one_name_are_refused():
    first, second = (type("Twin", (Shift,), {"amount": amount})() for amount in (1.0, 2.0))
    with pytest.raises(ValueError, match="two different classes named 'Twin'"):
        copy.deepcopy(mm.Model(mm.InputBlock(schema()), first, second, mm.BinaryOutput("click")))


class Pair(keras.Model):
    def __init__(self):
        super().__init__()
        self.user, self.item = de.DynamicEmbedding(2), de.DynamicEmbedding(2)
        self(tf.constant([1], tf.int64))

    @tf.function
    def call(self, ids):
        return self.user(ids) + self.item(ids)


def test_unnamed_tables_are_not_warm_started_by_guess(tmp_path):
    Pair().save_weights(tmp_path / "m.weights.h5")
    with pytest.raises(ValueError, match="Several tables"):
        de.warm_start(Pair(), tmp_path / "m.weights.h5")


def test_a_trace_from_an_earlier_export_is_explained(tmp_path):
    model, signature = Pair(), [tf.TensorSpec([None], tf.int64)]
    de.export(model, tmp_path / "first", signature)
    model.user.table.assign([1], [[1, 1]])
    with pytest.raises(ValueError, match="tables of an earlier export"):
        de.export(model, tmp_path / "second", signature)
