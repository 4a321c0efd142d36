"""`Model`, its train step, its optimizers and its callbacks."""

from martlet.models.training.checkpoint import Checkpoint
from martlet.models.training.model import Model
from martlet.models.training.optimizers import LazyAdam, MultiOptimizer, OptimizerBlocks

__all__ = ["Checkpoint", "LazyAdam", "Model", "MultiOptimizer", "OptimizerBlocks"]
