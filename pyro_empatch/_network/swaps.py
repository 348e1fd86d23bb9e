"""Put other tensors in a network's tables for one pass, forward and backward."""

import weakref
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from .._data import Data, tensors_in
from .._foreign import Table, after_backward

Place = tuple[Table, str]
Swaps = Sequence[tuple[Place, Tensor]]


def call_with(module: nn.Module, swaps: Swaps, args: Data, kwargs: Data) -> Data:
    """``torch.func.functional_call``, less its checks, which cost a small network's whole pass."""
    originals = _exchange(swaps)
    try:
        return module(*args, **kwargs)
    finally:
        _exchange(originals)


def _exchange(swaps: Swaps) -> Swaps:
    originals = [(place, place[0][place[1]]) for place, _ in swaps]
    for (table, key), value in swaps:
        table[key] = value
    return originals


_in_backward: weakref.WeakKeyDictionary[nn.Module, weakref.finalize] = weakref.WeakKeyDictionary()


class _Pass:
    """Lives as long as autograd's task, which drops its callbacks if it fails."""

    def __init__(self, swaps: Swaps) -> None:
        self.undo = weakref.finalize(self, _exchange, _exchange(swaps))

    def end(self) -> None:
        self.undo()


def swap_again_in_backward(net: nn.Module, swaps: Swaps, output: Data) -> None:
    """Activation checkpointing runs layers again in the backward pass, and must find this draw.

    Autograd finishes a later pass of the network before it starts on an earlier one.
    """

    def begin(_: Tensor) -> None:
        if net in _in_backward:
            _in_backward[net]()
        current = _Pass(swaps)
        _in_backward[net] = current.undo
        after_backward(current.end)

    plain = isinstance(output, Tensor | Mapping | tuple | list)
    for tensor in tensors_in(output if plain else getattr(output, "__dict__", ())):
        if tensor.grad_fn is not None and torch.is_grad_enabled():
            tensor.register_hook(begin)
