"""Optimizer settings act on tables as Keras makes them act on dense weights."""

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from support.state import full_state, table_state

import martlet.models as mm

o = keras.optimizers
KEYS = 6


def frame(batches=4):
    """Each batch holds every id, so that a sparse update and a dense one must agree."""
    rng = np.random.default_rng(0)
    ids = np.tile(np.arange(KEYS), 2 * batches)
    return pd.DataFrame(
        {"a": ids, "b": ids[::-1], "y": rng.normal(0, 3, len(ids)), "w": rng.random(len(ids))}
    )


def linear_model(**options):
    keras.utils.set_random_seed(0)
    schema = mm.Schema([mm.ColumnSchema(name, ["categorical"], dtype="int64") for name in "ab"])
    embeddings = mm.Embeddings(schema, dim=3, aggregation="concat", **options)
    model = mm.Model(embeddings, mm.RegressionOutput("y"))
    model.ensure_built()
    rng = np.random.default_rng(1)
    for table in model.tables.values():
        table.assign(np.arange(KEYS), rng.normal(size=(KEYS, 3)))
    model.last.dense.set_weights([rng.normal(size=(6, 1)), np.zeros(1)])
    return model


def weights(model):
    return [*(table.to_df().to_numpy() for table in model.tables.values()), *model.last.dense.get_weights()]


def dense_reference(optimizers, data, weighted=False):
    """The same model on Keras variables. `optimizers` has one for each of the four, or one for all."""
    a, b, kernel, bias = variables = [keras.Variable(w) for w in weights(linear_model())]
    for start in range(0, len(data), 2 * KEYS):
        batch = data[start : start + 2 * KEYS]
        with tf.GradientTape() as tape:
            rows = tf.concat([tf.one_hot(batch["a"], KEYS) @ a, tf.one_hot(batch["b"], KEYS) @ b], 1)
            errors = ((rows @ kernel + bias)[:, 0] - batch["y"].to_numpy("float32")) ** 2
            loss = optimizers[0].scale_loss(
                tf.reduce_mean(errors * (batch["w"].to_numpy("float32") if weighted else 1))
            )
        gradients = tape.gradient(loss, variables)
        if len(optimizers) == 1:
            optimizers[0].apply(gradients, variables)
        else:
            for optimizer, gradient, variable in zip(optimizers, gradients, variables, strict=True):
                optimizer.apply([gradient], [variable])
    return [variable.numpy() for variable in variables]


def fit(model, data, **options):
    return model.fit(data, batch_size=2 * KEYS, shuffle=False, verbose=0, **options)


def assert_close(ours, theirs):
    for first, second in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(first, second, atol=2e-5, rtol=1e-4)


SETTINGS = {
    "adam on a schedule": lambda: o.Adam(o.schedules.ExponentialDecay(0.1, 1, 0.5)),
    "weight decay and clipvalue": lambda: o.SGD(0.1, weight_decay=0.3, clipvalue=0.2),
    "clipnorm": lambda: o.SGD(0.1, clipnorm=0.5),
    "global norm, static scale": lambda: o.SGD(0.1, global_clipnorm=0.5, loss_scale_factor=64),
    "accumulation": lambda: o.Adam(0.1, gradient_accumulation_steps=2),
    "accumulation, global norm": lambda: o.SGD(0.1, gradient_accumulation_steps=2, global_clipnorm=0.5),
    "dynamic scale": lambda: o.LossScaleOptimizer(o.Adagrad(0.1, global_clipnorm=1), dynamic_growth_steps=2),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_tables_follow_the_compiled_optimizer(name):
    model, reference = linear_model(), SETTINGS[name]()
    model.compile(SETTINGS[name](), metrics=[])
    fit(model, frame())
    assert_close(weights(model), dense_reference([reference], frame()))
    assert int(model.optimizer.iterations) == int(reference.iterations)
    assert float(model.optimizer.scale_loss(1.0)) == float(reference.scale_loss(1.0))


def test_own_and_multiple_optimizers_and_sample_weights():
    model = linear_model(optimizer={"a": o.Adagrad(0.3)})
    model.compile(mm.MultiOptimizer([mm.OptimizerBlocks(mm.LazyAdam(0.2), "b")], o.SGD(0.01, momentum=0.5)))
    fit(model, frame(), sample_weight="w")
    optimizers = [o.Adagrad(0.3), o.Adam(0.2), o.SGD(0.01, momentum=0.5), o.SGD(0.01, momentum=0.5)]
    assert_close(weights(model), dense_reference(optimizers, frame(), weighted=True))


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda: o.Adam(0.1, gradient_accumulation_steps=3),
        lambda: o.LossScaleOptimizer(mm.MultiOptimizer([mm.OptimizerBlocks("adagrad", ["b"])], "adam")),
    ],
)
def test_it_resumes_mid_accumulation_with_several_optimizers_and_after_freezing(optimizer, tmp_path):
    model = linear_model(optimizer={"a": "rmsprop"})
    model.compile(optimizer())
    fit(model, frame())
    model.freeze_blocks(model.last)
    model.save(tmp_path / "m.keras")
    model.export(tmp_path / "export")
    copies = [mm.Model.load(tmp_path / name) for name in ("m.keras", "export")]
    for each in (model, *copies):
        fit(each, frame())
    assert [full_state(copy) for copy in copies] == [full_state(model)] * 2


def test_a_plateau_slows_every_optimizer():
    model = linear_model()
    model.compile(mm.MultiOptimizer([mm.OptimizerBlocks(o.SGD(0.02), model.first)], o.SGD(0.01)), metrics=[])
    plateau = keras.callbacks.ReduceLROnPlateau("loss", factor=1e-12, patience=0, min_delta=1e9)
    seen = []
    watch = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: seen.append(weights(model)))
    fit(model, frame(), epochs=3, callbacks=[plateau, watch])
    assert all(np.abs(first - second).max() > 1e-3 for first, second in zip(*seen[:2], strict=True))
    assert_close(seen[1], seen[2])


def test_compiling_again_keeps_slots_of_the_same_kind_and_resets_others():
    model, table = (model := linear_model()), model.tables["a"]
    model.compile(o.Adagrad(0.1))
    fit(model, frame())
    before = table.records("slots")["slots"]
    model.compile(o.Adagrad(0.0))
    fit(model, frame(1))
    assert (table.records("slots")["slots"] > before).all() and table.settings.slot_step == 5
    rows = table.to_df()
    model.compile(o.Adam(0.0))
    fit(model, frame(1))
    assert table.slot_names == ("momentum", "velocity") and (table.step, table.settings.slot_step) == (6, 1)
    assert table.to_df().equals(rows) and table.counts().tolist() == [12] * KEYS


def test_a_frozen_table_neither_changes_nor_grows_until_it_is_unfrozen():
    model = linear_model()
    model.freeze_blocks("a")
    model.compile("adam")
    before, newcomers = table_state(model.tables["a"]), frame().assign(a=77, b=77)
    fit(model, newcomers)
    assert table_state(model.tables["a"]) == before and len(model.tables["b"]) == KEYS + 1
    assert model.frozen_blocks == {model.first["a"]}
    model.unfreeze_all_frozen_blocks()
    with pytest.raises(ValueError, match="compile again"):
        fit(model, newcomers)
    model.compile("adam")
    fit(model, newcomers)
    assert len(model.tables["a"]) == KEYS + 1


def test_a_batch_that_is_not_finite_changes_nothing_and_is_reported():
    data = frame()
    data.loc[12, ["a", "y"]] = 99, 3e38
    poisoned, clean = linear_model(), linear_model()
    for model in (poisoned, clean):
        model.compile(o.Adam(0.1))
    with pytest.warns(RuntimeWarning, match="Epoch 1 skipped 1 batches"):
        logs = fit(poisoned, data).history
    assert logs == fit(clean, data.drop(range(12, 24))).history
    assert full_state(poisoned, optimizer=False) == full_state(clean, optimizer=False)
    with pytest.warns(RuntimeWarning):
        assert len(fit(poisoned, data, epochs=3, callbacks=[keras.callbacks.TerminateOnNaN()]).epoch) == 1


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision_trains_tables_as_full_precision_does(policy):
    keras.config.set_dtype_policy(policy)
    try:
        model = linear_model()
        model.compile(o.LossScaleOptimizer(o.SGD(0.02), 128) if policy == "mixed_float16" else o.SGD(0.02))
        fit(model, frame())
        automatic = linear_model()
        automatic.compile("sgd")
    finally:
        keras.config.set_dtype_policy("float32")
    assert isinstance(automatic.optimizer, o.LossScaleOptimizer) == (policy == "mixed_float16")
    for ours, exact, start in zip(
        weights(model), dense_reference([o.SGD(0.02)], frame()), weights(automatic), strict=True
    ):
        assert np.abs(ours - exact).max() < 0.05 * np.abs(exact - start).max()


def test_a_lookup_inside_a_branch_joins_the_same_update():
    class Twice(mm.Block):
        def __init__(self, table):
            super().__init__()
            self.table_layer = table

        def call(self, features):
            again = tf.cond(
                tf.size(features["a"]) > 0, lambda: self.table_layer(features["a"]), lambda: tf.zeros((0, 3))
            )
            return self.table_layer(features["a"]) + again

    column = mm.ColumnSchema("a", ["categorical"], dtype="int64")
    model = mm.Model(Twice(mm.EmbeddingTable(3, column)), mm.RegressionOutput("y"))
    model.compile("adam")
    fit(model, frame())
    assert model.tables["a"].step == 4 and model.tables["a"].counts().tolist() == [16] * KEYS


@pytest.mark.parametrize(("optimizer", "message"), [("lion", "not Lion"), (o.Adam(use_ema=True), "use_ema")])
def test_an_optimizer_that_tables_cannot_follow_is_refused_at_compile(optimizer, message):
    with pytest.raises(ValueError, match=message):
        linear_model().compile(optimizer)
    model = linear_model(optimizer="adam")
    model.compile("lion")
    fit(model, frame())
    assert model.tables["a"].step == 4
