"""Predictions and scores, and what is fitted to held-out data after training."""

from .._core.prediction import Prediction
from .calibration import calibrate, stack
from .conformal import Conformal
from .predicting import evaluate, predict, sample_network, sample_outputs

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
