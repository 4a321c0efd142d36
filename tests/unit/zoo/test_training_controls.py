"""The options of blocks and heads, as they act in `fit` and `evaluate`."""

import keras
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss
from support.ranking import category, clicks, clicks_schema, number

import martlet.models as mm

FRAME = clicks(600)
QUIET = {"batch_size": 200, "verbose": 0}


def test_a_task_weighted_by_another_target_sees_only_its_rows():
    frame = FRAME.assign(like=(FRAME["stars"] > 3).astype(int))
    schema = clicks_schema(FRAME) + mm.Schema.infer(frame[["like"]], targets=["like"])
    like = mm.BinaryOutput("like", post=mm.ColumnBasedSampleWeight("click"))
    model = mm.DCNModel(schema, 1, mm.MLPBlock([4]), prediction_tasks=[mm.BinaryOutput("click"), like])
    model.compile("adam", metrics=[], weighted_metrics=[mm.LogLossMetric()])
    logs = model.evaluate(frame, return_dict=True, **QUIET)
    predictions = model.predict(frame)["like/binary_output"]
    expected = log_loss(frame["like"], predictions, sample_weight=frame["click"])
    assert logs["like/binary_output/weighted_logloss"] == pytest.approx(expected, rel=1e-4)
    assert "click" not in model.input_schema


def test_a_missing_label_of_a_hand_described_target_is_left_out():
    label = category("y", tags=["target"], properties={"domain": {"min": 0, "max": 1}}, nullable=True)
    model = mm.Model.from_block(mm.MLPBlock([2]), mm.Schema([number("x"), label]))
    model.compile("adam", metrics=[mm.LogLossMetric()])
    frame = pd.DataFrame({"x": [1.0, 2.0, 30.0], "y": pd.array([1, 0, None], "Int64")})
    expected = log_loss([1, 0], model.predict(frame)[:2])
    assert model.evaluate(frame, return_dict=True, **QUIET)["logloss"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("penalty", ["embeddings_regularizer", "activity_regularizer"])
def test_a_penalty_shrinks_its_table(penalty):
    schema = clicks_schema(FRAME)
    embeddings = mm.Embeddings(schema, 8, **{penalty: {"user": keras.regularizers.L2(10.0)}})
    model = mm.Model(mm.InputBlock(schema, embeddings), mm.BinaryOutput("click"))
    model.compile(keras.optimizers.Adagrad(0.02), metrics=[])
    history = model.fit(FRAME, epochs=5, **QUIET).history["regularization_loss"]
    user, item = (model.tables[name].to_df().abs().mean(axis=None) for name in ("user", "item"))
    assert history[-1] < history[0] / 4 and user < item / 2


def test_a_regression_target_of_any_size_is_learnt():
    frame = FRAME.assign(stars=FRAME["stars"] * 1e5 + 3e6)
    keras.utils.set_random_seed(0)
    model = mm.DeepFMModel(clicks_schema(frame, ["stars"]))
    model.compile(keras.optimizers.Adam(0.01))
    errors = model.fit(frame, epochs=10, **QUIET).history["root_mean_squared_error"]
    assert errors[-1] < 0.75 * frame["stars"].std()


def test_experts_train_in_mixed_precision_and_log_their_gates():
    schema = clicks_schema(FRAME, ["click", "device"])
    keras.config.set_dtype_policy("mixed_bfloat16")
    try:
        outputs = mm.OutputBlock(schema)
        experts = mm.MMOEBlock(outputs, mm.MLPBlock([8]), 2, enable_gate_weights_metrics=True)
        model = mm.Model(mm.InputBlock(schema), mm.CrossBlock(low_rank_dim=2), experts, outputs)
        model.compile(keras.optimizers.Adam(0.02), metrics=[])
        history = model.fit(FRAME, epochs=5, **QUIET).history
    finally:
        keras.config.set_dtype_policy("float32")
    assert history["loss"][-1] < 0.9 * history["loss"][0]
    gates = [values[-1] for name, values in history.items() if name.startswith("gate.")]
    assert len(gates) == 4 and np.sum(gates) == pytest.approx(2, abs=0.02)
