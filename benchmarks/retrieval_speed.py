"""Speed of two-tower training, and of exact and approximate top-k search.

python benchmarks/retrieval_speed.py fit            # Martlet, and the model's matrix products alone
python benchmarks/retrieval_speed.py fit --merlin   # in an environment that has Merlin Models
python benchmarks/retrieval_speed.py exact
python benchmarks/retrieval_speed.py train-million --file million.keras
python benchmarks/retrieval_speed.py approximate --file million.keras
"""

import argparse
import importlib
import itertools
import statistics
import time

import numpy as np
import pandas as pd
import tensorflow as tf

BATCH, STEPS, DIM, TOWER = 1024, 150, 64, [128, 64]
SIZES = {"user": 100_000, "region": 200, "item": 100_000, "category": 1000}


def seconds(work, runs=3):
    """The median time, after a warm-up."""
    times = []
    for _ in range(runs + 1):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def fit(arguments):
    """Both libraries build the model from the same lines, with in-batch negatives and Adagrad."""
    mm = importlib.import_module("merlin.models.tf" if arguments.merlin else "martlet.models")
    kinds, io = (
        importlib.import_module(f"merlin.{name}") if arguments.merlin else mm for name in ("schema", "io")
    )
    rng, shares = np.random.default_rng(0), 1 / np.arange(1, SIZES["item"] + 1)
    user = rng.integers(SIZES["user"], size=BATCH * STEPS)
    item = rng.choice(SIZES["item"], len(user), p=shares / shares.sum())
    frame = pd.DataFrame({"user": user, "region": user % 200, "item": item, "category": item % 1000})

    def column(name, *tags):
        domain = {"domain": {"min": 0, "max": SIZES[name] - 1, "name": name}}
        return kinds.ColumnSchema(name, tags=["categorical", *tags], dtype="int64", properties=domain)

    sides = [
        kinds.Schema([column(own, own, "id"), column(other, own)])
        for own, other in (("user", "region"), ("item", "category"))
    ]
    towers = [
        mm.Encoder(mm.InputBlockV2(side, categorical=mm.Embeddings(side, dim=DIM)), mm.MLPBlock(TOWER))
        for side in sides
    ]
    model = mm.TwoTowerModelV2(*towers)
    optimizers = tf.keras.optimizers.legacy if arguments.merlin else tf.keras.optimizers
    model.compile(optimizers.Adagrad(0.01), metrics=None if arguments.metrics else [])
    loader = mm.Loader(io.Dataset(frame, schema=sides[0] + sides[1]), BATCH, shuffle=False)
    print(f"fit: {len(frame) / seconds(lambda: model.fit(loader, verbose=0)):,.0f} rows/s")
    if not arguments.merlin:
        print(f"matrix products alone: {BATCH / products_seconds():,.0f} rows/s")


def products_seconds():
    """One step's products: forward and both gradients, for each dense layer and for the scores."""
    shapes = [*itertools.pairwise([2 * DIM, *TOWER])] * 2 + [(TOWER[-1], BATCH)]
    parts = [[tf.random.normal(shape) for shape in ((BATCH, a), (a, b), (BATCH, b))] for a, b in shapes]

    @tf.function
    def step(parts):
        return [
            (x @ w, tf.matmul(g, w, transpose_b=True), tf.matmul(x, g, transpose_a=True)) for x, w, g in parts
        ]

    return seconds(lambda: [step(parts) and None for _ in range(50)]) / 50


def exact(_):
    """The top 10 of 200,000 x 64 for 4,096 queries, from ids to ids."""
    import martlet.models as mm

    rng = np.random.default_rng(0)
    users, items = (rng.standard_normal((count, DIM), np.float32) for count in (4096, 200_000))
    tower = mm.Encoder(mm.EmbeddingTable.from_pretrained(users, name="user"))
    top = mm.TopKEncoder(
        tower, "exact", pd.DataFrame(items).assign(item=np.arange(len(items))), target="item"
    )
    queries, matrix = pd.DataFrame({"user": np.arange(len(users))}), tf.constant(items)
    stock = tf.function(lambda rows: tf.math.top_k(tf.matmul(rows, matrix, transpose_b=True), 10).indices)
    assert (top.predict(queries[:512]).identifiers == stock(users[:512])).numpy().mean() > 0.999
    calls = (
        lambda: top.predict(queries, batch_size=1024),
        lambda: [stock(part) for part in np.split(users, len(users) // 1024)],
    )
    ours, theirs = len(users) / np.median([[seconds(call, 1) for call in calls] for _ in range(5)], axis=0)
    print(f"predict: {ours:,.0f} queries/s; tf.matmul with top_k: {theirs:,.0f}; {ours / theirs:.1f}x")


def train_million(arguments):
    """Factorize 3 million rows of 20,000 users in 500 groups. Nine rows in ten stay within a group."""
    import martlet.models as mm

    rng, count = np.random.default_rng(0), 10**6
    item = np.tile(np.arange(count), 3)
    group = np.where(rng.random(len(item)) < 0.9, item % 500, rng.integers(500, size=len(item)))
    user = group + 500 * rng.integers(40, size=len(item))
    frame = pd.DataFrame({"user": user, "item": item})
    model = mm.MatrixFactorizationModel(mm.Schema.infer(frame, user_id="user", item_id="item"), DIM)
    model.compile(tf.keras.optimizers.Adam(0.05), metrics=[])
    print("loss:", model.fit(frame, batch_size=512, epochs=arguments.epochs, verbose=0).history["loss"])
    model.to_top_k_encoder().save(arguments.file)


def approximate(arguments):
    import martlet.models as mm

    top = mm.Model.load(arguments.file)
    candidates = top.tables["candidates/item"].to_df().rename_axis("item")
    start = time.perf_counter()
    rough = mm.TopKEncoder(top.query_encoder, "approximate", candidates, target="item")
    print(f"{len(candidates):,} items in {time.perf_counter() - start:.0f} s; effort {rough.index.effort}")
    queries = pd.DataFrame({"user": np.random.default_rng(1).choice(top.tables["user"].keys(), 8192, False)})
    few = queries[:2048]
    pairs = zip(top.predict(few).identifiers, rough.predict(few).identifiers, strict=True)
    recall = np.mean([np.isin(best, found).mean() for best, found in pairs])
    slow, fast = (
        len(few) / seconds(lambda: top.predict(few), 1),
        len(queries) / seconds(lambda: rough.predict(queries)),
    )
    print(
        f"approximate: {fast:,.0f} queries/s at recall {recall:.3f}; exact: {slow:,.0f}; {fast / slow:.1f}x"
    )


if __name__ == "__main__":
    jobs = {job.__name__.replace("_", "-"): job for job in (fit, exact, train_million, approximate)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("--merlin", action="store_true")
    parser.add_argument("--metrics", action="store_true", help="fit with the five default metrics")
    parser.add_argument("--file", default="million.keras")
    parser.add_argument("--epochs", type=int, default=2)
    parsed = parser.parse_args()
    jobs[parsed.job](parsed)
