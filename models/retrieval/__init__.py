"""Towers, the model that trains them, and the top-k model that serves them."""

from martlet.models.retrieval.encoder import Encoder
from martlet.models.retrieval.evaluation import TopKValidation
from martlet.models.retrieval.index import TopKPrediction
from martlet.models.retrieval.model import RetrievalModel, RetrievalModelV2
from martlet.models.retrieval.top_k import TopKEncoder

__all__ = ["Encoder", "RetrievalModel", "RetrievalModelV2", "TopKEncoder", "TopKPrediction", "TopKValidation"]
