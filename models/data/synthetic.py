"""Made-up data with something to learn.

The hidden truths (tastes, popularity, each id's features and effect on the targets) are hashes of column
names and ids. They do not depend on the seed, so data from one seed can test a model trained on another.
"""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from martlet.models.data.dataset import Dataset
from martlet.models.data.presets import preset, preset_names
from martlet.models.schema import ColumnSchema, Schema, Tags, as_schema
from martlet.models.schema.merlin_files import read_schema
from martlet.models.schema.statistics import mix

_TASTES = 8  # users and items fall into this many groups
_LOYALTY = 0.7  # how often a user picks from their own group, or a sequence follows its chain
_DEFAULT_CARDINALITY = 100


def generate_data(
    input: Any,
    num_rows: int,
    set_sizes: Sequence[float] = (1.0,),
    min_session_length: int | None = None,
    max_session_length: int | None = None,
    device: str = "cpu",
    *,
    seed: int = 0,
) -> Any:
    """Make up rows for a schema. Return a `Dataset`, or a tuple of them for several `set_sizes`.

    Users prefer items of their own taste, each item in a sequence tends to follow from the one before,
    user and item features are fixed for each id, and the targets depend on the features.

    Args:
        input: A `Schema`, the path of a Merlin schema file or its folder, or a name such as `"e-commerce"`,
            `"movielens-1m"`, `"music-streaming"`, `"tenrec-video"`, `"criteo"` or `"sequence-testing"`.
        num_rows: Rows in all.
        set_sizes: The share of the rows in each dataset.
        min_session_length, max_session_length: The length of sequences, instead of the schema's.
        device: Only `"cpu"`.
        seed: The same seed gives the same rows.

    >>> train, valid = generate_data("e-commerce", 1000, set_sizes=(0.8, 0.2))
    >>> train.num_rows, valid.num_rows
    (800, 200)
    """
    if device != "cpu":
        raise ValueError(f"device must be 'cpu', not {device!r}.")
    if num_rows < 1 or min(set_sizes) <= 0 or not np.isclose(sum(set_sizes), 1):
        raise ValueError(
            f"num_rows must be positive and set_sizes add up to 1, not {num_rows} and {set_sizes}."
        )
    schema = _with_session_lengths(_find_schema(input), min_session_length, max_session_length)
    table = _World(schema, num_rows, np.random.default_rng(seed)).table()
    ends = np.round(np.cumsum(set_sizes) * num_rows).astype(int)
    parts = [Dataset(table[start:end], schema.copy()) for start, end in zip([0, *ends], ends, strict=False)]
    return parts[0] if len(parts) == 1 else tuple(parts)


def _find_schema(input: Any) -> Schema:
    if not isinstance(input, str | os.PathLike):
        return as_schema(input)
    if schema := preset(str(input)) or read_schema(Path(input)):
        return schema
    raise ValueError(f"{input!r} is neither a schema file nor one of {preset_names()}.")


def _with_session_lengths(schema: Schema, shortest: int | None, longest: int | None) -> Schema:
    if shortest is None and longest is None:
        return schema
    sessions = schema.select_by_tag(Tags.SEQUENCE) or Schema(c for c in schema if c.is_ragged)
    if not sessions:
        raise ValueError("min_session_length and max_session_length need a schema with list columns.")
    low, high = _length_range(sessions.first)
    low = min(low, longest or low) if shortest is None else shortest
    high = max(high, low) if longest is None else longest
    if not 0 <= low <= high:
        raise ValueError(f"min_session_length={shortest} must lie from 0 to max_session_length={longest}.")
    return Schema(c.replace(dims=(None, (low, high)), is_ragged=True) if c in sessions else c for c in schema)


def _length_range(column: ColumnSchema) -> tuple[int, int]:
    low, high, _ = column.value_count or (1, 4, None)
    return low or 0, high or (low or 0) + 4


def _uniform(salt: str, keys: np.ndarray) -> np.ndarray:
    """Return a number between 0 and 1 that is fixed for each salt and key."""
    hashes = mix(keys.astype(np.uint64) ^ np.uint64(xxhash.xxh3_64_intdigest(salt.encode())))
    return ((hashes >> np.uint64(12)) + 0.5) / 2.0**52


def _normal(salt: str, keys: np.ndarray) -> np.ndarray:
    return np.sqrt(-2 * np.log(_uniform(salt, keys))) * np.cos(2 * np.pi * _uniform(salt + "'", keys))


def _size(column: ColumnSchema) -> int:
    domain = column.int_domain
    if domain and domain.max is not None:
        return int(domain.max) - int(domain.min or 0) + 1
    return 2 if column.dtype == bool else column.cardinality or _DEFAULT_CARDINALITY


class _World:
    """Draws every column as codes (from 0 for categories, standard normal for numbers), then dresses them."""

    def __init__(self, schema: Schema, rows: int, rng: np.random.Generator) -> None:
        self._schema, self._rows, self._rng = schema, rows, rng
        self._codes: dict[str, np.ndarray] = {}
        self._lengths: dict[str, np.ndarray] = {}
        self._user, self._item = (
            next(iter(schema.select_by_tag(tag)), None) for tag in (Tags.USER_ID, Tags.ITEM_ID)
        )
        self._steps: np.ndarray | None = None  # the length of each row's sequences
        ids = [column for column in (self._user, self._item) if column]
        self._features = ids + [c for c in schema if c not in ids and Tags.TARGET not in c.tags]

    def table(self) -> pa.Table:
        for column in self._features:
            self._draw(column)
        arrays = {column.name: self._dress(column, self._codes[column.name]) for column in self._features}
        arrays |= {column.name: self._target(column) for column in self._schema if column.name not in arrays}
        return pa.table({name: arrays[name] for name in self._schema.column_names})

    def _draw(self, column: ColumnSchema) -> None:
        owner = self._owner(column)
        # Each value is a hash of its cause: the id that it belongs to, or else a random number.
        causes = self._rng.integers(2**40, size=self._rows) if owner is None else self._codes[owner.name]
        if owner and owner.is_list:
            self._lengths[column.name] = self._lengths[owner.name]
        elif column.is_list:
            low, high = _length_range(column)
            lengths = low + (_uniform(column.name + " length", causes) * (high - low + 1)).astype(int)
            if Tags.SEQUENCE in column.tags or column is self._item:
                lengths = self._steps = lengths if self._steps is None else self._steps
            self._lengths[column.name] = lengths
            positions = np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)
            causes = np.repeat(mix(causes), lengths) + positions.astype(np.uint64)
        if not column.holds_keys:
            codes = _normal(column.name, causes)
        else:  # low codes are the popular ones
            codes = (_uniform(column.name, causes) ** 1.5 * _size(column)).astype(np.int64)
        self._codes[column.name] = self._choose_items(column, codes) if column is self._item else codes

    def _owner(self, column: ColumnSchema) -> ColumnSchema | None:
        is_sequence = column.is_list and Tags.SEQUENCE in column.tags
        for tag, id_column in ((Tags.ITEM, self._item), (Tags.USER, self._user)):
            drawn = id_column and id_column is not column and id_column.name in self._codes
            if id_column and drawn and tag in column.tags and id_column.is_list == is_sequence:
                return id_column
        return None

    def _choose_items(self, column: ColumnSchema, items: np.ndarray) -> np.ndarray:
        size, loyal = _size(column), self._rng.random(len(items)) < _LOYALTY
        if column.is_list:
            lengths = self._lengths[column.name]
            starts = np.cumsum(lengths) - lengths
            for step in range(1, lengths.max()):
                places = starts[lengths > step] + step
                places = places[loyal[places]]
                items[places] = (_uniform("next", items[places - 1]) * size).astype(np.int64)
        elif self._user and not self._user.is_list:
            liked = items - items % _TASTES + self._codes[self._user.name] % _TASTES
            items = np.where(loyal & (liked < size), liked, items)
        return items

    def _dress(self, column: ColumnSchema, codes: np.ndarray) -> pa.Array:
        if not column.holds_keys:
            values = _to_numbers(column, codes)
        elif column.is_string:
            values = pa.array(np.char.add(f"{column.table_name}_", codes.astype(str)), pa.string())
        else:
            lowest = column.int_domain.min if column.int_domain else None
            values = pa.array((codes + (lowest or 0)).astype(column.dtype))
        if column.name in self._lengths:
            return pa.ListArray.from_arrays(np.append(0, np.cumsum(self._lengths[column.name])), values)
        if column.nullable and Tags.ID not in column.tags:
            causes = self._codes[owner.name] if (owner := self._owner(column)) else np.arange(self._rows)
            return values.take(
                pa.array(np.arange(self._rows), mask=_uniform(column.name + "?", causes) < 0.05)
            )
        return values

    def _score(self, salt: str) -> np.ndarray:
        """Return what the features say about a target, with a deviation of about one."""
        total, weights = np.zeros(self._rows), []
        for column in self._features:
            codes, name = self._codes[column.name], f"{salt} {column.name}"
            effect = (
                _normal(name, codes) if column.holds_keys else codes * np.sign(_normal(name, np.zeros(1)))
            )
            if (lengths := self._lengths.get(column.name)) is not None:
                rows = np.repeat(np.arange(self._rows), lengths)
                effect = np.bincount(rows, effect, self._rows) / np.maximum(lengths, 1)
            weights.append(2.0 if column in (self._user, self._item) else 1.0)
            total += weights[-1] * effect
        if self._user and self._item and not (self._user.is_list or self._item.is_list):
            same_taste = (self._codes[self._user.name] - self._codes[self._item.name]) % _TASTES == 0
            total += 3.0 * (same_taste - _LOYALTY)
        return total / max(float(np.linalg.norm(weights)), 1.0)

    def _target(self, column: ColumnSchema) -> pa.Array:
        if column.is_list:
            self._draw(column)
            return self._dress(column, self._codes[column.name])
        score = 0.8 * self._score("") + 0.6 * self._score(column.name)  # the targets are related
        classes = column.properties.get("classes")
        if Tags.BINARY in column.tags:
            labels = (2.5 * score + self._rng.logistic(size=self._rows) > 0).astype(np.int64)
        elif classes or column.holds_keys or Tags.MULTI_CLASS in column.tags:
            noisy = 1.7 * score + 0.4 * self._rng.normal(size=self._rows)
            labels = np.minimum(_size(column) / (1 + np.exp(-noisy)), _size(column) - 1).astype(np.int64)
        else:
            return _to_numbers(column, 0.9 * score + 0.4 * self._rng.normal(size=self._rows))
        if classes:
            return pa.array(classes).take(labels)
        return self._dress(column, labels) if column.holds_keys else pa.array(labels.astype(column.dtype))


def _to_numbers(column: ColumnSchema, normal: np.ndarray) -> pa.Array:
    """Give standard normal numbers the column's scale or range."""
    domain = column.float_domain or column.int_domain
    if scaling := column.properties.get("scaling"):
        normal = scaling["mean"] + scaling["std"] * normal
        normal = np.sign(normal) * np.expm1(np.abs(normal)) if scaling["log"] else normal
    elif domain and domain.max is not None:
        low = domain.min or 0
        normal = low + (domain.max - low) / (1 + np.exp(-1.7 * normal))
    return pa.array((normal.round() if column.dtype.kind in "iu" else normal).astype(column.dtype))
