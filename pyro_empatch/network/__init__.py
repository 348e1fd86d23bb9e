"""Networks as Pyro models."""

from .._core.targets import Weighted
from .converting import plain_network
from .layers import InputGain
from .lifted import LiftedModel
from .lifting import init_to_network, lift
from .likelihood import Likelihood
from .loss import Loss

__all__ = [
    "InputGain",
    "LiftedModel",
    "Likelihood",
    "Loss",
    "Weighted",
    "init_to_network",
    "lift",
    "plain_network",
]
