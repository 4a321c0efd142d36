"""Recommendation models that build themselves from a schema: `import martlet.models as mm`."""

from martlet.models.blocks import *
from martlet.models.core import *
from martlet.models.data import *
from martlet.models.inputs import *
from martlet.models.outputs import *
from martlet.models.retrieval import *
from martlet.models.saving import *
from martlet.models.schema import *
from martlet.models.training import *
from martlet.models.zoo import *
