"""Dynamic embedding tables: `import martlet.embeddings as de`."""

from martlet.embeddings import callbacks, workers
from martlet.embeddings.averaging import DistributedOptimizer, shard_batches
from martlet.embeddings.callbacks import table_statistics
from martlet.embeddings.features import Feature, lookup, uncounted
from martlet.embeddings.interaction import dot_interaction
from martlet.embeddings.layer import TABLE_OPTIONS, DynamicEmbedding, HvdAllToAllEmbedding, embedding_layers
from martlet.embeddings.optimizers import RowwiseAdagrad
from martlet.embeddings.state.delta import load_delta, save_delta
from martlet.embeddings.state.export import export
from martlet.embeddings.state.loading import load_weights, save_weights, warm_start
from martlet.embeddings.state.shards import gather_table
from martlet.embeddings.table import Table

__all__ = [
    "TABLE_OPTIONS",
    "DistributedOptimizer",
    "DynamicEmbedding",
    "Feature",
    "HvdAllToAllEmbedding",
    "RowwiseAdagrad",
    "Table",
    "callbacks",
    "dot_interaction",
    "embedding_layers",
    "export",
    "gather_table",
    "load_delta",
    "load_weights",
    "lookup",
    "save_delta",
    "save_weights",
    "shard_batches",
    "table_statistics",
    "uncounted",
    "warm_start",
    "workers",
]
