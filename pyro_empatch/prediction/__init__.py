"""The predictive distribution and its scores, and what held-out rows set after training."""

from .calibration import calibrate
from .conformal import Conformal
from .predicting import evaluate, predict, sample_network, sample_outputs
from .result import Prediction
from .stacking import stack

__all__ = [
    "Conformal",
    "Prediction",
    "calibrate",
    "evaluate",
    "predict",
    "sample_network",
    "sample_outputs",
    "stack",
]
