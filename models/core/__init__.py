"""What every block is made of: the base class, the combinators, and the batch that they pass along."""

from martlet.models.core.aggregation import (
    AddLeft,
    ConcatFeatures,
    CosineSimilarity,
    ElementwiseMultiply,
    ElementwiseSum,
    ElementwiseSumItemMulti,
    StackFeatures,
    SumResidual,
)
from martlet.models.core.batch import BatchContext, Scored, current_batch
from martlet.models.core.block import Block
from martlet.models.core.calling import call_layer
from martlet.models.core.combinators import ParallelBlock, ResidualBlock, SequentialBlock
from martlet.models.core.config import copy_layer, decode_config, encode_config
from martlet.models.core.features import prepare_features
from martlet.models.core.filter import Filter
from martlet.models.core.sampling import sample_batch
from martlet.models.core.tabular import AsTabular, Cond, MapValues, NoOp
from martlet.models.core.tree import bind_schema, columns_read, walk

__all__ = [
    "AddLeft",
    "AsTabular",
    "BatchContext",
    "Block",
    "ConcatFeatures",
    "Cond",
    "CosineSimilarity",
    "ElementwiseMultiply",
    "ElementwiseSum",
    "ElementwiseSumItemMulti",
    "Filter",
    "MapValues",
    "NoOp",
    "ParallelBlock",
    "ResidualBlock",
    "Scored",
    "SequentialBlock",
    "StackFeatures",
    "SumResidual",
    "bind_schema",
    "call_layer",
    "columns_read",
    "copy_layer",
    "current_batch",
    "decode_config",
    "encode_config",
    "prepare_features",
    "sample_batch",
    "walk",
]
