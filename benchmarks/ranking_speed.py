"""Training speed of a ranking model on the rows of the `dlrm-small` workload.

    python benchmarks/ranking_speed.py dcn            # Martlet, and the model's matrix products alone
    python benchmarks/ranking_speed.py dcn --merlin   # in an environment that has Merlin Models

Both libraries build the model from the same lines. Merlin Models gets row numbers, and Martlet raw keys.
"""

import argparse
import functools
import importlib
import itertools
import statistics
import time

import pandas as pd
import tensorflow as tf
from peers import workload

SIZES = workload.WORKLOADS["dlrm-small"]
NUMBERS = [f"I{i}" for i in range(workload.NUM_DENSE)]
IDS = [f"C{i}" for i in range(len(workload.CARDINALITIES))]
CROSS_DEPTH = 2


def build(mm, name, schema):
    ids = schema.select_by_name(IDS)
    aggregation = None if name == "deepfm" else "concat"
    inputs = mm.InputBlockV2(schema, categorical=mm.Embeddings(ids, dim=SIZES.dim), aggregation=aggregation)
    shared = {"deep_block": mm.MLPBlock(list(SIZES.top)), "prediction_tasks": mm.BinaryOutput("click")}
    if name == "dcn":
        return mm.DCNModel(schema, CROSS_DEPTH, input_block=inputs, **shared)
    if name == "deepfm":
        return mm.DeepFMModel(schema, SIZES.dim, input_block=inputs, **shared)
    return mm.WideAndDeepModel(schema, wide_schema=ids, deep_input_block=inputs, **shared)


def describe(library):
    """The columns as Merlin describes them: with no scaling, and no quantiles for Martlet to bin by."""
    domains = [
        {"domain": {"min": 0, "max": size - 1, "name": name}}
        for name, size in zip(IDS, workload.CARDINALITIES, strict=True)
    ]
    return library.Schema(
        [library.ColumnSchema(name, tags=["continuous"], dtype="float32") for name in NUMBERS]
        + [
            library.ColumnSchema(name, ["categorical"], domain, "int64")
            for name, domain in zip(IDS, domains, strict=True)
        ]
        + [library.ColumnSchema("click", tags=["target", "binary"], dtype="float32")]
    )


def frame(seed, raw_keys):
    dense, rows, keys, labels = workload.generate(SIZES, seed)
    columns = [*dense.T, *(keys if raw_keys else rows).T, labels]
    return pd.DataFrame(dict(zip([*NUMBERS, *IDS, "click"], columns, strict=True)))


def library_epochs(name, is_merlin):
    mm = importlib.import_module("merlin.models.tf" if is_merlin else "martlet.models")
    schema = describe(importlib.import_module("merlin.schema") if is_merlin else mm)
    dataset = (importlib.import_module("merlin.io") if is_merlin else mm).Dataset
    optimizers = tf.keras.optimizers.legacy if is_merlin else importlib.import_module("keras").optimizers
    model = build(mm, name, schema)
    model.compile(optimizers.Adagrad(workload.LEARNING_RATE), metrics=[])

    def prepare(seed):
        loader = mm.Loader(
            dataset(frame(seed, not is_merlin), schema=schema), SIZES.batch_size, shuffle=False
        )
        return lambda: model.fit(loader, verbose=0)

    return prepare


def product_epochs(name):
    """Each dense layer's forward product and its two gradients, one layer after another."""
    width = len(IDS) * SIZES.dim + len(NUMBERS)
    widths = [width] * (1 + CROSS_DEPTH * (name == "dcn")) + [*SIZES.top, 1]
    kernels = [tf.Variable(tf.random.normal(shape, stddev=0.05)) for shape in itertools.pairwise(widths)]
    inputs = tf.random.normal((SIZES.batch_size, width))

    @tf.function
    def step(inputs):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            outputs = functools.reduce(tf.matmul, kernels, inputs)
        return tape.gradient(outputs, [inputs, *kernels])

    def epoch():
        for _ in range(SIZES.steps):
            step(inputs)

    return lambda seed: epoch


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", choices=["wide-and-deep", "dcn", "deepfm"])
    parser.add_argument("--merlin", action="store_true", help="time Merlin Models instead")
    args = parser.parse_args()
    systems = {"Merlin Models" if args.merlin else "Martlet": library_epochs(args.model, args.merlin)}
    if not args.merlin:
        systems["its matrix products"] = product_epochs(args.model)
    speeds = {name: [] for name in systems}
    for seed in range(4):  # The first epoch warms up. Taking turns spreads the machine's noise evenly.
        for name, prepare in systems.items():
            epoch = prepare(seed)
            start = time.perf_counter()
            epoch()
            speeds[name].append(SIZES.batch_size * SIZES.steps / (time.perf_counter() - start))
    for name, values in speeds.items():
        print(f"{args.model}, {name}: {statistics.median(values[1:]):,.0f} samples/s")


if __name__ == "__main__":
    main()
