"""What 16-bit and 8-bit rows cost in AUC, and save in bytes: DLRM on MovieLens, for several seeds."""

import argparse
import tempfile

import keras
import numpy as np
import pandas as pd
import tensorflow as tf
from sklearn.metrics import roc_auc_score

import martlet.models as mm

DIM = 16


def trained(train: mm.Dataset, value_dtype: str, seed: int) -> mm.Model:
    keras.utils.set_random_seed(seed)
    tables = mm.Embeddings(train.schema, dim=DIM, value_dtype=value_dtype)
    model = mm.DLRMModel(train.schema, embeddings=tables, top_block=mm.MLPBlock([64, 32]))
    model.compile(keras.optimizers.Adam(0.003), metrics=[])
    model.fit(train, batch_size=1024, epochs=2, verbose=0)
    return model


def served(model: mm.Model, valid: mm.Dataset, quantize: str | None) -> tuple[float, int]:
    """The export's AUC, and the bytes of its rows."""
    columns = next(mm.Loader(valid, valid.num_rows, shuffle=False).arrays(model.input_schema))
    with tempfile.TemporaryDirectory() as folder:
        model.export(folder, include_optimizer=False, quantize=quantize)
        loaded = tf.saved_model.load(folder)
        variables = tf.train.load_checkpoint(f"{folder}/variables/variables")
        names = [name for name in variables.get_variable_to_shape_map() if "/rows/" in name]
        size = sum(variables.get_tensor(name).nbytes for name in names)
    (scores,) = loaded.signatures["serving_default"](
        **{k: tf.constant(v) for k, v in columns.items()}
    ).values()
    return roc_auc_score(valid.to_arrow(["rating_binary"])[0], np.ravel(scores)), size


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    train, valid = mm.get_movielens(arguments.folder)
    results = []
    for seed in range(arguments.seeds):
        for value_dtype in ("float32", "bfloat16", "float16"):
            model = trained(train, value_dtype, seed)
            results.append((value_dtype, seed, *served(model, valid, None)))
            if value_dtype == "float32":
                results.append(("int8", seed, *served(model, valid, "int8")))
    frame = pd.DataFrame(results, columns=["rows", "seed", "auc", "bytes"])
    frame["loss"] = frame.groupby("seed").auc.transform("first") - frame.auc
    summary = {"auc": ("auc", "mean"), "worst_loss": ("loss", "max"), "bytes": ("bytes", "first")}
    print(frame.groupby("rows", sort=False).agg(**summary).round(5))
