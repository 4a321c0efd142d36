"""Where Merlin keeps NCF: `mm.benchmark.NCFModel`."""

from martlet.models.zoo.ncf import NCFModel

__all__ = ["NCFModel"]
