"""Let guides take turns on one network, whose point estimates and statistics train in place."""

import pickle
import weakref
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import nn

from .evaluation import reaches_into
from .layers import copy_of


@dataclass(eq=False)
class Tenancy:
    """A guide's hold on a lifted model. ``kept`` is a copy of it from before another's training.

    A guide ``announces`` itself if the model can tell its draws from any other's.
    """

    kept: nn.Module | None = None
    announces: bool = False


_tenants: weakref.WeakKeyDictionary[nn.Module, tuple[weakref.ref[Tenancy], weakref.ref[nn.Module]]]
_tenants = weakref.WeakKeyDictionary()


def tenant_of(model: nn.Module) -> Tenancy | None:
    """The guide whose fit the model's network holds."""
    found = _tenants.get(model.get_submodule("net"))
    return None if found is None else found[0]()


def occupy(model: nn.Module, tenancy: Tenancy | None) -> None:
    """Leave the network's last guide a copy of its model, and put back any that this one kept."""
    net, last = model.get_submodule("net"), tenant_of(model)
    if last is tenancy:
        return
    if last is not None and (theirs := _tenants[net][1]()) is not None:
        # Without a copy, that guide's predictions warn that the network has changed.
        with suppress(TypeError, RuntimeError, pickle.PicklingError), torch.inference_mode(False):
            twin = copy_of(theirs, [p for p in net.parameters() if not p.requires_grad])
            last.kept = None if reaches_into(twin, theirs) else twin
        if last.kept is not None or theirs is model:
            vars(theirs)["doubt"] = None  # It was that guide's.
    _tenants.pop(net, None)
    if tenancy is not None:
        if tenancy.kept is not None:
            model.load_state_dict(tenancy.kept.state_dict())
        tenancy.kept, _tenants[net] = None, (weakref.ref(tenancy), weakref.ref(model))


def follow_guides(model: nn.Module, heard: Sequence[Tenancy], training: bool) -> None:
    """Hand the network to the guide whose draws a run of the model has ``heard``, if need be."""
    last = tenant_of(model)
    if any(each is last or each.kept is model for each in heard):
        return
    if heard and (training or heard[0].kept is not None):
        occupy(model, heard[0])
    elif training and last is not None and last.announces:
        occupy(model, None)
