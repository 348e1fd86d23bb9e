"""The layers that can be linearised, each as a matrix that multiplies some vectors of each row."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

Blocks = Sequence[Sequence[str]]
"""The parameters of each block: a dense layer's weight and bias, or one vector alone."""
NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm)


def layer_of(block: Sequence[str]) -> str:
    return block[0].rpartition(".")[0]


def is_dense(layer: nn.Module) -> bool:
    """Whether the layer is a matrix times each of its ``patches``, plus any bias."""
    if type(layer).forward in (nn.Conv1d.forward, nn.Conv2d.forward):
        return (layer.groups, layer.padding_mode) == (1, "zeros")
    return type(layer).forward is nn.Linear.forward


def tokens(layer: nn.Module, tensor: Tensor) -> Tensor:
    """A layer's input or output as [N, T, channels]."""
    if isinstance(layer, nn.Linear | nn.LayerNorm | nn.RMSNorm):
        return tensor[:, None] if tensor.dim() == 2 else tensor.flatten(1, -2)
    return tensor[:, None] if tensor.dim() == 2 else tensor.flatten(2).mT


def patches(layer: nn.Module, x: Tensor, bias: bool) -> Tensor:
    """What a dense layer's matrix multiplies, [N, T, I], with a last 1 for a ``bias``."""
    if isinstance(layer, nn.Conv1d | nn.Conv2d):
        x = functional.pad(x, _padding(layer))
        ones = (1,) * (4 - x.dim())
        size, dilation, stride = (
            ones + s for s in (layer.kernel_size, layer.dilation, layer.stride)
        )
        x = functional.unfold(x[:, :, None] if ones else x, size, dilation, 0, stride)
    x = precise(tokens(layer, x))
    return torch.cat([x, torch.ones_like(x[..., :1])], 2) if bias else x


def _padding(layer: nn.Conv1d | nn.Conv2d) -> list[int]:
    if isinstance(layer.padding, str):
        if layer.padding == "valid":
            return [0, 0] * len(layer.kernel_size)
        axes = zip(layer.kernel_size, layer.dilation, strict=True)
        totals = [(size - 1) * step for size, step in axes]
    else:
        totals = [2 * side for side in layer.padding]
    return [side for total in reversed(totals) for side in (total // 2, total - total // 2)]


def precise(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
