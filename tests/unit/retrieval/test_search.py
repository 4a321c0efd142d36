"""Exact and approximate search, against sorting in NumPy."""

import pickle

import numpy as np
import pandas as pd
from hypothesis import given, settings
from hypothesis import strategies as st
from support.retrieval import ranking

import martlet.models as mm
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
