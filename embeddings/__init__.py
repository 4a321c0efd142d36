"""Dynamic embedding tables: `import martlet.embeddings as de`."""

from martlet.embeddings.features import Feature, lookup, uncounted
from martlet.embeddings.interaction import dot_interaction
from martlet.embeddings.layer import TABLE_OPTIONS, DynamicEmbedding, embedding_layers
from martlet.embeddings.state.export import export
from martlet.embeddings.state.loading import load_weights, warm_start
from martlet.embeddings.table import Table

__all__ = [
    "TABLE_OPTIONS",
    "DynamicEmbedding",
    "Feature",
    "Table",
    "dot_interaction",
    "embedding_layers",
    "export",
    "load_weights",
    "lookup",
    "uncounted",
    "warm_start",
]
