"""Published models, each made from a schema."""

from martlet.models.zoo import benchmark
from martlet.models.zoo.dcn import DCNModel
from martlet.models.zoo.deepfm import DeepFMModel
from martlet.models.zoo.dlrm import DLRMModel
from martlet.models.zoo.matrix_factorization import MatrixFactorizationModel, MatrixFactorizationModelV2
from martlet.models.zoo.ncf import NCFModel
from martlet.models.zoo.sasrec import SASRecModel
from martlet.models.zoo.two_tower import TwoTowerModel, TwoTowerModelV2
from martlet.models.zoo.wide_and_deep import WideAndDeepModel
from martlet.models.zoo.youtube_dnn import YoutubeDNNRetrievalModel, YoutubeDNNRetrievalModelV2

__all__ = [
    "DCNModel",
    "DLRMModel",
    "DeepFMModel",
    "MatrixFactorizationModel",
    "MatrixFactorizationModelV2",
    "NCFModel",
    "SASRecModel",
    "TwoTowerModel",
    "TwoTowerModelV2",
    "WideAndDeepModel",
    "YoutubeDNNRetrievalModel",
    "YoutubeDNNRetrievalModelV2",
    "benchmark",
]
