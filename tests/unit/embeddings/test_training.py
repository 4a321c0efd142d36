"""Tables in plain Keras models and custom loops, under stock optimizers."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support.formulas import OPTIMIZERS, update_row
from support.state import table_state

import martlet.embeddings as de


def apply(layer, loss, optimizer=None):
    with tf.GradientTape() as tape:
        value = loss()
    (optimizer or keras.optimizers.SGD()).apply(tape.gradient(value, [layer.anchor]), [layer.anchor])


def counting_layer(rate=1.0):
    return de.DynamicEmbedding(2, "zeros", optimizer=keras.optimizers.SGD(rate), name="users")


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_key_gets_one_update_from_its_summed_gradients(name):
    rng, optimizer = np.random.default_rng(0), OPTIMIZERS[name]()
    layer = de.DynamicEmbedding(27, optimizer=optimizer)
    rows = layer(np.arange(12), training=True).numpy().astype(float)
    slots = [{} for _ in rows]
    for t in range(1, 7):
        ids, weights = rng.integers(0, 2 * t, 8), rng.normal(size=(8, 27)).astype("float32")
        apply(layer, lambda: tf.reduce_sum(tf.concat([layer(ids[:5]), layer(ids[5:])], 0) * weights))  # noqa: B023
        for key in np.unique(ids):
            rows[key] = update_row(optimizer, rows[key], weights[ids == key].sum(0), slots[key], t)
    np.testing.assert_allclose(layer.table.to_df(), rows[layer.table.keys()], atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("name", [*OPTIMIZERS, "default"])
def test_it_matches_keras_when_every_row_is_in_every_batch(name):
    make = OPTIMIZERS.get(name, keras.optimizers.Adam)
    layer, optimizer = de.DynamicEmbedding(5, optimizer=make() if name in OPTIMIZERS else None), make()
    dense = keras.Variable(layer(np.arange(4), training=True))
    for gradient in np.random.default_rng(0).normal(size=(4, 4, 5)).astype("float32"):
        apply(layer, lambda: tf.reduce_sum(layer(np.arange(4)) * gradient))  # noqa: B023
        optimizer.apply([tf.constant(gradient)], [dense])
    np.testing.assert_allclose(layer.table.to_df(), dense.numpy(), atol=1e-5, rtol=1e-4)


def test_large_batches_sum_in_batch_order_whatever_the_threads():
    rng, layer = np.random.default_rng(0), counting_layer()
    ids, weights = rng.zipf(1.2, 60_000), rng.normal(size=(60_000, 2)).astype("float32")
    apply(layer, lambda: -tf.reduce_sum(layer(ids) * weights))
    keys, inverse, counts = np.unique(ids, return_inverse=True, return_counts=True)
    sums = np.zeros((len(keys), 2), "float32")
    np.add.at(sums, inverse, weights)
    np.testing.assert_array_equal(layer.table.to_df(), sums)
    np.testing.assert_array_equal(layer.table.counts(), counts)


@pytest.mark.parametrize("wrap", [lambda f: f, tf.function])
def test_only_the_gradients_given_to_the_optimizer_count_with_their_scale(wrap):
    layer = counting_layer()

    @wrap
    def gradient(ids):
        with tf.GradientTape() as tape:
            loss = -tf.reduce_sum(layer(ids))
        return tape.gradient(loss, layer.anchor)

    gradient(tf.constant([9]))  # Looked at, and dropped.
    mean = (gradient(tf.constant([1, 2])) + gradient(tf.constant([2]))) / 2
    assert len(layer.table) == 0
    keras.optimizers.Adam().apply([mean], [layer.anchor])
    assert layer.table.to_df()["0"].to_dict() == {1: 0.5, 2: 1} and layer.table.step == 1


def test_a_schedule_runs_on_the_tables_own_step():
    layer = counting_layer(keras.optimizers.schedules.ExponentialDecay(1.0, 1, 0.5))
    for _ in range(3):
        apply(layer, lambda: -tf.reduce_sum(layer([1])))
    assert layer.table.lookup(1).tolist() == [1.75, 1.75]


def test_a_model_of_nothing_but_tables_learns():
    rng = np.random.default_rng(0)
    users, items = rng.integers(0, 20, (2, 4000))
    inputs = [keras.Input((), dtype="int64"), keras.Input((), dtype="int64")]
    sides = [de.DynamicEmbedding(4, optimizer=keras.optimizers.Adam(0.05))(ids) for ids in inputs]
    model = keras.Model(inputs, keras.layers.Dot(1)(sides))
    model.compile("sgd", "mse", steps_per_execution=5)
    assert not model.jit_compile and not model.layers[2].supports_jit
    labels = np.where(users % 2 == items % 2, 1.0, -1.0)
    assert model.fit([users, items], labels, batch_size=100, epochs=3, verbose=0).history["loss"][-1] < 0.02
    assert model.layers[2].table.step == 120


def test_a_frozen_layer_neither_changes_nor_grows():
    model = keras.Sequential(
        [keras.Input((), dtype="int64"), layer := counting_layer(), keras.layers.Dense(1)]
    )
    layer.table.assign([1], [[1, 2]])
    layer.trainable, before = False, table_state(layer.table)
    model.compile("sgd", "mse")
    model.fit(np.arange(8), np.ones(8), verbose=0)
    assert table_state(layer.table) == before


def test_a_gradient_that_is_not_finite_is_skipped_and_reported(capfd):
    layer = counting_layer()
    apply(layer, lambda: tf.reduce_sum(layer([1, 2]) * [[1.0], [np.inf]]))
    assert len(layer.table) == 0 and "'users' skipped a step" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD()), "loss scaling"),
        (lambda: keras.optimizers.SGD(loss_scale_factor=8), "loss_scale_factor"),
        (lambda: keras.optimizers.SGD(gradient_accumulation_steps=2), "gradient_accumulation_steps"),
        (lambda: keras.optimizers.SGD(global_clipnorm=1), "global_clipnorm"),
        (lambda: keras.optimizers.SGD(use_ema=True), "use_ema"),
    ],
)
def test_settings_that_a_table_cannot_honour_are_errors(optimizer, message):
    model = keras.Sequential([keras.Input((), dtype="int64"), counting_layer(), keras.layers.Dense(1)])
    model.compile(optimizer(), "mse")
    with pytest.raises(ValueError, match=f"'users' cannot train with {message}"):
        model.fit(np.arange(8), np.ones(8), verbose=0)


def test_other_ways_to_train_are_errors():
    with pytest.raises(ValueError, match="not Lion"):
        de.DynamicEmbedding(2, optimizer="lion")
    layer = counting_layer()
    with pytest.raises(ValueError, match="only through a Keras optimizer"):
        layer.anchor.assign_sub(np.ones(layer.anchor.shape))
    with pytest.raises(tf.errors.InvalidArgumentError, match="at most 255 times a step"):
        apply(layer, lambda: tf.add_n([layer([i]) for i in range(300)]))


@pytest.mark.parametrize("wrong", [123456789.0, np.nan])
def test_floats_that_keras_casts_are_refused_unless_exact(wrong):
    ids, layer = keras.Input((), dtype="int64"), de.DynamicEmbedding(2)
    model = keras.Model(ids, layer(ids))
    model.compile("sgd", "mse")
    model.fit(np.array([1.0, 2.0]), np.ones((2, 2)), verbose=0)
    with pytest.raises(tf.errors.InvalidArgumentError, match="the ids came as floats"):
        model.fit(np.array([3.0, wrong]), np.ones((2, 2)), verbose=0)
    assert layer.table.keys().tolist() == [1, 2]
