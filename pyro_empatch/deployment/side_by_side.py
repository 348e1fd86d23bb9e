"""Run every draw in one pass of an unchanged network, on a batch that holds the rows S times.

While the mode is on, it is shown each torch operation. It computes those that use a varying weight
with each draw's own value. Nothing is swapped, so threads do not meet, and a tracer records plain
operations on one copy of the shared weights.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from .._core.tensors import Data, tensors_in
from ..network.rules import RULES, RowWeights, Unsupported

_CASTS = (Tensor.to, Tensor.float, Tensor.type_as, Tensor.contiguous)


class Varying(NamedTuple):
    """A weight's ``values`` [S, ...], if it has its own, and its layer's ``factors`` by kind."""

    values: Tensor | None
    factors: Mapping[str, Tensor]


class SideBySide(TorchFunctionMode, RowWeights):
    """A mode in which each block of a batch's rows meets its own draw's weights.

    ``varying`` is keyed by the ``id`` of the network's own tensor.

    The batch is ``count`` blocks of ``rows`` rows. With ``late``, it is one block until it reaches
    a varying layer, so that a shared backbone runs once. If the pass has ``failed``, its output
    means nothing; an exception would derail a tracer. ``seen`` are the varying weights that it
    used.
    """

    def __init__(self, varying: Mapping[int, Varying], count: int, rows: int, late: bool) -> None:
        super().__init__()
        self.varying, self.count, self.rows, self.late = varying, count, rows, late
        self.differentiates, self.failed = torch.is_grad_enabled(), False
        self.seen: set[int] = set()

    def __torch_function__(
        self, func: Callable[..., Data], types: object, args: Data = (), kwargs: Data = None
    ) -> Data:
        kwargs = kwargs or {}
        used = [id(each) for each in tensors_in((args, kwargs)) if id(each) in self.varying]
        if used and not self.failed:
            try:
                result = self._compute(func, args, kwargs)
                if next(tensors_in(result), None) is not None and func not in _CASTS:
                    self.seen.update(used)
                return result
            except Unsupported:
                self.failed = True
        return func(*args, **kwargs)

    def _compute(self, func: Callable[..., Data], args: Data, kwargs: Data) -> Data:
        if self.differentiates and not torch.is_grad_enabled():
            raise Unsupported  # Its backward pass would find the network's own weights.
        if func in RULES:
            return RULES[func](self, *args, **kwargs)
        result = func(*args, **kwargs)
        if isinstance(result, Tensor) and func in _CASTS and result is args[0]:
            return result
        if next(tensors_in(result), None) is not None:
            raise Unsupported
        return result  # A shape, a type or the like.

    def _blocks(self, x: Data, features: int, last: bool) -> tuple[Tensor, int]:
        """``x`` with its rows as two dimensions [S, N], and where they are."""
        if not isinstance(x, Tensor) or id(x) in self.varying or x.dim() <= features:
            raise Unsupported
        leading = x.shape[: x.dim() - features] if last else x.shape[:1]
        for count in (1, self.count) if self.late else (self.count,):
            axes = [
                i for i, n in enumerate(leading) if statically_known_true(n == count * self.rows)
            ]
            if len(axes) == 1:
                blocks = x.unflatten(axis := axes[0], (count, self.rows))
                return blocks.expand(*x.shape[:axis], self.count, *blocks.shape[axis + 1 :]), axis
            if axes:  # A sequence is as long as the rows by chance.
                break
        raise Unsupported

    def require_batch(self, x: Data, features: int, last: bool) -> None:
        self._blocks(x, features, last)

    def varies(self, weight: Tensor | None) -> bool:
        return id(weight) in self.varying and self.varying[id(weight)].values is not None

    def values(self, weight: Tensor) -> Tensor:
        values, factors = self.varying.get(id(weight), (weight[None], {}))
        if values is None or factors:
            raise Unsupported
        return values

    def scales(self, weight: Tensor) -> Mapping[str, Tensor]:
        factors = self.varying[id(weight)].factors if id(weight) in self.varying else {}
        return {kind: 1 + values for kind, values in factors.items()}

    def affine(self, x: Tensor, gain: Tensor | None, shift: Tensor | None, last: bool) -> Tensor:
        if (like := shift if gain is None else gain) is None:
            return x
        blocks, axis = self._blocks(x, like.dim() - 1, last)
        ones = (1,) * (blocks.dim() - axis - like.dim() - 1)
        shape = (-1, 1, *ones, *like.shape[1:]) if last else (-1, 1, *like.shape[1:], *ones)
        blocks = blocks if gain is None else blocks * gain.view(shape).to(x.dtype)
        blocks = blocks if shift is None else blocks + shift.view(shape).to(x.dtype)
        return blocks.flatten(axis, axis + 1)

    def product(
        self, layer: Callable[..., Tensor], x: Tensor, weight: Tensor, *rest: Data
    ) -> Tensor:
        table, last = cast(Tensor, self.varying[id(weight)].values), layer is functional.linear
        blocks, axis = self._blocks(x, 1, last)
        if not last:
            pairs = zip(blocks.unbind(), table.unbind(), strict=True)
            return torch.cat([layer(block, matrix, None, *rest) for block, matrix in pairs])
        blocks = blocks.movedim(axis, 0)
        flat = blocks.flatten(1, -2) @ table.to(x.dtype).mT
        return flat.unflatten(1, blocks.shape[1:-1]).movedim(0, axis).flatten(axis, axis + 1)
