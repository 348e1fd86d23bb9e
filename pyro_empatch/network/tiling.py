"""Run several draws in one pass, on a batch that holds its rows once for each."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .._core.foreign import BatchNorm, has_hooks
from .._core.tensors import Nest, is_opaque, map_tensors, tensors_in
from .gains import split_factor
from .hooks import takes_hooks
from .runner import Runner

_MOST_MATRICES = 8
"""Inside a tiled batch, a matrix that varies gives every draw's outputs for every row."""
_ROW_WISE = ("activation", "dropout", "padding", "pooling")
"""Torch's modules of layers without weights that treat each row by itself, but for a softmax."""


class TiledRows:
    """A batch of one block of ``num_rows`` for each draw, whose values are the ``tables``' rows.

    If it is ``late``, it is one block until a layer varies. If a layer has not been able to give
    each block its values, the pass has ``failed``: an exception would derail a tracer.
    """

    tiled = True

    def __init__(self, tables: Mapping[str, Tensor], count: int, num_rows: int, late: bool) -> None:
        self.tables, self.count, self.num_rows, self.late = tables, count, num_rows, late
        self.differentiates, self.failed = torch.is_grad_enabled(), False

    def _is_one_block(self, x: Tensor) -> bool:
        return self.late and statically_known_true(x.shape[0] == self.num_rows)

    def holds(self, x: Tensor) -> bool:
        whole = self.count * self.num_rows
        if self.differentiates and not torch.is_grad_enabled():
            return False  # It is checkpointed, and would run again by itself.
        return self._is_one_block(x) or statically_known_true(x.shape[0] == whole)

    def blocks(self, x: Tensor) -> Tensor:
        return x[None] if self._is_one_block(x) else x.unflatten(0, (self.count, self.num_rows))

    def rows(self, name: str) -> Tensor:
        return self.tables[name]

    def scales(self, name: str) -> Tensor:
        return 1 + self.tables[name]

    def table(self, name: str) -> Tensor:
        return self.tables[name]

    def choose(self, name: str, outputs: Tensor, axis: int) -> Tensor:
        every = self.blocks(outputs.unflatten(axis, (self.count, -1)))
        own = [every[draw % len(every)].select(axis, draw) for draw in range(self.count)]
        return torch.cat(own)

    def record(self, name: str, by_row: bool) -> None:
        self.failed = self.failed or not by_row


def tiled_output(
    runner: Runner, shared: Mapping[str, Tensor], tables: Mapping[str, Tensor], x: Nest, late: bool
) -> Nest:
    """The output for all draws of ``tables`` [S, ...], as S blocks of rows; or None if it fails."""
    lengths = [tensor.shape[0] for tensor in tensors_in(x) if tensor.dim()]
    if is_opaque(x) or not lengths or any(length != lengths[0] for length in lengths):
        return None
    count = len(next(iter(tables.values())))
    rows = TiledRows(tables, count, lengths[0], late)
    if not late:
        x = map_tensors(lambda t: torch.cat([t] * count) if t.dim() else t, x)
    values = {**shared, **{name: table[0] for name, table in tables.items()}}
    output = runner(values, x, dict.fromkeys(tables, rows))
    sizes = [tensor.shape[0] for tensor in tensors_in(output) if tensor.dim()]
    whole = any(statically_known_true(size == count * lengths[0]) for size in sizes)
    return output if whole and not rows.failed else None


class TiledChain:
    """``tiled_output`` for a private chain, which keeps its hooks from one call to the next.

    Putting them on and off would take most of a small network's time.
    """

    def __init__(self, runner: Runner, tables: Mapping[str, Tensor]) -> None:
        self._net, self._rows = (
            runner.net,
            TiledRows(tables, len(next(iter(tables.values()))), 0, True),
        )
        runner.install(
            {k: table[0] for k, table in tables.items()}, dict.fromkeys(tables, self._rows)
        )

    def __call__(self, x: Tensor) -> Tensor | None:
        rows = self._rows
        rows.num_rows, rows.differentiates, rows.failed = x.shape[0], False, False
        output = self._net(x)
        return None if rows.failed or output.shape[0] != rows.count * rows.num_rows else output


def can_tile(runner: Runner, tables: Mapping[str, Tensor]) -> bool:
    """Whether the network's layers allow one pass, at no more cost than a pass for each draw."""
    roles, layers = runner.site_map.roles, runner.modules.values()
    factors = runner.factors_in(tables)
    if any("left" in kinds for kinds in factors.values()) or any(map(_mixes_rows, layers)):
        return False
    if not all(name in roles or split_factor(name) for name in tables):  # Running statistics vary.
        return False
    if not all(takes_hooks(runner.modules[name.rpartition(".")[0]]) for name in tables):
        return False
    matrices = [name for name, table in tables.items() if table.dim() > 2 and name in roles]
    few = all(roles[name] != "other" and len(tables[name]) <= _MOST_MATRICES for name in matrices)
    return few or only_outputs_vary(runner, tables)


def only_outputs_vary(runner: Runner, tables: Mapping[str, Tensor]) -> bool:
    return all(runner.site_map.roles.get(name) == "output" for name in tables)


def is_chain(net: nn.Module) -> bool:
    """Whether it is a stack of torch's own layers, each of which treats every row by itself."""
    return all(_is_link(layer) and not has_hooks(layer) for layer in net.modules())


def _is_link(layer: nn.Module) -> bool:
    kind = type(layer)
    if "forward" in vars(layer) or _mixes_rows(layer):
        return False
    if kind is nn.Flatten:
        return vars(layer)["start_dim"] > 0
    library, _, module = kind.__module__.rpartition(".")
    row_wise = library == "torch.nn.modules" and module in _ROW_WISE
    if row_wise and kind is not nn.MultiheadAttention:
        return vars(layer).get("dim", 1) in (1, -1)
    return kind in (nn.Sequential, nn.Identity) or takes_hooks(layer)


def _mixes_rows(layer: nn.Module) -> bool:
    if isinstance(layer, BatchNorm):
        return layer.running_mean is None
    return isinstance(layer, torch.jit.ScriptModule) or not getattr(layer, "batch_first", True)
