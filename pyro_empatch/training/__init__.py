"""Training: ``fit``, and its parts for users who write their own loop."""

from ._average import averaging
from ._direct import DirectLoss
from ._fit import fit
from ._history import Epoch, History
from ._randomise import randomise
from ._snapshots import Snapshots
from ._statistics import refresh_statistics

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
