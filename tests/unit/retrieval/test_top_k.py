"""The top-k model: in memory, on the whole catalogue's metrics, saved and exported."""

import functools
import pickle

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from support.process import in_new_process
from support.retrieval import fitted, items_of, log, log_schema, mean_metrics, ranking, users_of
from support.serving import serve_all

import martlet.models as mm


class Trained:
    def __init__(self, ids):
        keras.utils.set_random_seed(0)
        self.log = log(ids=ids)
        self.schema, self.users, self.items = log_schema(self.log), users_of(self.log), items_of(self.log)
        self.model = fitted(mm.TwoTowerModel(self.schema, keras.layers.Dense(8)), self.log, epochs=2)
        self.queries = self.model.query_embeddings(self.users).compute()
        self.vectors = self.model.candidate_embeddings(self.items).compute().sort_index()
        self.keys = self.vectors.index.to_numpy()

    def top(self, **options):
        return self.model.to_top_k_encoder(self.items, **options)

    def lists(self, excluded=None):
        """Every user's ranking of the ids, without those in the given lists."""
        positions = excluded and [set(self.vectors.index.get_indexer(ids)) for ids in excluded]
        return [self.keys[order].tolist() for order in ranking(self.queries, self.vectors, positions)]

    def seen(self, rows):
        return [rows.item[rows.user == user].tolist() for user in self.users.user]


trained = functools.cache(Trained)


def test_conversion_leaves_the_weights_and_sorts_the_products():
    own = trained("int")
    before = own.model.get_weights()
    scores, ids = own.top().predict(own.users, batch_size=7)
    assert ids.tolist() == [order[:10] for order in own.lists()]
    np.testing.assert_allclose(scores, -np.sort(-(own.queries @ own.vectors.T), 1)[:, :10], atol=1e-6)
    by_hand = mm.TopKEncoder(own.model.query_encoder, candidates=own.model.candidate_embeddings(own.items))
    np.testing.assert_array_equal(by_hand.predict(own.users).identifiers, ids)
    assert all(np.array_equal(a, b) for a, b in zip(before, own.model.get_weights(), strict=True))


def test_lists_by_user_exclude_as_rows_do():
    own = trained("int")
    top, users = own.top(), own.users[::-1]
    seen = own.log.groupby("user").item.agg(list)
    expected = top.predict(users, exclude=own.log).identifiers
    for exclude in (seen, seen.to_dict(), own.log.set_index("user").item):
        np.testing.assert_array_equal(top.predict(users, exclude=exclude).identifiers, expected)
    rows, earlier = own.log[:300], own.log[300:]
    by_row = [earlier.item[earlier.user == user].tolist() for user in rows.user]
    assert top.evaluate(rows, exclude=by_row) == top.evaluate(rows, exclude=earlier)


@pytest.mark.parametrize("ids", ["string", "large", "uint64"])
def test_ids_k_and_exclusions_in_memory_reloaded_and_exported(ids, tmp_path):
    own, top = trained(ids), trained(ids).top(k=5)
    excluded = [own.lists()[row][:count] for row, count in enumerate([0, 3, 95])] + [[]] * 197
    expected = [(order + [top.padding_id] * 10)[:10] for order in own.lists(excluded)]
    assert top.padding_id not in own.keys.tolist()
    top.save(tmp_path / "top.keras")
    top.export(tmp_path / "top")
    twins = [keras.models.load_model(tmp_path / "top.keras"), mm.Model.load(tmp_path / "top")]
    for twin in (top, pickle.loads(pickle.dumps(top)), *twins):
        scores, found = twin.predict(own.users, k=10, exclude=excluded)
        assert found.tolist() == expected and np.isneginf(scores).sum() == 5
    assert top.predict(own.users).identifiers.tolist() == [order[:5] for order in own.lists()]
    assert top.predict(own.users, k=1000).identifiers.tolist() == own.lists()

    lists = tf.ragged.constant(excluded[:3], top.index.rows.key_type)
    inputs = {"user": tf.constant(own.users.user[:3]), "age": tf.constant(own.users.age[:3], tf.float32)}
    served = tf.saved_model.load(tmp_path / "top").signatures["recommend"](
        **inputs, k=tf.constant(10), exclude__values=lists.values, exclude__offsets=lists.row_splits
    )
    for result in (served, top(inputs, k=10, exclude=lists)._asdict()):
        found = result["identifiers"].numpy()
        assert (np.vectorize(bytes.decode)(found) if ids == "string" else found).tolist() == expected[:3]
        np.testing.assert_allclose(result["scores"], scores[:3], atol=1e-5)


def test_exports_serve_with_only_tensorflow(tmp_path):
    own, top = trained("large"), trained("large").top(k=5)
    top.export(tmp_path / "before")
    top.compile(metrics=[mm.RecallAt(3)])
    top.export(tmp_path / "after")
    own.model.query_encoder.export(tmp_path / "tower")
    rows = {"before": 1, "after": 7, "tower": 7}
    requests = {name: (tmp_path / name, own.users[:count].to_dict("list")) for name, count in rows.items()}
    served = in_new_process(serve_all, requests)
    for name in ("before", "after"):
        scores, ids = top.predict(own.users[: rows[name]])
        np.testing.assert_array_equal(served[name]["identifiers"], ids)
        np.testing.assert_allclose(served[name]["scores"], scores, atol=1e-5)
    np.testing.assert_allclose(served["tower"]["embedding"], own.queries[:7], atol=1e-5)
    assert list(mm.Model.load(tmp_path / "after").evaluate(own.log, return_dict=True)) == ["recall_at_3"]
    tower = pickle.loads(pickle.dumps(own.model.candidate_encoder))
    pd.testing.assert_frame_equal(tower.encode(own.items).compute().sort_index(), own.vectors)


@pytest.mark.parametrize("average", ["rows", "users"])
def test_catalogue_metrics_match_numpy_however_they_are_run(average):
    own, top = trained("string"), trained("string").top()
    seen, test = own.log[:800], log(1500, "string", seed=1)
    test.loc[:20, "item"] = "never seen"
    lists = dict(zip(own.users.user, own.lists(own.seen(seen)), strict=True))
    clicks = test[test.click == 1]
    wanted = clicks.groupby("user").item.agg(set).items()
    cases = list(wanted if average == "users" else zip(clicks.user, ({i} for i in clicks.item), strict=True))
    expected = mean_metrics([(lists[user], items) for user, items in cases], 7)
    listed = [item for user, _ in cases for item in lists[user][:7]]
    shares = own.log[own.log.click == 1].item.value_counts(normalize=True)
    expected |= {"item_coverage_at_7": len(set(listed)) / 100, "novelty_at_7": -np.log(shares[listed]).mean()}

    loader = mm.Loader(mm.Dataset(test, own.schema), 100).map(mm.ToTarget(own.schema, "item"))
    for data, batch_size, eager in [
        (test, 16, False),
        (test, 1024, False),
        (test, 1024, True),
        (loader, None, False),
    ]:
        top.query_encoder.run_eagerly = eager
        results = top.evaluate(data, batch_size, k=7, average=average, exclude=seen, return_dict=True)
        assert results == pytest.approx(expected, rel=1e-5)


def test_ties_go_by_id_whatever_the_order_of_the_candidates(tmp_path):
    own = trained("int")
    same = pd.DataFrame(np.ones((100, 8))).assign(item=np.random.default_rng(0).permutation(100) - 50)
    top = own.model.to_top_k_encoder(same, k=3)
    assert top.predict(own.users[:2])[1].tolist() == [[-50, -49, -48]] * 2 and top.padding_id == -51
    top.export(tmp_path / "top")
    serve = tf.saved_model.load(tmp_path / "top").signatures["serving_default"]
    assert serve(user=tf.constant([1], tf.int64), age=tf.constant([2.0]))["identifiers"][0, 0] == -50


def test_the_catalogue_is_encoded_once_and_never_by_fit():
    rows = []

    class Counting(keras.Layer):
        def call(self, inputs):
            tf.numpy_function(lambda count: rows.append(int(count)), [tf.shape(inputs)[0]], [])
            return inputs

    own = trained("int")
    item_tower = mm.SequentialBlock(keras.layers.Dense(4), Counting())
    model = mm.TwoTowerModel(own.schema, keras.layers.Dense(4), item_tower, positives="all")
    model.ensure_built()
    rows.clear()
    fitted(model, own.log[:300], epochs=1, validation_data=own.log[:100])
    assert sum(rows) == 400
    model.evaluate(own.log, batch_size=16, item_corpus=own.items)
    assert sum(rows) == 500


def test_batch_predict_writes_every_user_in_order(tmp_path, monkeypatch):
    monkeypatch.setattr("martlet.models.retrieval.queries._MOST_ROWS", 64)
    own = trained("large")
    seen = pd.concat([own.log, own.items[2:].assign(user=own.users.user[0])])[["user", "item"]]
    own.top(k=3).batch_predict(own.users, batch_size=64, exclude=seen).to_parquet(tmp_path / "all.parquet")
    rows = mm.Dataset(tmp_path / "all.parquet").to_arrow().to_pydict()
    assert list(rows) == ["user", "age", "score_0", "score_1", "score_2", "id_0", "id_1", "id_2"]
    assert rows["user"] == own.users.user.tolist() and rows["score_2"][0] is None
    assert rows["id_2"] == [(order + [None] * 3)[2] for order in own.lists(own.seen(seen))]


def test_it_is_a_snapshot_until_refreshed():
    own = trained("int")
    model = pickle.loads(pickle.dumps(own.model))
    top = model.to_top_k_encoder(own.items)
    before = top.predict(own.users)
    model.fit(own.log, verbose=0)
    np.testing.assert_array_equal(top.predict(own.users).scores, before.scores)
    reloaded, few = pickle.loads(pickle.dumps(top)), own.items[:30]
    top.refresh(few)
    with pytest.raises(ValueError, match="model="):
        reloaded.refresh(few)
    reloaded.refresh(few, model)
    for twin in (top, reloaded):
        np.testing.assert_array_equal(twin.predict(own.users), model.to_top_k_encoder(few).predict(own.users))


def test_two_stages():
    own = trained("string")
    rows = own.top().ranking_rows(own.users, own.items, k=4, exclude=own.log[:500])
    assert rows.item.tolist() == [item for order in own.lists(own.seen(own.log[:500])) for item in order[:4]]
    assert rows.user.tolist() == own.users.user.repeat(4).tolist() and rows.retrieval_rank[:5].tolist() == [
        1,
        2,
        3,
        4,
        1,
    ]
    assert rows.price.tolist() == own.items.set_index("item").price[rows.item].tolist()
    assert mm.DCNModel(own.schema).predict(rows).shape == (800, 1)
    with pytest.raises(ValueError, match="no row for 'item'"):
        own.top().ranking_rows(own.users, own.items[:5])


def test_validation_on_the_catalogue_is_logged():
    own = trained("int")
    model = mm.MatrixFactorizationModel(own.schema, 8)
    fitted(model, own.log[:4000], epochs=2, callbacks=[mm.TopKValidation(own.log[4000:], k=5)])
    final = model.to_top_k_encoder(k=5).evaluate(own.log[4000:], return_dict=True)["ndcg_at_5"]
    first, last = model.history.history["val_catalogue_ndcg_at_5"]
    assert first < last == final
    assert model.query_embeddings().compute().index.tolist() == list(range(200))


def test_bad_requests_are_named():
    own, top = trained("int"), trained("int").top()
    for call, message in [
        (lambda: own.model.to_top_k_encoder(own.log), "more than once"),
        (lambda: own.top(strategy="fast"), "strategy"),
        (lambda: own.top(recall=0.9), "recall"),
        (lambda: top.predict(own.users, k=0), "`k`"),
        (lambda: top.predict(own.users[["user"]]), "'age'"),
        (lambda: top.predict(own.users, exclude=[[1]]), "each of the 200"),
        (lambda: top.predict(own.users, exclude=own.log.astype({"item": str})), "'item'"),
        (lambda: top.predict(own.users, exclude_history=True), "exclude_history"),
        (lambda: top.evaluate(own.users), "'item'"),
        (lambda: top.compile(metrics=["auc"]), "RecallAt"),
        (lambda: top.fit(own.log), "cannot be fitted"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert top.predict(own.users, exclude=own.log[:0])[1].tolist() == top.predict(own.users)[1].tolist()
