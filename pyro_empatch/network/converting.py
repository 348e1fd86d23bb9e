"""``plain_network``: a ``PyroModule`` network as an ordinary one, at given weights."""

from collections.abc import Mapping

from pyro.nn import PyroModule
from torch import Tensor, nn

from .._core.foreign import make_plain
from .._core.processes import GLOBAL_STATE
from .layers import copy_of


def plain_network(net: nn.Module, weights: Mapping[str, Tensor]) -> nn.Module:
    """A copy of a ``PyroModule`` network, in which each ``PyroSample`` is a parameter.

    ``retrofit`` and ``lift`` take the copy, and so do ``export`` and ``unfamiliarity`` after those.

    :param net: the part of the model that maps inputs to outputs, and observes nothing.
    :param weights: each sampled weight by its site's name, as in a guide's ``median()``.
    """
    with GLOBAL_STATE:
        plain = copy_of(net)
    for module in plain.modules():
        if isinstance(module, PyroModule) and (lacking := make_plain(module, weights)):
            raise ValueError(
                f"There is no value for the site {lacking[0]!r}, among {list(weights)[:6]}. Pass "
                "the median() of a guide of the model that this network is part of."
            )
    return plain.eval()
