"""Networks as Pyro models."""

from ._input_gain import InputGain
from ._lift import init_to_network, lift
from ._lifted import LiftedModel

__all__ = ["InputGain", "LiftedModel", "init_to_network", "lift"]
