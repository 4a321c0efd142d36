"""Rows shaped like the Criteo click log: 13 numbers, 26 ids drawn from a Zipf law, and a label."""

import numpy as np
import pandas as pd

NUMBERS = [f"I{index}" for index in range(13)]
IDS = [f"C{index}" for index in range(26)]


def make_frame(rows: int, seed: int = 0, largest: int = 10_000_000) -> pd.DataFrame:
    """Return rows whose columns have from 3 to `largest` possible ids, the same for every seed."""
    rng = np.random.default_rng(seed)
    columns = {name: rng.standard_normal(rows, dtype=np.float32) for name in NUMBERS}
    for name, size in zip(IDS, np.geomspace(3, largest, len(IDS)), strict=True):
        ranks = ((rng.random(rows) * ((size + 1) ** -0.05 - 1) + 1) ** -20).astype(np.uint64)
        columns[name] = (ranks * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(1)).astype(np.int64)
    logit = columns["I0"] + columns["C5"] % 2 - columns["C9"] % 2
    return pd.DataFrame({**columns, "click": (rng.logistic(size=rows) < logit).astype(np.float32)})
