"""Training: ``fit``, and its parts for users who write their own loop."""

from .average import Snapshots, averaging, refresh_statistics
from .doubt.measuring import measure_doubt
from .fitting import fit
from .objective import DirectLoss
from .options import Epoch, History
from .resampling import randomise
from .retrofitting import retrofit

__all__ = [
    "DirectLoss",
    "Epoch",
    "History",
    "Snapshots",
    "averaging",
    "fit",
    "measure_doubt",
    "randomise",
    "refresh_statistics",
    "retrofit",
]
