"""`Model`, its train step, its optimizers and its callbacks."""

from martlet.models.training.checkpoint import Checkpoint
from martlet.models.training.model import Model
from martlet.models.training.optimizers import LazyAdam, MultiOptimizer, OptimizerBlocks
from martlet.models.training.plots import plot_history

__all__ = ["Checkpoint", "LazyAdam", "Model", "MultiOptimizer", "OptimizerBlocks", "plot_history"]
