"""Predictions and scores, and what is fitted to held-out data after training."""

from .._predictive import Conformal, Prediction
from ._calibrate import calibrate
from ._extract import sample_network
from ._outputs import sample_outputs
from ._predict import evaluate, predict
from ._stack import stack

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
