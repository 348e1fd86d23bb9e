"""The mixture guide, and ensembles of whole fits."""

from .ensemble import GuideEnsemble, gather
from .guide import EnsemblePatchGuide

__all__ = ["EnsemblePatchGuide", "GuideEnsemble", "gather"]
