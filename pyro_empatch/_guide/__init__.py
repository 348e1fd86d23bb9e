"""``EnsemblePatchGuide``, and ensembles of whole fits."""

from .ensemble import GuideEnsemble
from .guide import EnsemblePatchGuide, state_of
from .start import NARROWEST
from .statements import Planned
from .survey import given_subsamples
