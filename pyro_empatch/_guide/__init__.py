"""``EnsemblePatchGuide``, and ensembles of whole fits."""

from .ensemble import GuideEnsemble
from .guide import EnsemblePatchGuide, state_of
from .setup import RESTING_SPREAD
from .statements import Planned
from .survey import given_subsamples
