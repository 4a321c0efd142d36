"""What the tests run under horovodrun, and for comparison in one process: `worker_jobs.py JOB FOLDER`."""

import os
import pickle
import signal
import sys
import time
import warnings
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import tensorflow as tf
from support.scaling import model_state

import martlet.embeddings as de
import martlet.models as mm
from martlet.embeddings import workers

GLOBAL_BATCH = 60
SAVES = ("m.martlet", "m.keras", "export")


def rows(seed, count=3 * GLOBAL_BATCH + 1):
    """With one row in the last batch, only the first worker has any."""
    rng = np.random.default_rng(seed)
    user, item = rng.integers(0, 150, (2, count)) + 20 * seed
    columns = {
        "user": pd.array(np.where(user % 17 == 0, None, user * 2**33), "Int64"),
        "item": [f"é{n}" for n in item],
        "genres": [list(rng.integers(0, 9, n % 4)) for n in item],
        "weight": np.ones(count),
    }
    return pd.DataFrame(
        columns | {"click": (user + rng.integers(0, 60, count) > 100 + 20 * seed).astype(int)}
    )


def ranker(optimizer, *blocks, **limits):
    keras.utils.set_random_seed(workers.rank())  # The first worker's weights must win.
    schema = mm.Schema.infer(rows(0), user_id="user", item_id="item", targets=["click"], ignore=["weight"])
    inputs = mm.InputBlock(schema, categorical=mm.Embeddings(schema, dim=5, **limits))
    model = mm.Model(inputs, mm.MLPBlock([6]), *blocks, mm.BinaryOutput("click"))
    model.compile(optimizer, metrics=[keras.metrics.AUC(name="auc")])
    return model


def fit(model, data, **options):
    return model.fit(data, batch_size=GLOBAL_BATCH // workers.size(), verbose=0, **options).history


def error_of(call):
    try:
        call()
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def trained_ranker():
    model = ranker(keras.optimizers.Adagrad(0.3), min_count={"item": 2}, ttl_steps={"user": 5})
    history = fit(model, rows(0), epochs=2, validation_data=rows(1))
    return model, {
        "history": history,
        "state": model_state(model),
        "evaluation": model.evaluate(rows(1), batch_size=45, verbose=0, return_dict=True),
        "predictions": model.predict(rows(1)),
        "statistics": de.table_statistics(model),
        "own rows": len(model.tables["user"]),
    }


def clipped(**options):
    """One batch has a weight that is not finite, on one worker only."""
    model = ranker(keras.optimizers.SGD(0.5, momentum=0.5, **options), min_count={"item": 2})
    data = rows(0).assign(weight=lambda frame: np.where(frame.index == GLOBAL_BATCH + 50, 3e38, 1))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit(model, data, sample_weight="weight", shuffle=False)
    return {"state": model_state(model), "skipped": any("skipped 1 " in str(w.message) for w in caught)}


def plain_model():
    keras.utils.set_random_seed(workers.rank())
    ids = keras.Input((2,), dtype="int64")
    table = de.HvdAllToAllEmbedding(4, combiner="mean", optimizer=keras.optimizers.Adagrad(0.5), name="ids")
    return keras.Model(ids, keras.layers.Dense(1, "sigmoid")(keras.layers.Dense(5, "relu")(table(ids))))


def plain_batches(count=2 * GLOBAL_BATCH + 3):
    ids = np.random.default_rng(0).integers(0, 90, (count, 2))
    batches = tf.data.Dataset.from_tensor_slices((ids, (ids[:, :1] % 2).astype("float32")))
    return de.shard_batches(batches.batch(GLOBAL_BATCH))


def compiled(model):
    model.compile(
        de.DistributedOptimizer(keras.optimizers.Adam(0.05)), "binary_crossentropy", metrics=["auc"]
    )
    return model


def fit_plain(model):
    options = {"verbose": 0, "callbacks": [de.callbacks.Synchronize()]}
    history = model.fit(plain_batches(), epochs=2, validation_data=plain_batches(), shuffle=False, **options)
    return {"history": history.history, "state": model_state(model)}


class Killer(keras.callbacks.Callback):
    def __init__(self, checkpoint):
        super().__init__()
        self.checkpoint, self.batches = checkpoint, 0

    def on_train_batch_begin(self, batch, logs=None):
        self.batches += 1
        if self.batches == 8 and workers.rank() == 1:
            while not self.checkpoint.exists():
                time.sleep(0.05)
            os.kill(os.getpid(), signal.SIGKILL)


def long_run(folder, *callbacks):
    model = ranker(keras.optimizers.Adagrad(0.3))
    history = fit(model, rows(0), epochs=3, callbacks=[mm.Checkpoint(folder, None, 3), *callbacks])
    return {"history": history, "state": model_state(model)}


def different_callbacks_and_data():
    """Each worker has its own data, of its own length, and only the second asks to stop."""
    model, rank = ranker("adam", keras.layers.BatchNormalization(), max_size=41), workers.rank()
    stop = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda epoch, logs: setattr(model, "stop_training", True)
    )
    watch = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: None)
    history = model.fit(rows(rank, 10 + 45 * rank), batch_size=10, epochs=3, callbacks=[[watch, stop][rank]])
    predictions = model.predict(rows(2, 5 + 20 * rank), batch_size=10)
    return {"history": history.history, "state": model_state(model), "predictions": predictions}


def penalized():
    """One penalty is a sum over the batch, and the other is on its distinct keys."""
    penalties = {"l2_batch_regularization_factor": 0.01, "embeddings_regularizer": keras.regularizers.L2(0.1)}
    model = ranker(keras.optimizers.SGD(0.3), **penalties)
    history = fit(model, rows(0), validation_data=rows(1, GLOBAL_BATCH + 3))
    return {"history": history, "state": model_state(model)}


def accumulating():
    """It stops with one batch's gradients pending, some of them for the default row."""
    model = ranker(keras.optimizers.SGD(0.5, gradient_accumulation_steps=3), min_count=2)
    fit(model, rows(0, 4 * GLOBAL_BATCH))
    return model


def accumulated_on(path):
    model = mm.Model.load(path)
    fit(model, rows(1, 2 * GLOBAL_BATCH))
    return model_state(model)


def catalogue():
    return rows(0)[["item", "genres"]].drop_duplicates("item")


def recommendations(model, items=None):
    top = model.to_top_k_encoder(items, k=5)
    return top, {
        "ids": top.predict(rows(1), exclude=rows(0)).identifiers.tolist(),
        "metrics": top.evaluate(rows(0), return_dict=True),
    }


def retriever(folder):
    """In-batch negatives are each worker's own, so this is compared with its own save."""
    schema = mm.Schema.infer(
        rows(0)[["user", "item", "genres"]], user_id="user", item_id="item", item=["genres"]
    )
    model = mm.TwoTowerModel(schema, query_tower=mm.MLPBlock([4]), samplers=["in-batch", "uniform"])
    model.compile("adam")
    fit(model, rows(workers.rank()))
    model.save(folder / "towers.martlet")
    top, results = recommendations(model, catalogue())
    top.export(folder / "top")
    mm.Model.load(folder / "top").batch_predict(rows(1)[["user"]]).to_parquet(folder / "recommended")
    with workers.alone():
        alone = recommendations(mm.Model.load(folder / "towers.martlet"), catalogue())[1]
    return results | {
        "alone": alone,
        "counts": model.last.negatives.counts.to_series().to_dict(),
        "own rows": error_of(lambda: top.predict(rows(workers.rank()))),
    }


def tied_head():
    """Every worker draws the same negatives, so this matches one worker."""
    keras.utils.set_random_seed(workers.rank())
    schema = mm.Schema.infer(rows(0)[["user", "item"]], user_id="user", item_id="item")
    model = mm.YoutubeDNNRetrievalModel(schema, top_block=mm.MLPBlock([4], "tanh"), num_sampled=20)
    model.compile(keras.optimizers.Adagrad(0.3))
    history = fit(model, rows(0), epochs=2, validation_data=rows(1))
    return recommendations(model)[1] | {
        "validation": {name: values for name, values in history.items() if name.startswith("val_")},
        "scores": model.predict(rows(1)),
        "vectors": model.candidate_embeddings().compute(),
    }


def refusals(model, folder):
    import horovod.tensorflow.keras as hvd

    def fit_with(optimizer):
        plain = plain_model()
        plain.compile(optimizer, "mse")
        plain.fit(plain_batches(), verbose=0)

    return {
        "horovod in mm": error_of(lambda: model.compile(hvd.DistributedOptimizer(keras.optimizers.Adam()))),
        "horovod in keras": error_of(lambda: fit_with(hvd.DistributedOptimizer(keras.optimizers.Adam()))),
        "no averaging": error_of(lambda: fit_with("adam")),
        "foreign keys": error_of(lambda: model.tables["user"].lookup(range(50))),
        "failed save": error_of(lambda: model.save(folder / "m.keras" / "under_a_file.martlet")),
    }


def on_two(folder):
    model, results = trained_ranker()
    for name in (*SAVES, SAVES[0]):
        model.save(folder / name)
    fit(model, rows(1))
    model.save_delta(folder / "delta")
    results |= {"after delta": model_state(model), "pickle": pickle.dumps(model)}
    again = mm.Model.load(folder / SAVES[0])
    again.load_delta(folder / "delta")
    results["reloaded"] = model_state(again)
    results["clipnorm"] = clipped(clipnorm=0.01)
    results["global_clipnorm"] = clipped(global_clipnorm=0.02, gradient_accumulation_steps=2)
    plain = compiled(plain_model())
    results["plain"] = fit_plain(plain)
    de.export(plain, folder / "plain")
    results["one row"] = plain.fit(plain_batches(1), shuffle=False, verbose=0) and model_state(plain)
    results["own data"] = different_callbacks_and_data()
    results["retriever"] = retriever(folder)
    results["tied head"] = tied_head()
    results["penalized"] = penalized()
    accumulating().save(folder / "pending on two.martlet")
    results["accumulated"] = accumulated_on(folder / "pending on one.martlet")
    results["refusals"] = refusals(model, folder)
    report(folder, "two", results)
    long_run(folder / "run", Killer(folder / "run" / "checkpoint-00000002.martlet"))


def on_three(folder):
    models = {name: mm.Model.load(folder / name) for name in SAVES}
    results = {name: model_state(model) for name, model in models.items()}
    models[SAVES[0]].load_delta(folder / "delta")
    fit(models["export"], rows(1))
    results |= {"after delta": model_state(models[SAVES[0]]), "trained on": model_state(models["export"])}
    plain = compiled(plain_model())
    de.load_weights(plain, folder / "plain")
    results["plain"] = model_state(plain)
    counter = Killer(None)
    results["resumed"] = long_run(folder / "run", counter) | {"batches": counter.batches}
    report(folder, "three", results)


def report(folder, job, results):
    (folder / f"{job}-{workers.rank()}.pickle").write_bytes(pickle.dumps(results))


if __name__ == "__main__":
    {"two": on_two, "three": on_three}[sys.argv[1]](Path(sys.argv[2]))
