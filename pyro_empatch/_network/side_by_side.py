"""Run every draw in one pass of an unchanged network, on a batch that holds the rows S times.

While the mode is on, it is shown each torch operation. It computes those that use a varying weight
with each draw's own value. Nothing is swapped, so threads do not meet, and a tracer records plain
operations on one copy of the shared weights.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from .._data import Data, tensors_in

_CONVOLUTIONS = (functional.conv1d, functional.conv2d, functional.conv3d)
_PRODUCTS = (torch.mul, Tensor.mul, Tensor.__mul__, Tensor.__rmul__)
_SUMS = (torch.add, Tensor.add, Tensor.__add__, Tensor.__radd__)
_CASTS = (Tensor.to, Tensor.float, Tensor.type_as, Tensor.contiguous)
_NORMS = (functional.batch_norm, functional.group_norm, functional.layer_norm, functional.rms_norm)
_ATTENTION = functional.multi_head_attention_forward
_ARGUMENTS: dict[object, list[str]] = {
    each: list(inspect.signature(each).parameters) for each in (*_NORMS, _ATTENTION)
}


class _Unsupported(Exception):
    """The network does something that has to be done for one draw at a time."""


class Varying(NamedTuple):
    """A weight's ``values`` [S, ...], if it has its own, and its layer's ``factors`` by kind."""

    values: Tensor | None
    factors: Mapping[str, Tensor]


class SideBySide(TorchFunctionMode):
    """``varying`` is keyed by the ``id`` of the network's own tensor.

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
        own = [id(each) for each in tensors_in((args, kwargs)) if id(each) in self.varying]
        if own and not self.failed:
            try:
                result = self._compute(func, args, kwargs)
                if next(tensors_in(result), None) is not None and func not in _CASTS:
                    self.seen.update(own)
                return result
            except _Unsupported:
                self.failed = True
        return func(*args, **kwargs)

    def _compute(self, func: Callable[..., Data], args: Data, kwargs: Data) -> Data:
        if self.differentiates and not torch.is_grad_enabled():
            raise _Unsupported  # Its backward pass would find the network's own weights.
        if func is functional.linear or func in _CONVOLUTIONS:
            return self._dense(func, *args, **kwargs)
        if func in _ARGUMENTS:
            given = {**dict(zip(_ARGUMENTS[func], args, strict=False)), **kwargs}
            return self._attend(given) if func is _ATTENTION else self._normalise(func, given)
        if (func in _PRODUCTS or func in _SUMS) and not kwargs:
            x, weight = args[::-1] if id(args[0]) in self.varying else args
            blocks, axis = self._blocks(x, weight.dim(), last=True)
            return func(blocks, _aligned(self._table(weight), blocks, axis, True)).flatten(
                axis, axis + 1
            )
        result = func(*args, **kwargs)
        if isinstance(result, Tensor) and func in _CASTS and result is args[0]:
            return result
        if next(tensors_in(result), None) is not None:
            raise _Unsupported
        return result  # A shape, a type or the like.

    def _blocks(self, x: Data, features: int, *, last: bool) -> tuple[Tensor, int]:
        """``x`` with its rows as two dimensions [S, N], and where they are."""
        if not isinstance(x, Tensor) or id(x) in self.varying or x.dim() <= features:
            raise _Unsupported
        size = self.rows if self.late else self.count * self.rows
        leading = x.shape[: x.dim() - features] if last else x.shape[:1]
        axes = [i for i, own in enumerate(leading) if statically_known_true(own == size)]
        if len(axes) != 1:  # No dimension holds the rows, or a sequence is as long by chance.
            raise _Unsupported
        if self.late:
            shape = (*x.shape[: axes[0]], self.count, *x.shape[axes[0] :])
            return x.unsqueeze(axes[0]).expand(shape), axes[0]
        return x.unflatten(axes[0], (self.count, self.rows)), axes[0]

    def _table(self, weight: Tensor) -> Tensor:
        """[S, ...], or [1, ...] for a weight that the draws share."""
        own = self.varying.get(id(weight))
        if own is None:
            return weight[None]
        if own.values is None or own.factors:
            raise _Unsupported
        return own.values

    def _normalise(self, func: Callable[..., Tensor], given: dict[str, Data]) -> Tensor:
        x, weight, bias = given["input"], given.pop("weight", None), given.pop("bias", None)
        last = "normalized_shape" in given
        gain, shift = (None if each is None else self._table(each) for each in (weight, bias))
        if func is not functional.batch_norm:
            x = func(**given)
        elif given.get("training"):
            raise _Unsupported
        else:
            scale = (self._table(given["running_var"]) + given.get("eps", 1e-5)).rsqrt()
            gain = scale if gain is None else gain * scale
            centre = self._table(given["running_mean"]) * gain
            shift = -centre if shift is None else shift - centre
        blocks, axis = self._blocks(x, len(given["normalized_shape"]) if last else 1, last=last)
        return _affine(blocks, gain, shift, axis, last).flatten(axis, axis + 1)

    def _dense(
        self,
        layer: Callable[..., Tensor],
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        *rest: Data,
        **options: Data,
    ) -> Tensor:
        last, (table, factors) = (
            layer is functional.linear,
            self.varying.get(id(weight), (None, {})),
        )
        blocks, axis = self._blocks(input, 1 if last else weight.dim() - 1, last=last)
        if "in_gain" in factors:
            blocks = _affine(blocks, 1 + factors["in_gain"], None, axis, last)
        if "left" in factors:
            own = blocks if last else blocks.movedim(2, -1)
            own = own + _product(_product(own, factors["right"], axis), factors["left"], axis)
            blocks = own if last else own.movedim(-1, 2)
        gain = 1 + factors["out_gain"] if "out_gain" in factors else None
        shared = table is None and gain is None and id(bias) not in self.varying
        if table is None:
            y = layer(
                blocks.flatten(axis, axis + 1), weight, bias if shared else None, *rest, **options
            )
            if shared:
                return y
            y = y.unflatten(axis, (self.count, self.rows))
        elif last:
            y = _product(blocks, table, axis)
        else:
            pairs = zip(blocks.unbind(), table.unbind(), strict=True)
            y = torch.stack([layer(x, own, None, *rest, **options) for x, own in pairs])
        shift = None if bias is None else self._table(bias)
        return _affine(y, gain, shift, axis, last).flatten(axis, axis + 1)

    def _attend(self, given: dict[str, Data]) -> tuple[Tensor, Tensor | None]:
        """Torch's attention applies its last layer itself, so it is given the identity."""
        weight, bias = given.pop("out_proj_weight"), given.pop("out_proj_bias")
        if any(id(each) in self.varying for each in tensors_in(given)):
            raise _Unsupported
        identity = torch.eye(weight.shape[1], dtype=weight.dtype, device=weight.device)
        mixed, scores = _ATTENTION(**given, out_proj_weight=identity, out_proj_bias=None)
        return self._dense(functional.linear, mixed, weight, bias), scores


def _aligned(table: Tensor, blocks: Tensor, axis: int, last: bool) -> Tensor:
    """``table`` [S, ...] shaped for the last dimensions of ``blocks``, or for its channels."""
    ones = (1,) * (blocks.dim() - axis - table.dim() - 1)
    shape = (*ones, *table.shape[1:]) if last else (*table.shape[1:], *ones)
    return table.view(table.shape[0], 1, *shape)


def _affine(x: Tensor, gain: Tensor | None, shift: Tensor | None, axis: int, last: bool) -> Tensor:
    gain, shift = (
        t if t is None else _aligned(t, x, axis, last).to(x.dtype) for t in (gain, shift)
    )
    if gain is None:
        return x if shift is None else x + shift
    return x * gain if shift is None else (x * gain).add_(shift)


def _product(blocks: Tensor, matrices: Tensor, axis: int) -> Tensor:
    """Each block's features times its own matrix, of [S, outputs, inputs]."""
    blocks = blocks.movedim(axis, 0)
    flat = blocks.flatten(1, -2) @ matrices.to(blocks.dtype).mT
    return flat.unflatten(1, blocks.shape[1:-1]).movedim(0, axis)
