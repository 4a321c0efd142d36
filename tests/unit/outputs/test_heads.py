import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal
from support.ranking import category, dense, number, sigmoid, target

import martlet.models as mm

X = np.random.default_rng(0).normal(size=(3, 4)).astype("float32")
SCHEMA = mm.Schema(
    [
        number("x"),
        target("click"),
        target("stars", mm.Tags.REGRESSION, scaling={"log": False, "mean": 3.0, "std": 2.0}),
        target("device", mm.Tags.MULTI_CLASS, classes=["phone", "tablet", "tv"]),
    ]
)


def score(head, inputs=X, **targets):
    with mm.BatchContext(
        {}, {name: tf.constant(values, tf.float32) for name, values in targets.items()}
    ) as batch:
        head(inputs)
    return batch.scored[head.full_name]


def test_each_target_gets_the_head_of_its_kind():
    outputs = mm.OutputBlock(SCHEMA)
    predictions = outputs(X)
    click, stars, device = outputs.branches
    assert list(predictions) == [
        "click/binary_output",
        "stars/regression_output",
        "device/categorical_output",
    ]
    assert_allclose(predictions[click.full_name], sigmoid(dense(click.dense, X)), atol=1e-6)
    assert_allclose(predictions[stars.full_name], 3 + 2 * dense(stars.dense, X), atol=1e-5)
    assert_allclose(predictions[device.full_name], dense(device.dense, X), atol=1e-6)
    assert [metric.name for metric in click.default_metrics()] == [
        "precision",
        "recall",
        "binary_accuracy",
        "auc",
    ]
    assert isinstance(mm.OutputBlock(SCHEMA.select_by_name("click")), mm.BinaryOutput)


def test_a_missing_label_is_masked():
    scored = score(mm.BinaryOutput("click"), click=[1, np.nan, 0])
    assert_array_equal(scored.targets, [[1], [0], [0]])
    assert_array_equal(scored.mask, [1, 0, 1])
    assert scored.weights is None
    scored = score(mm.CategoricalOutput(SCHEMA["device"]), device=[2, np.nan, 1])
    assert_array_equal(scored.targets.numpy()[[0, 2]], [[0, 0, 1], [0, 1, 0]])
    assert_array_equal(scored.mask, [1, 0, 1])


def test_the_binary_loss_is_exact_for_large_logits():
    head = mm.BinaryOutput("click", bias_initializer=keras.initializers.Constant(80), post=mm.NoOp())
    scored = score(head, X * 0, click=[0, 0, 0])
    assert_allclose(head.default_loss()(scored.targets, scored.predictions), 80)


def test_the_temperature_applies_to_training_and_evaluation_only():
    head = mm.CategoricalOutput(SCHEMA["device"], logits_temperature=0.5)
    assert_allclose(score(head, device=[0, 1, 2]).predictions, 2 * head(X), rtol=1e-6)


@pytest.mark.parametrize(
    "loss",
    [
        None,
        "ce",
        "sparse_categorical_crossentropy",
        keras.losses.categorical_crossentropy,
        keras.losses.CategoricalCrossentropy(),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    ],
)
def test_every_cross_entropy_works_on_the_logits(loss):
    head = mm.CategoricalOutput(SCHEMA["device"])
    logits = head(X).numpy()
    expected = np.mean(np.log(np.exp(logits).sum(1)) - np.diag(logits))
    for labels in ([0, 1, 2], np.eye(3)):
        scored = score(head, device=labels)
        assert_allclose(head.resolve_loss(loss)(scored.targets, scored.predictions), expected, rtol=1e-5)


def test_a_label_outside_the_classes_is_refused():
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"device.* outside its 3 classes"):
        score(mm.CategoricalOutput(SCHEMA["device"]), device=[0, 1, 3])


def test_sample_weights_multiply():
    post = [mm.ColumnBasedSampleWeight("seen"), mm.ColumnBasedSampleWeight(binary_class_weights=(1, 5))]
    head = mm.BinaryOutput("click", post=post)
    assert head.label_schema.column_names == ["click", "seen"]
    assert_array_equal(score(head, click=[1, 1, 0], seen=[2, np.nan, 3]).weights, [10, 0, 3])


def test_towers_are_copied_for_each_head_or_chosen_by_name():
    towers = [head.pre for head in mm.OutputBlock(SCHEMA, task_blocks=mm.MLPBlock([2])).branches]
    assert len(set(map(id, towers))) == 3
    first, second = mm.MLPBlock([2]), mm.MLPBlock([3])
    outputs = mm.OutputBlock(SCHEMA, task_blocks={"click": first, "stars/regression_output": second})
    assert [head.pre for head in outputs.branches] == [first, second, None]
    with pytest.raises(ValueError, match="clik"):
        mm.OutputBlock(SCHEMA, task_blocks={"clik": first})


def test_a_head_takes_its_own_entry_of_a_dict():
    head = mm.BinaryOutput("click")
    assert_array_equal(head({"click/binary_output": X, "other": X + 1}), head(X))
    assert_array_equal(head({"click": X, "other": X + 1}), head(X))


def test_heads_learn_their_targets_from_the_schema():
    heads = [mm.BinaryOutput(), mm.CategoricalOutput("device"), mm.RegressionTask(SCHEMA)]
    mm.bind_schema(heads, SCHEMA)
    assert [head.target for head in heads] == ["click", "device", "stars"]
    assert heads[1](X).shape == (3, 3) and heads[1].classes[2] == "tv"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: mm.OutputBlock(SCHEMA.select_by_name("x")), r"no target among \['x'\]"),
        (lambda: mm.BinaryOutput(SCHEMA["stars"]), "'stars' has others"),
        (lambda: mm.bind_schema([mm.BinaryOutput("device")], SCHEMA), "'device' has others"),
        (lambda: mm.RegressionOutput(SCHEMA["device"]), "'device' a set of classes"),
        (lambda: mm.CategoricalOutput(SCHEMA["stars"]), "'stars' a number"),
        (lambda: mm.CategoricalOutput("nameless")(X), "classes of 'nameless'"),
        (lambda: mm.columns_read([mm.Embeddings([category("y")]), mm.BinaryOutput("y")]), "'y' is both"),
        (lambda: score(mm.BinaryOutput("click"), other=[1, 0, 1]), "needs the target 'click'"),
    ],
)
def test_a_target_that_does_not_fit_is_refused_by_name(make, message):
    with pytest.raises(ValueError, match=message):
        make()
