"""Take one draw out as a plain network."""

import copy

import torch
from pyro.nn import PyroModule
from torch import nn

from .._data import GLOBAL_STATE, shared_seed
from .._fits import Plan, Source, resolve
from .._foreign import make_plain
from .._model import LiftedModel, network_of
from .._network import Runner


def sample_network(model: LiftedModel, guide: Source, *, component: int | None = None) -> nn.Module:
    """A copy of the lifted network, in evaluation mode, that holds one draw of the weights.

    :param component: take this component at every site, without noise, instead of a random draw.
    """
    fit = resolve(model, guide)
    lifted = [member.lifted for member in fit.members if member.lifted is not None]
    if len(lifted) < len(fit.members):
        raise TypeError("sample_network needs a model made by lift.")
    count = 0 if fit.components is None else fit.components.mixture.num_components
    if component is not None and not 0 <= component < count:
        raise ValueError("component must be a number from 0 to K − 1, of an EnsemblePatchGuide.")
    plan = Plan(shared_seed(), 1, exact=False, component=component, centres=component is not None)
    with torch.no_grad(), GLOBAL_STATE:
        sample = next(fit.stream(plan)((None,), {}))
        source = lifted[sample.member or 0]
        net = copy.deepcopy(source.net)
        for module in net.modules():
            if isinstance(module, PyroModule):
                make_plain(module, sample.values)
        Runner(network_of(source), net).hold({**sample.values, **sample.statistics})
    return net.eval()
