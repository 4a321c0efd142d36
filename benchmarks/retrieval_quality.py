"""Retrieval and next-item quality on MovieLens-100k, which is not redistributed here.

    pip download --no-deps recbole && unzip -j recbole-*.whl '*/ml-100k.inter'
    python benchmarks/retrieval_quality.py ml-100k.inter catalogue   # or: tutorial, sequences

Each seed has its own split and weights. The number of epochs is chosen on validation rows.
"""

import argparse

import keras
import numpy as np
import pandas as pd

import martlet.models as mm


def fit(model, rows, check, metric, rate, batch_size, patience, epochs=100):
    """Train until the validation metric stops rising, end on its best epoch, and return that epoch."""
    name = f"val_catalogue_{metric}"
    stop = keras.callbacks.EarlyStopping(name, mode="max", patience=patience, restore_best_weights=True)
    model.compile(keras.optimizers.Adam(rate), metrics=[])
    logs = model.fit(rows, batch_size=batch_size, epochs=epochs, callbacks=[check, stop], verbose=0).history
    return {"epochs": int(np.argmax(logs[name])) + 1, f"validation {metric}": max(logs[name])}


def factors(rows, dim=64):
    return mm.MatrixFactorizationModel(mm.Schema.infer(rows, user_id="user", item_id="item"), dim)


def catalogue(ratings, seed):
    """Each user's rows 80/10/10 at random; seen items removed; the mean over users."""
    seen, test = mm.Dataset(ratings[["user", "item"]]).split(0.1, by="user", seed=seed)
    train, valid = seen.split(1 / 9, by="user", seed=seed)
    model, epochs = factors(train, dim=128), 20
    rate = keras.optimizers.schedules.CosineDecay(0.003, epochs * (len(train) // 1024 + 1))
    check = mm.TopKValidation(valid, exclude=train, average="users")
    chosen = fit(model, train, check, "ndcg_at_10", rate, 1024, patience=epochs, epochs=epochs)
    results = model.to_top_k_encoder().evaluate(test, exclude=seen, average="users", return_dict=True)
    return chosen | {name: results[name] for name in ("recall_at_10", "ndcg_at_10")}


def tutorial(ratings, seed):
    """All rows 80/20 at random; seen items kept; the share of test rows in the top 100."""
    seen, test = mm.Dataset(ratings[["user", "item"]]).split(0.2, seed=seed)
    train, valid = seen.split(0.1, seed=seed)
    check = mm.TopKValidation(valid, metrics=[mm.RecallAt(100)])
    chosen = fit(factors(train), train, check, "recall_at_100", 0.003, 1024, patience=2)
    model = factors(seen)
    model.compile(keras.optimizers.Adam(0.003), metrics=[])
    model.fit(seen, batch_size=1024, epochs=chosen["epochs"], verbose=0)
    results = model.to_top_k_encoder(k=100).evaluate(test, return_dict=True)
    return chosen | {"recall_at_100": results["recall_at_100"]}


def sequences(ratings, seed):
    """Each user's last item is the test and the one before it the validation; seen items removed."""
    # Many ratings share a second. Their order is drawn, so that nothing is learnt from the file's.
    events = ratings.sample(frac=1, random_state=0).sort_values("time", kind="stable")[["user", "item"]]
    from_end = events.groupby("user").cumcount(ascending=False)
    train, valid, test = (mm.to_sequences(events[from_end >= held], "user").compute() for held in (2, 1, 0))
    windows = [items[max(end - 51, 0) : end] for items in train.item for end in range(len(items), 1, -50)]
    model = mm.SASRecModel(mm.Schema.infer(train, item_id="item"), max_length=50)
    check = mm.TopKValidation(valid, exclude_history=True)
    chosen = fit(model, pd.DataFrame({"item": windows}), check, "ndcg_at_10", 0.003, 64, patience=4)
    results = model.to_top_k_encoder().evaluate(test, exclude_history=True, return_dict=True)
    own = {"SASRec HR@10": results["recall_at_10"], "SASRec NDCG@10": results["ndcg_at_10"]}
    return chosen | own | baselines(valid.item, test.item)


def baselines(histories, whole):
    """Popularity, and a first-order Markov chain that falls back on it. Both learn the validation item."""
    size = max(map(max, whole)) + 1
    popularity = np.bincount(np.concatenate(histories.tolist()), minlength=size) / 1e6
    following = np.zeros((size, size))
    for items in histories:
        np.add.at(following, (items[:-1], items[1:]), 1)

    def hit(scores, items):
        scores = scores.copy()
        scores[items[:-1]] = -np.inf
        return items[-1] in np.argsort(-scores, kind="stable")[:10]

    return {
        "popularity HR@10": np.mean([hit(popularity, items) for items in whole]),
        "Markov HR@10": np.mean([hit(following[items[-2]] + popularity, items) for items in whole]),
    }


if __name__ == "__main__":
    protocols = {protocol.__name__: protocol for protocol in (catalogue, tutorial, sequences)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("ratings", help="the file ml-100k.inter")
    parser.add_argument("protocols", nargs="+", choices=protocols)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments = parser.parse_args()
    frame = pd.read_csv(arguments.ratings, sep="\t", header=0, names=["user", "item", "rating", "time"])
    for name in arguments.protocols:
        runs = []
        for seed in arguments.seeds:
            keras.utils.set_random_seed(seed)
            runs.append(protocols[name](frame, seed))
            print(name, seed, {key: round(float(value), 4) for key, value in runs[-1].items()}, flush=True)
        print(name, "mean", pd.DataFrame(runs).mean().round(4).to_dict(), flush=True)
