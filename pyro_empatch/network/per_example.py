"""Give each row of a training batch its own draw, inside the user's unchanged network.

A weight that varies enters the network as a ``PerExample`` tensor. Torch hands every operation on
it to ``__torch_function__``, which follows the layer's rule. Any other operation sees the one draw
that the whole batch shares.
"""

import math
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx
from torch.nn import functional

from .._core.foreign import is_traced
from .._core.tensors import Data, map_tensors, tensors_in
from .._family.draw import RowDraws
from .rules import ATTENTION, DENSE_FUNCTIONS, RULES, RowWeights, Unsupported, compose

_VIEWS = ("T", "mT", "H", "mH", "data", "real")
_LARGE_INPUT = 2**19
"""Smaller inputs are not worth the time that saving their memory takes."""


class PerExample(Tensor):
    """A weight whose value ``shared`` is the step's, but for its ``factors``, given by kind.

    ``site`` names it if it has a value for each row, and ``factor_sites`` name its factors. Those
    that have ``draws`` vary by row. The others are the step's ``factors`` for every row.
    """

    shared: Tensor
    site: str | None
    factors: Mapping[str, Tensor]
    factor_sites: Mapping[str, str]
    draws: Mapping[str, RowDraws]

    @staticmethod
    def wrap(
        shared: Tensor,
        site: str | None,
        draws: Mapping[str, RowDraws],
        factor_sites: Mapping[str, str] | None = None,
        factors: Mapping[str, Tensor] | None = None,
    ) -> "PerExample":
        wrapped = shared.as_subclass(PerExample)
        wrapped.shared, wrapped.site, wrapped.draws = shared, site, draws
        wrapped.factor_sites, wrapped.factors = factor_sites or {}, factors or {}
        return wrapped

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Data], types: object, args: Data = (), kwargs: Data = None
    ) -> Data:
        kwargs = kwargs or {}
        if func.__name__ == "__get__" and func.__self__.__name__ not in _VIEWS:  # type: ignore[attr-defined]
            return func(args[0].shared)  # Only its shape, type or the like.
        weights = [each for each in (*args, *kwargs.values()) if isinstance(each, PerExample)]
        by_row = bool(weights) and func in RULES and func is not ATTENTION  # Its rows come second.
        if by_row:
            try:
                result = RULES[func](_Examples(weights[0]), *args, **kwargs)
            except Unsupported:
                by_row = False
        if not by_row:
            weights = [each for each in tensors_in((args, kwargs)) if isinstance(each, PerExample)]
            args, kwargs = map_tensors(_composed, (args, kwargs))
            result = func(*args, **kwargs)
            if result is weights[0].shared:  # A cast that changed nothing.
                return weights[0]
        for weight in weights if next(tensors_in(result), None) is not None else ():
            weight.record(by_row, func in DENSE_FUNCTIONS)
        return result

    def record(self, by_row: bool, dense: bool) -> None:
        """Note how it was used. Factors have to agree only where all layers draw together."""
        if self.site is not None:
            self.draws[self.site].record(self.site, by_row)
        for site in self.factor_sites.values() if dense else ():
            if site in self.draws and self.draws[site].draw.index.shape[-1] == 1:
                self.draws[site].record(site, by_row)


def _composed(tensor: Tensor) -> Tensor:
    return compose(tensor.shared, tensor.factors) if isinstance(tensor, PerExample) else tensor


def _shared(value: Data) -> Data:
    return value.shared if isinstance(value, PerExample) else value


class _Examples(RowWeights):
    """The rows of a training batch, as the ``first`` weight of an operation knows them."""

    def __init__(self, first: PerExample) -> None:
        sites = (first.site or "", *first.factor_sites.values())
        self.first, self.draws = (
            first,
            next((first.draws[k] for k in sites if k in first.draws), None),
        )

    def require_batch(self, x: Data, features: int, last: bool) -> None:
        if not isinstance(x, Tensor) or isinstance(x, PerExample) or x.dim() <= features:
            raise Unsupported
        # A draw that the rows share is applied to them only if they are smaller than the matrix.
        if (
            x.shape[0] != self.draws.num_rows
            if self.draws
            else x.numel() >= self.first.shared.numel()
        ):
            raise Unsupported

    def varies(self, weight: Tensor | None) -> bool:
        return isinstance(weight, PerExample) and weight.site is not None

    def values(self, weight: Tensor) -> Tensor:
        if not isinstance(weight, PerExample):
            return weight[None]
        if weight.site is None or weight.factors:
            raise Unsupported
        return weight.draws[weight.site].rows(weight.site)

    def scales(self, weight: Tensor) -> Mapping[str, Tensor]:
        if not isinstance(weight, PerExample):
            return {}
        return {
            kind: weight.draws[site].scales(site)
            if site in weight.draws and kind.endswith("gain")
            else 1 + weight.factors[kind][None]
            for kind, site in weight.factor_sites.items()
        }

    def affine(self, x: Tensor, gain: Tensor | None, shift: Tensor | None, last: bool) -> Tensor:
        x = x if gain is None else x * _aligned(gain, x, last)
        return x if shift is None else x + _aligned(shift, x, last)

    def product(
        self, layer: Callable[..., Tensor], x: Tensor, weight: Tensor, *rest: Data
    ) -> Tensor:
        """Compute every component's outputs in one call, and keep each row's."""
        assert isinstance(weight, PerExample) and weight.site is not None
        draws = weight.draws[weight.site]
        # Groups would mix the components, and element coupling would need a matrix for each row.
        if (len(rest) == 4 and rest[3] != 1) or math.prod(draws.slots[weight.site].shape[1:]) > 1:
            raise Unsupported
        table, index = draws.table(weight.site).to(weight.shared.dtype), draws.index(weight.site)
        axis = x.dim() - 1 if layer is functional.linear else 1
        every = layer(x, table.flatten(0, 1), None, *rest).unflatten(axis, table.shape[:2])
        shape = [len(x)] + [1] * (every.dim() - 1)
        shape[axis + 1] = index.shape[1]
        return every.gather(axis, index.view(shape).expand_as(every.narrow(axis, 0, 1))).squeeze(
            axis
        )

    def scaled(
        self, layer: Callable[..., Tensor], x: Tensor, gain: Tensor | None, *args: Data
    ) -> Tensor:
        weight, bias, *rest = map(_shared, args)
        if gain is not None and self.draws and _saves_memory(x, weight, rest):
            return _ScaledConvolution.apply(x, _aligned(gain, x, False), weight, bias, layer, *rest)
        return super().scaled(layer, x, gain, weight, bias, *rest)


def _aligned(values: Tensor, x: Tensor, last: bool) -> Tensor:
    """``values`` [N, ...] shaped for the last dimensions of ``x``, or for its channels."""
    values, ones = values.to(x.dtype), (1,) * (x.dim() - values.dim())
    if not ones:
        return values
    return values.view(values.shape[:1] + ones + values.shape[1:] if last else values.shape + ones)


def _saves_memory(x: Tensor, weight: Tensor, options: Sequence[object]) -> bool:
    """Whether this is a large and ordinary convolution, for which autograd would keep a product."""
    if len(options) != 4 or x.numel() <= _LARGE_INPUT or not torch.is_grad_enabled():
        return False
    plain = all(type(each) in (Tensor, nn.Parameter) for each in (x, weight))
    numeric = all(isinstance(each, tuple) for each in options[:3])
    return plain and numeric and not (is_traced() or torch.is_autocast_enabled(x.device.type))


class _ScaledConvolution(torch.autograd.Function):
    """A convolution of ``x`` times gains. The product is made again, rather than kept."""

    @staticmethod
    def forward(ctx: FunctionCtx, x: Tensor, gain: Tensor, weight: Tensor, *rest: Data) -> Tensor:
        bias, layer, *options = rest
        ctx.save_for_backward(x, gain, weight)
        ctx.options = options  # type: ignore[attr-defined]
        return layer(x * gain, weight, bias, *options)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: FunctionCtx, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, gain, weight = ctx.saved_tensors  # type: ignore[attr-defined]
        (*geometry, groups), needed = ctx.options, ctx.needs_input_grad  # type: ignore[attr-defined]
        scaled, zeros = x * gain, [0] * (x.dim() - 2)
        grad_x, grad_weight, grad_bias = torch.ops.aten.convolution_backward(
            grad,
            scaled,
            weight,
            [len(weight)],
            *geometry,
            False,
            zeros,
            groups,
            [True, *needed[2:4]],
        )
        grad_gain = torch.mul(grad_x, x, out=scaled).sum_to_size(gain.shape)
        return grad_x.mul_(gain), grad_gain, grad_weight, grad_bias, *[None] * 5
