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
    """Shows ``seen`` each call of one of torch's functions, and returns what that does."""

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        return self.seen(function, (args, kwargs), function(*args, **kwargs or {}))

    def seen(self, function: Callable[..., object], given: object, result: object) -> object:
        raise NotImplementedError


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

    Many of torch's distributions sample in that way. ``like`` is any tensor that ``vmap`` maps.
    """

    def __init__(self, like: Tensor) -> None:
        super().__init__()
        self.like = like

    def seen(self, function: Callable[..., object], given: object, result: object) -> object:
        if function not in _FACTORIES or not isinstance(result, Tensor):
            return result
        return result + self.like.new_zeros((), dtype=result.dtype, device=result.device)
