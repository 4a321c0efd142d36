"""Three kinds of model, and every door through which Keras and TensorFlow reach their state."""

import copy
import os
import pickle
import traceback
from contextlib import chdir

import cloudpickle
import keras
import numpy as np
import pandas as pd
import tensorflow as tf
from support.state import full_state

import martlet.embeddings as de
import martlet.models as mm


def rows(day=0, size=400):
    """Later days bring new users and items."""
    rng = np.random.default_rng(day)
    user, item = rng.integers(0, 40 + 20 * day, size), rng.integers(0, 30 + 20 * day, size)
    return pd.DataFrame({
        "user": user + 2**40,
        "item": [f"item\n{i}" for i in item],
        "previous": [f"item\n{i}" for i in rng.permutation(item)],
        "shop": pd.array(np.where(item % 5, item % 7, None), "Int64"),
        "genres": [list(range(i % 4)) for i in item],
        "price": rng.lognormal(3, 2, size),
        "click": (user + item) % 2,
    })  # fmt: skip


def schema():
    found = mm.Schema.infer(rows(), targets=["click"], categorical=["user", "shop"])
    shared = [found[name].with_properties({"domain": {"name": "items"}}) for name in ("item", "previous")]
    return found.excluding_by_name(["item", "previous"]) + mm.Schema(shared)


def martlet_model():
    return mm.Model(mm.InputBlock(schema()), mm.MLPBlock([8], dropout=0.2), mm.BinaryOutput("click"))


def functional_model():
    inputs = {name: keras.Input((), dtype=dtype, name=name) for name, dtype in PLAIN_COLUMNS.items()}
    users, items = (
        de.DynamicEmbedding(4, name="users"),
        de.DynamicEmbedding(4, optimizer="adagrad", name="items"),
    )
    joined = keras.layers.Concatenate()(
        [users(inputs["user"]), items(inputs["item"]), items(inputs["previous"])]
    )
    return keras.Model(inputs, keras.layers.Dense(1, "sigmoid")(joined))


@keras.saving.register_keras_serializable("tests")
class Subclassed(keras.Model):
    """Its layers hide in a list and a dict, and its `call` takes no `training`."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.listed = [de.DynamicEmbedding(4, name="users"), keras.layers.Dense(1, "sigmoid")]
        self.by_name = {"items": de.DynamicEmbedding(4, optimizer="adagrad", name="items")}

    def call(self, inputs):
        items = self.by_name["items"]
        parts = [self.listed[0](inputs["user"]), items(inputs["item"]), items(inputs["previous"])]
        return self.listed[1](keras.ops.concatenate(parts, -1))


PLAIN_COLUMNS = {"user": "int64", "item": "string", "previous": "string"}
SIGNATURE = [{name: tf.TensorSpec([None], dtype, name) for name, dtype in PLAIN_COLUMNS.items()}]
MODELS = {"martlet": martlet_model, "functional": functional_model, "subclassed": Subclassed}


def plain_inputs(frame):
    return {name: tf.constant(frame[name].tolist(), dtype) for name, dtype in PLAIN_COLUMNS.items()}


def make(kind):
    """A compiled model that has never been fitted."""
    model = MODELS[kind]()
    if kind == "subclassed":
        model(plain_inputs(rows()[:2]))
    model.compile(keras.optimizers.Adam(0.01), None if kind == "martlet" else "binary_crossentropy")
    return model


def train(model, day=0, **options):
    frame = rows(day)
    data = (
        (frame,) if isinstance(model, mm.Model) else (plain_inputs(frame), frame["click"].to_numpy("float32"))
    )
    shuffle = isinstance(model, mm.Model)
    return model.fit(*data, batch_size=100, verbose=0, shuffle=shuffle, **options)


def loaded(load):
    """A door that fills a new model in place."""

    def into_new_model(kind, folder):
        model = make(kind)
        load(model, folder)
        return model

    return into_new_model


def save_unzipped(model, folder):
    with chdir(folder):  # A relative path, which Keras gets wrong for assets.
        model.save("unzipped", zipped=False)


def export(model, folder):
    if isinstance(model, mm.Model):
        model.export(folder / "export")
    else:
        de.export(model, folder / "export", SIGNATURE if isinstance(model, Subclassed) else None)


def load_export(kind, folder):
    keras.backend.clear_session()
    model = make(kind)
    model.load_weights(folder / "export") if kind == "martlet" else de.load_weights(model, folder / "export")
    return model


def callback_saves(callback):
    def save(model, folder):
        made = callback(folder)
        made.set_model(model)
        made.on_epoch_end(0, {})

    return save


def backup(folder):
    return keras.callbacks.BackupAndRestore(os.fspath(folder / "backup"))


def restore_backup(model, folder):
    train(model, epochs=1, callbacks=[backup(folder)])  # Epoch 1 is done, so this only restores.
    model._initial_epoch = None  # Keras would start every later fit at that epoch.


def pickled(dumps, name):
    return (
        lambda model, folder: (folder / name).write_bytes(dumps(model)),
        lambda _, folder: pickle.loads((folder / name).read_bytes()),
    )


def weights_file(name, **options):
    return (
        lambda model, folder: model.save_weights(folder / name, **options),
        loaded(lambda model, folder: model.load_weights(folder / name)),
    )


def whole_model(name):
    return lambda _, folder: keras.models.load_model(folder / name)


DOORS = {
    "keras": (lambda model, folder: model.save(folder / "m.keras"), whole_model("m.keras")),
    "unzipped": (save_unzipped, whole_model("unzipped")),
    "weights": weights_file("m.weights.h5"),
    "sharded": weights_file("s.weights.json", max_shard_size=0.00001),
    "weights_from_keras": (
        lambda model, folder: model.save(folder / "w.keras"),
        loaded(lambda model, folder: model.load_weights(folder / "w.keras")),
    ),
    "get_weights": (
        lambda model, folder: np.savez(folder / "weights.npz", *model.get_weights()),
        loaded(lambda model, folder: model.set_weights(list(np.load(folder / "weights.npz").values()))),
    ),
    "pickle": pickled(pickle.dumps, "m.pickle"),
    "cloudpickle": pickled(cloudpickle.dumps, "m.cloudpickle"),
    "deepcopy": pickled(lambda model: pickle.dumps(copy.deepcopy(model)), "copy.pickle"),
    "tf_checkpoint": (
        lambda model, folder: tf.train.Checkpoint(model=model).write(folder / "tf"),
        loaded(lambda model, folder: tf.train.Checkpoint(model=model).read(folder / "tf")),
    ),
    "export": (export, load_export),
    "model_checkpoint": (
        callback_saves(lambda folder: keras.callbacks.ModelCheckpoint(folder / "c.keras")),
        whole_model("c.keras"),
    ),
    "backup_and_restore": (callback_saves(backup), loaded(restore_backup)),
}
WEIGHTS_ONLY = {"get_weights"}


def reload_all(folder):
    seen = {}
    for kind in MODELS:
        for door, (_, load) in DOORS.items():
            try:
                model = load(kind, folder / kind)
                weights = full_state(model, optimizer=False)
                train(model, day=1)
                seen[kind, door] = {"weights": weights, "trained on": full_state(model)}
            except Exception:
                seen[kind, door] = {"error": traceback.format_exc()}
    return seen
