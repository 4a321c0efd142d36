"""Time and extra memory of each way to save and load a model with large tables, against NumPy's files."""

import argparse
import gc
import pickle
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import tensorflow as tf
from measuring import Memory

import martlet.embeddings as de
import martlet.models as mm
from martlet.embeddings.columns import Columns

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--gb", type=float, default=2)
parser.add_argument("--rounds", type=int, default=3)
parser.add_argument("--doors", nargs="*", help="by default, all")
args = parser.parse_args()
DIM, BATCH = 32, 4096

rng = np.random.default_rng(0)
keys = rng.permutation(np.arange(int(args.gb * 1e9 / (20 + 8 * DIM))) * 7919)
frame = pd.DataFrame({"id": rng.choice(keys, 100 * BATCH), "click": rng.integers(0, 2, 100 * BATCH)})
schema = mm.Schema.infer(frame, targets=["click"], categorical=["id"])
model = mm.Model(mm.Embeddings(schema, dim=DIM), mm.MLPBlock([256, 128]), mm.BinaryOutput("click"))
model.compile("adagrad", metrics=[])
model.fit(frame[:BATCH], batch_size=BATCH, verbose=0)
table = model.tables["id"]


def fill(table):
    rows = np.ones((100_000, table.dim), np.float32)
    for part in np.array_split(keys, len(keys) // len(rows) + 1):
        table.put(Columns(part.view(np.uint64), rows=rows[: len(part)]))


class Stall(keras.callbacks.Callback):
    """The pause between the first two epochs, in which the checkpoint is taken."""

    def on_epoch_end(self, epoch, logs=None):
        self.ended = time.perf_counter()

    def on_epoch_begin(self, epoch, logs=None):
        self.seconds = time.perf_counter() - self.ended if epoch else None


def checkpoint(path, **options):
    model.fit(frame[:1], callbacks=[mm.Checkpoint(path, resume=False, **options)], verbose=0)


held = {}
DOORS = {
    "numpy": (lambda path: np.save(path, held["array"]), np.load, "array.npy"),
    "mm.Checkpoint": (lambda path: checkpoint(path, background=False), model.load_weights, "run"),
    "save_weights": (model.save_weights, model.load_weights, "m.weights.h5"),
    "sharded": (
        lambda path: model.save_weights(path, max_shard_size=0.5),
        model.load_weights,
        "m.weights.json",
    ),
    "unzipped": (lambda path: model.save(path, zipped=False), keras.models.load_model, "unzipped"),
    ".keras": (model.save, keras.models.load_model, "m.keras"),
    "pickle": (
        lambda _: held.update(pickle=pickle.dumps(model)),
        lambda _: pickle.loads(held["pickle"]),
        "-",
    ),
    "get_weights": (
        lambda _: held.update(w=model.get_weights()),
        lambda _: model.set_weights(held["w"]),
        "-",
    ),
    "tf.train.Checkpoint": (
        tf.train.Checkpoint(model=model).write,
        tf.train.Checkpoint(model=model).read,
        "tf",
    ),
    "export": (model.export, mm.Model.load, "export"),
}

fill(table)
with Memory() as index:
    fill(de.Table(1))
print(
    f"{len(table):,} keys, {table.nbytes / 1e9:.2f} GB. Building an index of them takes {index.seconds:.2f} s"
)
print("| door | save, s | extra memory | load, s | extra memory |\n|---|---|---|---|---|")
for name in args.doors if args.doors is not None else DOORS:
    save, load, file = DOORS[name]
    rounds = []
    for _ in range(args.rounds):
        folder = Path(tempfile.mkdtemp())
        held["array"] = np.ones(int(args.gb * 1e9), np.uint8) if name == "numpy" else None
        with Memory() as saving:
            save(folder / file)
        with Memory() as loading:
            load(folder / file)
        rounds.append(
            (saving.seconds, saving.peak / table.nbytes, loading.seconds, loading.peak / table.nbytes)
        )
        held.clear()
        shutil.rmtree(folder)
        gc.collect()
    medians = map(statistics.median, zip(*rounds, strict=True))
    print("| {} | {:.2f} | {:.0%} | {:.2f} | {:.0%} |".format(name, *medians), flush=True)

for background in (False, True):
    with tempfile.TemporaryDirectory() as folder, Memory() as memory:
        callbacks = [stall := Stall(), mm.Checkpoint(folder, background=background)]
        model.fit(frame, batch_size=BATCH, epochs=2, callbacks=callbacks, verbose=0)
    print(
        f"{background=}: training stalls {stall.seconds:.3f} s, extra memory {memory.peak / table.nbytes:.0%}"
    )
