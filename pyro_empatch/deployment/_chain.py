"""A plain stack of dense layers, whose pass is so short that the general way would triple it."""

from collections.abc import Mapping
from typing import Literal

from torch import Tensor, nn
from torch.nn import functional

from .._data import Data
from .._foreign import buffer_table, has_hooks, parameter_table
from .._network import InputGain, Network, split_factor
from ._passes import Passes

_IDLE = (nn.Identity, nn.Dropout, nn.Flatten)
_ELEMENTWISE = (nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid, nn.Softplus)
_KNOWN = (nn.Sequential, nn.Linear, nn.BatchNorm1d, nn.LayerNorm, InputGain, *_IDLE, *_ELEMENTWISE)
Kind = Literal["scale", "shift", "shared", "own", "norm", "call"]


def is_chain(net: nn.Module, tables: Mapping[str, Tensor]) -> bool:
    def is_plain(layer: nn.Module) -> bool:
        return (
            type(layer) in _KNOWN
            and not (has_hooks(layer) or "forward" in vars(layer))
            and getattr(layer, "running_mean", True) is not None
            and (getattr(layer, "start_dim", 1), getattr(layer, "end_dim", -1)) == (1, -1)
            and len(getattr(layer, "normalized_shape", [1])) == 1
        )

    untied = len(list(net.parameters())) == len(list(net.named_parameters(remove_duplicate=False)))
    low_rank = any((split_factor(name) or ("", ""))[1] == "left" for name in tables)
    return untied and not low_rank and all(map(is_plain, net.modules()))


class Chain(Passes):
    """For inputs [N, features]. From the first layer that varies, activations are [S, N, width]."""

    def __init__(
        self, network: Network, net: nn.Module, tables: Mapping[str, Tensor], count: int
    ) -> None:
        super().__init__(network, net, tables, count)
        self.flattens = isinstance(next(self.net.children(), None), nn.Flatten)
        self.steps: list[tuple[Kind, nn.Module, str]] = []
        for name, layer in self.net.named_modules(remove_duplicate=False):
            if type(layer) in _ELEMENTWISE:
                self.steps.append(("call", layer, ""))
            elif type(layer) not in (nn.Sequential, *_IDLE):
                self._add(f"{name}.".lstrip("."), layer)

    def _add(self, prefix: str, layer: nn.Module) -> None:
        tables = self.tables()

        def value(name: str) -> Tensor | None:
            """[S, 1, width], or [width] if the draws share it."""
            own = tables.get(prefix + name)
            return getattr(layer, name, None) if own is None else own[:, None]

        gain, shift = value("weight"), value("bias")
        if isinstance(layer, nn.Linear):
            before, after = (tables.get(f"{prefix}_{side}_gain") for side in ("in", "out"))
            self._vector("scale", layer, None if before is None else 1 + before[:, None])
            key = self.keys.get(f"{prefix}weight")
            self.steps.append(("own" if key else "shared", layer, key or ""))
            gain = None if after is None else 1 + after[:, None]
        elif isinstance(layer, nn.LayerNorm):
            self.steps.append(("norm", layer, ""))
        elif isinstance(layer, nn.BatchNorm1d):
            mean, variance = value("running_mean"), value("running_var")
            assert mean is not None and variance is not None
            gain = (variance + layer.eps).rsqrt() * (1 if gain is None else gain)
            shift = (0 if shift is None else shift) - mean * gain
        self._vector("scale", layer, gain)
        self._vector("shift", layer, shift)

    def _vector(self, kind: Kind, layer: nn.Module, value: Tensor | None) -> None:
        if value is not None:
            key = f"step{len(self.steps)}"
            self.register_buffer(key, value.detach().to(self.runner.placement.dtype, copy=True))
            self.steps.append((kind, layer, key))

    def outputs(self, x: Data) -> tuple[list[Data], int]:
        if self.flattens and isinstance(x, Tensor) and x.dim() > 2:
            x = x.flatten(1)
        if not (isinstance(x, Tensor) and x.dim() == 2 and self.keys):
            return super().outputs(x)
        held = buffer_table(self)
        for kind, layer, key in self.steps:
            if kind == "scale":
                x = x * held[key]
            elif kind == "shift":
                x = x + held[key]
            elif kind == "shared":
                x = functional.linear(x, parameter_table(layer)["weight"])
            elif kind == "own":
                x = x @ held[key].mT if x.dim() == 2 else x.bmm(held[key].mT)
            elif kind == "norm":
                x = functional.layer_norm(x, x.shape[-1:], eps=vars(layer)["eps"])
            else:
                x = layer.forward(x)
        return [x.flatten(0, 1)], self.count
