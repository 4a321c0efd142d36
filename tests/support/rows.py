"""Reading batches back, and finding real data."""

import os
from pathlib import Path

import numpy as np
import pytest

import martlet.models as mm


def real_data(name):
    """Return a path in the folder of real data, or skip the test."""
    path = Path(os.environ.get("MARTLET_DATA", Path(__file__).parents[3] / "shared" / "data")) / name
    if not path.exists():
        pytest.skip(f"{path} is absent; MARTLET_DATA names the folder of real data")
    return path


def read_rows(items):
    """Join the items of `Loader.arrays` into Python lists, with list columns nested again."""
    rows = {}
    for item in items:
        for key, array in item.items():
            if key.endswith("__offsets"):
                name = key.removesuffix("__offsets")
                values = item[name + "__values"]
                assert array.dtype == np.int64 and array[0] == 0 and array[-1] == len(values)
                rows.setdefault(name, []).extend(part.tolist() for part in np.split(values, array[1:])[:-1])
            elif not key.endswith("__values"):
                rows.setdefault(key, []).extend(array.tolist())
    return rows


def encoded(data, schema):
    """Return all rows of `data` as a model with this schema gets them."""
    return read_rows(mm.Loader(data, 64, shuffle=False).arrays(schema))
