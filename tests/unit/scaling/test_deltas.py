"""Deltas, and the state of limited tables through every kind of save."""

import pickle

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from support.scaling import model_state, step

import martlet.embeddings as de
import martlet.models as mm


def day(number, rows=200):
    """Some ids of the days before come back."""
    rng = np.random.default_rng(number)
    user, item = rng.integers(0, 60, (2, rows)) + 25 * number
    return pd.DataFrame({"user": user, "item": [f"é{n}" for n in item], "click": (user + item) % 2})


@pytest.fixture
def model():
    schema = mm.Schema.infer(day(0), user_id="user", item_id="item", targets=["click"])
    limits = {"min_count": 2, "max_size": 50, "eviction": {"item": "lfu"}, "ttl_steps": {"user": 6}}
    tables = mm.Embeddings(schema, dim=5, value_dtype={"item": "bfloat16"}, max_waiting=20, **limits)
    made = mm.Model(mm.InputBlock(schema, categorical=tables), mm.MLPBlock([4]), mm.BinaryOutput("click"))
    made.compile(de.RowwiseAdagrad(0.1, gradient_accumulation_steps=2), metrics=[])
    return train(made, 0)


def train(model, number):
    model.fit(day(number), batch_size=30, verbose=0)
    return model


def test_base_and_deltas_equal_the_live_model_and_only_in_order(model, tmp_path):
    with pytest.raises(ValueError, match="follows a full save"):
        model.save_delta(tmp_path / "early")
    model.save(tmp_path / "base.keras")
    for number, data in enumerate([1, 4, 0]):
        train(model, data).save_delta(tmp_path / f"{number}.delta")
    assert all(counts["evicted"] and counts["waiting"] for counts in de.table_statistics(model).values())

    follower = keras.models.load_model(tmp_path / "base.keras")
    follower.load_delta(tmp_path / "0.delta")
    (tmp_path / "cut.delta").write_bytes((tmp_path / "1.delta").read_bytes()[:-30])
    before = model_state(follower)
    for name, cause in {"2": "earlier delta is missing", "0": "already", "cut": "cut short"}.items():
        with pytest.raises(ValueError, match=f"{name}.delta.*{cause}"):
            follower.load_delta(tmp_path / f"{name}.delta")
    assert model_state(follower) == before
    follower.load_delta(tmp_path / "1.delta")
    follower.load_delta(tmp_path / "2.delta")
    assert model_state(follower) == model_state(model)
    assert model_state(train(follower, 2)) == model_state(train(model, 2))


def test_every_save_keeps_limits_counts_and_order(model, tmp_path):
    copies = [pickle.loads(pickle.dumps(model))]
    for name in ("m.keras", "m.martlet", "export"):
        model.save(tmp_path / name)
        copies.append(mm.Model.load(tmp_path / name))
    model.save_weights(tmp_path / "m.weights.h5")
    checkpoint = tf.train.Checkpoint(model)
    checkpoint.write(str(tmp_path / "tf"))
    saved, weights = model_state(model), model.get_weights()
    expected = model_state(train(model, 1))
    for copy in copies:
        assert model_state(copy) == saved
        assert copy.tables["item"].limits == model.tables["item"].limits
    assert model_state(train(copies[-1], 1)) == expected
    for restore in (
        lambda: model.load_weights(tmp_path / "m.weights.h5"),
        lambda: checkpoint.read(str(tmp_path / "tf")),
    ):
        restore()
        assert model_state(train(model, 1)) == expected
    model.set_weights(weights)
    assert model_state(model)["tables"] == saved["tables"]


def plain(key_dtype, **options):
    layer = de.DynamicEmbedding(3, key_dtype=key_dtype, name="ids", seed=0, **options)
    made = keras.Sequential([keras.Input((), dtype=key_dtype), layer])
    made.compile("sgd", "mse")
    return made, layer


actions = st.sampled_from(["train"] * 4 + ["delta"] * 2 + ["remove", "assign", "optimizer", "rewind"])


@settings(derandomize=True, deadline=None, max_examples=30)
@given(
    st.lists(st.tuples(actions, st.lists(st.integers(0, 15), min_size=1, max_size=8)), max_size=25),
    st.sampled_from(["int64", "string"]),
    st.sampled_from([1, 2]),
)
def test_deltas_follow_any_history(tmp_path_factory, history, key_dtype, min_count):
    folder = tmp_path_factory.mktemp("deltas")
    (live, layer), (follower, _) = (
        plain(key_dtype, min_count=min_count, max_size=6, max_waiting=4) for _ in "ab"
    )
    de.save_weights(live, folder / "base.martlet")
    de.load_weights(follower, folder / "base.martlet")
    earlier = live.get_weights()
    for action, numbers in [*history, ("delta", [])]:
        ids = ["x" * n for n in numbers] if key_dtype == "string" else numbers
        if action == "train":
            step(layer, ids)
        elif action == "remove":
            layer.table.remove(ids)
        elif action == "assign":
            layer.table.assign(ids[:1], np.ones((1, 3)))
        elif action == "optimizer":
            layer.anchor.optimizer = keras.optimizers.get("sgd" if len(ids) % 2 else "adagrad")
        elif action == "rewind":
            earlier, _ = live.get_weights(), live.set_weights(earlier)
        else:
            de.save_delta(live, folder / "delta")
            de.load_delta(follower, folder / "delta")
            assert model_state(follower) == model_state(live)


def test_a_delta_is_as_small_as_the_change_and_a_failed_one_loses_nothing(tmp_path):
    (live, layer), (follower, _) = plain("int64"), plain("int64")
    step(layer, np.arange(50_000))
    de.save_weights(live, tmp_path / "base.martlet")
    step(layer, np.arange(100))
    layer.table.remove(np.arange(40_000, 50_000))
    with pytest.raises(OSError):
        de.save_delta(live, tmp_path / "base.martlet" / "under_a_file")
    de.save_delta(live, tmp_path / "delta.martlet")
    assert (tmp_path / "delta.martlet").stat().st_size < 10_000 * 8 + 100 * 57 + 4000
    with pytest.raises(ValueError, match="holds a delta"):
        de.load_weights(follower, tmp_path / "delta.martlet")
    de.load_weights(follower, tmp_path / "base.martlet")
    de.load_delta(follower, tmp_path / "delta.martlet")
    assert model_state(follower) == model_state(live)
