"""Run a model on many draws in one call, and measure what one run takes."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .tensors import tensors_in

_FACTORIES = {torch.empty, torch.zeros, torch.ones, torch.full}
_FACTORIES |= {torch.empty_like, torch.zeros_like, torch.ones_like, torch.full_like}
_FACTORIES |= {Tensor.new, Tensor.new_empty, Tensor.new_zeros, Tensor.new_ones, Tensor.new_full}


class Footprint(NamedTuple):
    """A run's ``calls`` of torch's functions, and the bytes of all that they return."""

    calls: int
    nbytes: int


class ResultMode(TorchFunctionMode):
    """Makes each ``call`` of one of torch's functions, and returns what ``seen`` does with it."""

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        return self.seen(function, (args, kwargs), self.call(function, *args, **kwargs or {}))

    def call(self, function: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        return function(*args, **kwargs)

    def seen(self, function: Callable[..., object], given: object, result: object) -> object:
        return result


class _Counting(ResultMode):
    calls = nbytes = 0

    def seen(self, function: Callable[..., object], given: object, result: object) -> object:
        self.calls += 1
        self.nbytes += sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(result))
        return result


def footprint(run: Callable[[], object]) -> Footprint:
    """The work of ``run``, which unlike its time is the same on every machine."""
    with _Counting() as counted:
        run()
    return Footprint(counted.calls, counted.nbytes)


class FreshForEachDraw(ResultMode):
    """Under ``vmap``, give each draw its own copy of a new tensor, to be filled in place.

    Many of torch's distributions sample in that way, and models fill in a series so. ``like`` is
    any tensor that ``vmap`` maps.
    """

    def __init__(self, like: Tensor) -> None:
        super().__init__()
        self.like = like

    def call(self, function: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        match args:
            case (
                Tensor() as target,
                Tensor(dtype=torch.bool) as mask,
                int() | float() as value,
            ) if (
                function is Tensor.__setitem__ and mask.shape == target.shape
            ):  # vmap cannot index by a mask, but it can fill by one.
                target.masked_fill_(mask, value)
                return None
        return function(*args, **kwargs)

    def seen(self, function: Callable[..., object], given: object, result: object) -> object:
        if function not in _FACTORIES or not isinstance(result, Tensor):
            return result
        return result + self.like.new_zeros((), dtype=result.dtype, device=result.device)
