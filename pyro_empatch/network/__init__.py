"""Networks as Pyro models."""

from .._core.targets import Weighted
from .layers import InputGain
from .lifted import LiftedModel
from .lifting import init_to_network, lift
from .likelihood import Likelihood
from .loss import Loss

__all__ = ["InputGain", "LiftedModel", "Likelihood", "Loss", "Weighted", "init_to_network", "lift"]
