"""``Network`` holds names. Bound to the modules that bear them now, it gives a ``Runner``."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack

import torch
from pyro.nn import PyroModule
from torch import Tensor, nn

from .._data import GLOBAL_STATE, Data, Placement, tensors_in
from .._family import Draw, RowDraws
from .._foreign import (
    BatchNorm,
    Table,
    TrackingNorm,
    buffer_table,
    own_params_hidden,
    parameter_table,
)
from .inputs import call_arguments
from .layers import lone_rows_allowed
from .per_example import PerExample
from .selection import Weight

Place = tuple[Table, str]


class Network:
    """``passes`` counts the runs that trained the running statistics."""

    def __init__(self, sites: Sequence[Weight], output_layers: Sequence[str]) -> None:
        self.shapes = {weight.name: weight.value.shape for weight in sites}
        self.roles = {weight.name: weight.role for weight in sites}
        self.aliases = {weight.name: weight.aliases for weight in sites}
        self.output_layers, self.passes = tuple(output_layers), 0


class Runner:
    """The network as it is now. Keep one only while nobody can replace a layer."""

    def __init__(self, network: Network, net: nn.Module) -> None:
        self.network, self.net = network, net
        self.modules = dict(net.named_modules())
        self.norms = {n: m for n, m in self.modules.items() if isinstance(m, TrackingNorm)}
        self.pyro_modules = [m for m in self.modules.values() if isinstance(m, PyroModule)]
        found, self.statistics = _places(self.modules), _places(self.norms, buffers=True)
        tensors = {name: table[key] for name, (table, key) in found.items()}
        names: dict[Tensor, list[str]] = {}
        for name, tensor in tensors.items():
            names.setdefault(tensor, []).append(name)
        self.places = {name: [place] for name, place in self.statistics.items()}
        checks = not torch.jit.is_tracing()  # The tracer would record every shape that is read.
        for site, shape in network.shapes.items():
            aliases = network.aliases[site]
            for alias in aliases:
                if alias not in tensors or (checks and tensors[alias].shape != shape):
                    raise ValueError(_changed(alias, shape, tensors.get(alias)))
            tied = [name for alias in aliases for name in names.pop(tensors[alias], [alias])]
            self.places[site] = [found[name] for name in tied]
        self.points = {name: tensors[name] for name in sorted(own[0] for own in names.values())}
        first = next((tensor for tensor in tensors.values() if tensor.is_floating_point()), None)
        self.placement = Placement(None, torch.get_default_dtype())
        if first is not None:
            self.placement = Placement(first.device, first.dtype)

    @property
    def batch_norms(self) -> list[BatchNorm]:
        return [layer for layer in self.norms.values() if isinstance(layer, BatchNorm)]

    def trainable_points(self) -> list[Tensor]:
        return [point for point in self.points.values() if point.requires_grad]

    def buffers(self) -> dict[str, Tensor]:
        """The running statistics."""
        return {name: table[key] for name, (table, key) in self.statistics.items()}

    def batches_seen(self) -> int:
        return max(
            (int(n) for n in self.buffers().values() if not n.is_floating_point()), default=0
        )

    def weight(self, site: str) -> Weight:
        module = self.modules[site.rpartition(".")[0]]
        return Weight(site, module, self.network.roles[site], self.network.aliases[site])

    def rows_of(self, draw: Draw, x: Data) -> RowDraws | None:
        """The components of ``x``'s rows, if ``draw`` is to differ between them."""
        return RowDraws(draw, _num_rows(x)) if draw.by_row and self.net.training else None

    def __call__(
        self, values: Mapping[str, Tensor], x: Data, rows: Mapping[str, RowDraws] | None = None
    ) -> Data:
        """The output with ``values`` in place of the sites, or of any running statistics.

        Those are tracked only for weights that are being trained, so that set-up runs,
        ``evaluate_loss`` and ``Predictive`` leave them alone.
        """
        swaps = []
        if self.statistics and any(layer.training for layer in self.norms.values()):
            learning = not values or any(value.requires_grad for value in values.values())
            if not (learning and torch.is_grad_enabled()):
                values = {name: t.clone() for name, t in self.buffers().items()} | dict(values)
            elif not torch.compiler.is_compiling():
                self.network.passes += 1
        for name, value in values.items():
            if rows and name in rows:
                value = PerExample.wrap(name, value, rows[name])
            swaps += [(place, value) for place in self.places[name]]
        args, kwargs = call_arguments(self.net, x)
        lone = _num_rows(x) == 1
        if not lone and not self.pyro_modules:
            return call_with(self.net, swaps, args, kwargs)
        with ExitStack() as stack:
            if lone:
                stack.enter_context(lone_rows_allowed(self.batch_norms))
            if self.pyro_modules:
                stack.enter_context(GLOBAL_STATE)
                stack.enter_context(own_params_hidden(self.pyro_modules))
            return call_with(self.net, swaps, args, kwargs)


def call_with(
    module: nn.Module, swaps: Sequence[tuple[Place, Tensor]], args: Data, kwargs: Data
) -> Data:
    """``torch.func.functional_call``, less its checks, which cost a small network's whole pass."""
    originals = [table[key] for (table, key), _ in swaps]
    try:
        for (table, key), value in swaps:
            table[key] = value
        return module(*args, **kwargs)
    finally:
        for ((table, key), _), original in zip(swaps, originals, strict=True):
            table[key] = original


def _places(modules: Mapping[str, nn.Module], *, buffers: bool = False) -> dict[str, Place]:
    places = {}
    for layer, module in modules.items():
        table = buffer_table(module) if buffers else parameter_table(module)
        for key, tensor in table.items():
            if tensor is not None:
                places[f"{layer}.{key}" if layer else key] = table, key
    return places


def _num_rows(x: Data) -> int:
    return (x if isinstance(x, Tensor) else next(tensors_in(x))).shape[0]


def _changed(name: str, shape: torch.Size, now: Tensor | None) -> str:
    what = "is gone" if now is None else f"now has shape {tuple(now.shape)}"
    return (
        f"The layer {name.rpartition('.')[0]!r} has changed since lift: its site {name!r}, of "
        f"shape {tuple(shape)}, {what}. Change the network first, and then lift it."
    )
