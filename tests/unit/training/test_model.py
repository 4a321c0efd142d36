import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from sklearn.metrics import log_loss, roc_auc_score
from support.doors import make, rows, schema
from support.state import full_state

import martlet.models as mm


@pytest.fixture(scope="module")
def trained():
    keras.utils.set_random_seed(0)
    model = make("martlet")
    model.fit(rows(), batch_size=50, epochs=3, verbose=0)
    return model


def seeded(**compile_options):
    keras.utils.set_random_seed(0)
    model = make("martlet")
    model.compile("adam", **{"metrics": [], **compile_options})
    return model


def two_heads():
    data = rows().assign(stars=lambda f: np.where(f.index % 3, f.user % 5, np.nan))
    model = mm.Model(
        mm.InputBlock(schema()), mm.ParallelBlock(mm.BinaryOutput("click"), mm.RegressionOutput("stars"))
    )
    return model, data


def test_logs_match_scikit_learn_at_any_batch_size(trained):
    data = rows(day=1)
    predictions = trained.predict(data, batch_size=7)
    np.testing.assert_allclose(predictions, trained.predict(mm.Loader(data, 400, shuffle=True)), atol=1e-6)
    for batch_size in (7, 400):
        logs = trained.evaluate(data, batch_size=batch_size, return_dict=True, verbose=0)
        assert logs["loss"] == pytest.approx(log_loss(data["click"], predictions[:, 0]), rel=1e-4)
        assert logs["auc"] == pytest.approx(roc_auc_score(data["click"], predictions), abs=0.005)
    assert list(logs)[:7] == [
        "loss",
        "precision",
        "recall",
        "binary_accuracy",
        "auc",
        "regularization_loss",
        "loss_batch",
    ]
    assert trained.evaluate(data, batch_size=400, verbose=0) == list(logs.values())[:7]


def test_evaluate_reports_unknown_keys_and_adds_none(trained):
    data, before = rows(day=1), full_state(trained)
    logs = trained.evaluate(data, return_dict=True, verbose=0)
    known = {"user": rows()["user"], "item": rows()["item"], "previous": rows()["item"]}
    expected = {f"unknown_keys/{name}": 1 - data[name].isin(keys).mean() for name, keys in known.items()}
    assert {name: share for name, share in logs.items() if "unknown" in name} == pytest.approx(expected)
    assert full_state(trained) == before


def test_from_config_builds_without_rows_or_targets(trained):
    copy = mm.Model.from_config(trained.get_config())
    assert copy.built and [w.shape for w in copy.trainable_weights] == [
        w.shape for w in trained.trainable_weights
    ]
    assert {name: len(table) for name, table in copy.tables.items()} == dict.fromkeys(
        ["genres", "items", "shop", "user"], 0
    )
    assert "click" not in copy.get_sample_inputs()


def test_from_config_swallows_no_error():
    with pytest.raises(Exception, match=r"reshape|size"):
        mm.Model.from_config(mm.Model(mm.InputBlock(schema()), keras.layers.Reshape((1234,))).get_config())


def test_the_result_does_not_depend_on_how_batches_are_run():
    seen, states = [], []
    watch = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: seen.append(batch))
    for options, callbacks in [({}, []), ({}, [watch]), ({"steps_per_execution": 3}, [watch])]:
        model = seeded(**options)
        model.fit(rows(), batch_size=64, epochs=2, verbose=0, callbacks=callbacks)
        states.append(full_state(model))
    assert states[0] == states[1] == states[2]
    assert seen == [*range(7), *range(7), 2, 5, 6, 2, 5, 6]
    eager = seeded(run_eagerly=True)
    eager.fit(rows(), batch_size=64, epochs=2, verbose=0)
    np.testing.assert_allclose(eager.predict(rows()), model.predict(rows()), atol=1e-5)


def test_steps_per_epoch_goes_on_through_the_data():
    whole, pieces = seeded(), seeded()
    whole.fit(rows(), batch_size=100, epochs=3, verbose=0)
    for _ in range(2):
        pieces.fit(rows(), batch_size=100, epochs=2, steps_per_epoch=3, verbose=0)
    assert full_state(pieces) == full_state(whole)


def test_every_form_of_data_trains_alike(tmp_path):
    data = rows()
    data.to_parquet(tmp_path / "rows.parquet")
    loader = mm.Loader(mm.Dataset(data, schema=schema()), 100, shuffle=False)
    plain = {"batch_size": 100, "shuffle": False}
    forms = [
        ((data,), plain),
        ((tmp_path / "rows.parquet",), plain),
        ((data.drop(columns="click"), data["click"]), plain),
        ((loader.map(lambda features, targets: (features, targets)),), {}),
        ((list(loader),), {}),
    ]
    predictions = []
    for arguments, options in forms:
        model = seeded()
        model.fit(*arguments, verbose=0, **options)
        predictions.append(model.tables["user"].to_df().to_numpy())
    np.testing.assert_allclose(predictions[1:], [predictions[0]] * 4, atol=1e-6)
    assert (
        model.train_on_batch(*loader.peek(), return_dict=True)["loss"] > 0 and model.tables["user"].step == 5
    )


def test_a_batch_with_no_rows_is_passed_over():
    features, targets = mm.sample_batch(mm.Dataset(rows(), schema=schema()), 8)
    empty = {name: column[:0] for name, column in features.items()}, targets[:0]
    model = seeded()
    model.fit([empty, (features, targets), empty], verbose=0)
    assert model.tables["user"].step == 1
    with pytest.raises(ValueError, match="no rows"):
        model.predict([empty])


def test_several_heads_have_merlins_keys_and_a_missing_label_leaves_only_its_own_task():
    model, data = two_heads()
    model.compile("adam", loss_weights={"stars": 0.5}, weighted_metrics={"click": ["auc"]})
    history = model.fit(data, batch_size=64, validation_split=0.25, verbose=0).history
    click, stars = "click/binary_output", "stars/regression_output"
    assert {f"val_{click}/auc", f"{click}/weighted_auc", f"{stars}/root_mean_squared_error"} < set(history)
    logs, predictions = model.evaluate(data, batch_size=64, return_dict=True, verbose=0), model.predict(data)
    error = np.nanmean((predictions[stars][:, 0] - data["stars"]) ** 2)
    entropy = log_loss(data["click"], predictions[click][:, 0])
    assert [logs[f"{stars}_loss"], logs[f"{click}_loss"]] == pytest.approx([error, entropy], rel=1e-4)
    assert logs["loss"] == pytest.approx(entropy + error / 2, rel=1e-4)
    scored = model.batch_predict(data, 64).compute()
    assert list(scored) == [*data, click, stars]
    np.testing.assert_allclose(scored[stars], predictions[stars][:, 0], atol=1e-5)


def test_class_weights_are_sample_weights_by_label():
    by_class, by_row = seeded(), seeded()
    first = by_class.fit(rows(), class_weight={1: 3}, verbose=0).history["loss"]
    second = by_row.fit(rows(), sample_weight=1 + 2 * rows()["click"], verbose=0).history["loss"]
    assert first == pytest.approx(second) and first != pytest.approx(
        seeded().fit(rows(), verbose=0).history["loss"]
    )
    np.testing.assert_allclose(by_class.tables["user"].to_df(), by_row.tables["user"].to_df(), atol=1e-6)


def test_a_subclass_can_add_to_the_step_and_pre_reaches_validation():
    class Counting(mm.Model):
        def train_step(self, data):
            return super().train_step(data) | {"rows": tf.size(data[1]["click"])}

    class Flip(keras.Layer):
        def call(self, features, targets=None):
            return features, {"click": 1 - targets["click"]}

    model = Counting(mm.InputBlock(schema()), mm.BinaryOutput("click"))
    model.compile("adam")
    history = model.fit(rows(), batch_size=150, validation_data=rows(1), pre=Flip(), verbose=0).history
    flipped = model.evaluate(rows(1).assign(click=lambda f: 1 - f.click), return_dict=True, verbose=0)
    assert history["rows"] == [100] and history["val_loss"] == pytest.approx([flipped["loss"]])


def test_the_summary_and_the_display_show_the_tables(trained):
    printed = []
    trained.summary(print_fn=printed.append)
    assert "EmbeddingTable(user, dim=8, 40 rows" in printed[0] and "rows in 4 tables" in printed[0]
    hostile = mm.Schema.infer(pd.DataFrame({"<b>": ["x", "y"]}))
    assert "<b>" not in mm.Model(mm.InputBlock(hostile))._repr_html_()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.fit(rows().drop(columns="price")), "price"),
        (lambda m: m.fit(rows().assign(click=2)), "click"),
        (lambda m: m.fit(rows(), validation_data=rows().drop(columns="user")), "user"),
        (lambda m: m.fit(rows(), [1, 0]), "`y` has shape"),
        (lambda m: m.fit(mm.Loader(rows(), 8), batch_size=9), "batch_size"),
        (lambda m: m.fit(rows(), steps_per_epoch=0), "steps_per_epoch"),
        (lambda m: m.fit(rows(), class_weight={"yes": 2}), "class_weight"),
        (lambda m: m.compile("adam", loss={"clack": "mse"}), "clack"),
        (lambda m: m.compile("adam", jit_compile=True), "jit_compile"),
        (lambda m: m.freeze_blocks("nothing"), "no block 'nothing'"),
    ],
)
def test_bad_arguments_are_named_before_any_weight_changes(trained, call, message):
    before = full_state(trained)
    with pytest.raises(ValueError, match=message):
        call(trained)
    assert full_state(trained) == before


def test_single_batches_give_what_the_whole_data_gives(trained):
    data = rows(day=1)
    features, labels = mm.sample_batch(mm.Dataset(data, schema()), len(data), shuffle=False)
    np.testing.assert_allclose(trained.predict_on_batch(features), trained.predict(data), atol=1e-6)
    loss = trained.test_on_batch(features, labels, return_dict=True)["loss"]
    assert loss == pytest.approx(trained.evaluate(data, verbose=0)[0], rel=1e-5)


def test_weights_from_a_label_column_apply_only_when_asked_for(trained):
    data = rows(day=1)
    losses = [
        trained.evaluate(data.assign(copy=data.click), sample_weight=name, verbose=0)[0]
        for name in (None, "click", "copy", None)
    ]
    assert losses[0] == losses[3] > losses[1] == losses[2]


@pytest.mark.parametrize(
    "arguments,message",
    [
        ({"y": {"clik": np.zeros(400)}}, r"y names \['clik'\]"),
        ({"sample_weight": np.r_[np.nan, np.ones(399)]}, "sample_weight: it holds nan"),
        ({"sample_weight": "minus"}, "column 'minus' holds -1"),
        ({"class_weight": {2: 3.0}}, "no class 2"),
        ({"validation_freq": 0}, "validation_freq must be at least 1"),
    ],
)
def test_arguments_that_would_mislead_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        seeded().fit(rows().assign(minus=-1), verbose=0, **arguments)


def test_labels_may_go_by_their_heads_name(trained):
    data = rows(day=1)
    expected = trained.evaluate(data.assign(click=1 - data.click), verbose=0)
    assert trained.evaluate(data, {"click/binary_output": 1 - data.click}, verbose=0) == expected


def test_steps_per_epoch_carries_on_only_in_the_same_data():
    model, offsets = seeded(), []
    for day in (0, 0, 1):
        model.fit(rows(day), batch_size=50, steps_per_epoch=3, verbose=0)
        offsets.append(model.position.offset)
    assert offsets == [3, 6, 3]


def test_a_py_dataset_hears_of_each_epochs_end():
    class Batches(keras.utils.PyDataset):
        num_batches, ends = 2, 0

        def __getitem__(self, index):
            return mm.sample_batch(mm.Dataset(rows(), schema()), 8, prepare_features=False)

        def on_epoch_end(self):
            self.ends += 1

    seeded().fit(batches := Batches(), epochs=3, verbose=0)
    assert batches.ends == 3


def test_strings_that_look_like_numbers_stay_strings_in_files(tmp_path):
    data = pd.DataFrame({"item": [str(n % 7) for n in range(60)], "click": np.arange(60) % 2})
    model = mm.Model(mm.InputBlock(mm.Schema.infer(data, targets=["click"])), mm.BinaryOutput("click"))
    model.compile("adam")
    model.fit(data, verbose=0)
    data.to_csv(path := tmp_path / "rows.csv", index=False)
    data.to_parquet(tmp_path / "parts", partition_cols=["item"])
    expected = model.predict(data)[:, 0]
    scored = model.batch_predict(path).compute()
    np.testing.assert_array_equal(scored["click/binary_output"], expected)
    np.testing.assert_allclose(np.sort(model.predict(tmp_path / "parts")[:, 0]), np.sort(expected), atol=1e-6)
    assert model.evaluate(path, sample_weight=np.ones(60), verbose=0) == model.evaluate(data, verbose=0)
    with pytest.raises(ValueError, match="already has the columns"):
        model.batch_predict(scored)
