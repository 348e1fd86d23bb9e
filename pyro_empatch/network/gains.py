"""The gains of linear and convolution layers.

    W_k = diag(1 + out_gain_k) · W · diag(1 + in_gain_k)

Gains are zero in the user's own network, and no parameters of it. They are the rank-1 factors of
BatchEnsemble (Wen, Tran and Ba, 2020). Older files also hold low-rank ``left`` and ``right``.
"""

from collections import Counter
from collections.abc import Mapping
from typing import Literal

import torch
from torch import Tensor, nn

from .._core.foreign import parameter_table

Gains = Literal["auto", "inputs", "outputs", "both", None]
_KINDS = ("in_gain", "out_gain", "left", "right")
DENSE_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


def split_factor(name: str) -> tuple[str, str] | None:
    """The layer and the kind, if ``name`` is a factor's."""
    layer, _, kind = name.rpartition(".")
    return (layer, kind[1:]) if kind[:1] == "_" and kind[1:] in _KINDS else None


def takes_factors(layer: nn.Module | None) -> bool:
    if not isinstance(layer, DENSE_LAYERS) or getattr(layer, "groups", 1) != 1:
        return False
    weight = parameter_table(layer).get("weight")
    return weight is not None and weight.dtype.is_floating_point


def factor_shape(layer: nn.Module, kind: str, rank: int) -> torch.Size:
    unit = "features" if isinstance(layer, nn.Linear) else "channels"
    inputs, outputs = (getattr(layer, f"{side}_{unit}") for side in ("in", "out"))
    shapes = (inputs,), (outputs,), (inputs, rank), (rank, inputs)
    return torch.Size(shapes[_KINDS.index(kind)])


def list_gains(net: nn.Module, gains: Gains) -> dict[str, torch.Size]:
    """The shape of the gains of every linear and convolution layer whose weight is not tied.

    The first layer's inputs are the data, which nothing has yet made redundant, so they get none.
    """
    uses = Counter(p for module in net.modules() for p in module.parameters(recurse=False))
    shapes, first = {}, True
    for name, layer in net.named_modules():
        weight = parameter_table(layer).get("weight")
        # Quantised and sharded weights are subclasses, whose arithmetic is their own.
        if takes_factors(layer) and type(weight) is nn.Parameter and uses[weight] == 1:
            kinds = []
            if gains in ("inputs", "both") and not first:
                kinds.append("in_gain")
            if gains in ("outputs", "both"):
                kinds.append("out_gain")
            for kind in kinds:
                shapes[f"{name}._{kind}".lstrip(".")] = factor_shape(layer, kind, 0)
        first &= not any(parameter.dim() > 1 for parameter in layer.parameters(recurse=False))
    return shapes


def compose(weight: Tensor, factors: Mapping[str, Tensor]) -> Tensor:
    """W_k, from one component's factors by kind."""
    kernel = (1,) * (weight.dim() - 2)
    cast_factors = {kind: factor.to(weight.dtype) for kind, factor in factors.items()}
    if "left" in cast_factors:
        mixed = weight.movedim(1, -1) @ cast_factors["left"] @ cast_factors["right"]
        weight = weight + mixed.movedim(-1, 1)
    if "in_gain" in cast_factors:
        weight = weight * (1 + cast_factors["in_gain"]).view(-1, *kernel)
    if "out_gain" in cast_factors:
        weight = weight * (1 + cast_factors["out_gain"]).view(-1, 1, *kernel)
    return weight
