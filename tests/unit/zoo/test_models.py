import keras
import numpy as np
import pytest
from sklearn.metrics import roc_auc_score
from support.ranking import batch, category, clicks, clicks_schema, number, target

import martlet.models as mm

MODELS = [mm.DLRMModel, mm.WideAndDeepModel, mm.DCNModel, mm.DeepFMModel, mm.NCFModel]
TRAIN, TEST = clicks(3000), clicks(500, seed=1)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("make", MODELS)
def test_the_defaults_learn(make):
    keras.utils.set_random_seed(0)
    model = make(clicks_schema(TRAIN))
    model.compile("adam", metrics=[])
    model.fit(TRAIN, batch_size=64, epochs=4, verbose=0)
    assert roc_auc_score(TEST["click"], model.predict(TEST, batch_size=500)[:, 0]) > 0.84


IDS = [category("user", tags=["user_id"]), category("item", str, tags=["item_id"])]
EXTRAS = [
    mm.ColumnSchema("text", [mm.Tags.EMBEDDING], dims=(None, 2)),
    number("times").with_shape((None, None)),
    category("tags", is_list=True),
]
TARGETS = [
    target("click"),
    target("stars", mm.Tags.REGRESSION),
    target("kind", mm.Tags.MULTI_CLASS, classes=[1, 2, 3]),
]
BATCH = batch(
    user=[1, 2], item=["a", ""], text=[[1.0, 2.0], []], times=[[], [3.0]], tags=[[4], []], x=[0.0, 1.0]
)


@pytest.mark.parametrize("policy", ["float32", "mixed_bfloat16"])
@pytest.mark.parametrize("make", MODELS)
def test_every_kind_of_column_and_target(make, policy):
    keras.config.set_dtype_policy(policy)
    try:
        several = make(mm.Schema(IDS + EXTRAS + TARGETS))(BATCH)
        one = make(mm.Schema(IDS + TARGETS[:1]))(BATCH)
    finally:
        keras.config.set_dtype_policy("float32")
    outputs = [*(several[name] for name in sorted(several)), one]
    assert [tuple(value.shape) for value in outputs] == [(2, 1), (2, 3), (2, 1), (2, 1)]
    assert all(value.dtype == "float32" and np.isfinite(value).all() for value in outputs)


@pytest.mark.parametrize("make", [mm.WideAndDeepModel, mm.DCNModel, mm.DeepFMModel])
def test_numbers_alone(make):
    assert make(mm.Schema([number("x"), number("user"), target("click")]))(BATCH).shape == (2, 1)


@pytest.mark.parametrize("make", MODELS)
def test_a_predicted_column_is_never_an_input(make):
    model = make(mm.Schema([*IDS, category("liked")]), prediction_tasks=mm.BinaryOutput("liked"))
    assert sorted(model.input_schema.column_names) == ["item", "user"]


SCHEMA = mm.Schema([*IDS, number("x"), target("click")])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        *[(lambda make=make: make(SCHEMA.without("click")), "no target") for make in MODELS],
        (
            lambda: mm.DLRMModel(SCHEMA.without(["user", "item"])),
            r"categorical feature, but has only \['x'\]",
        ),
        (lambda: mm.DLRMModel(SCHEMA, embedding_dim=8, bottom_block=mm.MLPBlock([4])), "ends in 4 units"),
        (lambda: mm.DLRMModel(SCHEMA, embeddings=mm.Embeddings(SCHEMA, {"user": 3})), "'user': 3"),
        (lambda: mm.DeepFMModel(SCHEMA.without(["user", "x"])), r"two features to pair, but has \['item'\]"),
        (lambda: mm.NCFModel(SCHEMA.without("item")), "ITEM_ID"),
        (lambda: mm.WideAndDeepModel(SCHEMA, None, wide_schema=mm.Schema()), "wide feature"),
        (lambda: mm.DCNModel(SCHEMA.select_by_name("click")), "Schema.infer"),
    ],
)
def test_a_schema_that_does_not_fit_is_refused_at_construction(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_default_blocks_are_not_shared_between_models():
    models = [mm.DCNModel(SCHEMA) for _ in range(2)]
    first, second = (set(map(id, mm.walk(model))) for model in models)
    assert not first & second


def test_merlins_wide_side_learns_what_only_a_cross_can():
    frame = TRAIN.assign(
        click=(TRAIN["user"] % 2) ^ (TRAIN["item"].str.len() % 2) ^ (TRAIN["item"] < "item-5")
    )
    schema = clicks_schema(frame.astype({"click": int}))
    ids = schema.select_by_tag(mm.Tags.ID)
    parts = [mm.CategoryEncoding(ids, sparse=True), mm.HashedCrossAll(ids, max_level=2, sparse=True)]
    model = mm.WideAndDeepModel(
        schema, None, ids, wide_preprocess=mm.ParallelBlock(parts, aggregation="concat")
    )
    model.compile(keras.optimizers.Adam(0.02), metrics=[])
    model.fit(frame, batch_size=256, epochs=3, verbose=0)
    assert roc_auc_score(frame["click"], model.predict(frame, batch_size=3000)[:, 0]) > 0.99
    assert len(model.tables["wide/crosses"]) == len(frame[["user", "item"]].drop_duplicates())


def test_a_missing_label_drops_out_of_its_own_task_only():
    frame = TRAIN.assign(stars=TRAIN["stars"].where(TRAIN.index % 3 == 0))
    schema = clicks_schema(frame, ["click", "stars", "device"])
    outputs = mm.OutputBlock(schema, task_blocks=mm.MLPBlock([8]))
    keras.utils.set_random_seed(0)
    model = mm.Model(mm.InputBlock(schema), mm.MMOEBlock(outputs, mm.MLPBlock([16]), 2), outputs)
    model.compile(keras.optimizers.Adam(0.01))
    model.fit(frame, batch_size=128, epochs=8, verbose=0)
    logs, predictions = (
        model.evaluate(frame, batch_size=700, return_dict=True, verbose=0),
        model.predict(frame, batch_size=700),
    )
    error = np.sqrt(np.nanmean((predictions["stars/regression_output"][:, 0] - frame["stars"]) ** 2))
    right = np.mean((predictions["click/binary_output"][:, 0] > 0.5) == frame["click"])
    assert logs["stars/regression_output/root_mean_squared_error"] == pytest.approx(error, rel=1e-4)
    assert logs["click/binary_output/binary_accuracy"] == pytest.approx(right, rel=1e-4)
    assert error < 0.8 and right > 0.8 and logs["device/categorical_output/accuracy"] > 0.8


def test_frozen_pretrained_vectors_neither_change_nor_grow():
    schema = clicks_schema(TRAIN)
    keys, rows = ["item-1", "item-2"], np.eye(2, dtype="float32")
    embeddings = mm.Embeddings(
        schema, weights={"item": mm.TensorInitializer(rows, keys)}, trainable={"item": False}
    )
    model = mm.DCNModel(schema, 1, mm.MLPBlock([4]), input_block=mm.InputBlock(schema, embeddings))
    model.compile("adam", metrics=[])
    model.fit(TEST, batch_size=250, verbose=0)
    assert len(model.tables["item"]) == 2 and len(model.tables["user"]) == 20
    np.testing.assert_array_equal(model.tables["item"].lookup(keys), rows)


def test_vectors_joined_by_the_loader_are_learnt_from():
    frame = TRAIN.assign(click=TRAIN["item"].str.len() == 7)[["item", "user", "click"]]
    keys = sorted(set(frame["item"]))
    operator = mm.EmbeddingOperator(
        [[len(key) - 6.5, 1] for key in keys], "item", "text", id_lookup_table=keys
    )
    schema = mm.Schema.infer(frame, targets=["click"], categorical=["item"])
    loader = mm.Loader(mm.Dataset(frame, schema=schema), 250, shuffle=False, transforms=[operator])
    model = mm.Model(mm.InputBlock(loader.output_schema, categorical=None), mm.BinaryOutput("click"))
    model.compile(keras.optimizers.Adam(0.3), metrics=[])
    model.fit(loader, epochs=2, verbose=0)
    assert model.input_schema.column_names == ["text"]
    assert roc_auc_score(frame["click"], model.predict(loader)[:, 0]) == 1
