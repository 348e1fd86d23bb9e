"""Take one draw out as a plain network."""

import copy
from typing import Any

import torch
from pyro.nn import PyroModule
from torch import nn

from .._data.batches import Shard
from .._data.processes import shared_seed
from ..guide import EnsemblePatchGuide
from ..network import LiftedModel
from ._draws import Draws, members_of
from ._running import predicting


def sample_network(model: LiftedModel, guide: Any, *, component: int | None = None) -> nn.Module:
    """A copy of the lifted network, in evaluation mode, that holds one draw of the weights.

    :param component: take this component at every site, without noise, instead of a random draw.
    """
    if not all(isinstance(member, LiftedModel) for member, _ in members_of(model, guide)):
        raise TypeError("sample_network needs a model made by lift.")
    if component is not None and not (
        isinstance(guide, EnsemblePatchGuide) and 0 <= component < guide.num_components
    ):
        raise ValueError("component must be a number from 0 to K − 1, of an EnsemblePatchGuide.")
    draws = Draws(model, guide, 1, shared_seed(Shard()), exact=False, component=component)
    with predicting(model, guide):
        sample = next(draws(None))
        values = dict(sample.values)
        if sample.index is not None and component is not None:
            centres = guide._draw(sample.index, noisy=False).values
            values = {name: guide._constrain(name, value) for name, value in centres.items()}
    source: Any = sample.model
    net = copy.deepcopy(source.net)
    _make_plain(net, values)
    with torch.no_grad():
        for name in source.site_names:
            net.get_parameter(name).copy_(values[name])
        for name, value in sample.statistics.items():
            net.get_buffer(name).copy_(value)
    return net.eval()


def _make_plain(net: nn.Module, values: dict[str, torch.Tensor]) -> None:
    """Turn ``PyroSample`` attributes into parameters, and undo ``to_pyro_module_``."""
    for module in net.modules():
        if isinstance(module, PyroModule):
            for attribute in list(module._pyro_samples):
                name = f"{module._pyro_name}.{attribute}".lstrip(".")
                if name in values:
                    del module._pyro_samples[attribute]
                    module._parameters[attribute] = nn.Parameter(values[name].clone())
            original = type(module).__bases__[0]
            converted = type(module).__name__ == f"Pyro{original.__name__}"
            if converted and not module._pyro_params and not module._pyro_samples:
                module.__class__ = original
                for key in [key for key in vars(module) if key.startswith("_pyro_")]:
                    del vars(module)[key]
