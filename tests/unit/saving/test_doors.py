"""Each kind of model through each door, reloaded in one new process."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support.doors import DOORS, MODELS, SIGNATURE, WEIGHTS_ONLY, make, plain_inputs, reload_all, rows, train
from support.process import in_new_process
from support.serving import serve_all
from support.state import full_state

import martlet.embeddings as de


@pytest.fixture(scope="module")
def matrix(tmp_path_factory):
    folder, originals = tmp_path_factory.mktemp("doors"), {}
    for kind in MODELS:
        model = make(kind)
        train(model)
        (folder / kind).mkdir()
        for save, _ in DOORS.values():
            save(model, folder / kind)
        weights = full_state(model, optimizer=False)
        train(model, day=1)
        originals[kind] = {"weights": weights, "trained on": full_state(model)}
    return originals, in_new_process(reload_all, folder)


@pytest.mark.parametrize("door", DOORS)
@pytest.mark.parametrize("kind", MODELS)
def test_the_door_restores_all_and_training_goes_on(matrix, kind, door):
    original, seen = matrix[0][kind], matrix[1][kind, door]
    assert "error" not in seen, seen["error"]
    assert seen["weights"] == original["weights"]
    if door not in WEIGHTS_ONLY:
        assert seen["trained on"] == original["trained on"]


@pytest.mark.parametrize("kind", MODELS)
def test_early_stopping_rewinds_tables_that_grew_since(kind, tmp_path):
    model, states = make(kind), []

    def worsen_and_grow(epoch, logs):
        logs["score"] = [2, 1, 3, 4][epoch]
        users = next(
            layer.table for layer in de.embedding_layers(model) if layer.table.name in ("user", "users")
        )
        users.assign([epoch], np.ones((1, users.dim)))
        states.append(full_state(model, optimizer=False))

    stopping = keras.callbacks.EarlyStopping("score", mode="min", patience=2, restore_best_weights=True)
    board = keras.callbacks.TensorBoard(tmp_path, histogram_freq=1)
    train(
        model,
        epochs=9,
        callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=worsen_and_grow), stopping, board],
    )
    assert len(states) == 4
    assert full_state(model, optimizer=False) == states[1]
    assert b"table" in next(tmp_path.glob("train/events*")).read_bytes()


@pytest.mark.parametrize("kind", MODELS)
def test_a_clone_has_empty_tables_that_stay_shared(kind):
    model = make(kind)
    train(model)
    clone = keras.models.clone_model(model)
    assert [len(layer.table) for layer in de.embedding_layers(clone)] == [0] * len(de.embedding_layers(model))
    assert all(len(layer.table) for layer in de.embedding_layers(model))


@pytest.mark.parametrize("kind", MODELS)
def test_doors_with_no_place_for_a_table_are_refused(kind, tmp_path):
    model = make(kind)
    train(model)
    with pytest.raises(ValueError, match="no place for a table"):
        model.get_state_tree()
    with pytest.raises((TypeError, ValueError), match=r"\.keras"):
        model.save(tmp_path / "legacy.h5")


def test_plain_models_export_to_stock_ops_by_every_route(tmp_path):
    inputs = plain_inputs(rows(day=2, size=30))  # With unknown keys.
    requests, expected = {}, {}
    for kind in ("functional", "subclassed"):
        model = make(kind)
        train(model)
        model.export(tmp_path / f"{kind}-keras", input_signature=SIGNATURE, verbose=False)
        if kind == "subclassed":
            with pytest.raises(ValueError, match="export with a signature"):
                model.export(tmp_path / "floats", verbose=False)
        de.export(model, tmp_path / f"{kind}-slim", SIGNATURE, include_optimizer=False)
        if kind == "functional":  # For the other, Keras adds a signature of floats, which is refused.
            tf.saved_model.save(model, tmp_path / f"{kind}-tf", tf.function(model.__call__, SIGNATURE))
        for path in tmp_path.glob(f"{kind}-*"):
            requests[path.name] = path, {name: tensor.numpy() for name, tensor in inputs.items()}
            expected[path.name] = model(inputs, training=False)
    for name, outputs in in_new_process(serve_all, requests).items():
        np.testing.assert_allclose(outputs["output_0"], expected[name], atol=1e-6)


def test_a_function_traced_with_live_tables_cannot_be_exported_silently(tmp_path):
    model = make("functional")
    traced = tf.function(lambda inputs: model(inputs)).get_concrete_function(*SIGNATURE)
    with pytest.raises(ValueError, match="live table"):
        tf.saved_model.save(model, tmp_path, signatures=traced)
