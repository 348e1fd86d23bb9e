"""One exported network's outputs for all its draws, in one pass where that is right."""

import copy
from collections.abc import Mapping
from typing import Literal, Self

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional

from .._core.foreign import BatchNorm, buffer_table, has_hooks, is_traced, parameter_table
from .._core.tensors import Data, is_opaque, map_tensors, tensors_in
from ..network.evaluation import Evaluation, reaches_into
from ..network.inputs import call_arguments, common_rows
from ..network.layers import InputGain, copy_of
from ..network.rules import split_factor
from ..network.runner import Runner, SiteMap
from .side_by_side import SideBySide, Varying

_IDLE = (nn.Identity, nn.Dropout, nn.Flatten)
_ELEMENTWISE = (nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid, nn.Softplus)
_KNOWN = (nn.Sequential, nn.Linear, nn.BatchNorm1d, nn.LayerNorm, InputGain, *_IDLE, *_ELEMENTWISE)
Step = Literal["scale", "shift", "shared", "own", "norm", "call"]


class Passes(nn.Module):
    """A copy of a network, which holds what its ``count`` draws share, and a table of the rest.

    Draws can go side by side only if the network treats its rows alike and apart. Its layers can
    say that it does not, and the first calls outside a tracer, on one row and on several, check.
    """

    def __init__(
        self, site_map: SiteMap, net: nn.Module, tables: Mapping[str, Tensor], count: int
    ) -> None:
        super().__init__()
        self.net = copy_of(net)
        if reaches_into(self.net, net):
            raise TypeError(
                "The network reaches its layers through a closure, which a copy of it cannot "
                "follow. Make that function a method or a module."
            )
        self.count, self.runner = count, Runner(copy.copy(site_map), self.net)
        factors = self.runner.factors_in(tables)
        varying = {n for n, table in tables.items() if not (table == table[:1]).all()}
        for layer, sites in factors.items():  # A layer's factors go into its weight, or none do.
            if varying & {*sites.values(), f"{layer}.weight".lstrip(".")}:
                varying |= set(sites.values())
        self.runner.hold({name: table[0] for name, table in tables.items() if name not in varying})
        self.keys = {name: f"table{i}" for i, name in enumerate(tables) if name in varying}
        for name, key in self.keys.items():
            cast = name in self.runner.places
            self.register_buffer(
                key, self.runner.cast(name, tables[name]) if cast else tables[name]
            )
        self.factors = self.runner.factors_in(self.keys)
        late = all(site_map.roles.get(name) == "output" for name in varying)
        self.ways = [True] * late + [False] * (not any(map(_mixes_rows, self.net.modules())))
        if any(isinstance(layer, torch.jit.ScriptModule) for layer in self.net.modules()):
            self.ways = []  # Its operations are hidden from the mode.
        self.checked: list[tuple[bool, bool]] = []

    def train(self, mode: bool = True) -> Self:
        """It stays in evaluation mode, but off the fused paths of torch's attention."""
        super().train(False)
        for layer in self.net.modules():
            if isinstance(layer, nn.MultiheadAttention):
                layer.training, layer.dropout = True, 0.0
            elif isinstance(layer, nn.TransformerEncoderLayer):
                layer.activation_relu_or_gelu = 0
            elif isinstance(layer, nn.TransformerEncoder):
                layer.use_nested_tensor = False
        return self

    def tables(self) -> dict[str, Tensor]:
        """The values that differ between the draws, as [S, ...]."""
        return {name: buffer_table(self)[key] for name, key in self.keys.items()}

    def outputs(self, x: Data) -> tuple[list[Data], int]:
        """The network's outputs, and how many draws' rows each holds."""
        if self.keys:
            for late in self.ways:
                output = self._side_by_side(x, late)
                if output is None:
                    continue
                # One row cannot show how a network treats several.
                if not is_traced() and (case := (late, common_rows(x) == 1)) not in self.checked:
                    if not self._agrees(output, x):
                        self.ways = [way for way in self.ways if way != late]
                        continue
                    self.checked.append(case)
                return [output], self.count
        return self._in_turn(x), 1

    def _in_turn(self, x: Data) -> list[Data]:
        tables = self.tables()
        draws = [{name: table[i] for name, table in tables.items()} for i in range(self.count)]
        if not tables:
            args, kwargs = call_arguments(self.net, x)
            return [self.net(*args, **kwargs)] * self.count
        if is_traced():
            return [self.runner(draw, x) for draw in draws]
        private = Evaluation(self.runner.site_map, self.net, nn.Identity())
        with private.running():
            return [private.runner(draw, x) for draw in draws]

    def _side_by_side(self, x: Data, late: bool) -> Data:
        """The output of one pass over all draws, or None if these inputs rule that out."""
        lengths = [each.shape[0] for each in tensors_in(x) if each.dim()]
        if is_opaque(x) or not lengths or any(length != lengths[0] for length in lengths):
            return None
        if not late:
            x = map_tensors(lambda t: torch.cat([t] * self.count) if t.dim() else t, x)
        args, kwargs = call_arguments(self.net, x)
        mode = SideBySide(self._varying(), self.count, lengths[0], late)
        if is_traced():
            with mode:
                output = self.net(*args, **kwargs)
        else:
            try:  # A checkpointed layer would run again outside the mode, so it has to fail.
                with torch.autograd.graph.disable_saved_tensors_hooks(""), mode:
                    output = self.net(*args, **kwargs)
            except (RuntimeError, ValueError, IndexError):
                return None
        # Dynamo puts some of torch's functions in its graph without showing them to the mode.
        hidden = torch.compiler.is_dynamo_compiling() and len(mode.seen) < len(mode.varying)
        sizes = [each.shape[0] for each in tensors_in(output) if each.dim()]
        whole = any(statically_known_true(size == self.count * lengths[0]) for size in sizes)
        return output if whole and not (mode.failed or hidden) else None

    def _varying(self) -> dict[int, Varying]:
        tables, places, found = self.tables(), self.runner.places, {}
        for name, values in tables.items():
            for table, key in places.get(name, ()):
                found[id(table[key])] = Varying(values, {})
        for layer, sites in self.factors.items():
            weight = id(self.runner.modules[layer].weight)
            matrices = found[weight].values if weight in found else None
            found[weight] = Varying(matrices, {kind: tables[site] for kind, site in sites.items()})
        return found

    @torch.no_grad()
    def _agrees(self, output: Data, x: Data) -> bool:
        """Whether the draws gave the same side by side as they do in turn."""
        for together, *each in zip(*map(tensors_in, [output, *self._in_turn(x)]), strict=True):
            if together.dim() and together.is_floating_point() and together.numel():
                apart = torch.cat(each)
                margin = torch.finfo(apart.dtype).eps ** 0.5 * apart.nan_to_num(0, 0, 0).abs().max()
                if together.shape != apart.shape or ((together - apart).abs() > margin).any():
                    return False
        return True


def _mixes_rows(layer: nn.Module) -> bool:
    if isinstance(layer, BatchNorm):
        return layer.running_mean is None
    return not getattr(layer, "batch_first", True)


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
    """A fast path for a plain stack of dense layers, whose pass the general one would triple.

    For inputs [N, features]. From the first layer that varies, activations are [S, N, width].
    """

    def __init__(
        self, site_map: SiteMap, net: nn.Module, tables: Mapping[str, Tensor], count: int
    ) -> None:
        super().__init__(site_map, net, tables, count)
        self.flattens = isinstance(next(self.net.children(), None), nn.Flatten)
        self.steps: list[tuple[Step, nn.Module, str]] = []
        for name, layer in self.net.named_modules(remove_duplicate=False):
            if type(layer) in _ELEMENTWISE:
                self.steps.append(("call", layer, ""))
            elif type(layer) not in (nn.Sequential, *_IDLE):
                self._add(f"{name}.".lstrip("."), layer)

    def _add(self, prefix: str, layer: nn.Module) -> None:
        tables = self.tables()

        def value(name: str) -> Tensor | None:
            """[S, 1, width], or [width] if the draws share it."""
            table = tables.get(prefix + name)
            return getattr(layer, name, None) if table is None else table[:, None]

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

    def _vector(self, kind: Step, layer: nn.Module, value: Tensor | None) -> None:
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
