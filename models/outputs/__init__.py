"""Heads, with their losses and metrics."""

from martlet.models.outputs.base import ModelOutput
from martlet.models.outputs.block import OutputBlock, PredictionTasks
from martlet.models.outputs.categorical import CategoricalOutput, MultiClassClassificationTask
from martlet.models.outputs.contrastive import ContrastiveOutput, DotProduct
from martlet.models.outputs.counts import PopularityLogitsCorrection
from martlet.models.outputs.list_metrics import ItemCoverageAt, NoveltyAt, PopularityBiasAt
from martlet.models.outputs.losses import (
    BPRLoss,
    BPRMaxLoss,
    HingeLoss,
    LogisticLoss,
    SoftmaxLoss,
    TOP1Loss,
    TOP1MaxLoss,
    TOP1v2Loss,
)
from martlet.models.outputs.metrics import LogLossMetric
from martlet.models.outputs.sample_weight import ColumnBasedSampleWeight
from martlet.models.outputs.samplers import (
    InBatchSampler,
    InBatchSamplerV2,
    PopularityBasedSampler,
    PopularityBasedSamplerV2,
    PopularitySampler,
    UniformSampler,
)
from martlet.models.outputs.scalar import (
    BinaryClassificationTask,
    BinaryOutput,
    RegressionOutput,
    RegressionTask,
)
from martlet.models.outputs.topk_metrics import (
    AvgPrecisionAt,
    MRRAt,
    NDCGAt,
    PrecisionAt,
    RecallAt,
    TopKMetricsAggregator,
)

__all__ = [
    "AvgPrecisionAt",
    "BPRLoss",
    "BPRMaxLoss",
    "BinaryClassificationTask",
    "BinaryOutput",
    "CategoricalOutput",
    "ColumnBasedSampleWeight",
    "ContrastiveOutput",
    "DotProduct",
    "HingeLoss",
    "InBatchSampler",
    "InBatchSamplerV2",
    "ItemCoverageAt",
    "LogLossMetric",
    "LogisticLoss",
    "MRRAt",
    "ModelOutput",
    "MultiClassClassificationTask",
    "NDCGAt",
    "NoveltyAt",
    "OutputBlock",
    "PopularityBasedSampler",
    "PopularityBasedSamplerV2",
    "PopularityBiasAt",
    "PopularityLogitsCorrection",
    "PopularitySampler",
    "PrecisionAt",
    "PredictionTasks",
    "RecallAt",
    "RegressionOutput",
    "RegressionTask",
    "SoftmaxLoss",
    "TOP1Loss",
    "TOP1MaxLoss",
    "TOP1v2Loss",
    "TopKMetricsAggregator",
    "UniformSampler",
]
