"""The mixture guide, and ensembles of whole fits."""

from ._ensemble import GuideEnsemble, gather
from ._guide import EnsemblePatchGuide

__all__ = ["EnsemblePatchGuide", "GuideEnsemble", "gather"]
