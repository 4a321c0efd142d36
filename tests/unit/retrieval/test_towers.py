"""What retrieval models learn from, and what they refuse."""

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from support.retrieval import fitted, items_of, log, log_schema, users_of

import martlet.models as mm
from martlet.models.core import BatchContext

LOG = log()
SCHEMA, USERS, ITEMS = log_schema(LOG), users_of(LOG), items_of(LOG)


@pytest.fixture(autouse=True)
def seeded():
    keras.utils.set_random_seed(0)


def encoders(**options):
    tags = (mm.Tags.USER, mm.Tags.ITEM)
    towers = [mm.Encoder(SCHEMA.select_by_tag(tag), keras.layers.Dense(16)) for tag in tags]
    return mm.TwoTowerModel(*towers, **options)


def factors(**options):
    return mm.MatrixFactorizationModel(SCHEMA, 16, **options)


@pytest.mark.parametrize(
    ("make", "loss"),
    [
        (lambda: mm.TwoTowerModel(SCHEMA), None),
        (lambda: mm.TwoTowerModel(SCHEMA, mm.MLPBlock([32]), samplers=["popularity", "uniform"]), None),
        (lambda: encoders(schema=SCHEMA), keras.losses.CategoricalCrossentropy(label_smoothing=0.01)),
        (lambda: factors(similarity="dot", samplers=mm.UniformSampler(16)), "bpr"),
        (lambda: mm.YoutubeDNNRetrievalModel(SCHEMA), None),
    ],
)
def test_models_find_the_clicked_group(make, loss):
    ids = fitted(make(), LOG, loss=loss, rate=0.01, epochs=5).to_top_k_encoder(ITEMS).predict(USERS)[1]
    assert (ids // 10 == USERS.user.to_numpy()[:, None] % 10).mean() > 0.9


def test_only_positive_rows_count_in_memory_and_in_files(tmp_path):
    LOG.to_parquet(tmp_path / "log.parquet")
    clicks = LOG[LOG.click == 1].item.value_counts().sort_index()
    for model, data in [(factors(), tmp_path / "log.parquet"), (encoders(), mm.Dataset(LOG, SCHEMA))]:
        fitted(model, data, epochs=1)
        assert model.last.negatives.counts.to_series().tolist() == clicks.tolist()
        assert model.tables["item"].counts().tolist() == clicks.tolist()


def test_other_targets_need_a_choice_of_rows():
    rated = LOG.drop(columns="click").assign(stars=np.arange(len(LOG)) % 9 / 2)
    schema = log_schema(rated, targets=["stars"])
    with pytest.raises(ValueError, match=r"stars.*positives="):
        mm.TwoTowerModel(schema)
    model = fitted(mm.MatrixFactorizationModel(schema, 4, positives={"stars": 3.5}), rated, epochs=1)
    assert model.tables["user"].counts().sum() == (rated.stars >= 3.5).sum()


def test_faults_are_refused_by_name():
    with pytest.raises(ValueError, match=r"\['hour'\] belong neither"):
        mm.TwoTowerModel(log_schema(LOG.assign(hour=np.random.default_rng(0).random(len(LOG)))))
    with pytest.raises(ValueError, match="query tower reads 'item'"):
        mm.TwoTowerModel(mm.Encoder(SCHEMA), mm.Encoder(SCHEMA[["item"]]))
    with pytest.raises(ValueError, match="width 8 and items 4"):
        mm.TwoTowerModel(SCHEMA, mm.MLPBlock([8]), mm.MLPBlock([4])).predict(LOG)
    with pytest.raises(ValueError, match="logits_temperature"):
        factors(outputs=mm.ContrastiveOutput(), logits_temperature=0.1)
    with pytest.raises(ValueError, match="negative_samplers"):
        factors(negative_samplers="popular")
    with pytest.raises(ValueError, match="needs such a row"):
        mm.TwoTowerModel(SCHEMA).to_top_k_encoder()


def scored(head, queries, ids, candidates=None):
    inputs = queries if candidates is None else {"query": queries, "candidate": candidates}
    with BatchContext({}, {"item": tf.constant(ids, tf.int64)}):
        return head(inputs, training=True).numpy()


def test_in_batch_logits_are_corrected_and_have_no_accidental_hits():
    head = mm.ContrastiveOutput(schema=SCHEMA, logits_temperature=0.5)
    head.observe({"item": [7] * 6 + [3] * 3 + [5]})
    queries, items = np.random.default_rng(0).normal(size=(2, 3, 4)).astype("float32")
    logits = scored(head, queries, [7, 3, 7], items)
    shifts = -np.log(1 - (1 - np.array([0.6, 0.3, 0.6])) ** 3)
    full = queries @ items.T / 0.5 + shifts
    expected = [
        [full[0, 0], -655.04, full[0, 1]],
        [full[1, 1], full[1, 0], -655.04],
        [full[2, 2], -655.04, full[2, 1]],
    ]
    np.testing.assert_allclose(logits, expected, rtol=1e-5)
    served = head({"query": queries, "candidate": items})
    np.testing.assert_allclose(served[:, 0], (queries * items).sum(1), rtol=1e-5)


def test_the_popularity_correction_has_the_right_sign():
    correction = mm.PopularityLogitsCorrection({7: 0.5, 3: 0.1, 5: 0.4}, is_prob_distribution=True)
    head = mm.ContrastiveOutput(schema=SCHEMA, post=correction, store_negative_ids=True)
    zeros = np.zeros((2, 4), "float32")
    np.testing.assert_allclose(scored(head, zeros, [7, 3], zeros)[:, 0], [0.693, 2.303], atol=1e-3)


def test_mixed_samplers_draw_by_the_chances_that_correct_them():
    table = mm.EmbeddingTable(2, SCHEMA["item"], embeddings_initializer="zeros")
    head = mm.ContrastiveOutput(table, [mm.PopularitySampler(3, seed=1), mm.UniformSampler(2, seed=2)])
    ids, counts = np.array([90, -4, 17, 3]), np.array([70, 20, 9, 1])
    head.observe({"item": np.repeat(ids, counts)})
    chances = 1 - (1 - counts / 100) ** 3 * 0.75**2
    np.testing.assert_allclose(
        scored(head, np.zeros((4, 2), "float32"), ids)[:, 0], -np.log(chances), rtol=1e-4
    )
    draw = tf.function(lambda: head.negatives.draw(head.column, mm.Schema()).features["item"])
    np.testing.assert_allclose(np.mean([np.isin(ids, draw()) for _ in range(800)], 0), chances, atol=0.05)


def test_logq_helps_on_skewed_items():
    rng = np.random.default_rng(0)
    user, shares = rng.integers(100, size=12_000), 1 / np.arange(1, 101)
    frame = pd.DataFrame(
        {"user": user, "item": user % 2 * 100 + rng.choice(100, 12_000, p=shares / shares.sum())}
    )
    schema, recalls = mm.Schema.infer(frame, user_id="user", item_id="item"), []
    for corrected in (True, False):
        head = mm.ContrastiveOutput(logq_sampling_correction=corrected)
        model = fitted(
            mm.MatrixFactorizationModel(schema, 8, outputs=head), frame[:10_000], batch_size=32, epochs=2
        )
        recalls.append(model.to_top_k_encoder().evaluate(frame[10_000:], return_dict=True)["recall_at_10"])
    assert recalls[0] > 0.5 and recalls[0] > recalls[1] + 0.1


@pytest.mark.parametrize(
    "make", [lambda: factors(samplers="uniform"), lambda: mm.YoutubeDNNRetrievalModel(SCHEMA)]
)
def test_being_sampled_changes_neither_count_nor_recency(make):
    frame = LOG[LOG.click == 1].sort_values("item")
    table = fitted(make(), frame, epochs=1, batch_size=100, shuffle=False).tables["item"]
    count, seen, _ = table.records("counters")["counters"].T
    assert count.tolist() == frame.item.value_counts().sort_index().tolist()
    last_batch = (np.cumsum(count) - 1) // 100
    assert (seen - seen[0]).tolist() == (last_batch - last_batch[0]).tolist()


def test_rows_without_an_item_teach_nothing():
    frame = LOG[LOG.click == 1][:600].astype({"item": "Int64"})
    frame.loc[frame.index[::3], "item"] = pd.NA
    frame.loc[frame.index[::3], "user"] = 999
    model = fitted(mm.MatrixFactorizationModel(log_schema(LOG), 4, embeddings_initializers="ones"), frame)
    assert (model.tables["user"].lookup([999]) == 1).all()
    assert model.last.negatives.counts.to_series().sum() == 400


def test_a_history_shares_the_item_table_but_not_its_column():
    frame = LOG.assign(history=[[i // 10 * 10, i] for i in LOG.item])
    schema = log_schema(frame, user=["age", "history"])
    schema["history"] = schema["history"].with_properties({"domain": {"name": "item"}})
    for model in (mm.TwoTowerModel(schema), mm.YoutubeDNNRetrievalModel(schema)):
        assert set(model.query_encoder.serving_specs()) == {
            "user",
            "age",
            "history__values",
            "history__offsets",
        }
        assert [name for name in model.tables if "item" in name or "history" in name].count("item") == 1
        ids = (
            fitted(model, frame, epochs=1)
            .to_top_k_encoder(ITEMS)
            .predict(frame[:50], exclude_history=True)[1]
        )
        assert not any(set(row) & set(own) for row, own in zip(ids, frame.history, strict=False))


def test_a_tied_head_in_a_plain_model_scores_all_keys_in_order():
    frame = log(ids="string")[["user", "item"]]
    schema = mm.Schema.infer(frame, user_id="user", targets=["item"])
    head = mm.CategoricalOutput(table := mm.EmbeddingTable(8, schema["item"]))
    model = mm.Model(mm.InputBlock(schema), keras.layers.Dense(8), head, schema=schema)
    model.compile(keras.optimizers.Adam(0.02))
    model.fit(frame, epochs=6, verbose=0)
    logits = model.predict(frame)
    assert head.full_name == "item/categorical_output" and list(head.classes) == sorted(set(frame.item))
    top = mm.TopKEncoder.from_model(model)
    np.testing.assert_allclose(logits, top.query_encoder.predict(frame) @ table.to_df().T, atol=1e-5)
    own, ranked = model.evaluate(frame, return_dict=True, verbose=0), top.evaluate(frame, return_dict=True)
    assert own["recall_at_10"] > 0.6 and own["ndcg_at_10"] == pytest.approx(ranked["ndcg_at_10"], abs=1e-3)


def test_new_items_are_found_after_training_on(tmp_path):
    old, new = LOG[LOG.item < 50], LOG[LOG.item >= 30]
    fitted(factors(samplers=["in-batch", "uniform"]), old).save(tmp_path / "m.keras")
    model = keras.models.load_model(tmp_path / "m.keras")
    before = model.tables["item"].lookup(np.arange(30))
    model.fit(new, epochs=3, batch_size=128, verbose=0)
    np.testing.assert_array_equal(model.tables["item"].lookup(np.arange(30)), before)
    assert (model.to_top_k_encoder().predict({"user": [9]})[1] >= 90).mean() > 0.7


def test_in_batch_negatives_pair_users_with_other_rows_items():
    features, labels = mm.sample_batch(mm.Dataset(LOG, SCHEMA), 64, prepare_features=False)
    extended, new_labels = mm.InBatchNegatives(SCHEMA, 3, seed=0)(features, labels)
    rows = pd.DataFrame({name: extended[name] for name in ("user", "item", "age", "price")})[64:]
    assert 2.5 * np.sum(labels) < len(rows) <= 3 * np.sum(labels) and not np.any(new_labels[64:])
    np.testing.assert_allclose(
        rows[["age", "price"]], np.c_[20.5 + rows.user % 7, 0.3 * rows.item], rtol=1e-6
    )
    assert np.diff(extended["genres__offsets"])[64:].tolist() == (rows.item % 3).tolist()
    assert rows.merge(LOG[:64], on=["user", "item"]).empty


def test_a_ranker_learns_from_positives_alone():
    model = mm.DLRMModel(SCHEMA[["user", "item", "click"]], embedding_dim=8, top_block=mm.MLPBlock([16]))
    fitted(model, LOG[LOG.click == 1].drop(columns="click"), pre=mm.InBatchNegatives(SCHEMA, 2), epochs=5)
    assert keras.metrics.AUC()(LOG.click, model.predict(LOG)[:, 0]) > 0.95


def test_sample_weights_follow_the_rows_that_are_kept_and_added():
    ranker = mm.Model(mm.InBatchNegatives(SCHEMA, 2), mm.InputBlock(SCHEMA), mm.BinaryOutput("click"))
    for model in (ranker, factors()):
        model.compile("adam")
        model.fit(LOG, verbose=0)
        plain, tripled, of_positives = (
            model.evaluate(LOG, sample_weight=weights, verbose=0)[0]
            for weights in (None, np.full(len(LOG), 3), LOG.click)
        )
        assert tripled == pytest.approx(3 * plain, rel=1e-4)
        assert of_positives < plain if model is ranker else of_positives == pytest.approx(plain)


def test_to_target_moves_a_column():
    schema = mm.Schema([mm.ColumnSchema("a", "categorical", {"domain": {"max": 3}}), mm.ColumnSchema("b")])
    loader = mm.Loader(mm.Dataset({"a": [2, 0], "b": [0.5, 1]}, schema), 2, shuffle=False)
    loader = loader.map(mm.ToTarget(schema, "a", one_hot=True))
    features, labels = loader.peek()
    assert list(features) == ["b"] and labels.numpy().tolist() == [[0, 0, 1, 0], [1, 0, 0, 0]]
    assert mm.Tags.TARGET in loader.output_schema["a"].tags
