import copy
import pickle

import cloudpickle
import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from support import notebook
from support.doors import MODELS, make, rows, schema, train
from support.process import in_new_process
from support.state import full_state

import martlet.embeddings as de
import martlet.models as mm


def test_a_notebooks_blocks_and_functions_survive_cloudpickle():
    model = notebook.run_cell()
    train(model)
    assert full_state(copy.deepcopy(model)) == full_state(model)
    arrived = in_new_process(notebook.train_on, cloudpickle.dumps(model))
    train(model, day=1)
    assert arrived == (full_state(model), model.predict(rows()).tolist())


def test_loading_a_file_runs_no_code_from_it(tmp_path):
    model = mm.Model(mm.InputBlock(schema()), keras.layers.Lambda(lambda x: 2 * x), mm.BinaryOutput("click"))
    for name in ("m.keras", "export"):
        model.save(tmp_path / name)
        with pytest.raises(ValueError, match="safe_mode"):
            mm.Model.load(tmp_path / name)


@pytest.mark.parametrize("state", ["unbuilt", "uncompiled", "frozen"])
def test_models_save_in_any_state(state, tmp_path):
    model = MODELS["martlet"]() if state == "unbuilt" else make("martlet")
    if state != "unbuilt":
        train(model)
    if state == "uncompiled":
        model.save(tmp_path / "compiled.keras")
        model = mm.Model.load(tmp_path / "compiled.keras", compile=False)
        assert not model.compiled and len(model.tables["user"]) == 40
    model.trainable = state != "frozen"
    copies = [pickle.loads(pickle.dumps(model))]
    for name in ("m.keras", "export"):
        model.save(tmp_path / name)
        copies.append(mm.Model.load(tmp_path / name))
    for loaded in copies:
        assert full_state(loaded) == full_state(model) and loaded.trainable == model.trainable


def test_a_shared_table_stays_shared_and_is_stored_once(tmp_path):
    model = make("martlet")
    train(model)
    table = model.tables["items"]
    table.assign(np.arange(50_000).astype(str), np.random.default_rng(0).random((50_000, table.dim)))
    row_bytes = 50_000 * table.dim * 4
    model.save(tmp_path / "m.keras")
    model.export(tmp_path / "full")
    model.export(tmp_path / "slim", include_optimizer=False)

    def copies_of_the_rows(name):
        return sum(p.stat().st_size for p in [tmp_path / name, *(tmp_path / name).rglob("*")]) // row_bytes

    assert [copies_of_the_rows(name) for name in ("m.keras", "full", "slim")] == [
        3,
        4,
        1,
    ]  # With Adam's slots.
    embeddings = mm.Model.load(tmp_path / "full").first["categorical"]
    assert embeddings["item"] is embeddings["previous"]


def test_the_signature_has_only_the_columns_read_with_their_types(tmp_path):
    data = pd.DataFrame({
        "small id": np.array([1, 2, 3, 1], "int16"),
        "большой/id": np.array([2**64 - 1, 5, 6, 7], "uint64"),
        "Price": [0.5, np.nan, 1e6, 3.0],
        "price": [True, False, True, True],
        "unused": [1, 2, 3, 4],
        "weight": [1.0, 2.0, 1.0, 0.5],
        "click": [0, 1, 0, 1],
    })  # fmt: skip
    ids = ["small id", "большой/id", "price", "unused"]
    found = mm.Schema.infer(data, targets=["click"], categorical=ids, continuous=["Price", "weight"])
    head = mm.BinaryOutput("click", post=mm.ColumnBasedSampleWeight("weight"))
    model = mm.Model(mm.InputBlock(found.without(["unused", "weight"])), head, schema=found)
    model.compile("adam")
    model.fit(data, verbose=0)
    model.export(tmp_path / "export")
    loaded = tf.saved_model.load(tmp_path / "export")
    signature = loaded.signatures["serving_default"]
    specs, names = signature.structured_input_signature[1], model.signature_names()
    types = {column: specs[name].dtype.name for column, name in names.items()}
    assert len(specs) == 4 and names["Price"] == "Price"
    assert types == {"small id": "int64", "большой/id": "uint64", "Price": "float32", "price": "bool"}
    data.loc[0, "small id"] = -1  # A new id.
    served = signature(**{names[c]: tf.constant(data[c].to_numpy(types[c])) for c in types})[
        "click/binary_output"
    ]
    np.testing.assert_allclose(served, model.predict(data), atol=1e-6)


@pytest.mark.parametrize("name", ["m.keras", "m.weights.h5", "export"])
def test_loading_replaces_and_a_warm_start_merges(name, tmp_path):
    yesterday, today = make("martlet"), make("martlet")
    yesterday.ensure_built()
    yesterday.tables["user"].assign(np.arange(1000), np.ones((1000, 8)))
    yesterday.tables["shop"].assign([1], np.ones((1, 8)))
    yesterday.save_weights(tmp_path / name) if name.endswith(".h5") else yesterday.save(tmp_path / name)
    users = today.tables["user"]
    users.assign([5, 5000], np.zeros((2, 8)))

    assert today.warm_start(tmp_path / name, ["user"]) == ["user"]
    assert (len(users), len(today.tables["shop"])) == (1001, 0)
    today.fit(rows(size=30).assign(user=np.arange(990, 1020)), verbose=0)
    assert (
        len(users) == 1021 and (users.lookup(np.arange(990)) == 1).all() and (users.lookup([995]) != 1).any()
    )
    with pytest.raises(ValueError, match="has width 8 and string keys"):
        today.warm_start(tmp_path / name, {"items": "user"})

    today.load_weights(tmp_path / name)
    assert full_state(today) == full_state(yesterday)


def test_tables_of_one_width_cannot_swap_unnoticed(tmp_path):
    def build(*names):
        ids = keras.Input((), dtype="int64")
        return keras.Model(
            ids, keras.layers.Add()([de.DynamicEmbedding(2, name=name)(ids) for name in names])
        )

    build("users", "items").save_weights(tmp_path / "m.weights.h5")
    with pytest.raises(ValueError, match=r"table 'users' .* where the model has table 'items'"):
        build("items", "users").load_weights(tmp_path / "m.weights.h5")
