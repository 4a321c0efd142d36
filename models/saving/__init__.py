"""Every way in which a model is saved, loaded, pickled and exported."""

from martlet.models.saving.savable import SavableModel

__all__ = ["SavableModel"]
