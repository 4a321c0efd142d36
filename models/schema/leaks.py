"""Detects a feature from which a target can be read off."""

import math

import numpy as np
import pandas as pd
import pyarrow as pa

from martlet.models.schema.statistics import hash_values
from martlet.models.schema.values import is_missing, is_text, to_floats

# A pattern counts only if unrelated columns would show it less often than this, so a few rows accuse nobody.
_LOG_CHANCE = math.log(1e-5)
_FEW_VALUES = 32


def gives_away(feature: pa.Array, target: pa.Array, categorical: bool) -> bool:
    """Whether, in these rows, the target is a function of the feature, or the feature a cut of the target."""
    labelled = pa.array(~is_missing(target))
    feature, target = feature.filter(labelled), target.filter(labelled)
    labels = pd.factorize(hash_values(target))[0]
    if not labels.any():
        return False
    missing = is_missing(feature)
    # A measurement that merely singles out a user, whose label never changes, gives nothing away.
    most_keys = len(labels) // 4 if categorical else _FEW_VALUES
    hashes = hash_values(feature)
    codes = pd.factorize(hashes)[0]
    is_commonest = codes == np.bincount(codes).argmax()  # as 0 or "" is, where nothing was bought
    if _determines(hashes, labels, most_keys) or any(
        _determines(x, labels, 2) for x in (missing, is_commonest)
    ):
        return True
    if is_text(feature.type) and is_text(target.type):
        return False
    x, y = _ordered(feature)[~missing], _ordered(target)[~missing]
    if missing.any():  # the rows left may hold one label only, and then prove nothing
        return _is_monotonic(x, y)
    return _is_monotonic(x, y) or _is_monotonic(y, x)


def _ordered(values: pa.Array) -> np.ndarray:
    """Return numbers. Text gets an arbitrary order, which is as good as any for two classes."""
    return pd.factorize(hash_values(values))[0] if is_text(values.type) else to_floats(values)


def _determines(keys: np.ndarray, labels: np.ndarray, most_keys: int) -> bool:
    """Whether rows with the same key always have the same label."""
    groups, distinct = pd.factorize(keys)
    label_of = np.empty(len(distinct), labels.dtype)
    label_of[groups] = labels
    if len(distinct) > most_keys or not np.array_equal(label_of[groups], labels):
        return False
    shares = np.bincount(labels) / len(labels)
    return float((np.bincount(groups) - 1) @ np.log(shares[label_of])) < _LOG_CHANCE


def _is_monotonic(x: np.ndarray, y: np.ndarray) -> bool:
    """Whether y is a rising or falling function of x."""
    for rows in (slice(256), slice(None)):  # most pairs fail within the first rows
        order = np.argsort(x[rows])
        dx, dy = np.diff(x[rows][order]), np.diff(y[rows][order])
        if dy[dx == 0].any() or ((dy > 0).any() and (dy < 0).any()):
            return False
    counts = np.unique(y, return_counts=True)[1]
    return sum(math.lgamma(count + 1) for count in counts) - math.lgamma(len(y) + 1) < _LOG_CHANCE
