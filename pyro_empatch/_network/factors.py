"""Sites that scale or mix a layer's channels, and so give each component its own weight matrix.

    W_k = diag(1 + out_gain_k) · W · (I + left_k · right_k) · diag(1 + in_gain_k)

They are zero in the user's own network, and no parameters of it. The gains are the rank-1
factors of BatchEnsemble (Wen, Tran and Ba, 2020).
"""

from collections.abc import Callable, Mapping
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from .._data import Data, map_tensors
from .._family import RowDraws
from .._foreign import parameter_table
from .per_example import PerExample, call_layer, is_batch, scale_rows, shift_rows
from .scaling import ScaledConvolution, can_fuse

Gains = Literal["auto", "inputs", "outputs", "both", None]
_KINDS = ("in_gain", "out_gain", "left", "right")
_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_OPERATIONS = (functional.linear, functional.conv1d, functional.conv2d, functional.conv3d)
_VIEWS = ("T", "mT", "H", "mH", "data", "real")


def split_factor(name: str) -> tuple[str, str] | None:
    """The layer and the kind, if ``name`` is a factor's."""
    layer, _, kind = name.rpartition(".")
    return (layer, kind[1:]) if kind[:1] == "_" and kind[1:] in _KINDS else None


def takes_factors(layer: nn.Module | None) -> bool:
    if not isinstance(layer, _LAYERS) or getattr(layer, "groups", 1) != 1:
        return False
    weight = parameter_table(layer).get("weight")
    return weight is not None and weight.dtype.is_floating_point


def factor_shape(layer: nn.Module, kind: str, rank: int) -> torch.Size:
    unit = "features" if isinstance(layer, nn.Linear) else "channels"
    inputs, outputs = (getattr(layer, f"{side}_{unit}") for side in ("in", "out"))
    shapes = (inputs,), (outputs,), (inputs, rank), (rank, inputs)
    return torch.Size(shapes[_KINDS.index(kind)])


def list_factors(net: nn.Module, gains: Gains, rank: int) -> dict[str, torch.Size]:
    """The factors of every linear and convolution layer whose weight is not tied.

    The first layer's inputs are the data, which nothing has yet made redundant, so they get none.
    """
    wanted = gains in ("inputs", "both"), gains in ("outputs", "both"), rank > 0, rank > 0
    uses: dict[Tensor, int] = {}
    for module in net.modules():
        for own in module.parameters(recurse=False):
            uses[own] = uses.get(own, 0) + 1
    found, first = {}, True
    for name, layer in net.named_modules():
        weight = parameter_table(layer).get("weight")
        # Quantised and sharded weights are subclasses, whose arithmetic is their own.
        if takes_factors(layer) and type(weight) is nn.Parameter and uses[weight] == 1:
            for kind, on in zip(_KINDS, wanted, strict=True):
                if on and (kind == "out_gain" or not first):
                    found[f"{name}._{kind}".lstrip(".")] = factor_shape(layer, kind, rank)
        first &= not any(each.dim() > 1 for each in layer.parameters(recurse=False))
    return found


def compose(weight: Tensor, factors: Mapping[str, Tensor]) -> Tensor:
    """W_k, from one component's factors by kind."""
    kernel, own = (1,) * (weight.dim() - 2), {k: v.to(weight.dtype) for k, v in factors.items()}
    if "left" in own:
        mixed = weight.movedim(1, -1) @ own["left"] @ own["right"]
        weight = weight + mixed.movedim(-1, 1)
    if "in_gain" in own:
        weight = weight * (1 + own["in_gain"]).view(-1, *kernel)
    if "out_gain" in own:
        weight = weight * (1 + own["out_gain"]).view(-1, 1, *kernel)
    return weight


class Factored(Tensor):
    """A weight that applies each row's own factors to a layer's inputs and outputs.

    Any other operation on it sees the matrix of the draw that the whole batch shares. Without
    ``draws``, the rows share that draw, which is applied so wherever they are smaller than it.
    """

    own: Tensor
    sites: Mapping[str, str]
    values: Mapping[str, Tensor]  # type: ignore[assignment]
    draws: RowDraws | None

    @staticmethod
    def wrap(
        plain: Tensor,
        weight: Tensor,
        sites: Mapping[str, str],
        values: Mapping[str, Tensor],
        draws: RowDraws | None,
    ) -> "Factored":
        """``weight`` may itself differ by row; ``plain`` is its shared value."""
        wrapped = plain.as_subclass(Factored)
        wrapped.own, wrapped.sites, wrapped.values, wrapped.draws = weight, sites, values, draws
        return wrapped

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Data], types: object, args: Data = (), kwargs: Data = None
    ) -> Data:
        if func in _OPERATIONS and not kwargs and isinstance(weight := args[1], Factored):
            if weight._takes_rows(args[0]):
                return weight._by_row(func, args[0], *args[2:])
        elif func.__name__ == "__get__" and func.__self__.__name__ not in _VIEWS:  # type: ignore[attr-defined]
            return func(args[0].own)  # Only its shape, type or the like.
        args, kwargs = map_tensors(_composed, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _takes_rows(self, x: Tensor) -> bool:
        if self.draws is None:
            return x.dim() >= self.own.dim() and x.numel() < self.own.numel()
        by_row = is_batch(x, self.draws.num_rows, max(self.own.dim() - 1, 1))
        for site in self.sites.values():
            if self.draws.draw.index.shape[-1] == 1:  # Joint, so all layers must agree.
                self.draws.record(site, by_row)
        return by_row

    def _by_row(
        self, layer: Callable[..., Tensor], x: Tensor, bias: Tensor | None = None, *rest: object
    ) -> Tensor:
        last, draws = layer is functional.linear, self.draws
        rows = {}
        for kind, site in self.sites.items():
            if draws is None:
                rows[kind] = self.values[kind][None] + kind.endswith("gain")
            else:
                rows[kind] = draws.scales(site) if kind.endswith("gain") else draws.rows(site)
        if draws and rows.keys() == {"in_gain"} and not last and can_fuse(x, self.own, rest):
            shared = None if isinstance(bias, PerExample) else bias
            y = ScaledConvolution.apply(x, rows["in_gain"], self.own, shared, layer, *rest)
            return y if bias is None or bias is shared else shift_rows(y, bias, last=False)
        if "in_gain" in rows:
            x = scale_rows(x, rows["in_gain"], last=last)
        if "left" in rows:
            flat = x.flatten(1, -2) if last and x.dim() > 2 else x[:, None] if last else None
            flat = x.flatten(2).mT if flat is None else flat  # [rows, positions, channels]
            mixed = flat @ rows["right"].to(x.dtype).mT @ rows["left"].to(x.dtype).mT
            x = x + (mixed if last else mixed.mT).reshape(x.shape)
        if "out_gain" not in rows:
            return call_layer(layer, x, self.own, bias, *rest)
        y = scale_rows(call_layer(layer, x, self.own, None, *rest), rows["out_gain"], last=last)
        return y if bias is None else shift_rows(y, bias, last=last)


def _composed(tensor: Tensor) -> Tensor:
    return compose(tensor.own, tensor.values) if isinstance(tensor, Factored) else tensor
