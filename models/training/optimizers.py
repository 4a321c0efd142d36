"""Several optimizers in one model, and Merlin's name for Adam."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import keras

from martlet.embeddings import internals
from martlet.models.core import walk
from martlet.models.core.config import register
from martlet.models.training.selection import select_blocks


@register
class LazyAdam(keras.optimizers.Adam):
    """Adam, under Merlin's name. With any optimizer, a table updates only the rows of the batch."""


@dataclass
class OptimizerBlocks:
    """An optimizer, and the blocks or tables that it trains, as objects or by name."""

    optimizer: Any
    blocks: Any


@dataclass
class _Routes:
    """Kept apart from the optimizer's attributes, where Keras would save each block again."""

    blocks: list[Any]
    positions: list[list[int]] | None = None  # among the model's layers
    layers: list[list[keras.Layer]] | None = None


@register
class MultiOptimizer(keras.Optimizer):
    """Trains some blocks with optimizers of their own, and all else with `default_optimizer`.

    Setting its `learning_rate` sets the default optimizer's, and scales the others' in proportion. Keras's
    callbacks act on each, so a `LearningRateScheduler` should scale the rate that it is given.

    >>> model.compile(MultiOptimizer([OptimizerBlocks("adagrad", ["userId", "movieId"])], "adam"))
    """

    def __init__(
        self,
        optimizers_and_blocks: Iterable[OptimizerBlocks],
        default_optimizer: Any = "rmsprop",
        name: Any = None,
    ):
        super().__init__(learning_rate=0.0, name=name)
        pairs = list(optimizers_and_blocks)
        chosen = [*(pair.optimizer for pair in pairs), default_optimizer]
        self.optimizers = tuple(map(keras.optimizers.get, chosen))
        if len(set(self.optimizers)) < len(self.optimizers):
            raise ValueError("optimizers_and_blocks: list each optimizer once, with all of its blocks.")
        if len({optimizer.gradient_accumulation_steps for optimizer in self.optimizers}) > 1:
            raise ValueError("The optimizers need the same `gradient_accumulation_steps`.")
        if any(o.loss_scale_factor or hasattr(o, "inner_optimizer") for o in self.optimizers):
            raise ValueError("There is one loss to scale: wrap the MultiOptimizer in a LossScaleOptimizer.")
        self._routes = _Routes([pair.blocks for pair in pairs])

    def bind(self, model: keras.Model) -> None:
        """Find the blocks in the model that is being compiled."""
        routes, layers = self._routes, walk(model)
        if routes.positions is None:
            routes.positions = [
                [layers.index(b) for b in select_blocks(model, given)] for given in routes.blocks
            ]
        routes.layers = [[layers[position] for position in positions] for positions in routes.positions]

    def route(self, variables: Iterable[keras.Variable]) -> list[keras.Optimizer]:
        """The optimizer of each variable."""
        if self._routes.layers is None:
            raise ValueError("A MultiOptimizer works only in an mm.Model that was compiled with it.")
        owners: dict[int, keras.Optimizer] = {}
        for optimizer, layers in zip(self.optimizers, self._routes.layers, strict=False):
            for variable in (variable for layer in layers for variable in layer.variables):
                if owners.setdefault(id(variable), optimizer) is not optimizer:
                    raise ValueError(
                        f"optimizers_and_blocks: {variable.path} is in the blocks of two optimizers."
                    )
        return [owners.get(id(variable), self.optimizers[-1]) for variable in variables]

    def build(self, variables: Sequence[keras.Variable]) -> None:
        owners = self.route(variables)
        for optimizer in self.optimizers:
            optimizer.build([v for v, owner in zip(variables, owners, strict=True) if owner is optimizer])
        super().build(variables)

    def apply(
        self, grads: Sequence[Any], trainable_variables: Sequence[keras.Variable] | None = None
    ) -> None:
        variables = trainable_variables or internals.optimized_variables(self)
        if not self.built:
            self.build(variables)
        owners = self.route(variables)
        for optimizer in self.optimizers:
            own = [i for i, owner in enumerate(owners) if owner is optimizer]
            optimizer.apply([grads[i] for i in own], [variables[i] for i in own])

    def finalize_variable_values(self, var_list: Sequence[keras.Variable]) -> None:
        for optimizer in self.optimizers:
            optimizer.finalize_variable_values(internals.optimized_variables(optimizer))

    @property
    def variables(self) -> list[keras.Variable]:
        return [variable for optimizer in self.optimizers for variable in optimizer.variables]

    @property
    def iterations(self) -> Any:
        return self.optimizers[-1].iterations

    @property
    def learning_rate(self) -> Any:
        return self.optimizers[-1].learning_rate

    @learning_rate.setter
    def learning_rate(self, value: float) -> None:
        if not (before := float(self.learning_rate)):
            raise ValueError(
                "learning_rate: the optimizers' rates cannot be scaled from a default rate of 0."
            )
        for optimizer in self.optimizers:
            optimizer.learning_rate = float(optimizer.learning_rate) / before * float(value)

    def get_config(self) -> dict[str, Any]:
        optimizers = [keras.saving.serialize_keras_object(optimizer) for optimizer in self.optimizers]
        return {"name": self.name, "optimizers": optimizers, "positions": self._routes.positions}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        *chosen, default = (
            keras.saving.deserialize_keras_object(o, custom_objects) for o in config["optimizers"]
        )
        made = cls([OptimizerBlocks(optimizer, []) for optimizer in chosen], default, config["name"])
        made._routes.positions = config["positions"]
        return made
