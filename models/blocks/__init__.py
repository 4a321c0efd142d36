"""The bodies of models: MLPs, crosses, interactions and experts."""

from martlet.models.blocks.cross import CrossBlock
from martlet.models.blocks.dlrm import DLRMBlock
from martlet.models.blocks.experts import CGCBlock, MMOEBlock, PLEBlock
from martlet.models.blocks.fm import FMBlock, FMPairwiseInteraction
from martlet.models.blocks.interaction import DotProductInteraction, DotProductInteractionBlock
from martlet.models.blocks.linear import LinearBlock
from martlet.models.blocks.mlp import DenseResidualBlock, L2Norm, MLPBlock

__all__ = [
    "CGCBlock",
    "CrossBlock",
    "DLRMBlock",
    "DenseResidualBlock",
    "DotProductInteraction",
    "DotProductInteractionBlock",
    "FMBlock",
    "FMPairwiseInteraction",
    "L2Norm",
    "LinearBlock",
    "MLPBlock",
    "MMOEBlock",
    "PLEBlock",
]
