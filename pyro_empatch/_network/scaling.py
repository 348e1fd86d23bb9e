"""Gains on each example's channels, with no more kept for the backward pass than torch keeps."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx

from .._foreign import is_traced
from .batch_norm import channel_dots, spread

_convolution_backward = torch.ops.aten.convolution_backward.default
_LARGE = 2**19
"""Smaller inputs are not worth the time that saving their memory takes."""


def can_fuse(x: Tensor, weight: Tensor, options: Sequence[object]) -> bool:
    """Whether a convolution with these stride, padding, dilation and groups is an ordinary one."""
    plain = all(type(each) in (Tensor, nn.Parameter) for each in (x, weight))
    numeric = len(options) == 4 and all(isinstance(each, tuple) for each in options[:3])
    recorded = torch.is_grad_enabled() and not (
        is_traced() or torch.is_autocast_enabled(x.device.type)
    )
    return plain and numeric and recorded and x.dim() == weight.dim() and x.numel() > _LARGE


class ScaledConvolution(torch.autograd.Function):
    """A convolution of ``x`` times gains [N, C]. The product is made again, rather than kept."""

    @staticmethod
    def forward(
        ctx: FunctionCtx,
        x: Tensor,
        gain: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        layer: Callable[..., Tensor],
        *options: object,
    ) -> Tensor:
        ctx.save_for_backward(x, gain, weight)
        ctx.options = options  # type: ignore[attr-defined]
        return layer(x * spread(gain, x), weight, bias, *options)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: FunctionCtx, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, gain, weight = ctx.saved_tensors  # type: ignore[attr-defined]
        (*geometry, groups), needed = ctx.options, ctx.needs_input_grad  # type: ignore[attr-defined]
        gain, zeros = spread(gain, x), [0] * (x.dim() - 2)
        layer = x * gain if needed[2] else x, weight, [len(weight)], *geometry, False, zeros, groups
        grad_x, grad_weight, grad_bias = _convolution_backward(grad, *layer, [True, *needed[2:4]])
        grad_gain = channel_dots(grad_x, x)
        return grad_x.mul_(gain), grad_gain, grad_weight, grad_bias, *[None] * 5
