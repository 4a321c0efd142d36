"""`Model`: blocks in a row, from raw columns to heads."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from html import escape
from typing import Any, Self

import keras
import pandas as pd
import tensorflow as tf

import martlet.embeddings as de
from martlet.embeddings import internals
from martlet.embeddings.features import as_tensor
from martlet.embeddings.state.doors import expose_to_checkpoints
from martlet.embeddings.state.loading import tables_by_name
from martlet.models.core import (
    bind_schema,
    call_layer,
    columns_read,
    decode_config,
    encode_config,
    prepare_features,
    walk,
)
from martlet.models.core.block import tree_lines
from martlet.models.core.combinators import as_block, as_layers
from martlet.models.core.config import register
from martlet.models.core.features import VALUES
from martlet.models.data import sample_arrays
from martlet.models.inputs import InputBlock
from martlet.models.outputs import ModelOutput
from martlet.models.outputs.base import find_heads
from martlet.models.outputs.block import as_outputs
from martlet.models.schema import Schema, Tags, as_schema
from martlet.models.training.selection import select_blocks
from martlet.models.training.trainer import Trainer


@dataclass
class _Columns:
    schema: Schema
    read: Schema = field(default_factory=Schema)


@register
class Model(Trainer):
    """Runs its blocks in order on a batch of raw columns. Its heads bring the loss and the metrics.

    Args:
        *blocks: Blocks or plain Keras layers.
        pre, post: Layers before and after them.
        schema: By default, that of the input blocks.

    >>> model = Model(InputBlock(schema), MLPBlock([64]), BinaryOutput("click"))
    >>> model.compile("adam")
    >>> history = model.fit(train, batch_size=1024, verbose=0)
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        model = super().__new__(cls, *args, **kwargs)
        if not cls.__init__.__module__.startswith("martlet."):  # A user's constructor is saved by its call.
            model._constructor_call = inspect.signature(cls.__init__).bind_partial(None, *args, **kwargs)
        return model

    def __init__(self, *blocks: Any, pre: Any = None, post: Any = None, schema: Any = None, **kwargs: Any):
        super().__init__(**{"autocast": False, **kwargs})
        internals.accept_raw_inputs(self)
        self.pre, self.blocks, self.post = as_block(pre), tuple(as_layers(blocks)), as_block(post)
        self.adopt_schema(schema)
        names = [head.full_name for head in self.heads]
        if len(set(names)) < len(names):
            raise ValueError(f"Two heads have one name, among {names}. Tell them apart with `name=`.")

    @classmethod
    def from_block(
        cls,
        block: Any,
        schema: Any,
        input_block: Any = None,
        prediction_tasks: Any = None,
        aggregation: Any = None,
    ) -> Self:
        """Put inputs before `block` and heads behind it. The inputs' `aggregation` is "concat" if None."""
        if input_block is not None and aggregation is not None:
            raise ValueError("`aggregation` is for the default inputs: set it on your `input_block`.")
        outputs = as_outputs(schema, prediction_tasks)
        features = as_schema(schema).excluding_by_name(
            [head.target for head in find_heads(outputs) if head.target]
        )
        inputs = (
            InputBlock(features, aggregation=aggregation or "concat") if input_block is None else input_block
        )
        return cls(inputs, block, outputs, schema=schema)

    def adopt_schema(self, schema: Any) -> None:
        """Tell the blocks which columns there are. A model with no schema takes its first data's."""
        self._columns = _Columns(bind_schema(self._chain(), schema), columns_read(self._chain(), schema))

    @property
    def schema(self) -> Schema:
        """All the columns that the model was told of."""
        return self._columns.schema

    @property
    def input_schema(self) -> Schema:
        """The columns that the model reads to predict."""
        return self._columns.read

    @property
    def label_schema(self) -> Schema:
        """The further columns that its heads read in training and evaluation."""
        columns = {column.name: column for head in self.heads for column in head.label_schema}
        own = {head.target for head in self.heads}
        known = {name: self.schema.get(name) for name in columns}
        # A target that the schema calls a feature is read as its head describes it.
        fitting = {
            n: c for n, c in known.items() if c is not None and (n not in own or Tags.TARGET in c.tags)
        }
        ids = {
            name
            for name in own
            if name in columns and columns[name].holds_keys and Tags.ID in columns[name].tags
        }
        return Schema(columns | {n: c for n, c in fitting.items() if n not in ids})  # Ids stay ids.

    @property
    def heads(self) -> list[ModelOutput]:
        """The blocks that make predictions, each with its loss and metrics."""
        return find_heads(self)

    @property
    def tables(self) -> dict[str, de.Table]:
        """Each table, under the name of its column or its shared domain."""
        return tables_by_name([layer.table for layer in de.embedding_layers(self)])

    @property
    def first(self) -> keras.Layer:
        """The first block, usually the inputs."""
        return self.blocks[0]

    @property
    def last(self) -> keras.Layer:
        """The last block, usually the head or heads."""
        return self.blocks[-1]

    def _chain(self) -> list[keras.Layer]:
        return [layer for layer in (self.pre, *self.blocks, self.post) if layer is not None]

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        if not isinstance(inputs, Mapping):
            raise TypeError(
                f"A model is called on a dict of tensors. For a {type(inputs).__name__}, use `predict`."
            )
        outputs = prepare_features({name: as_tensor(value) for name, value in inputs.items()})
        for layer in self._chain():
            outputs = call_layer(layer, outputs, training)
        return outputs

    def get_sample_inputs(self, batch_size: int = 2) -> dict[str, tf.Tensor]:
        """Return a batch of made-up values, from the schema alone."""
        return {
            key: tf.constant(array) for key, array in sample_arrays(self.input_schema, batch_size).items()
        }

    def build(self, input_shape: Any = None) -> None:
        """Make the weights, by calling the blocks on sample inputs. That adds no row to any table."""
        if not self.input_schema and input_shape is None:
            raise ValueError(
                "The model reads no columns yet. Start it with an InputBlock, or give it a `schema`."
            )
        with tf.init_scope():
            if self.input_schema:
                self.call(self.get_sample_inputs(), training=False)
            expose_to_checkpoints(self)

    def serving_specs(self) -> dict[str, tf.TensorSpec]:
        dtypes = {
            c.name + VALUES * c.is_list: _serving_dtype(c.dtype, c.batch_dtype) for c in self.input_schema
        }
        sample = self.get_sample_inputs()
        return {
            key: tf.TensorSpec([None], dtypes.get(key, value.dtype), key) for key, value in sample.items()
        }

    def serve(self, inputs: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        return self.name_outputs(self(inputs, training=False))

    def name_outputs(self, outputs: Any) -> dict[str, Any]:
        """Return the model's outputs as a dict: by head, if it has any."""
        if isinstance(outputs, Mapping) or hasattr(outputs, "_asdict"):
            return dict(outputs if isinstance(outputs, Mapping) else outputs._asdict())
        return {self.heads[0].full_name if self.heads else "output": outputs}

    def constructor_arguments(self) -> dict[str, Any]:
        """Return what makes this model again: the positional arguments as "blocks", and the others."""
        return {"blocks": self.blocks, "pre": self.pre, "post": self.post, "schema": self.schema}

    def get_config(self) -> dict[str, Any]:
        if (call := getattr(self, "_constructor_call", None)) is None:
            options, parts = keras.Layer.get_config(self), self.constructor_arguments()
        else:
            options = {"since": {"trainable": [layer.trainable for layer in walk(self)]}}
            options["since"]["schema"] = encode_config(self.schema)
            parts = {"blocks": call.args[1:], **call.kwargs}
        return {**options, **{name: encode_config(part) for name, part in parts.items()}}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        """Make the model, and build it on sample inputs."""
        # A scope replaces the one around it, so an empty one would hide what `load_model` was given.
        with keras.saving.custom_object_scope(custom_objects) if custom_objects else nullcontext():
            arguments = decode_config(config)
        since = arguments.pop("since", None)  # what may have changed after a user's constructor
        model = cls(*arguments.pop("blocks"), **arguments)
        if since and not model.schema:
            model.adopt_schema(since["schema"])
        if model.input_schema:
            model.build(None)
        for layer, trainable in zip(walk(model), since["trainable"] if since else (), strict=False):
            layer.trainable = trainable
        return model

    def get_build_config(self) -> None:
        """`from_config` builds the model, so no shapes are saved."""

    def get_blocks_by_name(self, block_names: Any) -> list[keras.Layer]:
        """Return the blocks of these names: those of layers, tables or heads."""
        return select_blocks(self, block_names)

    def freeze_blocks(self, blocks: Any) -> None:
        """Stop blocks, as objects or by name, from learning. A frozen table neither changes nor grows."""
        for block in select_blocks(self, blocks):
            block.trainable = False

    def unfreeze_blocks(self, blocks: Any) -> None:
        """Let them learn again. If they were frozen at `compile`, compile again."""
        for block in select_blocks(self, blocks):
            block.trainable = True

    def unfreeze_all_frozen_blocks(self) -> None:
        """Let every frozen block learn again, as `unfreeze_blocks` does."""
        self.unfreeze_blocks(self.frozen_blocks)

    @property
    def frozen_blocks(self) -> set[keras.Layer]:
        """The outermost blocks that are frozen."""
        frozen = [
            layer for layer in walk(self)[1:] if not (layer.trainable or hasattr(layer, "never_learns"))
        ]
        return set(frozen) - {inner for layer in frozen for inner in walk(layer)[1:]}

    def summary(self, print_fn: Callable[[str], Any] = print) -> None:
        """Print the tree of blocks, with each table's rows and memory, and the totals."""
        self.ensure_built()
        dense = sum(v.shape.num_elements() for v in self.weights if type(v) is keras.Variable)
        rows, memory = (sum(map(size, self.tables.values())) for size in (len, lambda table: table.nbytes))
        tables = f"{rows:,} rows in {len(self.tables)} tables, {memory / 2**20:,.1f} MiB"
        print_fn(f"{self!r}\n{dense:,} dense weights; {tables}")

    def named_children(self) -> list[tuple[str, keras.Layer]]:
        """Return its blocks, for the printed tree of a model that holds this one as a tower."""
        return [("", layer) for layer in self._chain()]

    def __repr__(self) -> str:
        return "\n".join(tree_lines(self))

    __str__ = __repr__

    def _repr_html_(self) -> str:
        rows = [(name, len(t), t.dim, round(t.nbytes / 2**20, 1)) for name, t in self.tables.items()]
        tables = pd.DataFrame(rows, columns=["table", "rows", "width", "MiB"]).to_html(index=False)
        return f"<pre>{escape(repr(self))}</pre>{tables if rows else ''}"


def _serving_dtype(raw: Any, in_batches: Any) -> tf.DType:
    """The column's own type where it is a plain number of the same sort; timestamps are served as seconds."""
    if raw.kind in "iub" or (raw.kind == "f" and in_batches.kind == "f"):
        return tf.as_dtype(raw)
    return tf.float64 if raw.kind in "mM" and in_batches.kind == "f" else tf.as_dtype(in_batches)
