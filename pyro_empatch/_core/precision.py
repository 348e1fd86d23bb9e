"""Run code in more precision than it would have: in double, or outside autocast."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor

from .vectorising import ResultMode

Params = ParamSpec("Params")
Result = TypeVar("Result")
_DEVICES = ("cpu", "cuda", "mps", "xpu")
_IN_PLACE = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__set__"}


@contextmanager
def double_precision() -> Iterator[None]:
    """Make new tensors in double precision, and give torch's functions the others in it too."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with _Promoting():
            yield
    finally:
        torch.set_default_dtype(before)


class _Promoting(ResultMode):
    def call(self, function: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        name = function.__name__
        changes_first = name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))
        kept = args[:1] if changes_first else ()
        return function(
            *kept,
            *map(_promoted, args[len(kept) :]),
            **{k: _promoted(v) for k, v in kwargs.items()},
        )


def _promoted(value: object) -> object:
    if type(value) in (list, tuple):
        return type(value)(map(_promoted, value))  # type: ignore[call-arg, call-overload]
    is_single = isinstance(value, Tensor) and value.dtype == torch.float32
    return value.double() if isinstance(value, Tensor) and is_single else value


def without_autocast(function: Callable[Params, Result]) -> Callable[Params, Result]:
    """``function`` in its tensors' own precision. Autocast would round each matrix product."""

    @functools.wraps(function)
    def precise(*args: Params.args, **kwargs: Params.kwargs) -> Result:
        active = [device for device in _DEVICES if torch.is_autocast_enabled(device)]
        if not active:
            return function(*args, **kwargs)
        with ExitStack() as stack:
            for device in active:
                stack.enter_context(torch.autocast(device, enabled=False))
            return function(*args, **kwargs)

    return precise
