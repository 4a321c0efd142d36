"""Whatever `fit`, `evaluate` and `predict` are given, as blocks of batches."""

import copy
import dataclasses
import functools
import itertools
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import TYPE_CHECKING, Any

import keras
import numpy as np
import pyarrow as pa
import tensorflow as tf

from martlet.embeddings import workers
from martlet.embeddings.prefetch import prefetch
from martlet.models.core.features import OFFSETS
from martlet.models.data import Loader
from martlet.models.data.batch import keys_of
from martlet.models.schema import ColumnSchema, Schema, Tags
from martlet.models.training.distributed import share_out
from martlet.models.training.given_columns import check_weights, is_batched
from martlet.models.training.runner import Block, Split, Strings, has_no_rows, to_tensor
from martlet.models.training.steps import SAMPLE_WEIGHT

if TYPE_CHECKING:
    from martlet.models.training.model import Model

DEFAULT_BATCH_SIZE = {"fit": 256, "evaluate": 1024, "predict": 1024}
_ROWS_PER_BLOCK, _MOST_BATCHES_PER_BLOCK = 1 << 16, 64


class Feed:
    """Batches that the user has made, as `(features, targets)`: a `tf.data.Dataset`, or a list."""

    def __init__(self, batches: Any):
        self._batches = batches
        known = not isinstance(batches, tf.data.Dataset) or batches.cardinality() >= 0
        self.size: int | None = None
        if known:
            self.size = batches.num_batches if isinstance(batches, keras.utils.PyDataset) else len(batches)

    def blocks(self, seed: int = 0, number: int = 0, skip: int = 0) -> Generator[Block, None, None]:
        """One pass over the data. `seed` and the pass's `number` decide the order."""
        if not isinstance(self._batches, keras.utils.PyDataset):
            yield from map(Block, itertools.islice(self._batches, skip, None))
            return
        self._batches.on_epoch_begin()
        for index in itertools.count(skip) if self.size is None else range(skip, self.size):
            batch = tf.nest.map_structure(to_tensor, self._batches[index])
            if index + 1 == self.size:  # The caller may stop without asking for another.
                self._batches.on_epoch_end()
            yield Block(batch)

    def identity(self) -> list[Any]:
        """What must be the same for a run to resume on this data."""
        return [self.size]

    @functools.cached_property
    def stand_in(self) -> Block:
        """What this worker runs in a step for which it has no rows."""
        with closing(self._from_start()) as blocks:
            for block in blocks:
                return dataclasses.replace(next(block.unrolled()), idle=True)
        raise ValueError("x has no batches.")

    def _from_start(self) -> Generator[Block, None, None]:
        return self.blocks()


class LoaderFeed(Feed):
    """A `Loader`'s rows, encoded by the model's schema."""

    def __init__(self, loader: Loader, model: "Model", labelled: bool, weights: str | None, pre: Any):
        self.loader, self.size, self._weights = loader, len(loader), weights
        self._dictionaries: dict[str, Strings] = {}
        self._features = model.input_schema + getattr(pre, "input_schema", None)
        self._labels = model.label_schema if labelled else Schema()
        if pre is not None:  # It may make the labels itself.
            made = [name for name in self._labels.column_names if name not in loader.dataset.column_names]
            self._labels = self._labels.excluding_by_name(made)
        extra = Schema([ColumnSchema(weights, tags=[Tags.CONTINUOUS])] if weights else [])
        self._columns = _union(self._features, self._labels, extra)
        if loader.transforms:  # They may read any column, and add others.
            own = loader.schema
            known = [_typed_as(column, self._columns.get(column.name)) for column in own]
            self.loader = loader.replace(schema=_union(Schema(known), extra))
            self._columns = self.loader.schema
        self.loader.check(self._columns)
        if weights:
            check_weights(loader.dataset, extra.first)
        features, targets = (
            tuple((key, key) for column in schema for key in keys_of(column))
            for schema in (self._features, self._labels)
        )
        self._split = Split(features, targets + (((SAMPLE_WEIGHT, weights),) if weights else ()))

    def blocks(self, seed: int = 0, number: int = 0, skip: int = 0) -> Generator[Block, None, None]:
        loader, batch_size = self.loader, self.loader.batch_size
        if loader.transforms:
            with closing(loader.batches(epoch=number, seed=seed, skip=skip)) as batches:
                for features, targets in batches:
                    if loader.global_size > 1 and any(has_no_rows(*column) for column in features.items()):
                        yield self.stand_in
                        continue
                    yield Block(
                        (features, targets, features[self._weights]) if self._weights else (features, targets)
                    )
            return
        steps = int(np.clip(_ROWS_PER_BLOCK // batch_size, 1, _MOST_BATCHES_PER_BLOCK))
        items = loader.arrays(self._columns, steps=steps, epoch=number, seed=seed, skip=skip, arrow_text=True)
        with closing(items), closing(prefetch(map(self._block, items), ahead=1)) as blocks:
            yield from blocks

    def _tensor(self, key: str, array: Any) -> tf.Tensor:
        if not isinstance(array, pa.DictionaryArray):
            return to_tensor(array)
        if key not in self._dictionaries:  # A column in memory has one for all its rows.
            self._dictionaries[key] = Strings(array.dictionary)
        return self._dictionaries[key].take(array.indices.to_numpy().astype(np.intp))

    def _block(self, arrays: dict[str, Any]) -> Block:
        first, batch_size = self._columns.first, self.loader.batch_size
        rows = len(arrays[first.name + OFFSETS]) - 1 if first.is_list else len(arrays[first.name])
        columns = {key: self._tensor(key, array) for key, array in arrays.items()}
        return Block(columns, -(-rows // batch_size), batch_size, self._split) if rows else self.stand_in

    def _from_start(self) -> Generator[Block, None, None]:
        whole = copy.copy(self)
        whole.loader = self.loader.replace(global_size=1, global_rank=0, shuffle=False, drop_last=False)
        return whole.blocks()

    def identity(self) -> list[Any]:
        loader = self.loader
        return [
            loader.dataset.fingerprint(),
            loader.batch_size * loader.global_size,
            loader.shuffle,
            loader.seed,
            self._weights,
        ]


class LockstepFeed(Feed):
    """A worker's own data. When it runs out before the others', the worker goes on idle."""

    def __init__(self, own: Feed):
        self._own, sizes = own, workers.gather(own.size)
        self.size = None if None in sizes else max(size or 0 for size in sizes)

    def blocks(self, seed: int = 0, number: int = 0, skip: int = 0) -> Generator[Block, None, None]:
        with closing(self._own.blocks(seed, number, skip)) as blocks:
            batches = itertools.chain.from_iterable(map(Block.unrolled, blocks))
            while any(workers.gather((batch := next(batches, None)) is not None)):
                yield batch or self._own.stand_in

    def identity(self) -> list[Any]:
        return workers.gather(self._own.identity())


def make_feed(
    model: "Model",
    data: Any,
    batch_size: int | None,
    shuffle: bool | None,
    purpose: str,
    weights: Any,
    pre: Any,
) -> Feed:
    """`weights` is the name of a column of sample weights, or None."""
    if isinstance(data, Iterator):
        raise ValueError(
            "x is an iterator, which can be read only once. Give a Dataset, a Loader or tf.data.Dataset."
        )
    if not is_batched(data):
        loader, even = share_out(model.make_loader(data, batch_size, shuffle, purpose), purpose)
        feed = LoaderFeed(loader, model, purpose != "predict", weights, pre)
        return feed if even else LockstepFeed(feed)
    if batch_size is not None or shuffle or weights is not None:
        raise ValueError(
            "x comes in batches already, so `batch_size`, `shuffle` and `sample_weight` must be left out."
        )
    return Feed(data) if workers.size() == 1 else LockstepFeed(Feed(data))


def as_loader(data: Any, batch_size: int | None, shuffle: bool | None, purpose: str) -> Loader:
    if not isinstance(data, Loader):
        size = DEFAULT_BATCH_SIZE[purpose] if batch_size is None else batch_size
        return Loader(data, size, shuffle=purpose == "fit" and shuffle is not False)
    if batch_size not in (None, data.batch_size) or shuffle not in (None, data.shuffle):
        raise ValueError("A Loader brings its own `batch_size` and `shuffle`: set them there.")
    if purpose == "predict":  # One prediction for each row, in order.
        return data.replace(shuffle=False, drop_last=False)
    return data


def _union(*schemas: Schema) -> Schema:
    """Where a column is in several, the first says how to read it."""
    return Schema({column.name: column for schema in reversed(schemas) for column in schema})


def _typed_as(column: ColumnSchema, ours: ColumnSchema | None) -> ColumnSchema:
    """The model's description of a loader's column, unless they disagree on its being a target."""
    return ours if ours is not None and (Tags.TARGET in ours.tags) == (Tags.TARGET in column.tags) else column
