"""Time every interface on small and large inputs, and an export against fixed Keras tables."""

import argparse
import pickle
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import tensorflow as tf
from criteo_like import IDS, NUMBERS, make_frame

import martlet.models as mm
from martlet.embeddings.interaction import stock_dot_interaction

BATCH, SIZES = 4096, (20_000, 400_000)


def seconds(call, rounds=3):
    def once():
        began = time.perf_counter()
        call()
        return time.perf_counter() - began

    return statistics.median(once() for _ in range(rounds))


def infer(frame):
    ids = [name for name in frame if name.startswith("C")]
    return mm.Schema.infer(frame, targets=["click"], categorical=ids)


def dlrm(schema, metrics=()):
    model = mm.DLRMModel(schema, embedding_dim=16)
    model.compile("adagrad", metrics=metrics)
    return model


def throughput(rows):
    frame = make_frame(rows)
    text = frame.astype(dict.fromkeys(IDS, str))
    schema = infer(frame)
    plain, measured, on_text = dlrm(schema), dlrm(schema, metrics=None), dlrm(infer(text))
    options = {"batch_size": BATCH, "verbose": 0}
    calls = {
        "Schema.infer": lambda: infer(frame),
        "Loader": lambda: list(mm.Loader(frame, BATCH).arrays(schema, steps=16)),
        "fit": lambda: plain.fit(frame, **options),
        "fit, default metrics": lambda: measured.fit(frame, **options),
        "fit, string keys": lambda: on_text.fit(text, **options),
        "evaluate, default metrics": lambda: measured.evaluate(frame, **options),
        "predict": lambda: measured.predict(frame, **options),
    }
    # In turns, so that a slow moment of the machine falls on all alike. The first round traces.
    rounds = [[seconds(call, 1) for call in calls.values()] for _ in range(4)][1:]
    times = dict(zip(calls, np.median(rounds, axis=0), strict=True))
    for name, taken in times.items():
        print(
            f"| {name}, {rows:,} rows | {rows / taken:,.0f} rows/s | {times['fit'] / taken:.2f}x fit |",
            flush=True,
        )


def zoo(frame):
    """Each ready model with its defaults, and the rows that it takes."""
    ranking = infer(frame)
    log = frame[["C12", "C14", "C5", "C6", "click"]]
    pairs = mm.Schema.infer(log, user_id="C12", item_id="C14", user=["C5"], item=["C6"], targets=["click"])
    pairs_only = pairs.without("click")
    sessions = mm.to_sequences(log[["C14"]].assign(session=np.arange(len(log)) // 20), by="session")
    return {
        "DLRM": (mm.DLRMModel(ranking), frame),
        "Wide & Deep": (mm.WideAndDeepModel(ranking), frame),
        "DCN": (mm.DCNModel(ranking), frame),
        "DeepFM": (mm.DeepFMModel(ranking), frame),
        "NCF": (mm.NCFModel(pairs), log),
        "Matrix factorization": (mm.MatrixFactorizationModel(pairs_only), log),
        "Two towers": (mm.TwoTowerModel(pairs_only), log),
        "YouTube DNN": (mm.YoutubeDNNRetrievalModel(pairs_only), log),
        "SASRec": (mm.SASRecModel(mm.Schema.infer(sessions, item_id="C14")), sessions),
    }


def every_model(rows):
    """Rows here are events: SASRec gets them as sessions of 20."""
    for name, (model, data) in zoo(make_frame(rows)).items():
        model.compile("adam")
        options = {"batch_size": 1024 * len(data) // rows, "verbose": 0}
        first = seconds(partial(model.fit, data, steps_per_epoch=1, **options), 1)
        rate = rows / seconds(partial(model.fit, data, **options))
        print(f"| fit {name}, {rows:,} rows | {rate:,.0f} rows/s | first batch {first:.1f} s |", flush=True)
        if name == "Matrix factorization":
            top, queries = model.to_top_k_encoder(), data[:20_000]
            for call in (top.predict, top.evaluate):
                rate, items = len(queries) / seconds(partial(call, queries)), len(model.tables["C14"])
                print(f"| top-k {call.__name__}, {items:,} items | {rate:,.0f} rows/s | |", flush=True)


def doors(rows, folder):
    frame = make_frame(rows)
    model = dlrm(infer(frame))
    model.fit(frame, batch_size=BATCH, verbose=0)
    pickled, weights = folder / "m.pickle", folder / "m.weights.h5"
    ways = {
        name: (partial(model.save, folder / name), partial(mm.Model.load, folder / name))
        for name in ("m.martlet", "m.keras", "export")
    } | {
        "weights": (partial(model.save_weights, weights), partial(model.load_weights, weights)),
        "pickle": (
            lambda: pickled.write_bytes(pickle.dumps(model)),
            lambda: pickle.loads(pickled.read_bytes()),
        ),
    }
    keys = sum(map(len, model.tables.values()))
    for name, (save, load) in ways.items():
        print(
            f"| {name}, {keys:,} keys | save {seconds(save):.2f} s | load {seconds(load):.2f} s |", flush=True
        )


def wide_model(folder):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({f"C{i}": rng.integers(0, 1000, BATCH) for i in range(100)})
    frame["click"] = rng.integers(0, 2, BATCH)
    model = dlrm(infer(frame), metrics=None)
    calls = {
        "first batch": lambda: model.fit(frame, batch_size=BATCH, verbose=0),
        "save .keras": lambda: model.save(folder / "m.keras"),
        "load .keras": lambda: keras.models.load_model(folder / "m.keras"),
        "pickle and unpickle": lambda: pickle.loads(pickle.dumps(model)),
        "export": lambda: model.export(folder / "wide"),
        "load export": lambda: mm.Model.load(folder / "wide"),
    }
    for name, call in calls.items():
        print(f"| {name}, 100 features | {seconds(call, 1):.1f} s | |", flush=True)


def fixed_tables(model):
    """The same network, on `IntegerLookup` and `Embedding` layers that hold the same keys."""
    inputs = {
        name: keras.Input((), dtype="int64" if name in IDS else "float32", name=name)
        for name in NUMBERS + IDS
    }
    numbers = keras.layers.Normalization(mean=0.1, variance=2.0)(
        keras.ops.stack([inputs[n] for n in NUMBERS], 1)
    )
    parts = [keras.layers.Dense(16, "relu")(keras.layers.Dense(64, "relu")(numbers))]
    for name, table in model.tables.items():
        row = keras.layers.IntegerLookup(vocabulary=table.keys())(inputs[name])
        parts.append(keras.layers.Embedding(len(table) + 1, 16)(row))
    x = keras.layers.Lambda(lambda parts: stock_dot_interaction(parts, True, False), output_shape=(367,))(
        parts
    )
    for units in (128, 64):
        x = keras.layers.Dense(units, "relu")(x)
    return keras.Model(inputs, keras.layers.Dense(1, "sigmoid")(x))


def serving(folder):
    frame = make_frame(100_000)
    model = dlrm(infer(frame))
    model.fit(frame, batch_size=BATCH, verbose=0)
    model.export(folder / "ours", include_optimizer=False)
    fixed_tables(model).export(folder / "fixed", verbose=False)
    loaded = [tf.saved_model.load(folder / name) for name in ("ours", "fixed")]
    for rows in (1, 1024):
        batch = {name: tf.constant(frame[name][:rows]) for name in NUMBERS + IDS}
        signatures = [export.signatures["serving_default"] for export in loaded]
        turns = [[seconds(lambda: signature(**batch), 1) for signature in signatures] for _ in range(500)]  # noqa: B023
        ours, fixed = np.median(turns, axis=0)
        print(
            f"| exported signature, batch {rows} | {ours * 1e3:.2f} ms | fixed tables: {fixed * 1e3:.2f} ms |"
        )


PARTS = {
    "dlrm": lambda _: [throughput(rows) for rows in SIZES],
    "models": lambda _: [every_model(rows) for rows in SIZES],
    "saving": lambda folder: [doors(rows, folder) for rows in SIZES],
    "wide": wide_model,
    "serving": serving,
}
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("parts", nargs="*", default=list(PARTS), help=f"of {list(PARTS)}")
with tempfile.TemporaryDirectory() as scratch:
    for part in parser.parse_args().parts:
        PARTS[part](Path(scratch))
