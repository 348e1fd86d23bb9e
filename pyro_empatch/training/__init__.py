"""Training: ``fit``, and its parts for users who write their own loop."""

from .average import Snapshots, averaging, refresh_statistics
from .fitting import fit
from .objective import DirectLoss
from .options import Epoch, History
from .resampling import randomise

__all__ = [
    "DirectLoss",
    "Epoch",
    "History",
    "Snapshots",
    "averaging",
    "fit",
    "randomise",
    "refresh_statistics",
]
