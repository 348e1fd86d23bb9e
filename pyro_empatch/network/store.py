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
_claims: weakref.WeakValueDictionary[str, Tensor] = weakref.WeakValueDictionary()
"""The tensor that we put in each entry of the store. Any other has been loaded there."""
_owned: set[str] = set()


def unique_name(kind: str) -> str:
    """``kind_0``, ``kind_1``, ...: never the same twice in a process."""
    return f"{kind}_{next(_counters[kind])}"


def declare(owner: nn.Module | None, prefix: str, parameters: Mapping[str, Tensor]) -> bool:
    """Issue ``param`` statements for ``SVI``. True if values came from ``ParamStore.load``.

    The entries die with their ``owner``, if they have one.
    """
    store = None if pyro.settings.get("module_local_params") else stored_params()
    wrapped, adopted = am_i_wrapped(), False
    for key, parameter in parameters.items():
        name = f"{prefix}.{key}"
        held = parameter if store is None else store.get(name)
        if held is not parameter and isinstance(parameter, nn.Parameter):
            loaded = held is not None and _claims.get(name) is not held
            if held is not None and loaded:
                parameter.detach().copy_(held.detach().view_as(parameter))
            if loaded or torch.is_grad_enabled():
                keep(owner, name, parameter)
            adopted |= loaded
        if wrapped:
            param_statement(name, parameter)
    return adopted


def keep(owner: nn.Module | None, name: str, tensor: Tensor) -> None:
    """Put a tensor in the store, which no optimiser is shown."""
    store_param(name, tensor)
    _claim(owner, name, tensor)


def loaded_entries(start: str) -> list[str]:
    """The entries whose names ``start`` so, and that we did not put there."""
    entries = list(stored_params().items())
    return [k for k, held in entries if k.startswith(start) and _claims.get(k) is not held]


def claim_entries(owner: nn.Module) -> None:
    """Let the entries that Pyro made for a module's parameters die with it."""
    parameters = set(owner.parameters())
    for name, held in list(stored_params().items()):
        if held in parameters and _claims.get(name) is not held:
            _claim(owner, name, held)


def _claim(owner: nn.Module | None, name: str, tensor: Tensor) -> None:
    if owner is not None and name not in _owned:
        _owned.add(name)
        weakref.finalize(owner, _release, name).atexit = False
    _claims[name] = tensor


def _release(name: str) -> None:
    _owned.discard(name)
    if _claims.pop(name, None) is stored_params().get(name):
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
