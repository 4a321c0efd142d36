"""Logs with a planted preference, and rankings in NumPy."""

import keras
import numpy as np
import pandas as pd

import martlet.models as mm

ID_KINDS = {
    "int": lambda numbers: numbers,
    "large": lambda numbers: 2**40 + 7 - numbers * 2**33,
    "uint64": lambda numbers: numbers.astype(np.uint64) * np.uint64(2**57) + np.uint64(3),
    "string": lambda numbers: np.array([f"é{number}" for number in numbers], object),
}


def log(rows=5000, ids="int", seed=0):
    """User u clicks the ten items of group u % 10, and is shown others that go unclicked."""
    rng = np.random.default_rng(seed)
    user, click = rng.integers(200, size=rows), rng.random(rows) < 0.7
    item = (user + np.where(click, 0, 5)) % 10 * 10 + rng.integers(10, size=rows)
    genres = [[int(i) % 3, 3 + int(i) // 10][: i % 3] for i in item]
    columns = {"user": user, "item": ID_KINDS[ids](item), "age": 20.5 + user % 7, "price": 0.3 * item}
    return pd.DataFrame({**columns, "genres": genres, "click": click.astype(int)})


def log_schema(frame, **options):
    roles = {"user": ["age"], "item": ["price", "genres"], "targets": ["click"]}
    return mm.Schema.infer(frame, user_id="user", item_id="item", **{**roles, **options})


def users_of(frame):
    return frame[["user", "age"]].drop_duplicates("user").reset_index(drop=True)


def items_of(frame):
    return frame[["item", "price", "genres"]].drop_duplicates("item").reset_index(drop=True)


def sessions(rows=300, ids="int", seed=0):
    """Each item is followed by the next of 40. Some sessions have one item, or none."""
    rng = np.random.default_rng(seed)
    runs = [(rng.integers(40) + np.arange(rng.integers(0, 9))) % 40 for _ in range(rows)]
    return pd.DataFrame(
        {
            "user": np.arange(rows),
            "item": [ID_KINDS[ids](run).tolist() for run in runs],
            "seconds": [rng.random(len(run)).tolist() for run in runs],
        }
    )


def sessions_schema(frame):
    return mm.Schema.infer(frame, user_id="user", item_id="item")


def fitted(model, data, epochs=3, batch_size=128, loss=None, rate=0.02, **options):
    model.compile(keras.optimizers.Adam(rate), loss=loss, metrics=[])
    model.fit(data, batch_size=batch_size, epochs=epochs, verbose=0, **options)
    return model


def ranking(queries, items, excluded=None):
    """Each query's positions among the items, best first and then by position, without the excluded."""
    scores = (np.asarray(queries, float) @ np.asarray(items, float).T).astype(np.float32)
    orders = np.argsort(-scores, 1, kind="stable")
    return [
        [p for p in order if p not in (excluded[row] if excluded else ())] for row, order in enumerate(orders)
    ]


def list_metrics(listed, relevant, k):
    """The textbook's metrics of one list."""
    places = [place for place, item in enumerate(listed[:k], 1) if item in relevant]
    best = min(len(relevant), k)
    return {
        f"recall_at_{k}": len(places) / len(relevant),
        f"precision_at_{k}": len(places) / k,
        f"mrr_at_{k}": 1 / places[0] if places else 0,
        f"ndcg_at_{k}": sum(1 / np.log2(p + 1) for p in places) / sum(1 / np.log2(np.arange(best) + 2)),
        f"map_at_{k}": sum(number / place for number, place in enumerate(places, 1)) / best,
    }


def mean_metrics(cases, k):
    return pd.DataFrame([list_metrics(listed, relevant, k) for listed, relevant in cases]).mean().to_dict()
