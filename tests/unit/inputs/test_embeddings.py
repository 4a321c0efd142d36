import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal
from support.ranking import batch, category, fill, number, target, through_json

import martlet.models as mm

SCHEMA = mm.Schema(
    [category("b", str), category("a"), category("tags", is_list=True), number("x"), target("y")]
)
FEATURES = batch(a=[7, 2**40], b=["p", "q"], tags=[[1, 2, 2], []], x=[0.5, 1.5])


def filled(**options):
    block = mm.Embeddings(SCHEMA, **{"dim": 3, **options})
    keys = {"a": [7, 2**40], "b": ["p", "q"], "tags": [1, 2]}
    return block, {name: fill(block[name], keys[name], seed) for seed, name in enumerate(keys)}


@pytest.mark.parametrize("aggregation", [None, "concat", "stack", "sum"])
def test_outputs_are_the_tables_rows(aggregation):
    block, rows = filled(aggregation=aggregation)
    expected = {
        "a": np.stack(list(rows["a"].values())),
        "b": np.stack(list(rows["b"].values())),
        "tags": np.stack([(rows["tags"][1] + 2 * rows["tags"][2]) / 3, np.zeros(3)]),
    }
    stacked = np.stack(list(expected.values()), 1)
    wanted = {None: expected, "concat": stacked.reshape(2, -1), "stack": stacked, "sum": stacked.sum(1)}
    tf.nest.map_structure(lambda x, y: assert_allclose(x, y, atol=1e-6), block(FEATURES), wanted[aggregation])


def test_lists_keep_their_steps_or_go_through_a_layer():
    block, rows = filled(sequence_combiner=None)
    assert_allclose(block(FEATURES)["tags"].flat_values, [rows["tags"][key] for key in (1, 2, 2)])
    block, rows = filled(sequence_combiner={"tags": keras.layers.GlobalAveragePooling1D()})
    assert_allclose(block(FEATURES)["tags"][0], (rows["tags"][1] + 2 * rows["tags"][2]) / 3, atol=1e-6)


def test_a_table_takes_ids_or_a_batch():
    block, rows = filled()
    assert_array_equal(block["a"](tf.constant([7]))[0], rows["a"][7])
    assert_array_equal(block["a"](FEATURES)["a"][0], rows["a"][7])


def test_a_missing_id_is_not_the_id_beside_it():
    block = mm.Embeddings(mm.Schema([category("a", nullable=True), category("flag", bool)]), 2)
    rows, flags = fill(block["a"], [0]), fill(block["flag"], [1])
    outputs = block(batch(a=[0, 0], a__missing=[False, True], flag=[True, False]))
    assert_array_equal(outputs["a"], [rows[0], [0, 0]])
    assert_array_equal(outputs["flag"], [flags[1], [0, 0]])


def test_widths_and_sharing_follow_the_schema():
    def column(name, largest, domain=None, dtype="int64"):
        return category(name, dtype, properties={"domain": {"min": 0, "max": largest, "name": domain}})

    schema = mm.Schema([column("item", 9999, "items"), column("last", 9999, "items"), column("day", 6)])
    block = mm.Embeddings(schema + mm.Schema([column("hash", 2**63 - 1)]))
    assert block["item"] is block["last"] is block["items"]
    assert [block[name].table.dim for name in ("item", "day", "hash")] == [24, 8, 256]
    assert [[table.name for table in part] for part in mm.split_embeddings_on_size(block, 100)] == [
        ["hash", "items"],
        ["day"],
    ]
    with pytest.raises(ValueError, match="share a table, so they need the same `dim`"):
        mm.Embeddings(schema, dim={"item": 4, "last": 8})
    with pytest.raises(ValueError, match="keys of one type"):
        mm.Embeddings(mm.Schema([column("item", 9, "items"), column("last", 9, "items", str)]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dim": {"typo": 3}}, "`dim` names \\['typo'\\]"),
        ({"sequence_combiner": "median"}, "median"),
        ({"infer_embedding_sizes": True}, "infer_embedding_sizes"),
    ],
)
def test_bad_options_are_refused_by_name(options, message):
    with pytest.raises(ValueError, match=message):
        mm.Embeddings(SCHEMA, **options)


def test_a_batch_without_a_column_is_refused_by_name():
    with pytest.raises(ValueError, match="no column 'b'"):
        mm.Embeddings(SCHEMA)({name: value for name, value in FEATURES.items() if name != "b"})


@pytest.mark.parametrize("aggregation", [None, "concat"])
def test_penalties(aggregation):
    block, rows = filled(
        aggregation=aggregation,
        l2_batch_regularization_factor={"a": 0.5},
        activity_regularizer={"b": keras.regularizers.L1(3.0)},
        embeddings_regularizer={"tags": keras.regularizers.L2(7.0)},
    )
    a, b, tags = (np.stack(list(rows[name].values())) for name in ("a", "b", "tags"))
    block(FEATURES, training=True)
    assert_allclose(
        sum(block.losses), 0.5 * (a**2).sum() + 3 * abs(b).sum() / 2 + 7 * (tags**2).sum(), rtol=1e-5
    )
    assert through_json(block)["tags"].embeddings_regularizer.l2 == 7


MATRIX = np.arange(6, dtype="float32").reshape(3, 2)


@pytest.mark.parametrize(
    "vectors",
    [
        pd.DataFrame(MATRIX, index=["q", "r", "p"]),
        mm.TensorInitializer(MATRIX, keys=["q", "r", "p"]),
        mm.TensorInitializer(dict(zip("qrp", MATRIX, strict=True))),
    ],
)
def test_pretrained_vectors_go_by_key_and_stay_out_of_the_config(vectors):
    block = mm.Embeddings(SCHEMA, embeddings_initializer={"b": vectors})
    assert_array_equal(block(FEATURES)["b"], MATRIX[[2, 0]])
    assert len(through_json(block)["b"].table) == 0


def test_pretrained_vectors_that_do_not_fit_are_refused():
    movie = category("movie", properties={"domain": {"min": 0, "max": 3}})
    with pytest.raises(
        ValueError, match="'movie' has ids up to 3, so it needs 4 pretrained vectors, but got 3"
    ):
        mm.EmbeddingTable(2, movie, weights=MATRIX)
    with pytest.raises(ValueError, match="'a' have width 2, but `dim` is 5"):
        mm.Embeddings(SCHEMA, 5, embeddings_initializer={"a": MATRIX})
    with pytest.raises(ValueError, match="'b' holds text"):
        mm.Embeddings(SCHEMA, embeddings_initializer={"b": MATRIX})
    with pytest.raises(ValueError, match="'p' has two"):
        mm.TensorInitializer(MATRIX, keys=["p", "q", "p"])
    with pytest.raises(ValueError, match="Row 1"):
        mm.TensorInitializer([[0.0], [np.nan]])


def test_a_table_comes_from_a_frame_and_goes_back():
    table = mm.EmbeddingTable.from_pretrained(
        pd.DataFrame(MATRIX, index=[5, 6, 9]), trainable=False, name="m"
    )
    assert (table.input_dim, table.trainable) == (3, False)
    assert_array_equal(table.to_dataset().compute().sort_values("m"), np.c_[[5, 6, 9], MATRIX])


def test_the_input_block_joins_its_branches():
    embeddings, _ = filled()
    parts = mm.InputBlock(SCHEMA, embeddings, aggregation=None)(FEATURES)
    assert sorted(parts) == ["a", "b", "tags", "x"]
    joined = mm.InputBlockV2(SCHEMA, embeddings=embeddings, extra=mm.Filter("x"))(FEATURES)
    assert_allclose(joined, np.hstack([parts[name] for name in ("a", "b", "tags", "x", "x")]))


def test_the_input_block_keeps_targets_in_its_schema_only():
    block = mm.InputBlock(SCHEMA)
    assert block.schema == SCHEMA and "y" not in block.input_schema
    with pytest.raises(ValueError, match=r"None of \['y'\]"):
        mm.InputBlock(SCHEMA.select_by_name("y"))
    with pytest.raises(TypeError, match="aggregate"):
        mm.InputBlock(SCHEMA, aggregate="concat")


def test_selecting_by_tag_shares_the_tables():
    schema = mm.Schema([category("u", tags=["user"]), category("i", tags=["item"]), number("x", ["item"])])
    block = mm.InputBlock(schema, aggregation=None)
    users = block.select_by_tag("user")
    assert list(users(batch(u=[1]))) == ["u"] and users["categorical"]["u"] is block["categorical"]["u"]
    assert block.select_by_tag("session") is None


def test_the_older_names():
    options = mm.EmbeddingOptions(embedding_dims={"a": 5})
    assert mm.EmbeddingFeatures.from_schema(SCHEMA, options)(FEATURES)["b"].shape == (2, 64)
    assert mm.InputBlock(SCHEMA, embedding_options=options)(FEATURES).shape == (2, 5 + 64 + 64 + 1)
    assert list(mm.ContinuousFeatures.from_schema(SCHEMA, tags=mm.Tags.CONTINUOUS)(FEATURES)) == ["x"]
