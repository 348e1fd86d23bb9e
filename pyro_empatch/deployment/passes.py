"""One exported network's outputs for all its draws, in one pass where that is right."""

import copy
import threading
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple, Self, cast

import torch
from torch import Tensor, nn

from .._core.foreign import buffer_table, is_traced
from .._core.tensors import Nest, map_tensors, tensors_in
from ..network.evaluation import Evaluation, reaches_into
from ..network.inputs import call_arguments, common_rows
from ..network.layers import copy_of
from ..network.runner import Runner, SiteMap
from ..network.tiling import TiledChain, can_tile, is_chain, only_outputs_vary, tiled_output

_TENSOR = "a tensor"


class _Private(NamedTuple):
    """One thread's shells of a module, made when its first ``table`` was this one."""

    table: Tensor
    evaluation: Evaluation
    chain: TiledChain | None


class _Shells(threading.local):
    def __init__(self) -> None:
        self.of = weakref.WeakKeyDictionary[nn.Module, _Private]()


_shells = _Shells()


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
        late = is_chain(self.net) or only_outputs_vary(self.runner, self.tables())
        tiles = bool(varying) and can_tile(self.runner, self.tables())
        self.ways = ([True, False] if late else [False]) if tiles else []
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

    def outputs(self, x: Nest) -> tuple[list[Nest], int]:
        """The network's outputs, and how many draws' rows each holds."""
        if not self.keys:
            args, kwargs = call_arguments(self.net, x)
            return [self.net(*args, **kwargs)] * self.count, 1
        if isinstance(x, Tensor) and not is_traced() and (chain := self._private().chain):
            is_checked = x.dim() and (True, x.shape[0] == 1) in self.checked and True in self.ways
            if is_checked and (tiled := chain(x)) is not None:
                return [tiled], self.count
        with self._private_runner() as runner:
            for late in self.ways:
                if (output := self._side_by_side(runner, x, late)) is not None:
                    return [output], self.count
            return self._in_turn(runner, x), 1

    @contextmanager
    def _private_runner(self) -> Iterator[Runner]:
        """A runner whose hooks and swaps no other thread meets. A tracer is alone anyway."""
        if is_traced():
            yield self.runner
            return
        private = self._private().evaluation
        with private.running():
            yield private.runner

    def _private(self) -> _Private:
        table, private = buffer_table(self)[next(iter(self.keys.values()))], _shells.of.get(self)
        if private is None or private.table is not table:  # A move replaces the module's buffers.
            shell, chain = self._shell(), None
            if self.ways and is_chain(self.net) and not shell.is_in_place:
                chain = TiledChain(self._shell().runner, self.tables())  # Its hooks stay on.
            private = _shells.of[self] = _Private(table, shell, chain)
        return private

    def _shell(self) -> Evaluation:
        return Evaluation(self.runner.site_map, self.net, nn.Identity())

    def _in_turn(self, runner: Runner, x: Nest) -> list[Nest]:
        tables = self.tables()
        draws = [{name: table[i] for name, table in tables.items()} for i in range(self.count)]
        return [runner(draw, x) for draw in draws]

    def _side_by_side(self, runner: Runner, x: Nest, late: bool) -> Nest:
        """The output of one pass over all draws, or None if these inputs rule that out."""
        if torch.compiler.is_dynamo_compiling():
            layout = map_tensors(lambda _: cast(Tensor, _TENSOR), x)
            if not self._can_go_side_by_side(late, layout, *tensors_in(x)):
                return None
        if is_traced():
            return tiled_output(runner, {}, self.tables(), x, late)
        return self._checked_output(runner, x, late)

    @torch.compiler.assume_constant_result
    def _can_go_side_by_side(self, late: bool, layout: object, *tensors: Tensor) -> bool:
        """Dynamo runs this on real inputs, since it cannot see a weight read without its layer."""
        private = self._shell()
        with torch.no_grad(), private.running():
            x = _filled(layout, iter(tensors))
            return self._checked_output(private.runner, x, late) is not None

    def _checked_output(self, runner: Runner, x: Nest, late: bool) -> Nest:
        try:
            output = tiled_output(runner, {}, self.tables(), x, late)
        except (RuntimeError, ValueError, IndexError):
            return None
        case = late, common_rows(x) == 1  # One row cannot show how a network treats several.
        if output is not None and case not in self.checked:
            if not self._agrees(output, runner, x):
                self.ways = [way for way in self.ways if way != late]
                return None
            self.checked.append(case)
        return output

    @torch.no_grad()
    def _agrees(self, output: Nest, runner: Runner, x: Nest) -> bool:
        """Whether the draws gave the same side by side as they do in turn."""
        outputs = [output, *self._in_turn(runner, x)]
        for together, *in_turn in zip(*map(tensors_in, outputs), strict=True):
            if together.dim() and together.is_floating_point() and together.numel():
                apart = torch.cat(in_turn)
                margin = torch.finfo(apart.dtype).eps ** 0.5 * apart.nan_to_num(0, 0, 0).abs().max()
                if together.shape != apart.shape or ((together - apart).abs() > margin).any():
                    return False
        return True


def _filled(layout: object, tensors: Iterator[Tensor]) -> Nest:
    """The nest ``layout``, with the ``tensors`` back in their places."""
    if isinstance(layout, Mapping):
        return {key: _filled(part, tensors) for key, part in layout.items()}
    if isinstance(layout, tuple | list):
        return tuple(_filled(part, tensors) for part in layout)
    return next(tensors) if layout == _TENSOR else cast(Nest, layout)
