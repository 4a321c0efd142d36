"""Exact and approximate search, against sorting in NumPy."""

import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.retrieval import ranking

import martlet.models as mm
from martlet.models.retrieval import screening
from martlet.models.retrieval.search import Lists, Searcher


@settings(max_examples=150)
@given(st.integers(0, 10**6), st.integers(1, 300), st.integers(1, 40), st.booleans())
def test_exact_search_is_a_stable_sort_of_what_is_left(seed, count, k, ties):
    rng = np.random.default_rng(seed)
    queries, items = (rng.integers(-1, 2, (n, 3)) if ties else rng.normal(size=(n, 3)) for n in (25, count))
    queries, items, k = queries.astype("float32"), items.astype("float32"), min(k, count)
    excluded = [set(rng.choice(count, rng.choice([0, 3, 2 * count])).tolist()) for _ in queries]
    pairs = np.array([(row, p) for row, own in enumerate(excluded) for p in own], int).reshape(-1, 2)
    scores, found = Searcher(items).search(queries, k, Lists.of_pairs(*pairs.T, 25))
    assert found.tolist() == [(order + [-1] * k)[:k] for order in ranking(queries, items, excluded)]
    expected = np.where(found < 0, -np.inf, np.take_along_axis(queries @ items.T, found, 1))
    np.testing.assert_allclose(scores, expected, atol=1e-5)


def large_catalogue(kind, seed):
    rng = np.random.default_rng(seed)
    queries, items = (rng.normal(size=(n, 7)) for n in (300, 50_001))
    if kind == "negative":  # Padding with zeros would win.
        queries, items = np.abs(queries), -np.abs(items)
    if kind == "close":  # Clusters whose members differ by less than bfloat16 can tell.
        items = items[rng.integers(4000, size=len(items))] * (1 + 2e-3 * rng.normal(size=items.shape))
    if kind == "scales":
        items, queries = (x * 10 ** rng.uniform(-3, 1, (len(x), 1)) for x in (items, queries))
    if kind == "ties":
        queries, items = queries.round(), items.round()
    queries[0], queries[1], items[-1] = 0, queries[2], 3 * queries[2]
    return queries.astype("float32"), items.astype("float32")


KINDS = ["normal", "negative", "close", "scales", "ties"]


@pytest.mark.parametrize("kind", KINDS)
def test_screening_loses_none_of_the_best(kind):
    queries, items = large_catalogue(kind, 0)
    scores, found = screening.Screen(items).find(queries, 5)
    products, served = queries.astype(float) @ items.T, found[:, 0] >= 0
    assert served.sum() >= 100 and not served[0]
    assert all(len(set(row)) == 5 for row in found[served])
    expected = -np.sort(-products)[served, :5]
    np.testing.assert_allclose(np.take_along_axis(products, found, 1)[served], expected, rtol=2e-6)
    np.testing.assert_allclose(scores[served], expected, rtol=2e-6)


@pytest.mark.parametrize("kind", KINDS)
def test_a_screened_search_gives_what_faiss_gives(kind, monkeypatch):
    queries, items = large_catalogue(kind, 1)
    searcher = Searcher(items)
    best = np.argpartition(-queries @ items.T, 2)[:, :2]
    excluded = Lists.of_pairs(np.repeat(np.arange(300), 2), best.ravel(), 300)
    monkeypatch.setattr(screening, "multiplies_bfloat16", lambda: False)
    expected = searcher.search(queries, 10, excluded)
    monkeypatch.setattr(screening, "multiplies_bfloat16", lambda: True)
    assert screening.screening_pays(len(items), 300, 16)
    np.testing.assert_equal(searcher.search(queries, 10, excluded), expected)


def test_approximate_search_reaches_its_recall_and_survives_saving():
    rng = np.random.default_rng(0)
    centres = rng.normal(size=(50, 15))
    users, items = (centres[rng.integers(50, size=n)] + 0.4 * rng.normal(size=(n, 15)) for n in (600, 12_000))
    table = mm.EmbeddingTable.from_pretrained(users, name="user")
    candidates = pd.DataFrame(items).assign(item=np.arange(12_000) * 3)
    exact, rough = (
        mm.TopKEncoder(mm.Encoder(table), strategy, candidates, target="item")
        for strategy in ("exact", "approximate")
    )
    queries = {"user": np.arange(600)}
    best, found = exact.predict(queries).identifiers, rough.predict(queries).identifiers
    assert np.mean([np.isin(row, own).mean() for row, own in zip(best, found, strict=True)]) >= 0.95
    assert rough.index.effort[0] < np.sqrt(12_000) / 4
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(rough)).predict(queries).identifiers, found)

    # Excluding more than the nearest cells hold still fills the list.
    near = exact.predict({"user": [0]}, k=5000).identifiers
    left = rough.predict({"user": [0]}, exclude=near.tolist())
    assert np.isfinite(left.scores).all() and not np.isin(left.identifiers, near).any()
