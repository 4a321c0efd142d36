import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from support.ranking import batch, category, clicks, clicks_schema, dense, number, target

import martlet.models as mm

A, B = np.array([[1.0, 2.0], [3.0, 4.0]], "float32"), np.array([[0.5, -1.0], [-4.0, 0.0]], "float32")
SCHEMA = mm.Schema([category("u", tags=["user_id"]), number("x", ["user"]), number("y"), target("t")])


def unit(x):
    return x / np.linalg.norm(x, axis=1, keepdims=True)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("concat", np.hstack([A, B])),
        ("stack", np.stack([A, B], 1)),
        ("sum", A + B),
        ("element-wise-sum", A + B),
        ("elementwise-multiply", A * B),
        ("cosine", (unit(A) * unit(B)).sum(1, keepdims=True)),
        ("sum-residual", np.maximum(A + B, 0)),
        ("add-left", A + B),
    ],
)
def test_aggregations(name, expected):
    block = mm.ParallelBlock(mm.NoOp(), aggregation=name)
    assert_allclose(block({"shortcut": B, "bias": A}), expected, rtol=1e-6)


def test_item_times_the_sum_of_the_rest():
    schema = mm.Schema([category("m", tags=["item_id"])])
    block = mm.ParallelBlock(mm.NoOp(), aggregation="element-wise-sum-item-multi", schema=schema)
    assert_allclose(block({"a": A, "m": B, "z": A}), B * 2 * A)


def test_aggregation_errors_name_the_features():
    with pytest.raises(ValueError, match=r"'a': 2, 'b': 1"):
        mm.StackFeatures()({"a": A, "b": B[:, :1]})
    with pytest.raises(TypeError, match="'word' holds text"):
        mm.ConcatFeatures()(batch(word=["a"]))
    with pytest.raises(ValueError, match="Unknown aggregation 'cat'"):
        mm.ParallelBlock(mm.NoOp(), aggregation="cat")


def test_a_block_that_changes_its_dict_does_not_harm_its_siblings():
    class Greedy(keras.Layer):
        def call(self, inputs):
            return inputs.pop("a")

    inputs = {"a": tf.constant(A)}
    assert_allclose(mm.ParallelBlock(Greedy(), Greedy(), aggregation="sum")(inputs), 2 * A)
    assert list(inputs) == ["a"]


def test_unnamed_branches_keep_their_order_whatever_keras_calls_them():
    branches = [keras.layers.Rescaling(scale, name=f"rescaling_{8 + scale}") for scale in range(12)]
    outputs = mm.ParallelBlock(branches, aggregation="concat")(np.ones((1, 1), "float32"))
    assert_allclose(outputs[0], range(12))


def test_branches_that_return_the_same_name_are_refused():
    block = mm.ParallelBlock(mm.NoOp(), mm.MapValues(keras.layers.Rescaling(2)))
    with pytest.raises(ValueError, match="feature named 'a'"):
        block({"a": A})


def test_plain_keras_layers_take_dicts_and_sequences():
    layer = keras.layers.Dense(3)
    assert_allclose(mm.SequentialBlock(layer)({"b": B, "a": A}), dense(layer, np.hstack([A, B])), rtol=1e-5)
    assert_allclose(mm.SequentialBlock(keras.layers.Subtract())({"b": B, "a": A}), A - B)

    steps = tf.RaggedTensor.from_row_lengths(np.vstack([A, B]), [1, 3])
    block = mm.SequentialBlock(mm.MLPBlock([3], "tanh"), keras.layers.GRU(2))
    assert_allclose(block(steps)[0], block(steps[:1])[0], rtol=1e-5)


def test_connect_family():
    start, double = mm.NoOp(), keras.layers.Rescaling(2)
    assert_allclose(start.connect(double, double)(A), 4 * A)
    assert_allclose(start.connect_with_residual(double, "relu")(B), np.maximum(3 * B, 0))
    assert_allclose(start.connect_with_shortcut(double, aggregation="concat")(A), np.hstack([2 * A, A]))
    outputs = start.connect_branch(mm.Filter("a").connect(mm.ConcatFeatures(), double), add_rest=True)(
        {"a": A, "b": B}
    )
    assert sorted(outputs) == ["b", "branch_0"]
    assert_allclose(outputs["branch_0"], 2 * A)


def test_repeats_have_their_own_weights():
    block = mm.MLPBlock([2], kernel_initializer=keras.initializers.HeNormal())
    block(A)
    for repeated in (block.repeat(3), block.repeat_in_parallel(3, aggregation="concat")):
        repeated(A)
        assert len({weight.numpy().tobytes() for weight in repeated.weights if weight.ndim == 2}) == 3
        assert len({weight.path for weight in repeated.weights}) == 6
    shared = block.repeat_in_parallel(3, copies=False)
    assert list(shared(A)) == ["0", "1", "2"] and len(shared.weights) == 2


def test_indexing():
    first, second = keras.layers.Dense(1), keras.layers.Dense(2, name="second")
    assert mm.SequentialBlock(first, second)[1:][0] is second
    assert mm.ParallelBlock(first, second)["second"] is second
    with pytest.raises(KeyError, match="second"):
        mm.ParallelBlock(first, second)["third"]
    with pytest.raises(TypeError, match="Expected a block"):
        mm.SequentialBlock("relu")


def test_filters():
    features = batch(u=[1], u__missing=[False], x=[1.0], y=[2.0])
    assert set(mm.Filter(SCHEMA.select_by_tag("user"))(features)) == {"u", "u__missing", "x"}
    assert set(mm.Filter(["u", "x"], exclude=True)(features)) == {"y"}
    assert set(mm.ParallelBlock(mm.Filter(mm.Tags.CONTINUOUS), schema=SCHEMA)(features)) == {"x", "y"}
    popping = mm.ParallelBlock(mm.Filter("x", pop=True), {"rest": mm.ConcatFeatures()})
    assert_allclose(popping(batch(x=[1.0], y=[2.0]))["rest"], [[2.0]])
    with pytest.raises(ValueError, match="needs a schema"):
        mm.Filter(mm.Tags.USER)(features)
    with pytest.raises(ValueError, match=r"no feature named \['z'\]"):
        mm.Filter("z")(features)


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: [mm.InputBlock(SCHEMA), mm.MLPBlock([2])], "uxy"),
        (lambda: [mm.Embeddings(SCHEMA), mm.Filter(mm.Tags.USER), mm.MLPBlock([2])], "u"),
        (lambda: [mm.MLPBlock([2], filter=["y"])], "y"),
        (lambda: [mm.CrossBlock(filter=mm.Tags.CONTINUOUS)], "xy"),
        (lambda: [mm.ParallelBlock(mm.Filter("x"), mm.Embeddings(SCHEMA)), keras.layers.Dense(1)], "ux"),
        (lambda: [mm.Continuous(mm.Tags.USER)], "x"),
        (lambda: [keras.layers.Dense(1)], "uxy"),
    ],
)
def test_only_the_columns_that_blocks_read_are_inputs(make, expected):
    assert sorted(mm.columns_read(make(), SCHEMA).column_names) == list(expected)


def test_cond_chooses_by_row():
    block = mm.Cond(keras.layers.Lambda(lambda x: x[:, 0] > 2), keras.layers.Rescaling(-1))
    assert_allclose(block(A), [A[0], -A[1]])


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.lists(st.lists(st.integers(-(2**63), 2**63 - 1), max_size=4), min_size=1, max_size=5))
def test_values_and_offsets_become_the_lists(lists):
    values = np.array([value for row in lists for value in row], np.int64)
    features = mm.prepare_features({"a__values": values, "a__offsets": np.cumsum([0, *map(len, lists)])})
    assert list(features) == ["a"] and features["a"].to_list() == lists


def test_sample_batch():
    frame = clicks(50)
    data = mm.Dataset(frame, schema=clicks_schema(frame))
    features, labels = mm.sample_batch(data, 4)
    assert features["genres"].to_list() == frame["genres"][:4].tolist()
    assert_allclose(labels, frame["click"][:4])
    assert "genres__values" in mm.sample_batch(
        mm.Loader(data, 4), include_targets=False, prepare_features=False
    )
    with pytest.raises(ValueError, match="batch_size"):
        mm.sample_batch(data)


def test_batch_contexts_nest():
    with mm.BatchContext({}, {}) as outer:
        with mm.BatchContext({}, {}) as inner:
            assert mm.current_batch() is inner
        assert mm.current_batch() is outer
    assert mm.current_batch() is None


def test_printing_shows_the_tree_and_the_tables():
    inputs = mm.InputBlock(SCHEMA)
    inputs["categorical"]["u"].table.assign(np.arange(3), np.ones((3, 24), "float32"))
    text = repr(inputs.connect(mm.MLPBlock([5])))
    assert "    categorical: Embeddings\n      EmbeddingTable(u, dim=24, 3 rows" in text
    assert "    Dense(5, relu)" in text
