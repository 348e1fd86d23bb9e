"""Let guides take turns on one network, whose point estimates and statistics train in place."""

import pickle
import weakref
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol, cast

import torch
from torch import nn

from .evaluation import reaches_into
from .layers import copy_of


class Owned(Protocol):
    def change_owner(self) -> None:
        """Drop what belonged to the last owner alone."""


@dataclass(eq=False)
class Ownership:
    """A guide's claim to a lifted model. ``kept`` is a copy of it from before another's training.

    A guide ``announces`` itself if the model can tell its draws from any other's.
    """

    kept: nn.Module | None = None
    announces: bool = False


_owners: weakref.WeakKeyDictionary[nn.Module, tuple[weakref.ref[Ownership], weakref.ref[nn.Module]]]
_owners = weakref.WeakKeyDictionary()


def owner_of(model: nn.Module) -> Ownership | None:
    """The ownership of the guide whose fit the model's network holds."""
    references = _owners.get(model.get_submodule("net"))
    return None if references is None else references[0]()


def take_over(model: nn.Module, ownership: Ownership | None) -> None:
    """Make this the network's owner. The last gets a copy, and any that this one kept goes back."""
    net, last = model.get_submodule("net"), owner_of(model)
    if last is ownership:
        return
    if last is not None and (theirs := _owners[net][1]()) is not None:
        # Without a copy, that guide's predictions warn that the network has changed.
        with suppress(TypeError, RuntimeError, pickle.PicklingError), torch.inference_mode(False):
            twin = copy_of(theirs, [p for p in net.parameters() if not p.requires_grad])
            last.kept = None if reaches_into(twin, theirs) else twin
        if last.kept is not None or theirs is model:
            cast(Owned, theirs).change_owner()
    _owners.pop(net, None)
    if ownership is not None:
        if ownership.kept is not None:
            model.load_state_dict(ownership.kept.state_dict())
        ownership.kept, _owners[net] = None, (weakref.ref(ownership), weakref.ref(model))


def follow_guides(model: nn.Module, drawn: Sequence[Ownership], training: bool) -> None:
    """Make the guide that has ``drawn`` this run's latents the owner of the network, if need be."""
    last = owner_of(model)
    if any(ownership is last or ownership.kept is model for ownership in drawn):
        return
    if drawn and (training or drawn[0].kept is not None):
        take_over(model, drawn[0])
    elif training and last is not None and last.announces:
        take_over(model, None)
