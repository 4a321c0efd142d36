"""Published models, each made from a schema."""

from martlet.models.zoo import benchmark
from martlet.models.zoo.dcn import DCNModel
from martlet.models.zoo.deepfm import DeepFMModel
from martlet.models.zoo.dlrm import DLRMModel
from martlet.models.zoo.ncf import NCFModel
from martlet.models.zoo.wide_and_deep import WideAndDeepModel

__all__ = ["DCNModel", "DLRMModel", "DeepFMModel", "NCFModel", "WideAndDeepModel", "benchmark"]
