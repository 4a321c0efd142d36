"""Datasets in memory and in files, their batches, and sample data."""

from martlet.models.data.batch import sample_arrays
from martlet.models.data.dataset import Dataset, as_dataset
from martlet.models.data.loader import Loader
from martlet.models.data.movielens import get_movielens
from martlet.models.data.reshape import to_sequences, unique_by_tag, unique_rows_by_features
from martlet.models.data.synthetic import generate_data

__all__ = [
    "Dataset",
    "Loader",
    "as_dataset",
    "generate_data",
    "get_movielens",
    "sample_arrays",
    "to_sequences",
    "unique_by_tag",
    "unique_rows_by_features",
]
