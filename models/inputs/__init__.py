"""From a schema's raw columns to tensors: embeddings, numbers, vectors and crosses."""

from martlet.models.inputs.bins import BinEmbeddings
from martlet.models.inputs.block import InputBlock, InputBlockV2
from martlet.models.inputs.continuous import (
    Continuous,
    ContinuousEmbeddings,
    ContinuousFeatures,
    ContinuousProjection,
)
from martlet.models.inputs.crosses import HashedCross, HashedCrossAll
from martlet.models.inputs.embeddings import Embeddings, infer_embedding_dim, split_embeddings_on_size
from martlet.models.inputs.encoding import CategoryEncoding
from martlet.models.inputs.operator import EmbeddingOperator
from martlet.models.inputs.options import EmbeddingFeatures, EmbeddingOptions
from martlet.models.inputs.pretrained import TensorInitializer
from martlet.models.inputs.table import EmbeddingTable
from martlet.models.inputs.vectors import PretrainedEmbeddings

__all__ = [
    "BinEmbeddings",
    "CategoryEncoding",
    "Continuous",
    "ContinuousEmbeddings",
    "ContinuousFeatures",
    "ContinuousProjection",
    "EmbeddingFeatures",
    "EmbeddingOperator",
    "EmbeddingOptions",
    "EmbeddingTable",
    "Embeddings",
    "HashedCross",
    "HashedCrossAll",
    "InputBlock",
    "InputBlockV2",
    "PretrainedEmbeddings",
    "TensorInitializer",
    "infer_embedding_dim",
    "split_embeddings_on_size",
]
