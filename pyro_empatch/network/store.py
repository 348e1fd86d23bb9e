"""Show a module's own parameters to Pyro's global store, for as long as the module lives."""

import itertools
import weakref
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

import pyro
import torch
from pyro.nn import PyroModule
from pyro.poutine.runtime import am_i_wrapped
from torch import Tensor, nn

from .._core.foreign import param_statement, parameter_table, store_param, stored_params
from .._core.processes import GLOBAL_STATE
from .layers import module_mode

_counters: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)
_claims: dict[str, int] = {}
"""For each entry of the store that a live module put there, the ``id`` of its tensor."""


def unique_name(kind: str) -> str:
    """``kind_0``, ``kind_1``, ...: never the same twice in a process."""
    return f"{kind}_{next(_counters[kind])}"


def declare(owner: nn.Module, prefix: str, parameters: Mapping[str, Tensor]) -> bool:
    """Issue ``param`` statements for ``SVI``. True if values came from ``ParamStore.load``."""
    store = None if pyro.settings.get("module_local_params") else stored_params()
    wrapped, adopted = am_i_wrapped(), False
    for key, parameter in parameters.items():
        name = f"{prefix}.{key}"
        held = parameter if store is None else store.get(name)
        if held is not parameter and isinstance(parameter, nn.Parameter):
            loaded = held is not None and _claims.get(name) != id(held)
            if held is not None and loaded:
                parameter.detach().copy_(held.detach().view_as(parameter))
            if loaded or torch.is_grad_enabled():
                store_param(name, parameter)
                _claim(owner, name, parameter)
            adopted |= loaded
        if wrapped:
            param_statement(name, parameter)
    return adopted


def loaded_entries() -> list[str]:
    """The entries that no module of ours put there."""
    return [name for name, held in list(stored_params().items()) if _claims.get(name) != id(held)]


def claim_entries(owner: nn.Module) -> None:
    """Let the entries that Pyro made for a module's parameters die with it."""
    parameters = set(owner.parameters())
    for name, held in list(stored_params().items()):
        if held in parameters:
            _claim(owner, name, held)


def _claim(owner: nn.Module, name: str, tensor: Tensor) -> None:
    if name not in _claims:
        weakref.finalize(owner, _release, name).atexit = False
    _claims[name] = id(tensor)


def _release(name: str) -> None:
    if _claims.pop(name) == id(stored_params().get(name)):
        store_param(name, None)


@contextmanager
def undisturbed(*parts: object) -> Iterator[None]:
    """Run a model or guide in evaluation mode, unseen, and leave it and the store as they were."""
    with GLOBAL_STATE, pyro.poutine.block(), ExitStack() as stack:
        names = set(stored_params())
        for part in parts:
            for module in stack.enter_context(module_mode(part, training=False)):
                if isinstance(module, PyroModule):  # It takes up like-named tensors of the store.
                    stack.callback(parameter_table(module).update, dict(parameter_table(module)))
        try:
            yield
        finally:
            for name in stored_params().keys() - names:
                store_param(name, None)
