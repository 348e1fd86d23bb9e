"""Training: ``fit``, and its parts for users who write their own loop."""

from .average import averaging
from .doubt.measuring import measure_doubt
from .fitting import fit
from .objective import DirectLoss
from .options import Epoch, History
from .recipe import Recipe
from .resampling import randomise
from .retrofitting import retrofit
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
