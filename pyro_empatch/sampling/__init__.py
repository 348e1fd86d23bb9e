"""Exact draws: many Hamiltonian chains, started from a posterior guide."""

from .result import Chains
from .running import sample

__all__ = ["Chains", "sample"]
