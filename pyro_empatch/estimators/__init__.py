"""Scikit-learn estimators for tables. They need ``pip install "pyro-empatch[estimators]"``."""

from ._classifier import EnsemblePatchClassifier
from ._regressor import EnsemblePatchRegressor

__all__ = ["EnsemblePatchClassifier", "EnsemblePatchRegressor"]
