"""Against the real merlin-core, which the `merlin` extra installs."""

import pickle

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from support.rows import encoded

import martlet.models as mm

merlin_io = pytest.importorskip("merlin.io", reason="needs the `merlin` extra")
merlin = pytest.importorskip("merlin.schema")


@pytest.fixture
def frame():
    rows = np.arange(60)
    return pd.DataFrame(
        {
            "user": (rows % 7).astype(np.int32),
            "item": [f"i{row % 11}" for row in rows],
            "hash": rows.astype(np.uint64) + np.uint64(2**63),
            "seen": [list(range(1 + row % 3)) for row in rows],
            "vector": [np.float32([row, 0.5]) for row in rows],
            "price": np.sin(rows),
            "click": rows % 2,
        }
    )


@pytest.fixture
def theirs():
    column, tags = merlin.ColumnSchema, merlin.Tags
    domain = {"domain": {"min": 0, "max": 6, "name": "people"}}
    return merlin.Schema(
        [
            column("user", [tags.USER_ID, tags.CATEGORICAL], domain, np.int32),
            column("item", [tags.ITEM_ID, tags.CATEGORICAL], dtype=str),
            column("hash", [tags.CATEGORICAL], dtype=np.uint64),
            column("seen", [tags.USER, tags.CATEGORICAL], domain, np.int64, dims=(None, (1, 3))),
            column("vector", [tags.ITEM, tags.EMBEDDING], dtype=np.float32, dims=(None, 2)),
            column("price", [tags.ITEM, tags.CONTINUOUS, "mine"], dtype=np.float64),
            column("click", [tags.TARGET, tags.BINARY_CLASSIFICATION], dtype=np.int64),
        ]
    )


def test_every_tag_converts():
    assert [mm.as_tag(tag).name for tag in merlin.Tags] == [tag.name for tag in merlin.Tags]


def test_schemas_columns_and_tags_are_accepted(theirs):
    schema = mm.as_schema(theirs)
    assert [column.dtype for column in schema] == [
        "int32",
        object,
        "uint64",
        "int64",
        "float32",
        "float64",
        "int64",
    ]
    assert schema.select_by_tag(merlin.Tags.ITEM_ID).column_names == ["item"]
    assert merlin.Tags.BINARY in schema["click"].tags and "mine" in schema["price"].tags
    assert schema["seen"].is_ragged and schema["seen"].table_name == "people"
    assert schema["vector"].shape == (None, 2)
    assert mm.Schema(list(theirs)) == mm.Schema() + theirs == schema and not schema - theirs
    assert mm.as_column(merlin.ColumnSchema("bare", [merlin.Tags.CATEGORICAL])).dtype == np.int64
    assert mm.generate_data(theirs, 10).schema == schema


def test_datasets_are_accepted(frame, theirs):
    data = mm.Dataset(merlin_io.Dataset(frame, npartitions=3, schema=theirs))
    assert data.schema == mm.as_schema(theirs) and data.num_rows == 60
    assert encoded(data, theirs) == encoded(frame, theirs)
    untagged = merlin_io.Dataset(frame, npartitions=2)
    assert mm.Dataset(untagged).schema == mm.Schema.infer(untagged) == mm.Schema.infer(frame)
    shuffled = np.concatenate([item["hash"] for item in mm.Loader(untagged, 8).arrays(theirs)])
    assert sorted(shuffled) == frame.hash.tolist() != shuffled.tolist()


def test_we_read_their_folders(frame, theirs, tmp_path):
    merlin_io.Dataset(frame, npartitions=3, schema=theirs).to_parquet(str(tmp_path))
    for removed in (".merlin/schema.json", "schema.pbtxt"):
        data = mm.Dataset(tmp_path)
        assert data.schema == mm.as_schema(theirs)
        assert encoded(data, data.schema) == encoded(frame, theirs)
        (tmp_path / removed).unlink()


@pytest.mark.parametrize("removed", [".merlin/schema.json", "schema.pbtxt"])
@pytest.mark.parametrize("inferred", [False, True])
def test_they_read_our_folders(frame, theirs, tmp_path, inferred, removed):
    schema = mm.Schema.infer(frame, user_id="user", targets="click") if inferred else mm.as_schema(theirs)
    mm.Dataset(frame, schema).to_parquet(tmp_path / "out")
    (tmp_path / "out" / removed).unlink()
    data = merlin_io.Dataset(str(tmp_path / "out"), engine="parquet")
    assert data.schema.select_by_tag(merlin.Tags.USER_ID).column_names == ["user"]
    assert data.schema["vector"].shape.as_tuple[1] == 2 and data.schema["seen"].is_ragged
    assert encoded(data.to_ddf().compute(), schema) == encoded(frame, schema)
    assert mm.Dataset(data).schema == schema


def test_a_model_takes_their_objects_and_saves(frame, theirs, tmp_path):
    data = merlin_io.Dataset(frame, npartitions=2, schema=theirs)
    inputs = mm.InputBlock(theirs, continuous=merlin.Tags.CONTINUOUS)
    model = mm.Model(inputs, mm.MLPBlock([8]), mm.BinaryOutput(theirs["click"]))
    model.compile("adam")
    model.fit(data, validation_data=data, batch_size=16, verbose=0)
    assert sorted(model.tables["people"].keys()) == list(range(7))
    expected = model.predict(frame)
    np.testing.assert_array_equal(model.predict(data), expected)

    model.save(tmp_path / "model.keras")
    model.export(tmp_path / "export")
    saved = [mm.Model.load(tmp_path / name) for name in ("model.keras", "export")]
    copies = [*saved, pickle.loads(pickle.dumps(model))]
    model.fit(data, batch_size=16, verbose=0)
    for copy in copies:
        np.testing.assert_array_equal(copy.predict(data), expected)
        copy.fit(data, batch_size=16, verbose=0)
        np.testing.assert_array_equal(copy.predict(data), model.predict(data))
    features, _ = mm.Loader(data, 60, shuffle=False, schema=model.input_schema).peek()
    exported = tf.saved_model.load(tmp_path / "export")
    specs = model.serving_specs()
    inputs = {key: tf.cast(features[key], spec.dtype) for key, spec in specs.items()}
    [served] = exported.signatures["serving_default"](**inputs).values()
    np.testing.assert_allclose(served, expected, atol=1e-5)


@pytest.mark.parametrize("name", ["DLRMModel", "DCNModel", "WideAndDeepModel", "TwoTowerModel"])
def test_ready_models_take_their_schema(frame, theirs, name):
    model = getattr(mm, name)(theirs.without(["hash"]))
    model.compile("adam")
    history = model.fit(merlin_io.Dataset(frame, schema=theirs), batch_size=16, verbose=0).history
    assert np.isfinite(history["loss"]).all()
