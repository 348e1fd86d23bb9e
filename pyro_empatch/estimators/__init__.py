"""Scikit-learn estimators for tables."""

from importlib.util import find_spec

if find_spec("sklearn") is None:
    raise ModuleNotFoundError(
        'The estimators need scikit-learn: pip install "pyro-empatch[estimators]".', name="sklearn"
    )

from .classifier import EnsemblePatchClassifier
from .regressor import EnsemblePatchRegressor

__all__ = ["EnsemblePatchClassifier", "EnsemblePatchRegressor"]
