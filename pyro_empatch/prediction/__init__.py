"""Predictions and scores, and what is fitted to held-out data after training."""

from ._calibrate import calibrate
from ._evaluate import evaluate
from ._extract import sample_network
from ._predict import predict
from ._result import Prediction
from ._stack import stack

__all__ = ["Prediction", "calibrate", "evaluate", "predict", "sample_network", "stack"]
