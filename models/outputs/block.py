"""A head for each target of a schema."""

from collections.abc import Mapping
from typing import Any

import keras

from martlet.models.core import ParallelBlock, copy_layer
from martlet.models.core.combinators import as_block, as_layers
from martlet.models.outputs.base import ModelOutput, find_heads
from martlet.models.outputs.categorical import CategoricalOutput
from martlet.models.outputs.scalar import BinaryOutput, RegressionOutput
from martlet.models.schema import ColumnSchema, Tags, as_schema


def OutputBlock(
    schema: Any, model_outputs: Any = None, pre: Any = None, post: Any = None, task_blocks: Any = None
) -> Any:
    """Return the head for a schema's target, or a `ParallelBlock` of heads for several targets.

    Args:
        schema: Its columns tagged `TARGET` each get the head that their other tags call for.
        model_outputs: Ready heads, as a list or a dict, which replace those of their targets.
        pre: A layer before all the heads.
        post: A layer after them.
        task_blocks: A tower to copy for each head, or a dict of towers by target or head name.

    >>> model = Model(InputBlock(schema), MLPBlock([64]), OutputBlock(schema, task_blocks=MLPBlock([16])))
    """
    schema = as_schema(schema)
    given = list(model_outputs.values()) if isinstance(model_outputs, Mapping) else model_outputs
    heads = [] if given is None else as_layers([given])
    if others := [head.name for head in heads if not isinstance(head, ModelOutput)]:
        raise TypeError(f"`model_outputs` takes heads such as BinaryOutput, but got {others}.")
    for head in heads:
        head.bind(schema)
    covered = {head.target for head in heads}
    heads += [
        _default_head(column) for column in schema.select_by_tag(Tags.TARGET) if column.name not in covered
    ]
    if not heads:
        raise ValueError(
            f"The schema has no target among {schema.column_names}. Pass `targets=` to Schema.infer, "
            "or tag a column as Tags.TARGET."
        )
    heads = _with_towers(heads, task_blocks)
    return ParallelBlock(heads, pre=pre, post=post) if len(heads) > 1 else _wrapped(heads[0], pre, post)


def PredictionTasks(schema: Any, task_blocks: Any = None) -> Any:
    """Merlin's older name for `OutputBlock`."""
    return OutputBlock(schema, task_blocks=task_blocks)


def as_outputs(schema: Any, prediction_tasks: Any) -> keras.Layer:
    """Return one block for a model's `prediction_tasks`: a head, a block or list of heads, or None."""
    if prediction_tasks is None:
        return OutputBlock(schema)
    if isinstance(prediction_tasks, Mapping):
        prediction_tasks = list(prediction_tasks.values())
    blocks = as_layers([prediction_tasks])
    outputs = blocks[0] if len(blocks) == 1 else ParallelBlock(blocks)
    heads = find_heads(outputs)
    if not heads:
        raise ValueError("`prediction_tasks` holds no head, such as BinaryOutput.")
    for head in heads:
        head.bind(as_schema(schema))
    return outputs


def _default_head(column: ColumnSchema) -> ModelOutput:
    if Tags.REGRESSION in column.tags or Tags.CONTINUOUS in column.tags:
        return RegressionOutput(column)
    if Tags.BINARY in column.tags or column.cardinality == 2 or column.dtype == bool:
        return BinaryOutput(column)
    if Tags.CATEGORICAL in column.tags or Tags.MULTI_CLASS in column.tags or column.cardinality:
        return CategoricalOutput(column)
    raise ValueError(f"Target {column.name!r} needs one of the tags BINARY, REGRESSION and CATEGORICAL.")


def _with_towers(heads: list[ModelOutput], task_blocks: Any) -> list[ModelOutput]:
    if not isinstance(task_blocks, Mapping):
        task_blocks = (
            {} if task_blocks is None else {head.full_name: copy_layer(task_blocks) for head in heads}
        )
    names = {name for head in heads for name in (head.full_name, head.target)}
    if unknown := [name for name in task_blocks if name not in names]:
        raise ValueError(f"`task_blocks` names {unknown}, but the heads are {[h.full_name for h in heads]}.")
    return [_wrapped(head, task_blocks.get(head.full_name, task_blocks.get(head.target))) for head in heads]


def _wrapped(head: ModelOutput, pre: Any, post: Any = None) -> ModelOutput:
    if pre is None and post is None:
        return head
    return head.replace(pre=_chain(pre, head.pre), post=_chain(head.post, post))


def _chain(first: Any, second: Any) -> Any:
    return as_block(second if first is None else first if second is None else [first, second])
