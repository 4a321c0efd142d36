"""Blocks in a row and side by side."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import keras
import tensorflow as tf

from martlet.models.core.aggregation import get_aggregation, same_width
from martlet.models.core.block import Block
from martlet.models.core.calling import call_keeping_names, call_layer
from martlet.models.core.config import register
from martlet.models.core.features import combine, concat_if_several, prepare_features
from martlet.models.core.filter import Filter
from martlet.models.core.tabular import NoOp
from martlet.models.core.tree import bind_schema, columns_read, trace_chain
from martlet.models.schema import Schema, as_schema


@register
class SequentialBlock(Block):
    """Runs blocks and plain Keras layers in order. It can be indexed and sliced.

    Args:
        *layers: The layers, or one list of them.
        filter: What `Filter` takes, applied first.
        pre_aggregation: An aggregation, such as `"concat"`, applied before the layers.
        block_name: The block's name, as `name`.
    """

    saved_attributes: ClassVar[tuple[str, ...]] = ("layers",)

    def __init__(
        self,
        *layers: Any,
        filter: Any = None,
        pre_aggregation: Any = None,
        block_name: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{"name": block_name, **kwargs})
        front = [None if filter is None else shortcut(filter), get_aggregation(pre_aggregation)]
        self.layers = (*(layer for layer in front if layer is not None), *as_layers(layers))
        bind_schema(self.layers)

    @property
    def input_schema(self) -> Schema:
        """The columns that the block reads."""
        return columns_read([self])

    def trace_columns(self, available: set[str]) -> tuple[set[str], set[str]]:
        """Return the raw columns that pass, and those that are used up."""
        return trace_chain(self.layers, available)

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        for layer in self.layers:
            inputs = call_layer(layer, inputs, training)
        return inputs

    def __getitem__(self, index: int | slice) -> Any:
        return SequentialBlock(*self.layers[index]) if isinstance(index, slice) else self.layers[index]

    def __iter__(self) -> Iterator[keras.Layer]:
        return iter(self.layers)

    def __len__(self) -> int:
        return len(self.layers)


@register
class ParallelBlock(Block):
    """Gives the same input to several branches, and returns one flat dict of their outputs.

    A branch that returns a tensor appears under its name: its key in the dict, a head's full name,
    a name given to the layer, or else `branch_<position>`.

    Args:
        *inputs: Layers, lists of layers, or dicts of layers by name.
        pre: A layer applied to the input.
        post: A layer applied to the dict of outputs.
        aggregation: A layer or a name, such as `"concat"`, that turns that dict into a tensor.
        schema: Where filters inside look their tags up.
    """

    saved_attributes: ClassVar[tuple[str, ...]] = (
        "pre",
        "branch_names",
        "branches",
        "post",
        "aggregation",
        "schema",
    )

    def __init__(
        self,
        *inputs: Any,
        pre: Any = None,
        post: Any = None,
        aggregation: Any = None,
        schema: Any = None,
        name: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(name=name, **kwargs)
        branches = named_branches(inputs)
        if not branches:
            raise ValueError("A ParallelBlock needs at least one branch.")
        self.pre = as_block(pre)
        self.branch_names = tuple(branches)
        self.branches = tuple(branches.values())
        self.post = as_block(post)
        self.aggregation = get_aggregation(aggregation)
        self.schema: Any = None if schema is None else as_schema(schema)
        bind_schema([self])

    @property
    def input_schema(self) -> Schema:
        """The columns that the block reads."""
        return columns_read([self])

    def trace_columns(self, available: set[str]) -> tuple[set[str], set[str]]:
        """Return the raw columns that pass, and those that are used up."""
        available, read = trace_chain(_present(self.pre), available)
        passed: set[str] = set()
        for branch in self.branches:
            branch_passed, branch_read = trace_chain([branch], available)
            passed, read = passed | branch_passed, read | branch_read
        passed, used = trace_chain(_present(self.post, self.aggregation), passed)
        return passed, read | used

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        inputs = self.prepare(inputs, training)
        outputs: dict[str, Any] = {}
        for name, branch in zip(self.branch_names, self.branches, strict=True):
            result = call_layer(branch, inputs, training)
            for key, value in (result if isinstance(result, Mapping) else {name: result}).items():
                if outputs.setdefault(key, value) is not value:
                    raise ValueError(
                        f"Two branches of {self.name!r} return a feature named {key!r}. "
                        "Give one of them an `aggregation`, so that it returns a tensor."
                    )
            if (selector := _leading_filter(branch)) is not None and selector.pop:
                taken = set(selector.select(inputs))
                inputs = {key: value for key, value in inputs.items() if key not in taken}
        return finish(outputs, self.post, self.aggregation, training)

    def prepare(self, inputs: Any, training: bool | None) -> Any:
        """Return what the branches get."""
        inputs = prepare_features(inputs) if isinstance(inputs, Mapping) else inputs
        return inputs if self.pre is None else call_keeping_names(self.pre, inputs, training)

    def select_by_name(self, name: str) -> keras.Layer | None:
        """Return the branch of that name, or None."""
        return dict(zip(self.branch_names, self.branches, strict=True)).get(name)

    def select_by_tag(self, tags: Any) -> "ParallelBlock | None":
        """Return the parts that read columns with any of the tags, sharing their weights, or None."""
        chosen = {}
        for name, branch in zip(self.branch_names, self.branches, strict=True):
            if hasattr(branch, "select_by_tag"):
                chosen[name] = branch.select_by_tag(tags)
            elif columns_read([branch], self.schema).select_by_tag(tags):
                chosen[name] = branch
        chosen = {name: branch for name, branch in chosen.items() if branch is not None}
        return ParallelBlock(chosen, aggregation=self.aggregation) if chosen else None

    def named_children(self) -> list[tuple[str, keras.Layer]]:
        """Return the layers directly inside, branches by their names."""
        branches = zip(self.branch_names, self.branches, strict=True)
        parts = [("pre", self.pre), *branches, ("post", self.post), ("aggregation", self.aggregation)]
        return [(name, part) for name, part in parts if part is not None]

    def __getitem__(self, key: str | int) -> Any:
        branch = self.branches[key] if isinstance(key, int) else self.select_by_name(key)
        if branch is None:
            raise KeyError(f"There is no branch {key!r}, only {list(self.branch_names)}.")
        return branch

    def __contains__(self, name: str) -> bool:
        return name in self.branch_names

    def __len__(self) -> int:
        return len(self.branches)


@register
class ResidualBlock(Block):
    """Computes `activation(x + block(x))`. A dict is concatenated first."""

    saved_attributes = ("block", "activation")

    def __init__(self, block: keras.Layer, activation: Any = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.block = block
        self.activation = keras.activations.get(activation)

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        inputs = concat_if_several(inputs)
        parts = same_width({"input": inputs, "output": call_layer(self.block, inputs, training)}, "add")
        return combine(lambda values: self.activation(tf.add_n(values)), parts)


def finish(outputs: Any, post: Any, aggregation: Any, training: bool | None) -> Any:
    """Apply a block's `post` layer and then its aggregation."""
    if post is not None:
        outputs = call_keeping_names(post, outputs, training)
    return outputs if aggregation is None else call_layer(aggregation, outputs, training)


def as_layers(items: Iterable[Any]) -> list[keras.Layer]:
    """Flatten layers and lists of layers, and refuse anything else."""
    layers = []
    for item in items:
        if isinstance(item, list | tuple):
            layers += as_layers(item)
        elif isinstance(item, keras.Layer):
            layers.append(item)
        else:
            raise TypeError(f"Expected a block or a Keras layer, but got {type(item).__name__}: {item!r}")
    return layers


def as_block(layers: Any) -> Any:
    """Return one layer for a layer or a list of layers, and None for None."""
    if layers is None:
        return None
    return SequentialBlock(layers) if isinstance(layers, list | tuple) else as_layers([layers])[0]


def named_branches(inputs: Sequence[Any]) -> dict[str, keras.Layer]:
    """Return branches by name."""
    pairs: list[tuple[str | None, keras.Layer]] = []
    for item in inputs:
        if isinstance(item, Mapping):
            pairs += [(name, as_block(layer)) for name, layer in item.items()]
        else:
            pairs += [(_given_name(layer), layer) for layer in as_layers([item])]
    branches = {}
    for position, (name, layer) in enumerate(pairs):
        name = f"branch_{position:0{len(str(len(pairs) - 1))}}" if name is None else name
        if name in branches:
            raise ValueError(f"Two branches are named {name!r}.")
        branches[name] = layer
    return branches


def shortcut(selector: Any) -> keras.Layer:
    """Return a layer that passes on what the selector names, or everything for None."""
    if selector is None:
        return NoOp()
    return selector if isinstance(selector, keras.Layer) else Filter(selector)


def rest_filter(branches: Iterable[keras.Layer]) -> Filter:
    """Return a filter for the features that no branch selects."""
    taken: list[Any] = []
    for branch in branches:
        selector = _leading_filter(branch)
        if selector is None:
            taken.append(columns_read([branch]))
        elif selector.exclude:
            raise ValueError("`add_rest` cannot be combined with a branch whose Filter has `exclude=True`.")
        else:
            taken += [*selector.names, *selector.tags, selector.schema]
    return Filter(taken, exclude=True)


def _given_name(layer: keras.Layer) -> str | None:
    # Keras numbers its own names by how many layers the process has made, so they cannot fix an order.
    if hasattr(layer, "full_name"):
        return layer.full_name
    stem = re.sub(r"_\d+$|_", "", layer.name)
    return None if stem == type(layer).__name__.replace("_", "").lower() else layer.name


def _leading_filter(layer: keras.Layer) -> Filter | None:
    while isinstance(layer, SequentialBlock) and layer.layers:
        layer = layer.layers[0]
    return layer if isinstance(layer, Filter) else None


def _present(*layers: Any) -> list[keras.Layer]:
    return [layer for layer in layers if layer is not None]
