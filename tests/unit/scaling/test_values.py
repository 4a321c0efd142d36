"""Rows in 16 and 8 bits, and row-wise Adagrad."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support.scaling import model_state, step

import martlet.embeddings as de

halves = pytest.mark.parametrize("value_dtype", ["bfloat16", "float16"])


def all_values(value_dtype):
    """Every finite value of the type from 0 up, in order."""
    last = 0x7F7F if value_dtype == "bfloat16" else 0x7BFF
    return (
        np.arange(last + 1, dtype=np.uint16).view(tf.as_dtype(value_dtype).as_numpy_dtype).astype(np.float32)
    )


@halves
def test_rows_round_to_the_nearest_value_and_never_to_infinity(value_dtype):
    values = all_values(value_dtype)
    low, high = values[:-1], values[1:]
    table = de.DynamicEmbedding(5, value_dtype=value_dtype).table
    near_low, near_high = (low + np.float32(share) * (high - low) for share in (0.375, 0.625))
    table.assign(range(len(low)), np.c_[low, -high, near_low, -near_high, np.full_like(low, 3.4e38)])
    expected = np.c_[low, -high, low, -high, np.full_like(low, values[-1])]
    normal = (low == 0) | (low > 1e-35)  # Some CPUs flush smaller floats to zero.
    np.testing.assert_array_equal(table.lookup(range(len(low)))[normal][1:], expected[normal][1:])


@halves
@pytest.mark.parametrize("start", [1.0, -3e-6])
def test_updates_below_the_last_place_add_up(value_dtype, start):
    layer = de.DynamicEmbedding(19, optimizer=keras.optimizers.SGD(1.0), value_dtype=value_dtype, seed=0)
    keys = np.arange(500)
    layer.table.assign(keys, np.full((500, 19), start))
    stored, values = layer.table.lookup([0])[0, 0], all_values(value_dtype)
    place = np.diff(values)[np.searchsorted(values, abs(stored))]
    for _ in range(40):
        step(layer, keys, -np.sign(start) * place / 20)
    moved = (layer.table.lookup(keys) - stored) / place * np.sign(start)
    assert moved.mean() == pytest.approx(2, abs=0.06)
    assert moved.std(axis=1).mean() == pytest.approx(np.sqrt(40 * 0.05 * 0.95), rel=0.15)


@halves
def test_a_new_key_reads_the_row_that_it_will_have(value_dtype):
    layer = de.DynamicEmbedding(67, optimizer="adam", value_dtype=value_dtype, key_dtype="string")
    rows = layer(["a", "b"], training=True).numpy()
    step(layer, ["a", "b"], 0.0)
    np.testing.assert_array_equal(layer.table.lookup(["a", "b"]), rows)
    assert rows.std() > 0.01


def test_small_types_save_their_share_of_memory():
    def bytes_per_key(**options):
        layer = de.DynamicEmbedding(32, key_dtype="int64", **options)
        step(layer, np.arange(10_000))
        return layer.table.nbytes / 10_000

    plain = bytes_per_key(optimizer="sgd")
    assert plain - bytes_per_key(optimizer="sgd", value_dtype="bfloat16") == pytest.approx(64, abs=0.1)
    assert bytes_per_key(optimizer=de.RowwiseAdagrad()) - plain == pytest.approx(4, abs=0.1)


def test_rowwise_adagrad_follows_its_formula():
    layer = de.DynamicEmbedding(20, optimizer=de.RowwiseAdagrad(0.3, initial_accumulator_value=0.2))
    rng = np.random.default_rng(0)
    rows, accumulators = rng.normal(size=(3, 20)), np.full((3, 1), 0.2)
    layer.table.assign([0, 1, 2], rows)
    for ids in ([0, 1, 1], [2, 0, 0], [1, 1, 1]):
        gradients, summed = rng.normal(size=(3, 20)), np.zeros((3, 20))
        step(layer, ids, gradients)
        np.add.at(summed, ids, gradients)
        accumulators += (summed**2).mean(axis=1, keepdims=True)
        rows -= 0.3 * summed / np.sqrt(accumulators + 1e-7)
    records = layer.table.records("rows", "slots")
    np.testing.assert_allclose(records["rows"], rows, atol=1e-5)
    np.testing.assert_allclose(records["slots"][:, 0], accumulators, rtol=1e-5)


def rows_only(**options):
    model = keras.Sequential([keras.Input((), dtype="int64"), de.DynamicEmbedding(32, name="ids", **options)])
    model.compile("sgd", "mse")
    return model


def stored_rows(folder):
    variables = tf.train.load_checkpoint(str(folder / "variables" / "variables"))
    return variables.get_tensor("tables/0/rows/.ATTRIBUTES/VARIABLE_VALUE")


def test_an_int8_export_is_a_quarter_the_size_and_close_for_rows_of_any_scale(tmp_path):
    model, rng = rows_only(), np.random.default_rng(0)
    rows = rng.normal(size=(1000, 32)) * np.geomspace(1e-6, 1e6, 1000)[:, None]
    model.layers[0].table.assign(range(1000), rows)
    de.export(model, tmp_path / "small", quantize="int8")
    de.export(model, tmp_path / "full")
    assert stored_rows(tmp_path / "small").nbytes / stored_rows(tmp_path / "full").nbytes < 0.26
    loaded = tf.saved_model.load(str(tmp_path / "small"))
    served = loaded.serve(np.arange(1001)).numpy()
    assert (np.abs(served[:-1] - rows).max(axis=1) <= np.abs(rows).max(axis=1) / 210).all()
    assert not served[-1].any()
    with pytest.raises(ValueError, match="serving only"):
        de.load_weights(model, tmp_path / "small")
    with pytest.raises(ValueError, match="include_optimizer"):
        de.export(model, tmp_path / "both", include_optimizer=True, quantize="int8")


@halves
def test_an_export_keeps_16_bit_rows_and_loads_back(value_dtype, tmp_path):
    model, again = (rows_only(value_dtype=value_dtype) for _ in range(2))
    model.fit(np.arange(40), np.ones((40, 32)), verbose=0)
    de.export(model, tmp_path)
    assert stored_rows(tmp_path).itemsize == 2
    loaded = tf.saved_model.load(str(tmp_path))
    served = loaded.serve(np.arange(50))
    np.testing.assert_array_equal(served, model(np.arange(50)))
    de.load_weights(again, tmp_path)
    assert model_state(again) == model_state(model)
    with pytest.raises(ValueError, match=f"{value_dtype} rows.*float32 rows"):
        de.load_weights(rows_only(), tmp_path)
