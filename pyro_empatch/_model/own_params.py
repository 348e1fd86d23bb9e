"""Each fit's own values of a hand-written model's ``pyro.param``s, which the store holds once."""

import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

from torch import Tensor, nn

from .._foreign import constraint_table, store_param, stored_params

_KEY = "_empatch_params"


class OwnParams:
    """``values`` are the store's own tensors, until another fit takes those over."""

    def __init__(self) -> None:
        self.values: dict[str, Tensor] = {}
        self._constraints: dict[str, object] = {}

    def take(self, names: Iterable[str]) -> None:
        """Leave every other fit a copy, and put this one's values in the store."""
        store = stored_params()
        for name in (name for name in names if name in store):
            for other in _holders:
                if other is not self and other.values.get(name) is store[name]:
                    other.values[name] = store[name].detach().clone()
            if name in self.values and self.values[name].shape == store[name].shape:
                store[name].detach().copy_(self.values[name].detach())
            self.values[name], self._constraints[name] = store[name], constraint_table()[name]
        _holders.add(self)

    def adopt(self, values: Mapping[str, Tensor]) -> None:
        self.values.update(values)
        self.take(values)

    @contextmanager
    def in_store(self) -> Iterator[None]:
        """Inside ``undisturbed``, which removes what is added to the store."""
        store, kept = stored_params(), {}
        for name, own in self.values.items():
            if name not in store and name in self._constraints:
                store_param(name, own)
                constraint_table()[name] = self._constraints[name]
            elif name in store and store[name] is not own and store[name].shape == own.shape:
                kept[name] = store[name].detach().clone()
                store[name].detach().copy_(own.detach())
        try:
            yield
        finally:
            for name, value in kept.items():
                store[name].detach().copy_(value)


_holders: weakref.WeakSet[OwnParams] = weakref.WeakSet()


def params_of(guide: object) -> OwnParams:
    return (
        vars(guide).setdefault(_KEY, OwnParams()) if isinstance(guide, nn.Module) else OwnParams()
    )
