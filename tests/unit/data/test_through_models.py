"""Data as users bring it, through fit, evaluate, predict and export."""

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import martlet.models as mm

ROWS = 600
USER, ITEM, TAGS, PRICE, LABEL = "user id", 'item/"sku"', "标签", "price (€)", "liked? y/n"


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(0)
    users, items = rng.integers(20, size=ROWS), rng.integers(15, size=ROWS)
    return pd.DataFrame(
        {
            USER: users,
            ITEM: [f"{item * 10:03}" for item in items],
            TAGS: [[item % 4] * (item % 3) for item in items],
            PRICE: rng.lognormal(size=ROWS).round(2),
            "when": pd.Timestamp("2024") + pd.to_timedelta(rng.integers(10**7, size=ROWS), "s"),
            "mobile": rng.random(ROWS) < 0.5,
            LABEL: np.where(users % 2 + items % 2 + rng.normal(0, 0.3, ROWS) > 1, "yes", "no"),
        }
    )


def fitted(data):
    keras.utils.set_random_seed(0)
    schema = mm.Schema.infer(data, user_id=USER, item_id=ITEM, targets=[LABEL])
    model = mm.Model(mm.InputBlock(schema), mm.MLPBlock([8]), mm.OutputBlock(schema))
    model.compile(keras.optimizers.Adam(0.02))
    model.fit(data, batch_size=50, epochs=4, shuffle=False, verbose=0)
    return model


@pytest.fixture(scope="module")
def model(frame):
    return fitted(frame)


@pytest.fixture(scope="module")
def expected(model, frame):
    return model.predict(frame)


@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_files_train_the_same_model_as_a_frame(frame, expected, tmp_path, kind):
    for index, start in enumerate(range(0, ROWS, 170)):
        getattr(frame[start : start + 170], f"to_{kind}")(tmp_path / f"{index}.{kind}", index=False)
    model = fitted(tmp_path)
    np.testing.assert_array_equal(model.predict(tmp_path), expected)
    assert model.evaluate(tmp_path, return_dict=True, verbose=0)["auc"] > 0.85
    scored = model.batch_predict(tmp_path, batch_size=64).compute()
    assert scored[ITEM].tolist() == frame[ITEM].tolist()
    np.testing.assert_allclose(scored.iloc[:, -1].tolist(), expected[:, 0], atol=1e-6)


@pytest.mark.parametrize("kind", ["int32", "uint64", "Int64", "category", "float64"])
def test_ids_of_any_type_in_any_column_order(model, frame, expected, kind):
    other = frame.astype({USER: kind}).iloc[:, ::-1].drop(columns=LABEL).assign(extra=object())
    np.testing.assert_array_equal(model.predict(other), expected)


def test_a_missing_id_changes_only_its_own_row(model, frame, expected):
    row = frame.index[frame[USER] == 0][0]
    holed = frame.assign(**{USER: frame[USER].where(frame.index != row)})
    assert np.flatnonzero(model.predict(holed) != expected).tolist() == [row]


def test_string_ids_that_look_like_numbers_in_a_later_file(model, frame, expected, tmp_path):
    rows = frame[ITEM] >= "100"
    frame[rows].to_csv(tmp_path / "later.csv", index=False)
    np.testing.assert_allclose(model.predict(tmp_path / "later.csv"), expected[rows], atol=1e-6)


@pytest.mark.parametrize(
    ("column", "spoil"),
    [
        (PRICE, lambda rows: rows.drop(columns=PRICE)),
        (LABEL, lambda rows: rows.assign(**{LABEL: "maybe"})),
        (USER, lambda rows: rows.assign(**{USER: 0.5})),
        (USER, lambda rows: rows.astype({USER: str})),
    ],
)
def test_a_bad_last_file_is_refused_before_any_weight_changes(
    model, frame, expected, tmp_path, column, spoil
):
    frame.to_parquet(tmp_path / "0.parquet")
    spoil(frame[:5]).to_parquet(tmp_path / "1.parquet")
    with pytest.raises(ValueError) as error:
        model.fit(tmp_path, batch_size=10, shuffle=False, verbose=0)
    assert column in str(error.value)
    np.testing.assert_array_equal(model.predict(frame), expected)


def test_any_column_names_save_and_serve(model, frame, expected, tmp_path):
    model.save(tmp_path / "model.keras")
    np.testing.assert_array_equal(keras.models.load_model(tmp_path / "model.keras").predict(frame), expected)
    model.export(tmp_path / "export")
    np.testing.assert_array_equal(mm.Model.load(tmp_path / "export").predict(frame), expected)
    exported = tf.saved_model.load(tmp_path / "export")
    features, _ = mm.Loader(frame, ROWS, shuffle=False, schema=model.input_schema).peek()
    features["mobile"] = tf.constant(frame.mobile)  # a signature has the schema's own types
    [served] = exported.serve(features).values()
    np.testing.assert_allclose(served, expected, atol=1e-5)
    names = model.signature_names()
    assert (names["when"], names[USER], names[TAGS + "__values"]) == ("when", "user_id", "u6807u7b7e__values")
    [served] = exported.signatures["serving_default"](
        **{names[key]: features[key] for key in features}
    ).values()
    np.testing.assert_allclose(served, expected, atol=1e-5)


def test_names_that_tensorflow_confuses_stay_apart(tmp_path):
    names = ["a b", "a/b", "a_b", "A_B", "class", "self", "_x", "0", "x.y"]
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(8, len(names))), columns=names)
    schema = mm.Schema.infer(frame, targets=["x.y"])
    model = mm.Model(mm.InputBlock(schema), mm.MLPBlock([8]), mm.OutputBlock(schema))
    model.export(tmp_path / "export")
    inputs = {name: tf.constant(frame[key], tf.float32) for key, name in model.signature_names().items()}
    [served] = tf.saved_model.load(tmp_path / "export").signatures["serving_default"](**inputs).values()
    np.testing.assert_allclose(served, model.predict(frame), atol=1e-5)
