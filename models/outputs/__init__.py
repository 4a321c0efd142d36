"""Heads, with their losses and metrics."""

from martlet.models.outputs.base import ModelOutput
from martlet.models.outputs.block import OutputBlock, PredictionTasks
from martlet.models.outputs.categorical import CategoricalOutput, MultiClassClassificationTask
from martlet.models.outputs.metrics import LogLossMetric
from martlet.models.outputs.sample_weight import ColumnBasedSampleWeight
from martlet.models.outputs.scalar import (
    BinaryClassificationTask,
    BinaryOutput,
    RegressionOutput,
    RegressionTask,
)

__all__ = [
    "BinaryClassificationTask",
    "BinaryOutput",
    "CategoricalOutput",
    "ColumnBasedSampleWeight",
    "LogLossMetric",
    "ModelOutput",
    "MultiClassClassificationTask",
    "OutputBlock",
    "PredictionTasks",
    "RegressionOutput",
    "RegressionTask",
]
