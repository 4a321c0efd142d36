"""Top-k metrics and ranking losses, against NumPy."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from support.retrieval import mean_metrics

import martlet.models as mm
from martlet.models.outputs.losses import candidate_loss
from martlet.models.outputs.ranked import MIN_FLOAT, rank_in_catalogue, rank_sampled


@given(st.integers(0, 10**6), st.integers(1, 15), st.integers(2, 12))
def test_metrics_match_the_textbook_and_ties_count_against_the_relevant(seed, k, width):
    rng = np.random.default_rng(seed)
    scores, labels = rng.integers(4, size=(6, width)).astype("float32"), rng.random((6, width)) < 0.3
    labels[:, rng.integers(width)] = True
    metric = mm.TopKMetricsAggregator(*mm.TopKMetricsAggregator.default_metrics([k]))
    for part in (slice(0, 2), slice(2, 6)):
        metric.update_state(labels[part].astype("float32"), scores[part])
    cases = [
        (np.lexsort((row, -own)), set(np.flatnonzero(row))) for row, own in zip(labels, scores, strict=True)
    ]
    assert {name: float(x) for name, x in metric.result().items()} == pytest.approx(mean_metrics(cases, k))


def test_options_of_the_metrics():
    labels, scores = [[1.0, 0, 1, 1]], [[0.0, 1, 2, 3]]
    assert float(mm.RecallAt(2)(labels, scores)) == pytest.approx(2 / 3)
    assert float(mm.RecallAt(2, capped=True)(labels, scores)) == 1
    assert float(mm.PrecisionAt(2, pre_sorted=True)(labels, scores)) == 0.5
    assert float(mm.MRRAt(3)([1, 3], scores * 2, sample_weight=[3.0, 1.0])) == pytest.approx(0.5)


def test_coverage_and_novelty_of_a_dense_head():
    scores = np.array([[9, 8, 0, 0, 0], [0, 9, 8, 0, 0]], "float32")
    assert float(mm.ItemCoverageAt(k=2)(None, scores)) == pytest.approx(3 / 5)
    novelty = keras.metrics.get(keras.metrics.serialize(mm.NoveltyAt([4, 2, 1, 1, 0], k=2)))
    assert float(novelty(None, scores)) == pytest.approx(-np.log([4 / 8, 2 / 8, 2 / 8, 1 / 8]).mean())


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x):
    return np.exp(x) / np.exp(x).sum()


FORMULAS = {
    "ce": lambda p, n: -np.log(softmax(np.r_[p, n])[0]),
    "sparse_categorical_crossentropy": lambda p, n: -np.log(softmax(np.r_[p, n])[0]),
    "bpr": lambda p, n: -np.log(sigmoid(p - n)).mean(),
    "logistic": lambda p, n: np.log1p(np.exp(n - p)).mean(),
    "hinge": lambda p, n: np.maximum(0, 1 + n - p).mean(),
    "bpr-max": lambda p, n: -np.log(softmax(n) @ sigmoid(p - n)) + softmax(n) @ n**2,
    "top1": lambda p, n: (sigmoid(n - p) + sigmoid(n**2)).mean(),
    "top1_v2": lambda p, n: (sigmoid(n - p) + sigmoid(n**2)).mean() - sigmoid(p**2) / len(n),
    "top1-max": lambda p, n: softmax(n) @ (sigmoid(n - p) + sigmoid(n**2)),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_losses_match_their_papers_and_leave_out_accidental_hits(name):
    scores = np.random.default_rng(0).normal(size=(3, 6)).astype("float32")
    expected = np.mean([FORMULAS[name](row[2], row[[0, 1, 3, 4]]) for row in scores])
    scores[:, 5] = MIN_FLOAT
    loss = keras.losses.get(keras.losses.serialize(candidate_loss(name)))
    assert float(loss(np.eye(6)[[2, 2, 2]], scores)) == pytest.approx(expected, rel=1e-5)


def test_the_short_way_has_the_stock_loss_and_gradient():
    logits = tf.constant(np.random.default_rng(0).normal(size=(5, 7)) * 30, tf.float32)
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(logits)
        ranked = rank_sampled(logits[:, 0], logits[:, 1:])
        ours, stock = ranked.cross_entropy, -tf.nn.log_softmax(logits)[:, 0]
    np.testing.assert_allclose(ours, stock, atol=1e-4)
    np.testing.assert_allclose(tape.gradient(ours, logits), tape.gradient(stock, logits), atol=1e-6)
    np.testing.assert_array_equal(ranked.rank, (logits[:, 1:] >= logits[:, :1]).numpy().sum(1))


def test_ranking_a_catalogue_in_parts(monkeypatch):
    monkeypatch.setattr("martlet.models.outputs.ranked._MOST_SCORES", 20)
    rng = np.random.default_rng(0)
    queries, items = (rng.integers(-1, 2, size=(n, 3)).astype("float32") for n in (7, 9))
    positions = np.r_[rng.integers(9, size=6), -1]
    ranked = rank_in_catalogue(tf.constant(queries), tf.constant(items), tf.constant(positions))
    scores = queries @ items.T
    places = np.argsort(np.argsort(-scores, 1, kind="stable"), 1)[np.arange(6), positions[:6]]
    assert ranked.rank.numpy()[:6].tolist() == places.tolist() and ranked.rank[6] > 10**6
    expected = [-np.log(softmax(row)[own]) for row, own in zip(scores[:6], positions, strict=False)]
    np.testing.assert_allclose(ranked.cross_entropy[:6], expected, rtol=1e-5)
