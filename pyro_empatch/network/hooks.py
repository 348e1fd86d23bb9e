"""Module hooks that give each row of a batch its own draw, inside the user's unchanged network.

Before a layer runs, one hook scales its inputs by the rows' gains, and hides the weights that vary.
After it, another applies each row's own. Code that reads such a weight without calling its layer,
as ``nn.MultiheadAttention`` reads its ``out_proj``, gets the one draw that the batch shares.
"""

from collections.abc import Mapping
from typing import Protocol

import torch
from torch import Tensor, nn

from .._core.foreign import (
    PARAMETERS,
    Swaps,
    Table,
    children,
    hook_swaps,
    is_traced,
    parameter_table,
    recompute_saved_input,
)
from .gains import DENSE_LAYERS, compose
from .layers import InputGain

_NORMS = (nn.BatchNorm1d, nn.SyncBatchNorm, nn.InstanceNorm1d, nn.GroupNorm)
_FEATURES_LAST = (nn.Linear, nn.LayerNorm, nn.RMSNorm, InputGain)
_KNOWN_FORWARDS = tuple(kind.forward for kind in (*DENSE_LAYERS, *_NORMS, *_FEATURES_LAST))
_LARGE_INPUT = 2**19
"""Smaller inputs are not worth the time that saving their memory takes."""


class RowValues(Protocol):
    """How a batch's rows come by their values. R counts the rows, or their blocks if ``tiled``."""

    tiled: bool

    def holds(self, x: Tensor) -> bool:
        """Whether the first dimension of ``x`` is the batch."""

    def rows(self, name: str) -> Tensor:
        """A small site's values, [R, ...]."""

    def scales(self, name: str) -> Tensor:
        """1 plus a gain's values, [R, C]."""

    def table(self, name: str) -> Tensor | None:
        """A matrix's K values, or None if a row's is not made of whole rows of those."""

    def choose(self, name: str, outputs: Tensor, axis: int) -> Tensor:
        """Each row's own ``outputs``, of the K that the ``table`` gave along ``axis``."""

    def blocks(self, x: Tensor) -> Tensor:
        """A ``tiled`` batch as [R or 1, rows, ...]."""

    def record(self, name: str, by_row: bool) -> None:
        """Note whether a site was used by row, or as the batch's shared draw."""


def takes_hooks(layer: nn.Module) -> bool:
    """Whether it is known what the layer does with its weight and its bias."""
    stock = type(layer).forward in _KNOWN_FORWARDS and "forward" not in vars(layer)
    names = list(parameter_table(layer))
    return stock and names in (["weight"], ["weight", "bias"]) and not children(layer)


class _SharedDraw(dict[str, Tensor]):
    """A layer's weights as other code finds them. Gains go into the matrix only if it is read."""

    factors: Mapping[str, Tensor]
    was_read = False

    def __getitem__(self, key: str) -> Tensor:
        value, self.was_read = super().__getitem__(key), True
        return compose(value, self.factors) if key == "weight" else value


class LayerHooks:
    """The hooks round one layer, for one pass of its network.

    ``weights`` and ``factors`` are the batch's shared draw, by kind. ``sites`` names those kinds
    that vary between the ``rows``. Without rows, the hooks only spare a copy of a large matrix.
    """

    def __init__(
        self,
        layer: nn.Module,
        weights: Table,
        factors: Mapping[str, Tensor],
        sites: Mapping[str, str],
        rows: RowValues | None,
    ) -> None:
        self.layer, self.weights, self.factors = layer, weights, factors
        self.sites, self.rows = sites, rows
        self._last, self._dense = isinstance(layer, _FEATURES_LAST), isinstance(layer, DENSE_LAYERS)
        self._ends_by_row = "weight" in sites or "bias" in sites or "out_gain" in factors
        self._was_called = self._by_row = False
        self._scaled: tuple[Tensor, Tensor, Tensor] | None = None
        self._shared = _SharedDraw(weights)
        self._shared.factors = factors
        if torch.compiler.is_dynamo_compiling():  # It reads the entry itself, and drops dead code.
            self._shared["weight"] = compose(weights["weight"], factors)

    def swaps(self) -> Swaps:
        """What puts the hooks on the layer."""
        shared = (vars(self.layer), PARAMETERS), self._shared
        return [shared, *hook_swaps(self.layer, self._before, self._after)]

    def swaps_for_attention(self, attention: nn.Module) -> Swaps:
        """What makes ``attention`` call this layer, its ``out_proj``, rather than read it."""

        def before(*_: object) -> None:
            like = self.weights["weight"]
            identity = torch.eye(len(like), dtype=like.dtype, device=like.device)
            vars(self.layer)[PARAMETERS] = {"weight": identity, "bias": like.new_zeros(len(like))}

        def after(_: nn.Module, __: object, outputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            vars(self.layer)[PARAMETERS] = self._shared
            return (self.layer(outputs[0]), *outputs[1:])

        return hook_swaps(attention, before, after)

    def finish(self) -> None:
        """Tell the rows if the pass has used the weights without the hooks."""
        if (
            self._shared.was_read
            and self.rows is not None
            and (self.rows.tiled or not self._was_called)
        ):
            for kind, site in self.sites.items():
                if self.rows.tiled or kind not in self.factors:
                    self.rows.record(site, False)

    def _before(self, layer: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
        rows = self.rows
        weights: Mapping[str, Tensor | None] = self.weights
        self._was_called, self._by_row = True, bool(args) and self._takes_rows(args[0])
        if self._by_row and rows is not None and "weight" in self.sites:
            weight = self._weight_of_the_call(rows)
            self._by_row = weight is not None or not self._dense
            weights = {**weights, "weight": weight}
        if rows is not None:
            for site in self.sites.values():
                rows.record(site, self._by_row)
        if not self._by_row:
            return None
        if self._ends_by_row and "bias" in weights:
            weights = {**weights, "bias": None}
        vars(layer)[PARAMETERS] = weights
        if (scale := self._scale("in_gain")) is None:
            return None
        x = args[0]
        scaled = self._affine(x, scale, None)
        if not self._last and rows is not None and not is_traced() and x.numel() > _LARGE_INPUT:
            self._scaled = scaled, x.detach(), scale.detach()
        return (scaled, *args[1:])

    def _after(self, layer: nn.Module, _: object, output: Tensor) -> Tensor | None:
        vars(layer)[PARAMETERS] = self._shared
        if self._scaled is not None:
            (scaled, x, scale), self._scaled = self._scaled, None
            recompute_saved_input(output, scaled, lambda: x * _aligned(scale, x, False))
        if not (self._by_row and self._ends_by_row):
            return None
        gain, rows, site = self._scale("out_gain"), self.rows, self.sites.get("weight")
        if rows is not None and site is not None and self._dense:
            output = rows.choose(site, output, output.dim() - 1 if self._last else 1)
        elif rows is not None and site is not None:
            gain = rows.rows(site)
        if rows is not None and "bias" in self.sites:
            return self._affine(output, gain, rows.rows(self.sites["bias"]))
        bias = self.weights.get("bias")
        return self._affine(output, gain, None if bias is None else bias[None])

    def _takes_rows(self, x: Tensor) -> bool:
        weight = self.weights["weight"]
        features = weight.dim() - self._dense
        if not isinstance(x, Tensor) or x.is_nested or x.dim() <= features:
            return False
        return x.numel() < weight.numel() if self.rows is None else self.rows.holds(x)

    def _weight_of_the_call(self, rows: RowValues) -> Tensor | None:
        """All K matrices as one, so that one call gives every component's outputs; or no gain."""
        weight = self.weights["weight"]
        if not self._dense:
            return torch.ones_like(weight) if isinstance(self.layer, InputGain) else None
        table = rows.table(self.sites["weight"])
        if table is None or getattr(self.layer, "groups", 1) != 1:  # Groups would mix them.
            return None
        return table.to(weight.dtype).flatten(0, 1)

    def _scale(self, kind: str) -> Tensor | None:
        if self.rows is not None and kind in self.sites:
            return self.rows.scales(self.sites[kind])
        return 1 + self.factors[kind][None] if kind in self.factors else None

    def _affine(self, x: Tensor, gain: Tensor | None, shift: Tensor | None) -> Tensor:
        """x · gain + shift, for values [R or 1, ...] along the layer's features."""
        tiled = self.rows is not None and self.rows.tiled
        y = self.rows.blocks(x) if self.rows is not None and tiled else x
        if gain is not None:
            gain = _aligned(gain, x, self._last)
            y = y * (gain[:, None] if tiled else gain)
        if shift is not None:
            shift = _aligned(shift, x, self._last)
            y = y + (shift[:, None] if tiled else shift)
        return y.flatten(0, 1) if tiled else y


def _aligned(values: Tensor, x: Tensor, last: bool) -> Tensor:
    """``values`` [R, ...] shaped for the last dimensions of ``x``, or for its channels."""
    values = values if values.dtype == x.dtype else values.to(x.dtype)
    if not (ones := (1,) * (x.dim() - values.dim())):
        return values
    return values.view(values.shape[:1] + ones + values.shape[1:] if last else values.shape + ones)
