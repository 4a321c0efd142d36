"""Keras's losses and metrics on a head of several classes, against scikit-learn."""

import keras
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import accuracy_score, log_loss, top_k_accuracy_score

import martlet.models as mm

RNG = np.random.default_rng(0)
ROWS = pd.DataFrame({"item": RNG.integers(30, size=300), "stars": RNG.integers(1, 4, 300)})
ROWS["kind"] = np.array(list("abc"))[(ROWS.item + (RNG.random(300) < 0.2)) % 3]
SCHEMA = mm.Schema.infer(ROWS, item_id="item", targets=["kind", "stars"], categorical=["stars"])


def fitted(head=None, **options):
    keras.utils.set_random_seed(0)
    model = mm.Model(mm.InputBlock(SCHEMA), head or mm.CategoricalOutput("kind"))
    model.compile(keras.optimizers.Adam(0.1), **options)
    model.fit(ROWS, epochs=8, verbose=0)
    return model, keras.ops.softmax(model.predict(ROWS)).numpy()


def test_metrics_get_probabilities_and_positions_where_they_want_them():
    metrics = ["accuracy", "categorical_crossentropy", keras.metrics.SparseTopKCategoricalAccuracy(2, "top")]
    model, shares = fitted(metrics=metrics, loss="categorical_focal_crossentropy")
    logs, labels = model.evaluate(ROWS, batch_size=3, verbose=0, return_dict=True), ROWS.kind.map("abc".index)
    assert (
        logs["accuracy"] == pytest.approx(accuracy_score(labels, shares.argmax(1))) and logs["accuracy"] > 0.7
    )
    assert logs["categorical_crossentropy"] == pytest.approx(log_loss(labels, shares), rel=1e-4)
    assert logs["top"] == pytest.approx(top_k_accuracy_score(labels, shares, k=2))
    with pytest.raises(ValueError, match="needs probabilities"):
        model.compile("adam", loss="kl_divergence")


def test_a_target_of_classes_weighs_by_its_values():
    model, shares = fitted(mm.CategoricalOutput("kind", post=mm.ColumnBasedSampleWeight("stars")))
    expected = log_loss(ROWS.kind, shares, sample_weight=ROWS.stars, normalize=False) / len(ROWS)
    assert model.evaluate(ROWS, verbose=0)[0] == pytest.approx(expected, rel=1e-4)
