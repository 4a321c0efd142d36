"""Sequence models: what each step may see, and what they learn."""

import functools

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from support.cases_retrieval import CASES
from support.retrieval import fitted, sessions, sessions_schema

import martlet.models as mm
from martlet.models.blocks.sequences import HAS_LABEL, MASKED_STEPS
from martlet.models.core import BatchContext

SESSIONS = sessions()
SCHEMA = sessions_schema(SESSIONS)
BLOCKS = {masking: mm.TransformerBlock(8, masking=masking) for masking in ("causal", "masked", None)}
LENGTHS = st.lists(st.integers(0, 6), min_size=1, max_size=4)


@pytest.fixture(autouse=True)
def seeded():
    keras.utils.set_random_seed(0)


def steps(lengths, seed=0):
    values = np.random.default_rng(seed).normal(size=(sum(lengths), 8)).astype("float32")
    return tf.RaggedTensor.from_row_lengths(values, lengths)


@pytest.mark.parametrize("masking", BLOCKS)
@settings(max_examples=8)
@given(LENGTHS)
def test_padding_does_not_leak(masking, lengths):
    block, batch = BLOCKS[masking], steps(lengths)
    together = block(batch)
    for row in range(len(lengths)):
        np.testing.assert_allclose(block(batch[row : row + 1]).values, together[row], atol=1e-5)
    padded = batch.to_tensor(1e3, shape=[None, 7, 8])[:, ::-1]  # on the left, and with values that would show
    again = block(padded, mask=tf.sequence_mask(lengths, 7)[:, ::-1])
    np.testing.assert_allclose(again.values, block(batch[:, ::-1]).values, atol=1e-5)


def test_the_future_does_not_leak():
    batch = steps([6, 4])
    for length in range(1, 5):
        early = BLOCKS["causal"](batch[:, :length])
        np.testing.assert_allclose(early.values, BLOCKS["causal"](batch)[:, :length].values, atol=1e-5)
    assert not np.allclose(BLOCKS[None](batch[:, :2]).values, BLOCKS[None](batch)[:, :2].values, atol=1e-3)


def test_a_masked_step_does_not_leak_and_serving_appends_one():
    batch, hidden = steps([3]), tf.ragged.constant([[False, False, True]])
    other = tf.concat([batch[:, :2], steps([1], seed=1)], 1)
    with BatchContext({}, {MASKED_STEPS: hidden}):
        outputs = [BLOCKS["masked"](values).values for values in (batch, other)]
    np.testing.assert_array_equal(*outputs)
    np.testing.assert_allclose(BLOCKS["masked"](batch[:, :2]).values, outputs[0], atol=1e-6)


@pytest.mark.parametrize("masking_prob", [None, 0.3])
def test_random_sequences_cannot_be_predicted(masking_prob):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"item": [rng.integers(50, size=rng.integers(2, 9)) for _ in range(3000)]})
    model = mm.SASRecModel(mm.Schema.infer(frame, item_id="item"), 16, n_layer=1, masking_prob=masking_prob)
    model.compile(keras.optimizers.Adam(0.02))
    logs = model.fit(frame[:2500], validation_data=frame[2500:], batch_size=64, verbose=0).history
    assert logs["recall_at_10"][0] < 0.26 and logs["val_recall_at_10"][0] < 0.26  # Chance is 0.2.


@pytest.mark.parametrize("name", ["gru", "sasrec", "bert4rec", "youtube_dnn"])
def test_a_whole_batch_may_have_no_history(name):
    model, frame = CASES[name]()
    lists = [column.name for column in model.schema if column.is_list]
    short = [frame[:5].assign(**{c: [x[:n] for x in frame[c][:5]] for c in lists}) for n in (0, 1)]
    rows = pd.concat([frame[:5], *short])
    model.compile("adam", metrics=[])
    assert np.isfinite(model.fit(rows, batch_size=5, shuffle=False, verbose=0).history["loss"]).all()
    np.testing.assert_allclose(model.predict(rows, batch_size=5), model.predict(rows), atol=1e-5)


def batch_of(lengths):
    items = tf.RaggedTensor.from_row_lengths(tf.range(1, sum(lengths) + 1, dtype=tf.int64), lengths)
    return {
        "item": items,
        "seconds": tf.cast(items, tf.float32),
        "user": tf.range(len(lengths)),
    }, items.to_list()


@settings(max_examples=15)
@given(LENGTHS)
def test_transforms_cut_all_sequences_in_step(lengths):
    batch, rows = batch_of(lengths)
    features, labels = mm.SequencePredictNext(SCHEMA, "item")(batch, training=True)
    assert features["item"].to_list() == features["seconds"].to_list() == [row[:-1] for row in rows]
    assert labels["item"].to_list() == [row[1:] for row in rows] and features["user"] is batch["user"]

    for kind in (
        mm.SequencePredictLast,
        mm.SequencePredictRandom,
        mm.SequenceMaskLast,
        mm.SequenceMaskRandom,
    ):
        features, labels = kind(SCHEMA, mm.Tags.ITEM_ID)(batch, training=False)
        assert features["seconds"].to_list() == [row[:-1] for row in rows]
        assert labels["item"][labels[HAS_LABEL]].numpy().tolist() == [row[-1] for row in rows if len(row) > 1]

    features, labels = mm.SequencePredictRandom(SCHEMA, "item")(batch, training=True)
    for row, seen, label, counts in zip(
        rows, features["item"].to_list(), labels["item"], labels[HAS_LABEL], strict=True
    ):
        assert counts == (len(row) > 1) and (not counts or [*seen, label] == row[: len(seen) + 1])
    for row in mm.SequenceMaskRandom(SCHEMA, "item", 0.9)(batch, training=True)[1][MASKED_STEPS].to_list():
        assert any(row) == bool(row) and (len(row) < 2 or not all(row))


def by_hand(*blocks):
    embeddings = mm.Embeddings(SCHEMA[["user", "item"]], 16, sequence_combiner=None)
    broadcast = mm.BroadcastToSequence(SCHEMA[["user"]], SCHEMA[["item"]])
    inputs = mm.InputBlock(SCHEMA, embeddings, post=broadcast)
    return mm.Model(inputs, keras.layers.Dense(16), *blocks, mm.CategoricalOutput(embeddings["item"]))


def xlnet():
    block = mm.XLNetBlock(16, 2, 1)
    return by_hand(block), mm.SequenceMaskRandom(SCHEMA, "item", 0.3, transformer=block)


RECIPES = {
    "sasrec": lambda: (mm.SASRecModel(SCHEMA, 16, n_layer=1, max_length=4, features="seconds"), None),
    "masked": xlnet,
    "gru": lambda: (
        by_hand(keras.layers.GRU(16, return_sequences=True), mm.MLPBlock([16], "linear")),
        mm.SequencePredictNext(SCHEMA, "item"),
    ),
    "lstm": lambda: (
        by_hand(keras.layers.Bidirectional(keras.layers.LSTM(8))),
        mm.SequencePredictRandom(SCHEMA, "item"),
    ),
}


@pytest.mark.parametrize("name", RECIPES)
def test_models_learn_the_next_item(name):
    (model, pre), test = RECIPES[name](), sessions(200, seed=1).assign(user=-1)
    frame = sessions(1500).assign(user=-1, weight=2.0)
    fitted(model, frame, epochs=6, batch_size=64, pre=pre, validation_data=test, sample_weight="weight")
    top, known = mm.TopKEncoder.from_model(model, k=3), test[test.item.str.len() > 0]
    scores, ids = top.predict(known, exclude_history=True)
    assert np.mean([(row[-1] + 1) % 40 in found for row, found in zip(known.item, ids, strict=True)]) > 0.85
    assert not any(set(row) & set(found) for row, found in zip(known.item, ids, strict=True))
    np.testing.assert_allclose(
        top.predict(known[:20], batch_size=1, exclude_history=True)[0], scores[:20], atol=1e-4
    )

    long = test[test.item.str.len() > 1]
    earlier = long.assign(item=long.item.str[:-1], seconds=long.seconds.str[:-1])
    found = top.predict(earlier, exclude_history=True).identifiers
    hits = np.mean(found == np.array(long.item.str[-1].tolist())[:, None]) * 3
    assert top.evaluate(test, exclude_history=True, return_dict=True)["recall_at_3"] == pytest.approx(hits)


def test_models_that_would_see_their_labels_are_refused():
    both_ways = keras.layers.Bidirectional(keras.layers.GRU(8, return_sequences=True))
    forward, convolution = (
        keras.layers.GRU(16, return_sequences=True),
        keras.layers.Conv1D(16, 3, padding="same"),
    )
    for block, pre, message in [
        (mm.GPT2Block(16, 2, 1), None, "only learn to copy"),
        (mm.BertBlock(16, 2, 1), mm.SequencePredictNext(SCHEMA, "item"), "sees the next item"),
        (both_ways, mm.SequencePredictNext(SCHEMA, "item"), "Through Bidirectional"),
        (mm.GPT2Block(16, 2, 1), mm.SequenceMaskRandom(SCHEMA, "item"), "Nothing hides"),
        (
            mm.TransformerBlock(16, pre=forward, masking="masked"),
            mm.SequenceMaskRandom(SCHEMA, "item"),
            "GRU shows",
        ),
        (convolution, mm.SequencePredictNext(SCHEMA, "item"), "Through Conv1D"),
        (mm.SequenceAggregator(), mm.SequencePredictNext(SCHEMA, "item"), "one vector a row"),
    ]:
        with pytest.raises(ValueError, match=message):
            fitted(by_hand(block), SESSIONS, pre=pre)


def test_a_sequence_that_the_transform_leaves_whole_is_refused():
    model = mm.SASRecModel(SCHEMA, 8, n_layer=1, features="seconds")
    with pytest.raises(ValueError, match=r"reads \['seconds'\], which SequencePredictLast does not cut"):
        fitted(model, SESSIONS, pre=mm.SequencePredictLast(SCHEMA[["item"]], "item"))


ON_STEPS = {
    "causal": lambda: [keras.layers.Conv1D(4, 3, padding="causal")],
    "pooled": lambda: [
        keras.layers.GRU(4, return_sequences=True),
        keras.layers.SeparableConv1D(4, 3, padding="same"),
        keras.layers.GlobalMaxPooling1D(),
    ],
    "cell": lambda: [keras.layers.SpatialDropout1D(0.1), keras.layers.RNN(keras.layers.GRUCell(4))],
    "backwards": lambda: [keras.layers.LSTM(4, return_sequences=True, go_backwards=True)],
    "each step": lambda: [keras.layers.TimeDistributed(keras.layers.Dense(4))],
    "nested": lambda: [
        keras.Sequential([keras.layers.Bidirectional(keras.layers.GRU(4)), keras.layers.Dense(2)])
    ],
}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", ON_STEPS)
def test_keras_layers_treat_each_ragged_row_as_if_it_were_alone(name):
    layers, batch = ON_STEPS[name](), steps([5, 1, 3])
    together = mm.SequentialBlock(layers)({"item": batch})
    for row in range(3):
        alone = functools.reduce(lambda values, layer: layer(values), layers, batch[row][None])
        np.testing.assert_allclose(together[row], alone[0], atol=1e-5)


def test_a_shortcut_around_a_masked_transformer_is_explained():
    with pytest.raises(tf.errors.InvalidArgumentError, match="a shortcut cannot go around it"):
        mm.ResidualBlock(mm.TransformerBlock(8, masking="masked"))(steps([2, 3]))


def test_a_reloaded_head_still_shares_the_inputs_table(tmp_path):
    model = mm.SASRecModel(SCHEMA, 8, n_layer=1)
    model.compile("adam", metrics=[mm.TopKMetricsAggregator(mm.RecallAt(3), mm.NDCGAt(3))])
    model.fit(SESSIONS, verbose=0)
    model.save(tmp_path / "m.keras")
    twin = keras.models.load_model(tmp_path / "m.keras")
    assert twin.last.tables[0] is twin.query_encoder.first["categorical"]["item"]
    assert "ndcg_at_3" in twin.fit(SESSIONS, verbose=0).history
    twin.to_top_k_encoder(k=4).export(tmp_path / "top")
    serve = tf.saved_model.load(tmp_path / "top").signatures["serving_default"]
    served = serve(
        item__values=tf.constant([3, 4, 99], tf.int64), item__offsets=tf.constant([0, 3, 3], tf.int64)
    )
    expected = twin.to_top_k_encoder(k=4).predict({"item": [[3, 4, 99], []]})
    np.testing.assert_array_equal(served["identifiers"], expected.identifiers)


def test_pooling_leaves_out_padding():
    batch = tf.ragged.constant([[[1.0], [3.0]], [], [[-2.0]]], ragged_rank=1)
    expected = {
        "mean": [2, 0, -2],
        "sum": [4, 0, -2],
        "max": [3, 0, -2],
        "first": [1, 0, -2],
        "last": [3, 0, -2],
    }
    for combiner, values in expected.items():
        assert mm.SequenceAggregator(combiner)(batch)[:, 0].numpy().tolist() == values
