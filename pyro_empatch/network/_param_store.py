"""Show a module's own parameters to Pyro, without letting two modules share any."""

import itertools
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import pyro
import torch
from pyro.nn import PyroModule
from pyro.poutine.runtime import am_i_wrapped, effectful
from torch import Tensor
from torch.distributions import constraints

_counters: defaultdict[str, Iterator[int]] = defaultdict(itertools.count)


def unique_name(kind: str) -> str:
    """``kind_0``, ``kind_1``, ...: never the same twice in a process."""
    return f"{kind}_{next(_counters[kind])}"


@effectful(type="param")
def _param(full_name: str, value: Tensor, event_dim: None = None, name: str = "") -> Tensor:
    return value


def declare(prefix: str, parameters: Iterable[tuple[str, Tensor]]) -> None:
    """Issue a ``param`` statement for each parameter, so that ``SVI`` optimises it.

    ``pyro.param`` itself would copy a channels-last tensor, and would leave a weak reference on
    the parameter that stops its network from being pickled.
    """
    store = None if pyro.settings.get("module_local_params") else pyro.get_param_store()
    wrapped = am_i_wrapped()
    for name, parameter in parameters:
        full_name = f"{prefix}.{name}"
        if store is not None and store._params.get(full_name) is not parameter:
            loaded = store._params.get(full_name)
            if loaded is not None:  # Names are unique, so this came from ParamStore.load.
                store._param_to_name.pop(loaded, None)
                with torch.no_grad():
                    parameter.copy_(loaded.view_as(parameter))
            store._params[full_name] = parameter
            store._param_to_name[parameter] = full_name
            store._constraints[full_name] = constraints.real
        if wrapped:
            alias = parameter.detach()
            alias.unconstrained = weakref.ref(parameter)  # type: ignore[attr-defined]
            _param(full_name, alias, event_dim=None, name=full_name)


@contextmanager
def own_params_hidden(modules: Iterable[PyroModule]) -> Iterator[None]:
    """Keep ``PyroModule``s out of the store, where networks with like names would share weights."""
    for module in modules:  # One that was built in the global mode has no local store yet.
        vars(module._pyro_context).setdefault("param_state", {"params": {}, "constraints": {}})
    with (
        pyro.settings.context(module_local_params=True),
        pyro.poutine.block(hide_fn=lambda site: site["type"] == "param"),
    ):
        yield
