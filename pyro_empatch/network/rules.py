"""The layers that can give each row of a batch its own weights, and the gains that they take.

    W_k = diag(1 + out_gain_k) · W · diag(1 + in_gain_k)

Gains are zero in the user's own network, and no parameters of it. They are the rank-1 factors of
BatchEnsemble (Wen, Tran and Ba, 2020). Older files also hold low-rank ``left`` and ``right``.

``RULES`` serves both training, where each row draws a component, and export, where each block of
rows is one draw. To support another kind of layer, add its function there.
"""

import inspect
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from .._core.foreign import parameter_table
from .._core.tensors import Data, tensors_in

Gains = Literal["auto", "inputs", "outputs", "both", None]
_KINDS = ("in_gain", "out_gain", "left", "right")
DENSE_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
DENSE_FUNCTIONS = (functional.linear, functional.conv1d, functional.conv2d, functional.conv3d)
ATTENTION = functional.multi_head_attention_forward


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
    found, first = {}, True
    for name, layer in net.named_modules():
        weight = parameter_table(layer).get("weight")
        # Quantised and sharded weights are subclasses, whose arithmetic is their own.
        if takes_factors(layer) and type(weight) is nn.Parameter and uses[weight] == 1:
            kinds = ["in_gain"] * (gains in ("inputs", "both") and not first)
            for kind in kinds + ["out_gain"] * (gains in ("outputs", "both")):
                found[f"{name}._{kind}".lstrip(".")] = factor_shape(layer, kind, 0)
        first &= not any(each.dim() > 1 for each in layer.parameters(recurse=False))
    return found


def compose(weight: Tensor, factors: Mapping[str, Tensor]) -> Tensor:
    """W_k, from one component's factors by kind."""
    kernel, cast_factors = (
        (1,) * (weight.dim() - 2),
        {k: v.to(weight.dtype) for k, v in factors.items()},
    )
    if "left" in cast_factors:
        mixed = weight.movedim(1, -1) @ cast_factors["left"] @ cast_factors["right"]
        weight = weight + mixed.movedim(-1, 1)
    if "in_gain" in cast_factors:
        weight = weight * (1 + cast_factors["in_gain"]).view(-1, *kernel)
    if "out_gain" in cast_factors:
        weight = weight * (1 + cast_factors["out_gain"]).view(-1, 1, *kernel)
    return weight


class Unsupported(Exception):
    """The operation cannot take other weights for each row."""


class RowWeights(ABC):
    """How the rows of a batch come by their weights. R counts the rows, or the blocks of rows."""

    @abstractmethod
    def require_batch(self, x: Data, features: int, last: bool) -> None:
        """Raise ``Unsupported`` unless ``x`` has the rows, besides so many other dimensions."""

    @abstractmethod
    def varies(self, weight: Tensor | None) -> bool:
        """Whether the weight has several values."""

    @abstractmethod
    def values(self, weight: Tensor) -> Tensor:
        """[R, ...], or [1, ...] for a weight that the rows share."""

    @abstractmethod
    def scales(self, weight: Tensor) -> Mapping[str, Tensor]:
        """1 plus each of a matrix's factors, by kind, as [R, C]."""

    @abstractmethod
    def affine(self, x: Tensor, gain: Tensor | None, shift: Tensor | None, last: bool) -> Tensor:
        """x · gain + shift by row, along the ``last`` dimensions or else along the channels."""

    @abstractmethod
    def product(
        self, layer: Callable[..., Tensor], x: Tensor, weight: Tensor, *rest: Data
    ) -> Tensor:
        """A dense layer's output without its bias, for a matrix that varies."""

    def scaled(
        self, layer: Callable[..., Tensor], x: Tensor, gain: Tensor | None, *args: Data
    ) -> Tensor:
        """A dense layer's output, for scaled inputs and a weight and bias that the rows share."""
        return layer(self.affine(x, gain, None, layer is functional.linear), *args)


def _dense(layer: Callable[..., Tensor]) -> Callable[..., Tensor]:
    last = layer is functional.linear

    def rule(
        rows: RowWeights,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        *rest: Data,
        **named: Data,
    ) -> Tensor:
        scales = rows.scales(weight)
        if named or "left" in scales:
            raise Unsupported
        rows.require_batch(input, 1 if last else weight.dim() - 1, last)
        before, after = scales.get("in_gain"), scales.get("out_gain")
        if rows.varies(weight):
            y = rows.product(layer, rows.affine(input, before, None, last), weight, *rest)
        elif after is None and not rows.varies(bias):
            return rows.scaled(layer, input, before, weight, bias, *rest)
        else:
            y = rows.scaled(layer, input, before, weight, None, *rest)
        return rows.affine(y, after, None if bias is None else rows.values(bias), last)

    return rule


def _norm(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Normalise without the gain and the shift, and then apply each row's."""
    names = list(inspect.signature(function).parameters)
    last = "normalized_shape" in names

    def rule(rows: RowWeights, *args: Data, **named: Data) -> Tensor:
        given = dict(zip(names, args, strict=False)) | named
        x, affine = given["input"], (given.pop("weight", None), given.pop("bias", None))
        rows.require_batch(x, len(given["normalized_shape"]) if last else 1, last)
        gain, shift = (None if each is None else rows.values(each) for each in affine)
        if not rows.varies(given.get("running_mean")):
            return rows.affine(function(**given), gain, shift, last)
        scale = (rows.values(given["running_var"]) + given.get("eps", 1e-5)).rsqrt()
        gain = scale if gain is None else gain * scale
        centre = rows.values(given["running_mean"]) * gain
        return rows.affine(x, gain, -centre if shift is None else shift - centre, last)

    return rule


def _elementwise(*, multiply: bool) -> Callable[..., Tensor]:
    def rule(rows: RowWeights, first: Data, second: Data, **named: Data) -> Tensor:
        x, weight = (second, first) if rows.varies(first) else (first, second)
        if named or not rows.varies(weight):
            raise Unsupported
        values = rows.values(weight)
        rows.require_batch(x, values.dim() - 1, True)
        return rows.affine(x, values if multiply else None, None if multiply else values, True)

    return rule


def _attention(rows: RowWeights, *args: Data, **named: Data) -> tuple[Tensor, Tensor | None]:
    """Torch's attention applies its last layer itself, so it is given the identity."""
    given = dict(zip(_ATTENTION_ARGUMENTS, args, strict=False)) | named
    weight, bias = given.pop("out_proj_weight"), given.pop("out_proj_bias")
    if any(rows.varies(each) or rows.scales(each) for each in tensors_in(given)):
        raise Unsupported
    identity = torch.eye(weight.shape[1], dtype=weight.dtype, device=weight.device)
    mixed, scores = ATTENTION(**given, out_proj_weight=identity, out_proj_bias=None)
    return RULES[functional.linear](rows, mixed, weight, bias), scores


_ATTENTION_ARGUMENTS = list(inspect.signature(ATTENTION).parameters)
_NORMS = (functional.batch_norm, functional.instance_norm, functional.group_norm)
RULES: dict[Callable[..., object], Callable[..., Data]] = {
    **{each: _dense(each) for each in DENSE_FUNCTIONS},
    **{each: _norm(each) for each in (*_NORMS, functional.layer_norm, functional.rms_norm)},
    **dict.fromkeys(
        (torch.mul, Tensor.mul, Tensor.__mul__, Tensor.__rmul__), _elementwise(multiply=True)
    ),
    **dict.fromkeys(
        (torch.add, Tensor.add, Tensor.__add__, Tensor.__radd__), _elementwise(multiply=False)
    ),
    ATTENTION: _attention,
}
