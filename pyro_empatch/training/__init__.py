"""Training: ``fit``, and its parts for users who write their own loop."""

from ..laplace import measure_doubt, retrofit
from .average import averaging
from .direct_loss import DirectLoss
from .fitting import fit
from .options import Epoch, History
from .recipe import Recipe
from .resampling import randomise
from .snapshots import Snapshots
from .statistics import refresh_statistics

__all__ = [
    "DirectLoss",
    "Epoch",
    "History",
    "Recipe",
    "Snapshots",
    "averaging",
    "fit",
    "measure_doubt",
    "randomise",
    "refresh_statistics",
    "retrofit",
]
