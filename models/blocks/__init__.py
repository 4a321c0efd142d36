"""The bodies of models: MLPs, crosses, interactions and experts."""

from martlet.models.blocks.cross import CrossBlock
from martlet.models.blocks.dlrm import DLRMBlock
from martlet.models.blocks.experts import CGCBlock, MMOEBlock, PLEBlock
from martlet.models.blocks.fm import FMBlock, FMPairwiseInteraction
from martlet.models.blocks.interaction import DotProductInteraction, DotProductInteractionBlock
from martlet.models.blocks.label_transforms import InBatchNegatives, ToTarget
from martlet.models.blocks.linear import LinearBlock
from martlet.models.blocks.mlp import DenseResidualBlock, L2Norm, MLPBlock
from martlet.models.blocks.sequence_transforms import (
    SequenceMaskLast,
    SequenceMaskRandom,
    SequencePredictLast,
    SequencePredictNext,
    SequencePredictRandom,
)
from martlet.models.blocks.sequences import BroadcastToSequence, SequenceAggregator
from martlet.models.blocks.transformer import (
    AlbertBlock,
    BertBlock,
    GPT2Block,
    RobertaBlock,
    TransformerBlock,
    XLNetBlock,
)

__all__ = [
    "AlbertBlock",
    "BertBlock",
    "BroadcastToSequence",
    "CGCBlock",
    "CrossBlock",
    "DLRMBlock",
    "DenseResidualBlock",
    "DotProductInteraction",
    "DotProductInteractionBlock",
    "FMBlock",
    "FMPairwiseInteraction",
    "GPT2Block",
    "InBatchNegatives",
    "L2Norm",
    "LinearBlock",
    "MLPBlock",
    "MMOEBlock",
    "PLEBlock",
    "RobertaBlock",
    "SequenceAggregator",
    "SequenceMaskLast",
    "SequenceMaskRandom",
    "SequencePredictLast",
    "SequencePredictNext",
    "SequencePredictRandom",
    "ToTarget",
    "TransformerBlock",
    "XLNetBlock",
]
