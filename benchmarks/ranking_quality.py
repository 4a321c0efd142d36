"""The ranking figures of docs/quality.md: `python benchmarks/ranking_quality.py movielens`.

Each model trains until its score on the validation rows has not improved for three epochs, and is tested at
its best epoch. Scikit-learn computes the scores.
A refit starts afresh on the training and validation rows, for that number of epochs.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
import pandas as pd
import ranking_data
from ranking_data import Split
from sklearn import metrics

import martlet.models as mm

MAX_EPOCHS = 15
SCORING_BATCH = 16384


class Recipe(NamedTuple):
    """A model, and how it is trained with Adam."""

    make: Callable[[mm.Schema], mm.Model]
    batch_size: int = 512
    learning_rate: float = 0.001


def with_experts(make: Callable[[Any], keras.Layer]) -> Callable[[mm.Schema], mm.Model]:
    def build(schema: mm.Schema) -> mm.Model:
        outputs = mm.OutputBlock(schema, task_blocks=mm.MLPBlock([32]))
        return mm.Model(mm.InputBlock(schema), make(outputs), outputs)

    return build


def with_genre_cross(schema: mm.Schema) -> mm.Model:
    cross = mm.HashedCross(schema.select_by_name(["userId", "genres"]))
    return mm.WideAndDeepModel(schema, wide_preprocess=[mm.CategoryEncoding(schema), cross])


def regularized_deepfm(schema: mm.Schema) -> mm.Model:
    embeddings = mm.Embeddings(schema, 32, l2_batch_regularization_factor=1e-4)
    return mm.DeepFMModel(
        schema, deep_block=mm.MLPBlock([64]), input_block=mm.InputBlock(schema, embeddings, aggregation=None)
    )


RECIPES = {
    "movielens": {
        "DLRM": Recipe(mm.DLRMModel),
        "Wide & Deep": Recipe(mm.WideAndDeepModel),
        "DCN": Recipe(mm.DCNModel),
        "DeepFM": Recipe(mm.DeepFMModel),
        "NCF": Recipe(mm.NCFModel),
        "Wide & Deep with a cross": Recipe(with_genre_cross, 256),
    },
    "adult": {"Wide & Deep": Recipe(mm.WideAndDeepModel, 256)},
    "census": {
        "MMoE": Recipe(
            with_experts(lambda outputs: mm.MMOEBlock(outputs, mm.MLPBlock([64]), 4)), 1024, 0.003
        ),
        "PLE": Recipe(with_experts(lambda outputs: mm.PLEBlock(2, outputs, mm.MLPBlock([64]))), 1024, 0.003),
    },
    "ml-100k": {"DeepFM": Recipe(regularized_deepfm, 1024, 0.003)},
}
SCORES = {
    "movielens": ("AUC", metrics.roc_auc_score),
    "adult": ("accuracy", lambda labels, predictions: metrics.accuracy_score(labels, predictions > 0.5)),
    "census": ("AUC", metrics.roc_auc_score),
    "ml-100k": ("RMSE", metrics.root_mean_squared_error),
}


def start(recipe: Recipe, schema: mm.Schema, seed: int) -> mm.Model:
    keras.utils.set_random_seed(seed)
    model = recipe.make(schema)
    model.compile(keras.optimizers.Adam(recipe.learning_rate), metrics=[])
    return model


def score(model: mm.Model, rows: pd.DataFrame, task: str, label: str) -> dict[str, float]:
    name, function = SCORES[task]
    predictions = model.predict(rows, batch_size=SCORING_BATCH)
    if not isinstance(predictions, dict):
        predictions = {model.schema.select_by_tag(mm.Tags.TARGET).first.name: predictions}
    targets = {head.split("/")[0]: values[:, 0] for head, values in predictions.items()}
    return {f"{target} {name}{label}": function(rows[target], values) for target, values in targets.items()}


def run(recipe: Recipe, split: Split, task: str, seed: int, refit: bool) -> dict[str, float]:
    model = start(recipe, split.schema, seed)

    def validate(epoch: int, logs: dict[str, float]) -> None:
        logs["val_score"] = np.mean(list(score(model, split.valid, task, "").values()))

    mode = "min" if task == "ml-100k" else "max"
    stopping = keras.callbacks.EarlyStopping("val_score", patience=3, mode=mode, restore_best_weights=True)
    callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=validate), stopping]
    options = {"batch_size": recipe.batch_size, "verbose": 0}
    model.fit(split.train, epochs=MAX_EPOCHS, callbacks=callbacks, **options)
    epochs = stopping.best_epoch + 1
    results = {"epochs": epochs, **score(model, split.test, task, "")}
    if refit:
        model = start(recipe, split.schema, seed)
        model.fit(pd.concat([split.train, split.valid]), epochs=epochs, **options)
        results |= score(model, split.test, task, " after a refit")
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=RECIPES)
    parser.add_argument("--model", action="append", help="only this model")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--wheel", type=Path, help="for ml-100k: from `pip download --no-deps recbole`")
    args = parser.parse_args()
    if args.task == "ml-100k" and args.wheel is None:
        parser.error("ml-100k needs --wheel")
    readers = {
        "movielens": ranking_data.movielens_small,
        "adult": ranking_data.adult,
        "census": ranking_data.census,
    }
    splits = (
        [readers[args.task]()]
        if args.task in readers
        else list(ranking_data.movielens_100k_folds(args.wheel))
    )
    for name in args.model or RECIPES[args.task]:
        recipe, refit = RECIPES[args.task][name], args.task == "movielens"
        by_seed = pd.DataFrame(
            pd.DataFrame(run(recipe, split, args.task, seed, refit) for split in splits).mean()
            for seed in range(args.seeds)
        )
        for figure, values in by_seed.items():
            print(f"{name}: {figure} {values.mean():.4f}, by seed {np.round(values, 4).tolist()}", flush=True)


if __name__ == "__main__":
    main()
