"""Bayesian neural networks at the cost of a point estimate, as a Pyro autoguide."""

from .deployment import export
from .diagnostics import to_arviz
from .guide import EnsemblePatchGuide
from .laplace import retrofit
from .network import lift
from .prediction import evaluate, predict
from .sampling import sample
from .storage import load, save
from .training import fit

__version__ = "0.1.0"

__all__ = [
    "EnsemblePatchGuide",
    "evaluate",
    "export",
    "fit",
    "lift",
    "load",
    "predict",
    "retrofit",
    "sample",
    "save",
    "to_arviz",
]
