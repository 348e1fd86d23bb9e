"""Batch normalisation with a gain and a shift for each example.

Normalising and then multiplying would keep a second copy of every activation for the backward
pass. This keeps only the input, as torch's own layer does. It borrows torch's kernels by viewing
[N, C, ...] as one example with N·C channels.
"""

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

_native_backward = torch.ops.aten.native_batch_norm_backward.default
_WIDE, _WIDER = 49, 256


def _statistics(
    x: Tensor,
    like: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
) -> tuple[Tensor, Tensor]:
    """The batch's mean and inverse standard deviation. Updates the running statistics."""
    count = x.numel() // x.shape[1]
    if _folds(x) and x.dtype == like.dtype and x.element_size() >= 4:
        # Two plain reductions are several times faster than torch's CPU kernel. Their difference
        # loses digits when the mean dwarfs the spread, and then that kernel is used after all.
        planes = x.flatten(2)
        mean = planes.sum(0).sum(1).div_(count)
        if _folds(x, _WIDE):
            square = torch.linalg.vector_norm(planes, dim=2).square_().sum(0).div_(count)
        else:
            square = planes.square().sum(0).sum(1).div_(count)
        variance = torch.addcmul(square, mean, mean, value=-1)
        padded = variance + eps
        if square.div_(padded).abs_().max().item() < 100:
            if running_mean is not None and running_var is not None:
                running_mean.lerp_(mean, momentum)
                running_var.lerp_(variance.mul_(count / (count - 1)), momentum)
            return mean, padded.rsqrt_()
    return torch.native_batch_norm(x, like, None, running_mean, running_var, True, momentum, eps)[
        1:
    ]


def _affine(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """x · scale + shift, where both are [N, C]."""
    if _folds(x, _WIDER):
        scale, shift = scale.view(-1), shift.reshape(-1)
        zeros = torch.zeros_like(scale)  # As mean and variance; with eps = 1 they do nothing.
        folded = torch.native_batch_norm(_fold(x), scale, shift, zeros, zeros, False, 0, 1)[0]
        return folded.view_as(x)
    return (x * spread(scale, x)).add_(spread(shift, x))


def _sums(grad: Tensor, x: Tensor, mean: Tensor, invstd: Tensor) -> tuple[Tensor, Tensor]:
    """Σ grad·x̂ and Σ grad over the positions, as [N, C]."""
    if _folds(x, _WIDE) and grad.is_contiguous():
        mean, invstd = (t.expand(x.shape[:2]).reshape(-1) for t in (mean, invstd))
        _, dot, total = _native_backward(
            _fold(grad), _fold(x), invstd, None, None, mean, invstd, True, 0, [False, True, True]
        )
        return dot.view(x.shape[:2]), total.view(x.shape[:2])
    centred = x - _plane(mean, x)
    return _over_positions(centred.mul_(grad)) * invstd, _over_positions(grad)


def channel_dots(a: Tensor, b: Tensor) -> Tensor:
    """Σ a·b over the positions, as [N, C]."""
    if _folds(b, _WIDE) and a.is_contiguous() and b.element_size() >= 4:
        zeros = b.new_zeros(b.shape[1])
        return _sums(a, b, zeros, zeros + 1)[0]
    return _over_positions(a * b)


def _over_positions(x: Tensor) -> Tensor:
    """Sums [N, C], in at least single precision. Torch reduces short rows faster as a product."""
    if _folds(x) and x.element_size() >= 4:
        rows = x.view(x.shape[0] * x.shape[1], -1)
        return rows.mv(rows.new_ones(rows.shape[1])).view(x.shape[:2])
    return x.sum(list(range(2, x.dim())), dtype=torch.promote_types(x.dtype, torch.float32))


def _plane(channels: Tensor, x: Tensor) -> Tensor:
    """A number for each channel, laid out like one example, which broadcasts fastest."""
    own = spread(channels[None], x)
    return own.expand(1, *x.shape[1:]).contiguous() if _folds(x) and not _folds(x, _WIDE) else own


def _folds(x: Tensor, positions: int = 1) -> bool:
    """Torch's kernels pay for each channel, so folding needs enough ``positions`` in one."""
    return x.is_contiguous() and x.is_cpu and x.shape[2:].numel() >= positions


def _fold(x: Tensor) -> Tensor:
    return x.view(1, x.shape[0] * x.shape[1], -1)


def spread(rows: Tensor, x: Tensor) -> Tensor:
    """``rows`` [N, C], shaped to broadcast over the positions of ``x``."""
    return rows.view(rows.shape + (1,) * (x.dim() - 2)).to(x.dtype)


class PerExampleBatchNorm(torch.autograd.Function):
    """Training-mode batch normalisation of ``x`` [N, C, ...], with gains and shifts [N, C]."""

    @staticmethod
    def forward(
        ctx: FunctionCtx,
        x: Tensor,
        gain: Tensor,
        shift: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        momentum: float,
        eps: float,
    ) -> Tensor:
        mean, invstd = _statistics(x, gain[0], running_mean, running_var, momentum, eps)
        scale = gain * invstd
        ctx.save_for_backward(x, scale, mean, invstd)
        return _affine(x, scale, torch.addcmul(shift, scale, mean, value=-1)).detach()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: FunctionCtx, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, scale, mean, invstd = ctx.saved_tensors  # type: ignore[attr-defined]
        grad_gain, grad_shift = _sums(grad, x, mean, invstd)
        grad_x = None
        if ctx.needs_input_grad[0]:  # type: ignore[attr-defined]
            # With g = gain·grad: ∂x = invstd·(g − mean(g) − x̂·mean(g·x̂)).
            factor = -x.shape[1] / x.numel()
            slope = (scale * grad_gain).sum(0).mul_(factor).mul_(invstd)
            offset = (scale * grad_shift).sum(0).mul_(factor)
            if _folds(x) and not _folds(x, _WIDE):
                offset = torch.addcmul(offset, slope, mean, value=-1)
                grad_x = torch.addcmul(_plane(offset, x), x, _plane(slope, x))
            else:
                zeros = torch.zeros_like(mean)
                grad_x = torch.native_batch_norm(x, slope, offset, mean, zeros, False, 0, 1)[0]
            grad_x.addcmul_(grad, spread(scale, x))
        return grad_x, grad_gain, grad_shift, None, None, None, None
