"""One seed of the quickest figures in docs/quality.md."""

import importlib
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("task", "reader", "folder", "model", "figure", "least"),
    [
        ("movielens", "movielens_small", "ml-latest-small", "DLRM", "liked AUC", 0.755),
        ("adult", "adult", "adult", "Wide & Deep", "income accuracy", 0.865),
    ],
)
def test_quality(monkeypatch, task, reader, folder, model, figure, least):
    monkeypatch.syspath_prepend(Path(__file__).resolve().parents[3] / "benchmarks")
    data, quality = map(importlib.import_module, ("ranking_data", "ranking_quality"))
    if not (data.DATA / folder).exists():
        pytest.skip(f"{data.DATA / folder} is absent: set MARTLET_DATA")
    results = quality.run(quality.RECIPES[task][model], getattr(data, reader)(), task, seed=0, refit=False)
    assert results[figure] >= least
