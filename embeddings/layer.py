"""`DynamicEmbedding`: a table as a Keras layer."""

import dataclasses
import random
import weakref
from contextlib import closing
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from martlet.embeddings import internals, workers
from martlet.embeddings.anchor import Anchor
from martlet.embeddings.features import Feature, as_tensor, check_combiner, check_id_dtype, lookup
from martlet.embeddings.limits import Limits
from martlet.embeddings.optimizers import own_optimizer
from martlet.embeddings.prefetch import prefetch
from martlet.embeddings.serving import serving_table
from martlet.embeddings.state import doors
from martlet.embeddings.table import Table

TABLE_OPTIONS = ("optimizer", "seed", "padding_id", *(field.name for field in dataclasses.fields(Limits)))

_exposed: "weakref.WeakKeyDictionary[keras.Layer, weakref.WeakSet]" = weakref.WeakKeyDictionary()


@keras.saving.register_keras_serializable(package="martlet")
class DynamicEmbedding(internals.ExportAware):
    """Embeds raw ids, integers or strings, with no vocabulary: training gives each new id a row.

    >>> ids = keras.Input((), dtype="string")
    >>> model = keras.Model(ids, keras.layers.Dense(1)(DynamicEmbedding(16)(ids)))

    Args:
        dim: The width of a row.
        initializer: The law of new rows: uniform, normal, truncated normal or constant.
        combiner: "sum", "mean", "sqrtn" or "max", to pool the last axis of lists of ids.
        padding_id: An id that stands for no id. It reads zeros, and pooling leaves it out.
        optimizer: The table's own. Without one it follows an `mm.Model`'s, and elsewhere uses Adam.
        seed: With the key, it decides a new row.
        min_count: A key gets a row at this many sightings. Until then it reads and trains the default row.
        max_size: The most keys to keep after each step. Those of that step always stay.
        eviction: Which keys go first: the least recently ("lru") or least often ("lfu") seen.
        ttl_steps: A key goes after this many steps without a sighting.
        value_dtype: How rows are stored: "float32", "bfloat16" or "float16". Slots stay float32.
        max_waiting: The most keys whose sightings are counted towards `min_count`.
        key_dtype: "int64", "uint64" or "string". By default, that of the first ids.
        table_name: Saved with the table, so that loading it into another one is an error.
    """

    def __init__(
        self,
        dim: int,
        initializer: Any = "uniform",
        combiner: str | None = None,
        padding_id: int | str | None = None,
        optimizer: Any = None,
        seed: int | None = None,
        min_count: int = 1,
        max_size: int | None = None,
        eviction: str = "lru",
        ttl_steps: int | None = None,
        value_dtype: str = "float32",
        max_waiting: int = Limits.max_waiting,
        key_dtype: str | None = None,
        table_name: str | None = None,
        **kwargs: Any,
    ):
        kwargs.setdefault("autocast", False)
        super().__init__(**kwargs)
        check_combiner(combiner)
        internals.accept_raw_inputs(self)
        self.supports_jit = False
        self.initializer = keras.initializers.get(initializer)
        self.combiner = combiner
        self.padding_id = padding_id.item() if isinstance(padding_id, np.generic) else padding_id
        self.optimizer = None if optimizer is None else own_optimizer(optimizer)
        if seed is None and isinstance(self.initializer, keras.Initializer):
            seed = self.initializer.get_config().get("seed")
        seed = random.getrandbits(63) if seed is None else int(seed)  # keras.utils.set_random_seed sets this.
        table_name = (
            kwargs.get("name") if table_name is None else table_name
        )  # Automatic names differ by run.
        limits = Limits(min_count, max_size, eviction, ttl_steps, value_dtype, max_waiting)
        self.table = Table(
            dim, self.initializer, workers.from_first(seed), key_dtype, table_name or None, limits
        )
        self.dim = self.table.dim
        with keras.name_scope(self.name):
            self.anchor = Anchor(self.table, self.optimizer)
        self.anchor.trainable = self.trainable
        self.table_checkpoint = doors.TableCheckpoint(self.table)
        self._table_weight = doors.TableWeight(self.table, self.name)
        self.built = True

    def build(self, input_shape: Any = None) -> None:
        self._expose()

    def call(self, ids: Any, training: bool | None = None, mask: Any = None) -> Any:
        self._expose()
        return lookup([Feature(self, ids, self.combiner, mask=mask)], training)[0]

    def is_padding(self, ids: Any) -> Any:
        """Whether each id is the `padding_id`."""
        if (ids.dtype == tf.string) != isinstance(self.padding_id, str):
            raise ValueError(f"padding_id is {self.padding_id!r}, but the ids are {ids.dtype.name}")
        ids = ids if ids.dtype in (tf.string, tf.uint64) else tf.cast(ids, tf.int64)
        return tf.equal(ids, tf.constant(self.padding_id, ids.dtype))

    def compute_mask(self, ids: Any, previous_mask: Any = None) -> Any:
        if self.combiner or self.padding_id is None:
            return None if self.combiner else previous_mask
        if isinstance(ids, keras.KerasTensor):
            return keras.KerasTensor(ids.shape, "bool")
        ids = as_tensor(ids)
        if not isinstance(ids, tf.Tensor) or ids.dtype.is_floating:
            return previous_mask
        mask = tf.logical_not(self.is_padding(ids))
        return mask if previous_mask is None else mask & tf.cast(previous_mask, tf.bool)

    def compute_output_shape(self, input_shape: Any) -> tuple[int | None, ...]:
        return (*(input_shape[:-1] if self.combiner and len(input_shape) > 1 else input_shape), self.dim)

    def compute_output_spec(
        self, ids: Any, training: bool | None = None, mask: Any = None
    ) -> keras.KerasTensor:
        check_id_dtype(tf.as_dtype(ids.dtype), self.name)
        self.table.use_key_dtype(ids.dtype if ids.dtype in ("string", "uint64") else "int64")
        shape = self.compute_output_shape(ids.shape)
        return keras.KerasTensor(shape, self.compute_dtype, ragged=ids.ragged and len(shape) > 2)

    def table_config(self) -> dict[str, Any]:
        """The constructor's arguments that concern the table."""
        return {
            "dim": self.dim,
            "initializer": keras.initializers.serialize(self.initializer),
            "combiner": self.combiner,
            "padding_id": self.padding_id,
            "optimizer": keras.saving.serialize_keras_object(self.optimizer),
            "seed": self.table.settings.seed,
            **dataclasses.asdict(self.table.limits),
            "key_dtype": self.table.key_dtype,
            "table_name": self.table.name or "",
        }

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **self.table_config()}

    # The ways in which Keras and TensorFlow reach a layer's state.

    @property
    def weights(self) -> list[Any]:
        return [*super().weights, self._table_weight]

    @property
    def variables(self) -> list[keras.Variable]:
        if internals.callers(keras.Model, "get_state_tree", "set_state_tree"):
            raise ValueError(
                "A state tree, which Orbax saves, has no place for a table: use `save` or `save_weights`."
            )
        return super().variables

    def save_own_variables(self, store: Any) -> None:
        # HDF5 keeps one thread busy, so another takes the table's part of the work.
        with closing(prefetch(doors.table_frames(self.table))) as frames:
            doors.write_store(store, doors.TABLE_FRAMES, frames)

    def load_own_variables(self, store: Any) -> None:
        with closing(prefetch(doors.read_store(store, doors.TABLE_FRAMES))) as payloads:
            doors.load_table(self.table, payloads)
        for model in internals.callers(keras.Model, "_load_state")[-1:]:
            doors.expose_to_checkpoints(model)
            # Keras would skip the state of an optimizer that has not taken a step yet.
            if getattr(model, "optimizer", None) and not model.optimizer.built:
                model.optimizer.build(model.trainable_variables)

    def exported_children(self) -> dict[str, Any]:
        return {"serving_table": serving_table(self.table)}

    def _expose(self) -> None:
        if internals.in_save_context():
            return
        for model in internals.callers(keras.Layer, "call", "build")[-1:]:
            if self not in (known := _exposed.setdefault(model, weakref.WeakSet())):
                known.add(self)
                doors.expose_to_checkpoints(model)


@keras.saving.register_keras_serializable(package="martlet")
class HvdAllToAllEmbedding(DynamicEmbedding):
    """`DynamicEmbedding`, under TFRA's name. Under `horovodrun`, every table is sharded."""


def embedding_layers(model: keras.Layer) -> list[DynamicEmbedding]:
    """Every `DynamicEmbedding` in a model, once each."""
    return [layer for layer in internals.flatten_layers(model) if isinstance(layer, DynamicEmbedding)]
