"""One exported network's outputs for all its draws, in one pass where that is right."""

import copy
from collections.abc import Mapping
from typing import Self

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .._data import Data, is_opaque, map_tensors, tensors_in
from .._foreign import BatchNorm, buffer_table, is_traced
from .._network import (
    Evaluation,
    Network,
    Runner,
    SideBySide,
    Varying,
    call_arguments,
    reaches_into,
)


class Passes(nn.Module):
    """A copy of a network, which holds what its ``count`` draws share, and a table of the rest.

    Draws can go side by side only if the network treats its rows alike and apart. Its layers can
    say that it does not, and the first call outside a tracer checks.
    """

    def __init__(
        self, network: Network, net: nn.Module, tables: Mapping[str, Tensor], count: int
    ) -> None:
        super().__init__()
        # Tensors that a layer has computed and kept, as weight_norm does, cannot be deep-copied.
        kept = tensors_in([list(vars(module).values()) for module in net.modules()])
        self.net = copy.deepcopy(net, {id(t): t.detach().clone() for t in kept if not t.is_leaf})
        self.net.zero_grad()
        if reaches_into(self.net, net):
            raise TypeError(
                "The network reaches its layers through a closure, which a copy of it cannot "
                "follow. Make that function a method or a module."
            )
        self.count, self.runner = count, Runner(copy.copy(network), self.net)
        factors = self.runner.factors_in(tables)
        own = {n for n, table in tables.items() if not (table == table[:1]).all()}
        for layer, sites in factors.items():  # A layer's factors go into its weight, or none do.
            if own & {*sites.values(), f"{layer}.weight".lstrip(".")}:
                own |= set(sites.values())
        self.runner.hold({name: table[0] for name, table in tables.items() if name not in own})
        self.keys = {name: f"table{i}" for i, name in enumerate(tables) if name in own}
        for name, key in self.keys.items():
            cast = name in self.runner.places
            self.register_buffer(
                key, self.runner.cast(name, tables[name]) if cast else tables[name]
            )
        self.factors = self.runner.factors_in(self.keys)
        late = all(network.roles.get(name) == "output" for name in own)
        self.ways = [True] * late + [False] * (not any(map(_mixes_rows, self.net.modules())))
        if any(isinstance(layer, torch.jit.ScriptModule) for layer in self.net.modules()):
            self.ways = []  # Its operations are hidden from the mode.
        self.checked: list[bool] = []

    def train(self, mode: bool = True) -> Self:
        """It stays in evaluation mode, but off the fused paths of torch's attention."""
        super().train(False)
        for layer in self.net.modules():
            if isinstance(layer, nn.MultiheadAttention):
                layer.training, layer.dropout = True, 0.0
            elif isinstance(layer, nn.TransformerEncoderLayer):
                layer.activation_relu_or_gelu = 0
        return self

    def tables(self) -> dict[str, Tensor]:
        """The values that differ between the draws, as [S, ...]."""
        return {name: buffer_table(self)[key] for name, key in self.keys.items()}

    def outputs(self, x: Data) -> tuple[list[Data], int]:
        """The network's outputs, and how many draws' rows each holds."""
        if self.keys and not torch.jit.is_tracing():
            for late in self.ways:
                output = self._side_by_side(x, late)
                if output is not None and late not in self.checked and not is_traced():
                    if not self._agrees(output, x):
                        self.ways = [way for way in self.ways if way != late]
                        continue
                    self.checked.append(late)
                if output is not None:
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
        private = Evaluation(self.runner.network, self.net, nn.Identity())
        with private.running():
            return [private.runner(draw, x) for draw in draws]

    def _side_by_side(self, x: Data, late: bool) -> Data:
        """None if it cannot be done for these inputs."""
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
            own = found[weight].values if weight in found else None
            found[weight] = Varying(own, {kind: tables[site] for kind, site in sites.items()})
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
