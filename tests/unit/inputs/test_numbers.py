import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from support.ranking import batch, category, number

import martlet.models as mm

SCHEMA = mm.Schema(
    [
        number("price", scaling={"log": True, "mean": 2.0, "std": 0.5}, quantiles=[0.0, 10.0]),
        number("age", scaling={"log": False, "mean": 40.0, "std": 10.0}, quantiles=[30.0]),
        number("raw"),
    ]
)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.lists(st.floats(width=32), min_size=1, max_size=6))
def test_scaling_follows_the_schema_and_is_always_finite(values):
    x = np.array(values)
    with np.errstate(invalid="ignore"):
        expected = np.c_[(x - 40) / 10, (np.sign(x) * np.log1p(abs(x)) - 2) / 0.5, x]
    outputs = mm.Continuous(SCHEMA, aggregation="concat")({"price": x, "age": x, "raw": x})
    assert_allclose(outputs, np.nan_to_num(expected, posinf=0, neginf=0), rtol=1e-5, atol=1e-5)


def test_numbers_may_have_any_type_and_a_trailing_axis():
    features = {"price": np.array([0], "uint8"), "age": np.array([[50]]), "raw": np.array([True])}
    outputs = mm.Continuous(SCHEMA)(features)
    assert {name: value.numpy().tolist() for name, value in outputs.items()} == {
        "age": [[1.0]],
        "price": [[-4.0]],
        "raw": [[1.0]],
    }


def test_without_a_schema_the_floats_pass_until_a_model_gives_one():
    features = batch(age=[50.0], user=[3])
    assert_array_equal(mm.Continuous(aggregation="concat")(features), [[50.0]])
    block = mm.Continuous(["age"], aggregation="concat")
    mm.bind_schema([block], SCHEMA)
    assert_array_equal(block(features), [[1.0]])


@pytest.mark.parametrize(
    ("combiner", "expected"),
    [("mean", [-2, 0]), ("sum", [-4, 0]), ("max", [-1, 0]), ("sqrtn", [-(8**0.5), 0])],
)
def test_lists_of_numbers_are_pooled(combiner, expected):
    schema = mm.Schema([SCHEMA["age"].with_shape((None, None))])
    outputs = mm.Continuous(schema, sequence_combiner=combiner)(batch(age=[[10.0, 30.0], []]))
    assert_allclose(outputs["age"][:, 0], expected, rtol=1e-6)


def test_lists_of_numbers_keep_step_with_sequences_of_ids():
    schema = mm.Schema([SCHEMA["age"].with_shape((None, None)), category("item", is_list=True)])
    block = mm.InputBlock(schema, mm.Embeddings(schema, 2, sequence_combiner=None))
    outputs = block(batch(age=[[10.0, 30.0], []], item=[[1, 2], []]))
    assert outputs.to_list() == [[[0, 0, -3], [0, 0, -1]], []]


def test_each_edge_each_gap_and_a_missing_value_have_a_bin():
    block = mm.BinEmbeddings(SCHEMA, 1)
    features = batch(price=[-5.0, 0.0, 1e-3, 9.0, 10.0, 1e30, np.nan], age=[1.0, 30, 31, 99, 30, 1, np.nan])
    block(features)
    block.vectors.assign(np.arange(12).reshape(2, 6, 1))
    outputs = block(features)
    assert_array_equal(outputs["age/bin"][:, 0], [0, 1, 2, 2, 1, 0, 5])
    assert_array_equal(outputs["price/bin"][:, 0], [6, 7, 8, 8, 9, 10, 11])


def test_the_input_block_adds_bins_when_it_concatenates():
    features = batch(price=[1.0], age=[2.0], raw=[3.0])
    assert mm.InputBlock(SCHEMA)(features).shape == (1, 3 + 2 * 8)
    assert mm.InputBlock(SCHEMA, bin_dim=0)(features).shape == (1, 3)
    assert sorted(mm.InputBlock(SCHEMA, aggregation=None)(features)) == ["age", "price", "raw"]


VECTORS = mm.Schema([mm.ColumnSchema("text", [mm.Tags.EMBEDDING], dims=(None, 2))])


def test_vector_columns():
    features = batch(text=[[3.0, 4.0], []])
    assert_array_equal(mm.InputBlock(VECTORS)(features), [[3, 4], [0, 0]])
    assert_allclose(
        mm.PretrainedEmbeddings(VECTORS, normalizer="l2-norm")(features)["text"][0], [0.6, 0.8], 1e-6
    )
    assert mm.PretrainedEmbeddings(VECTORS, output_dims={"text": 5})(features)["text"].shape == (2, 5)
    steps = tf.ragged.constant([[[1.0, 2.0], [3.0, 6.0]], []], ragged_rank=1)
    assert_array_equal(mm.PretrainedEmbeddings(VECTORS)({"text": steps})["text"], [[2, 4], [0, 0]])


def test_a_vector_of_another_width_is_refused_by_name():
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"text.* must hold vectors of width 2"):
        tf.function(mm.InputBlock(VECTORS))(batch(text=[[1.0, 2.0, 3.0], [1.0]]))
