from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from support.state import table_state

import martlet.embeddings as de
from martlet.embeddings import native
from martlet.embeddings.interaction import stock_dot_interaction

POOL = {
    "sum": lambda rows: tf.reduce_sum(rows, 0),
    "mean": lambda rows: tf.reduce_mean(rows, 0),
    "sqrtn": lambda rows: tf.reduce_sum(rows, 0) / len(rows) ** 0.5,
    "max": lambda rows: tf.reduce_max(rows, 0),
}


def filled(dim, size=10, **options):
    layer = de.DynamicEmbedding(dim, optimizer=keras.optimizers.SGD(1.0), **options)
    rows = np.random.default_rng(dim).normal(size=(size, dim)).astype("float32")
    layer.table.assign(np.arange(size), rows)
    return layer, rows


def step(layers, loss):
    variables = [variable for layer in layers for variable in layer.trainable_variables]
    with tf.GradientTape() as tape:
        value = loss()
    keras.optimizers.SGD().apply(tape.gradient(value, variables), variables)


@pytest.mark.parametrize("combiner", POOL)
@given(
    bags=st.lists(st.lists(st.integers(0, 9), max_size=4), min_size=1, max_size=5),
    dim=st.sampled_from([1, 9, 35]),
)
def test_ragged_sparse_padded_and_masked_lists_pool_and_train_alike(combiner, bags, dim):
    dense = tf.Variable(filled(dim)[1])
    weights = np.random.default_rng(0).normal(size=(len(bags), dim)).astype("float32")
    with tf.GradientTape() as tape:
        expected = tf.stack([POOL[combiner](tf.gather(dense, bag)) if bag else 0 * dense[0] for bag in bags])
        loss = tf.reduce_sum(expected * weights)
    trained = dense - tf.convert_to_tensor(tape.gradient(loss, dense))

    ragged = tf.ragged.constant(bags, tf.int32, ragged_rank=1)
    padded = ragged.to_tensor(-1)
    for ids, options, mask in [
        (ragged, {}, None),
        (ragged.to_sparse(), {}, None),
        (padded, {"padding_id": -1}, None),
        (padded, {}, padded >= 0),
    ]:
        layer, _ = filled(dim, combiner=combiner, **options)
        np.testing.assert_allclose(layer(ids, mask=mask), expected, atol=1e-5)
        step([layer], lambda: tf.reduce_sum(layer(ids, mask=mask) * weights))  # noqa: B023
        np.testing.assert_allclose(layer.table.to_df(), trained, atol=1e-5)


def test_ids_keep_their_shape():
    layer, rows = filled(3)
    for shape in [(), (4,), (0,), (2, 3), (2, 1, 3)]:
        ids = np.random.default_rng(0).integers(0, 10, shape)
        np.testing.assert_array_equal(layer(ids), rows[ids])
    nested = layer(tf.ragged.constant([[[1], [2, 3]], []]))
    assert nested.to_list() == [[rows[[1]].tolist(), rows[[2, 3]].tolist()], []]
    sparse = layer(tf.SparseTensor([[1, 0]], [7], [2, 2])).numpy()
    assert (sparse[1, 0] == rows[7]).all() and np.count_nonzero(sparse) == 3
    cube = np.arange(8).reshape(2, 2, 2) + 1
    for ids in (cube, tf.sparse.from_dense(cube), tf.RaggedTensor.from_tensor(cube)):
        pooled = filled(3, combiner="sum")[0](ids)
        np.testing.assert_allclose(getattr(pooled, "to_list", pooled.numpy)(), rows[cube].sum(2), atol=1e-6)


def test_one_op_serves_mixed_widths_key_types_and_a_shared_table():
    (narrow, narrow_rows), (wide, wide_rows), text = filled(3), filled(17), de.DynamicEmbedding(2)
    text.table.assign(["a", "long enough not to be stored inline"], [[1, 2], [3, 4]])
    features = [
        de.Feature(narrow, tf.constant([1, 2], tf.uint8)),
        de.Feature(wide, tf.ragged.constant([[1, 2], []]), "sum"),
        de.Feature(text, tf.constant(["long enough not to be stored inline", "b"])),
        de.Feature(narrow, tf.constant([4, 4], tf.uint64)),
    ]
    function = tf.function(lambda: de.lookup(features, concat=True))
    assert [op.type for op in function.get_concrete_function().graph.get_operations()].count(
        "MartletLookup"
    ) == 1
    pooled = [wide_rows[1] + wide_rows[2], np.zeros(17)]
    expected = np.hstack([narrow_rows[[1, 2]], pooled, [[3, 4], [0, 0]], narrow_rows[[4, 4]]])
    np.testing.assert_allclose(function(), expected, atol=1e-6)


def test_a_lookup_changes_nothing_and_a_new_row_depends_on_seed_and_key_alone():
    layer = de.DynamicEmbedding(8, seed=1)
    ids = [2**53, 2**53 + 1, -1, 2**53]
    fresh, before = layer(ids, training=True).numpy(), table_state(layer.table)
    assert (fresh[0] == fresh[3]).all() and len({row.tobytes() for row in fresh}) == 3
    assert not layer(ids, training=False).numpy().any()
    assert table_state(layer.table) == before and len(layer.table) == 0
    assert (de.DynamicEmbedding(8, seed=1)(ids[::-1], training=True).numpy()[::-1] == fresh).all()
    assert (de.DynamicEmbedding(8, seed=2)(ids, training=True).numpy() != fresh).all()
    step([layer], lambda: 0 * tf.reduce_sum(layer(ids)))
    assert (layer.table.lookup(ids) == fresh).all() and layer.table.counts().tolist() == [1, 2, 1]


@pytest.mark.parametrize(
    "initializer",
    [
        "uniform",
        keras.initializers.RandomUniform(1, 3),
        keras.initializers.RandomNormal(1, 2),
        "truncated_normal",
        keras.initializers.Constant(0.5),
    ],
)
def test_new_rows_follow_the_initializers_law(initializer):
    rows = de.DynamicEmbedding(20, initializer, seed=0)(np.arange(5000), training=True).numpy()
    keras.utils.set_random_seed(0)
    reference, shares = (
        np.asarray(keras.initializers.get(initializer)(rows.shape)),
        [0.01, 0.2, 0.5, 0.8, 0.99],
    )
    np.testing.assert_allclose(
        np.quantile(rows, shares), np.quantile(reference, shares), atol=0.06 * reference.std()
    )
    if reference.std():
        assert np.abs(np.corrcoef(np.hstack([rows[1:], rows[:-1]]).T) - np.eye(40)).max() < 0.07


def test_a_missing_id_has_a_row_of_its_own():
    layer, rows = filled(2)
    feature = de.Feature(layer, tf.constant([0, 0, 5]), missing=tf.constant([False, True, True]))
    step([layer], lambda: tf.reduce_sum(de.lookup([feature])[0][1:]))
    found = de.lookup([feature])[0].numpy()
    assert (found[1] == found[2]).all() and np.allclose(found[1], -2, atol=0.05)
    np.testing.assert_array_equal(layer.table.to_df(), rows)
    assert not layer([99]).numpy().any()


def test_padding_makes_a_keras_mask():
    layer, lstm = filled(4, padding_id=0)[0], keras.layers.LSTM(2)
    np.testing.assert_allclose(
        lstm(layer(np.array([[1, 2, 0, 0]]))), lstm(layer(np.array([[1, 2]]))), atol=1e-6
    )


def test_lookups_from_many_threads_during_training_see_whole_steps():
    layer = de.DynamicEmbedding(16, "zeros", optimizer=keras.optimizers.SGD(1.0))
    ids = tf.range(20_000)

    def work(task):
        if task % 4 == 0:
            return step([layer], lambda: -tf.reduce_sum(layer(ids)))
        assert len(np.unique(layer(ids))) == 1

    layer(ids)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(40)))
    assert (layer.table.lookup(ids) == 10).all()


def test_ids_that_could_collide_are_refused():
    layer = filled(2, name="users")[0]
    with pytest.raises(ValueError, match="users: ids must be integers or strings"):
        layer(tf.constant([1.0]))
    with pytest.raises(ValueError, match="dtype='int64'"):
        layer(keras.Input(()))
    with pytest.raises(tf.errors.InvalidArgumentError, match="users: an id is out of range"):
        layer(tf.constant([2**64 - 1], tf.uint64))


@pytest.mark.parametrize("offsets", [[0], [1, 2], [0, 3], [0, 2, 1, 2], [0, -1, 2]])
def test_bad_offsets_are_an_error_and_no_crash(offsets):
    ids = tf.RaggedTensor.from_row_splits([1, 2], tf.constant(offsets, tf.int64), validate=False)
    with pytest.raises(tf.errors.InvalidArgumentError, match="tags: offsets must rise"):
        de.lookup([de.Feature(filled(2)[0], ids, "sum", name="tags")])


def test_a_stale_handle_is_an_error_and_no_crash():
    with pytest.raises(tf.errors.InvalidArgumentError, match="no longer exists"):
        native.ops.martlet_step(table=12345)


@given(st.lists(st.integers(0, 20), min_size=1, max_size=3), st.integers(1, 40), st.booleans(), st.booleans())
def test_the_dot_kernel_matches_stock_ops(counts, dim, keep_first, self_interaction):
    rng = np.random.default_rng(dim)
    parts = [tf.constant(rng.normal(size=(70, n, dim) if n else (70, dim)), tf.float32) for n in counts]
    results = []
    for interact in (de.dot_interaction, stock_dot_interaction):
        with tf.GradientTape() as tape:
            tape.watch(parts)
            dots = interact(parts, keep_first, self_interaction)
            loss = tf.reduce_sum(dots * np.linspace(-1, 1, dots.shape[1]))
        results.append([dots, *tape.gradient(loss, parts)])
    for ours, stock in zip(*results, strict=True):
        np.testing.assert_allclose(ours, stock, atol=1e-4, rtol=1e-4)
