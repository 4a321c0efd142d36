"""Mixtures of experts, for models with several targets."""

from collections.abc import Mapping
from typing import Any, ClassVar

import keras
import tensorflow as tf

from martlet.models.blocks.mlp import check_count
from martlet.models.core import Block, SequentialBlock, call_layer, copy_layer, current_batch, walk
from martlet.models.core.config import layer_name, register
from martlet.models.core.features import concat_if_several

SHARED = "shared"


@register
class ExpertsGate(Block):
    """Mixes the outputs of experts by a softmax of a linear function of the input."""

    saved_attributes = ("gate_block", "dense", "temperature", "weight_means")

    def __init__(
        self, task: str, count: int, gate_block: keras.Layer | None, temperature: float, with_metrics: bool
    ) -> None:
        super().__init__(name=layer_name(f"gate.{task}".replace("/", ".")))
        if not temperature > 0:
            raise ValueError(f"`gate_softmax_temperature` must be positive, not {temperature!r}.")
        self.gate_block = None if gate_block is None else copy_layer(gate_block)
        self.dense = keras.layers.Dense(count, use_bias=False)
        self.temperature = temperature
        names = [f"{self.name}.weight_{position}" for position in range(count if with_metrics else 0)]
        self.weight_means = tuple(keras.metrics.Mean(name=name) for name in names)

    def call(self, inputs: Any, experts: list[tf.Tensor], training: bool | None = None) -> tf.Tensor:
        hidden = inputs if self.gate_block is None else call_layer(self.gate_block, inputs, training)
        logits = tf.cast(self.dense(hidden), tf.float32)
        weights = tf.nn.softmax(logits if self.temperature == 1 else logits / self.temperature)
        shares = tf.split(tf.cast(weights, experts[0].dtype), len(experts), axis=-1)
        if current_batch() is not None:
            for mean, share in zip(self.weight_means, shares, strict=False):
                mean.update_state(share)
        return tf.add_n([share * expert for share, expert in zip(shares, experts, strict=True)])


@register
class CGCBlock(Block):
    """Customized gate control: each task mixes its own experts with shared ones. Returns a dict by head.

    From Tang et al. 2020, "Progressive Layered Extraction" (https://doi.org/10.1145/3383313.3412236).

    Args:
        outputs: The model's heads, or a list of their names or targets.
        expert_block: The design of an expert, such as an `MLPBlock`. Each expert is a fresh copy.
        num_task_experts: The experts of each task.
        num_shared_experts: The experts that all tasks use.
        add_shared_gate: Also return a mix of all experts, as "shared", for a following `CGCBlock`.
        gate_block: The design of a layer before each gate.
        gate_softmax_temperature: Above 1, it evens out the gates' weights.
        enable_gate_weights_metrics: Log each gate's mean weights.
    """

    saved_attributes: ClassVar[tuple[str, ...]] = (
        "tasks",
        "num_task_experts",
        "task_experts",
        "shared_experts",
        "gates",
    )

    def __init__(
        self,
        outputs: Any,
        expert_block: keras.Layer,
        num_task_experts: int = 1,
        num_shared_experts: int = 1,
        add_shared_gate: bool = False,
        gate_block: keras.Layer | None = None,
        gate_softmax_temperature: float = 1.0,
        enable_gate_weights_metrics: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        own = check_count("num_task_experts", num_task_experts, least=0)
        shared = check_count("num_shared_experts", num_shared_experts, least=0 if own else 1)
        self.tasks = _task_names(outputs)
        self.num_task_experts = own
        self.task_experts = tuple(copy_layer(expert_block) for _ in range(own * len(self.tasks)))
        self.shared_experts = tuple(copy_layer(expert_block) for _ in range(shared))
        counts = dict.fromkeys(self.tasks, own + shared)
        if add_shared_gate:
            counts[SHARED] = len(self.task_experts) + shared
        self.gates = tuple(
            ExpertsGate(
                f"{self.name}.{task}",
                count,
                gate_block,
                gate_softmax_temperature,
                enable_gate_weights_metrics,
            )
            for task, count in counts.items()
        )

    def call(self, inputs: Any, training: bool | None = None) -> dict[str, tf.Tensor]:
        names = (*self.tasks, SHARED)
        if not (isinstance(inputs, Mapping) and set(inputs) == set(names)):
            inputs = dict.fromkeys(names, concat_if_several(inputs))
        shared = [call_layer(expert, inputs[SHARED], training) for expert in self.shared_experts]
        choices: dict[str, list[tf.Tensor]] = {SHARED: []}
        for position, task in enumerate(self.tasks):
            experts = self.task_experts[position * self.num_task_experts :][: self.num_task_experts]
            choices[task] = [call_layer(expert, inputs[task], training) for expert in experts]
            choices[SHARED] += choices[task]
        return {
            name: gate(inputs[name], choices[name] + shared, training=training)
            for name, gate in zip(names, self.gates, strict=False)
        }


@register
class MMOEBlock(CGCBlock):
    """A multi-gate mixture of experts: each task mixes `num_experts` shared ones. See `CGCBlock`.

    From Ma et al. 2018 (https://doi.org/10.1145/3219819.3220007).

    >>> outputs = OutputBlock(schema, task_blocks=MLPBlock([32]))
    >>> model = Model(InputBlock(schema), MMOEBlock(outputs, MLPBlock([64]), 4), outputs)
    """

    saved_attributes = ()

    def __init__(
        self,
        outputs: Any,
        expert_block: keras.Layer,
        num_experts: int,
        gate_block: keras.Layer | None = None,
        gate_softmax_temperature: float = 1.0,
        enable_gate_weights_metrics: bool = False,
        **kwargs: Any,
    ) -> None:
        count = check_count("num_experts", num_experts)
        gating = (gate_block, gate_softmax_temperature, enable_gate_weights_metrics)
        super().__init__(outputs, expert_block, 0, count, False, *gating, **kwargs)


@register
class PLEBlock(SequentialBlock):
    """Progressive layered extraction: `num_layers` of `CGCBlock`, all but the last with a shared gate."""

    saved_attributes = ()

    def __init__(
        self,
        num_layers: int,
        outputs: Any,
        expert_block: keras.Layer,
        num_task_experts: int = 1,
        num_shared_experts: int = 1,
        gate_block: keras.Layer | None = None,
        gate_softmax_temperature: float = 1.0,
        enable_gate_weights_metrics: bool = False,
        **kwargs: Any,
    ) -> None:
        experts = (outputs, expert_block, num_task_experts, num_shared_experts)
        gating = (gate_block, gate_softmax_temperature, enable_gate_weights_metrics)
        layers = [
            CGCBlock(*experts, level < num_layers - 1, *gating, name=f"level_{level}")
            for level in range(check_count("num_layers", num_layers))
        ]
        super().__init__(layers, **kwargs)


def _task_names(outputs: Any) -> tuple[str, ...]:
    names: list[str] = []
    for item in outputs if isinstance(outputs, list | tuple) else [outputs]:
        if isinstance(item, keras.Layer):
            names += sorted(part.full_name for part in walk(item) if hasattr(part, "full_name"))
        else:
            names.append(item)
    if not names or not all(isinstance(name, str) for name in names) or len({*names, SHARED}) <= len(names):
        raise ValueError(
            f"`outputs` must be heads or their distinct names, other than 'shared', but gives {names}."
        )
    return tuple(names)
