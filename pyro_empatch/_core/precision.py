"""Run code that was written for single precision in double."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from .vectorising import ResultMode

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
