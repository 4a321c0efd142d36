"""Train 100 million keys of width 8 with Adagrad, save them, and load them in a new model. Needs 11 GB."""

import argparse
import gc
import json
import resource
import tempfile
import time
from pathlib import Path

import keras
import numpy as np
import pyarrow as pa

import martlet.embeddings as de
import martlet.models as mm

BATCH = 50_000


def spread(numbers: np.ndarray) -> np.ndarray:
    return (numbers.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)).view(np.int64)


def train_and_save(keys: int, path: Path, sample: np.ndarray, report: dict) -> np.ndarray:
    def batches():
        for start in range(0, keys, 20 * BATCH):
            numbers = np.arange(start, min(start + 20 * BATCH, keys))
            yield pa.table({"id": spread(numbers), "click": numbers % 2})

    schema = mm.Schema(
        [
            mm.ColumnSchema("id", [mm.Tags.CATEGORICAL], dtype="int64"),
            mm.ColumnSchema("click", [mm.Tags.TARGET, mm.Tags.BINARY], dtype="int64"),
        ]
    )
    inputs = mm.InputBlock(schema, categorical=mm.Embeddings(schema, dim=8))
    model = mm.Model(inputs, mm.BinaryOutput("click"))
    model.compile(keras.optimizers.Adagrad(0.05), metrics=[])
    start = time.perf_counter()
    model.fit(
        mm.Dataset.from_batches(batches, schema, num_rows=keys), batch_size=BATCH, shuffle=False, verbose=0
    )
    report["train_s"], start = round(time.perf_counter() - start, 1), time.perf_counter()
    model.save(path)
    report |= {
        "save_s": round(time.perf_counter() - start, 1),
        "file_gb": round(path.stat().st_size / 1e9, 2),
    }
    report["table_gb"] = round(model.tables["id"].nbytes / 1e9, 2)
    return model.tables["id"].lookup(sample)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keys", type=int, default=100_000_000)
    keys = parser.parse_args().keys
    report, sample = {"keys": keys}, spread(np.random.default_rng(0).integers(0, keys, 1_000_000))
    with tempfile.TemporaryDirectory() as folder:
        rows = train_and_save(keys, Path(folder, "model.martlet"), sample, report)
        keras.backend.clear_session()
        gc.collect()
        assert not any(type(found) is de.Table for found in gc.get_objects()), (
            "The first table is still held."
        )
        start = time.perf_counter()
        table = mm.Model.load(Path(folder, "model.martlet")).tables["id"]
        report["load_s"] = round(time.perf_counter() - start, 1)
    assert len(table) == keys and rows.any(axis=1).all() and np.array_equal(table.lookup(sample), rows)
    print(
        json.dumps(
            report | {"peak_gb": round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9, 2)}
        )
    )
