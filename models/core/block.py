"""The base class of all blocks."""

import inspect
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar, Self

import keras

import martlet.embeddings as de
from martlet.models.core.config import copy_layer, decode_config, encode_config, register

if TYPE_CHECKING:
    from martlet.models.core.combinators import ParallelBlock, SequentialBlock

_LAYER_OPTIONS = ("name", "trainable", "dtype", "activity_regularizer")


@register
class Block(keras.Layer):
    """A Keras layer that takes a tensor or a dict of them, and connects to other blocks.

    A subclass needs no `get_config`: its constructor's arguments are saved, schemas and layers included.
    A subclass may list its attributes in `saved_attributes` instead. It is then restored from those,
    without its constructor, which keeps whatever was done to its inner layers since. List layers in the
    order in which the constructor sets them, since that is the order of the weights.

    >>> tower = InputBlock(schema).connect(MLPBlock([64]), keras.layers.Dropout(0.1))
    """

    saved_attributes: ClassVar[tuple[str, ...]] = ()

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        block = super().__new__(cls, *args, **kwargs)
        if _attribute_names(cls) is None and (args or kwargs):
            block._constructor_call = inspect.signature(cls.__init__).bind(None, *args, **kwargs)
        return block

    def __init__(self, **kwargs: Any) -> None:
        # Raw numbers must not be rounded to half precision on their way in.
        super().__init__(**{"autocast": False, **kwargs})
        self.supports_masking = True

    def build(self, input_shape: Any) -> None:
        """Do nothing: inner layers build themselves on the first call."""

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        """Leave masks to the inner layers."""
        return None

    def connect(self, *blocks: Any, block_name: str | None = None) -> "SequentialBlock":
        """Return this block followed by others."""
        return _combinators().SequentialBlock(self, *blocks, block_name=block_name)

    def connect_branch(
        self, *branches: Any, add_rest: bool = False, post: Any = None, aggregation: Any = None
    ) -> "SequentialBlock":
        """Feed this block's output to several branches. `add_rest` passes on what their filters leave."""
        parts = _combinators().named_branches(branches)
        if add_rest:
            parts["rest"] = _combinators().rest_filter(parts.values())
        return self.connect(_combinators().ParallelBlock(parts, post=post, aggregation=aggregation))

    def connect_with_shortcut(
        self,
        block: keras.Layer,
        shortcut_filter: Any = None,
        post: Any = None,
        aggregation: Any = None,
        block_outputs_name: str = "output",
    ) -> "SequentialBlock":
        """Feed this block's output to `block`, and past it under the name `shortcut`, filtered or whole."""
        branches = {block_outputs_name: block, "shortcut": _combinators().shortcut(shortcut_filter)}
        return self.connect_branch(branches, post=post, aggregation=aggregation)

    def connect_with_residual(self, block: keras.Layer, activation: Any = None) -> "SequentialBlock":
        """Return this block followed by `activation(x + block(x))`."""
        return self.connect(_combinators().ResidualBlock(block, activation=activation))

    def repeat(self, num: int = 1) -> "SequentialBlock":
        """Return `num` copies of this block in a row, each with its own weights."""
        return _combinators().SequentialBlock(*(self.copy() for _ in range(num)))

    def repeat_in_parallel(
        self,
        num: int = 1,
        prefix: str = "",
        names: list[str] | None = None,
        post: Any = None,
        aggregation: Any = None,
        copies: bool = True,
        shortcut: bool = False,
    ) -> "ParallelBlock":
        """Return `num` branches, or one for each of `names`. With `copies=False` they share their weights."""
        names = names or [str(position) for position in range(num)]
        branches = {prefix + name: self.copy() if copies else self for name in names}
        if shortcut:
            branches["shortcut"] = _combinators().shortcut(None)
        return _combinators().ParallelBlock(branches, post=post, aggregation=aggregation)

    def copy(self) -> Self:
        """Return a block of the same design with fresh weights."""
        return copy_layer(self)

    def replace(self, **changes: Any) -> Self:
        """Return a block with some of its `saved_attributes` changed, which shares the other inner layers."""
        names = _attribute_names(type(self))
        if names is None or not changes.keys() <= set(names):
            raise TypeError(
                f"Cannot replace {list(changes)} of {type(self).__name__}: pass them to its constructor."
            )
        values = {name: getattr(self, name) for name in (*_LAYER_OPTIONS, *names)}
        return self._assemble(names, {**values, "dtype": self.dtype_policy, **changes})

    def get_config(self) -> dict[str, Any]:
        """Return the block's design as JSON values."""
        options = super().get_config()
        names = _attribute_names(type(self))
        if names is not None:
            return {**options, **{name: encode_config(getattr(self, name)) for name in names}}
        parameters = inspect.signature(type(self).__init__).parameters
        kinds = {parameter.kind for parameter in parameters.values()}
        if inspect.Parameter.VAR_KEYWORD not in kinds:
            options = {name: value for name, value in options.items() if name in parameters}
        call = getattr(self, "_constructor_call", None)
        if call is None:
            return options
        if inspect.Parameter.VAR_POSITIONAL in kinds:
            arguments = {"positional_arguments": call.args[1:], **call.kwargs}
        else:
            arguments = {**dict(zip(list(parameters)[1:], call.args[1:], strict=False)), **call.kwargs}
        return {**{name: encode_config(value) for name, value in arguments.items()}, **options}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        """Make a block from the result of `get_config`."""
        values = decode_config(config)
        names = _attribute_names(cls)
        if names is None:
            return cls(*values.pop("positional_arguments", ()), **values)
        return cls._assemble(names, values)

    @classmethod
    def _assemble(cls, names: list[str], values: dict[str, Any]) -> Self:
        block = cls.__new__(cls)
        Block.__init__(block, **{name: values[name] for name in _LAYER_OPTIONS if name in values})
        for name in names:
            # TensorFlow's checkpoints find layers in a tuple, but not in a list.
            setattr(block, name, tuple(values[name]) if isinstance(values[name], list) else values[name])
        return block

    def get_build_config(self) -> dict[str, Any] | None:
        """Keep the shapes of all columns out of the config where they are not needed."""
        if type(self).build is Block.build:
            return {"input_shape": None} if self.built else None
        return super().get_build_config()

    def named_children(self) -> list[tuple[str, keras.Layer]]:
        """Return the layers directly inside, each with the label that the printed tree gives it."""
        children = []
        for name in _attribute_names(type(self)) or [key for key in vars(self) if not key.startswith("_")]:
            value = getattr(self, name)
            parts = value if isinstance(value, list | tuple) else [value]
            label = name if parts is not value else ""
            children += [(label, part) for part in parts if isinstance(part, keras.Layer)]
        return children

    def __repr__(self) -> str:
        return "\n".join(tree_lines(self))

    __str__ = __repr__


def tree_lines(layer: keras.Layer, label: str = "") -> Iterator[str]:
    """Yield a line for the layer and an indented one for each inside it, with each table's size."""
    details = ""
    if isinstance(layer, de.DynamicEmbedding):
        table = layer.table
        details = f"({layer.name}, dim={table.dim}, {len(table):,} rows, {table.nbytes / 2**20:,.1f} MiB)"
    elif isinstance(layer, keras.layers.Dense):
        details = f"({layer.units}, {getattr(layer.activation, '__name__', 'activation')})"
    elif hasattr(layer, "full_name"):
        details = f"({layer.full_name})"
    yield f"{label}{': ' if label else ''}{type(layer).__name__}{details}"
    for name, child in getattr(layer, "named_children", list)():
        yield from ("  " + line for line in tree_lines(child, name))


def _attribute_names(cls: type) -> list[str] | None:
    """Return the attributes that make up a block, or None if its constructor may set others."""
    nearest = next(base for base in cls.__mro__ if {"__init__", "saved_attributes"} & vars(base).keys())
    if "saved_attributes" not in vars(nearest):
        return None
    return [name for base in reversed(cls.__mro__) for name in vars(base).get("saved_attributes", ())]


def _combinators() -> Any:
    # The combinators are blocks themselves, so they can be imported only after this module.
    from martlet.models.core import combinators

    return combinators
