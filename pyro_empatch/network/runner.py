"""Run a network with other values in place of its sites, forward and backward."""

import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

import torch
from pyro.nn import PyroModule
from torch import Tensor, nn

from .._core.foreign import (
    BatchNorm,
    Place,
    Swaps,
    TrackingNorm,
    after_backward,
    buffer_table,
    has_forward_hooks,
    has_hooks,
    is_compiled,
    is_traced,
    parameter_table,
    params_hidden,
)
from .._core.processes import GLOBAL_STATE
from .._core.tensors import Nest, Placement, tensors_in
from .gains import compose, factor_shape, split_factor, takes_factors
from .hooks import LayerHooks, RowValues, takes_hooks
from .inputs import call_arguments, common_rows
from .layers import InputGain, lone_rows_allowed
from .selection import Weight

_LARGE = 2**15
"""A draw's gains go into a smaller matrix at once, which costs less than hooks do."""
_COMPILES_HOOKS = torch.__version__ >= "2.13"
"""Earlier compilers cannot follow hooks that last for one call."""


@contextmanager
def swapped(swaps: Swaps) -> Iterator[None]:
    """Swap tensors in as ``functional_call`` does. Its checks cost a small network's whole pass."""
    originals = _exchange(swaps)
    try:
        yield
    finally:
        _exchange(originals)


def _exchange(swaps: Swaps) -> Swaps:
    originals = [(place, place[0][place[1]]) for place, _ in swaps]
    for (table, key), value in swaps:
        table[key] = value
    return originals


_in_backward: weakref.WeakKeyDictionary[nn.Module, weakref.finalize] = weakref.WeakKeyDictionary()


class _Pass:
    """The swaps of one backward pass, undone when autograd's task ends or fails."""

    def __init__(self, swaps: Swaps) -> None:
        self.undo = weakref.finalize(self, _exchange, _exchange(swaps))

    def end(self) -> None:
        self.undo()


def swap_again_in_backward(net: nn.Module, swaps: Swaps, output: Nest) -> None:
    """Make the swaps again in the backward pass, where checkpointed layers run again.

    Autograd finishes a later pass of the network before it starts on an earlier one.
    """

    def begin(_: Tensor) -> None:
        if net in _in_backward:
            _in_backward[net]()
        current = _Pass(swaps)
        _in_backward[net] = current.undo
        after_backward(current.end)

    plain = isinstance(output, Tensor | Mapping | tuple | list)
    for tensor in tensors_in(output if plain else getattr(output, "__dict__", ())):
        if tensor.grad_fn is not None and torch.is_grad_enabled():
            tensor.register_hook(begin)


class SiteMap:
    """Which of a network's weights are sites, by name.

    ``is_usual`` says that the sites are the default patch, and not the user's own choice.
    ``factors`` are those that any guide has made for it.
    """

    def __init__(
        self, sites: Sequence[Weight], output_layers: Sequence[str], is_usual: bool
    ) -> None:
        self.is_usual = is_usual
        self.factors: dict[str, tuple[int, ...]] = {}
        self.shapes = {weight.name: weight.value.shape for weight in sites}
        self.roles = {weight.name: weight.role for weight in sites}
        self.aliases = {weight.name: weight.aliases for weight in sites}
        self.output_layers = tuple(output_layers)

    @property
    def has_hidden_sites(self) -> bool:
        return any(role != "output" for role in self.roles.values())


class Runner:
    """The network as it is now. Keep one only while nobody can replace a layer."""

    def __init__(self, site_map: SiteMap, net: nn.Module) -> None:
        self.site_map, self.net = site_map, net
        self.modules = dict(net.named_modules())
        self.norms = {n: m for n, m in self.modules.items() if isinstance(m, TrackingNorm)}
        self.pyro_modules = [m for m in self.modules.values() if isinstance(m, PyroModule)]
        self._encoders = [m for m in self.modules.values() if isinstance(m, nn.TransformerEncoder)]
        self._is_compiled = any(map(is_compiled, self.modules.values()))
        # Only code other than torch's own layers can checkpoint activations.
        self.may_run_again = not all(map(_is_stock, self.modules.values()))
        parameter_places, self.statistics = _places(self.modules), _places(self.norms, buffers=True)
        tensors = {name: table[key] for name, (table, key) in parameter_places.items()}
        names: dict[Tensor, list[str]] = {}
        for name, tensor in tensors.items():
            names.setdefault(tensor, []).append(name)
        self.places = {name: [place] for name, place in self.statistics.items()}
        checks = not torch.jit.is_tracing()  # JitTrace_ELBO would record each shape that is read.
        for site, shape in site_map.shapes.items():
            aliases = site_map.aliases[site]
            for alias in aliases:
                if alias not in tensors or (checks and tensors[alias].shape != shape):
                    raise ValueError(_changed(alias, shape, tensors.get(alias)))
            tied = [name for alias in aliases for name in names.pop(tensors[alias], [alias])]
            self.places[site] = [parameter_places[name] for name in tied]
        self.points = {
            name: tensors[name] for name in sorted(tied_names[0] for tied_names in names.values())
        }
        first = next((tensor for tensor in tensors.values() if tensor.is_floating_point()), None)
        self.placement = Placement(None, torch.get_default_dtype())
        if first is not None:
            self.placement = Placement(first.device, first.dtype)

    @property
    def batch_norms(self) -> list[BatchNorm]:
        return [layer for layer in self.norms.values() if isinstance(layer, BatchNorm)]

    def frozen_norms(self) -> list[nn.Module]:
        """The layers with running statistics that do not train, and follow one that does not."""
        frozen, trains = [], False
        for name, module in self.modules.items():
            trainable_flags = [
                p.requires_grad for p in parameter_table(module).values() if p is not None
            ]
            if name in self.norms and not (trains or any(trainable_flags)):
                frozen.append(module)
            trains = any(trainable_flags) if trainable_flags else trains
        return frozen

    def own_weights(self) -> dict[str, Tensor]:
        """The point estimates, and the network's own copies of its sites."""
        return self.points | {site: self.weight(site).value for site in self.site_map.shapes}

    def trainable_points(self) -> dict[str, Tensor]:
        return {name: point for name, point in self.points.items() if point.requires_grad}

    def buffers(self) -> dict[str, Tensor]:
        """The running statistics."""
        return {name: table[key] for name, (table, key) in self.statistics.items()}

    def held(self) -> dict[str, Tensor]:
        """What the network holds in each place that a draw can fill: sites and statistics."""
        return {name: table[key] for name, ((table, key), *_) in self.places.items()}

    def batches_seen(self) -> int:
        return max(
            (int(n) for n in self.buffers().values() if not n.is_floating_point()), default=0
        )

    def weight(self, site: str) -> Weight:
        module = self.modules[site.rpartition(".")[0]]
        return Weight(site, module, self.site_map.roles[site], self.site_map.aliases[site])

    def __call__(
        self, values: Mapping[str, Tensor], x: Nest, rows: Mapping[str, RowValues] | None = None
    ) -> Nest:
        """The output with ``values`` in place of the sites, or of any running statistics.

        Those are tracked only for weights that are being trained, so that set-up runs,
        ``evaluate_loss`` and ``Predictive`` leave them alone.
        """
        if rows and not _COMPILES_HOOKS and torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(self.__call__)(values, x, rows)
        if self.statistics and any(layer.training for layer in self.norms.values()):
            learning = not values or any(value.requires_grad for value in values.values())
            if not (learning and torch.is_grad_enabled()):
                values = {name: t.clone() for name, t in self.buffers().items()} | dict(values)
        (swaps, hooks), (args, kwargs) = (
            self._swaps(values, rows or {}),
            call_arguments(self.net, x),
        )
        lone = not (torch.jit.is_tracing() or torch.compiler.is_exporting()) and common_rows(x) == 1
        with ExitStack() as stack:
            if lone and self.norms:
                stack.enter_context(lone_rows_allowed(self.batch_norms))
            if self.pyro_modules:
                stack.enter_context(GLOBAL_STATE)
                stack.enter_context(params_hidden(self.pyro_modules))
            if self._is_compiled and not is_traced():  # Its graph would not follow the swaps.
                stack.enter_context(GLOBAL_STATE)
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            # In evaluation alone, that path would zero the padded positions.
            for encoder in self._encoders:
                if encoder.training:
                    continue
                stack.callback(setattr, encoder, "use_nested_tensor", encoder.use_nested_tensor)
                encoder.use_nested_tensor = False
            with swapped(swaps):
                output = self.net(*args, **kwargs)
        for layer_hooks in hooks:
            layer_hooks.finish()
        if swaps and self.may_run_again and torch.is_grad_enabled() and not is_traced():
            swap_again_in_backward(self.net, swaps, output)
        squeezed = lone and isinstance(output, Tensor) and output.shape[:1] != (1,)
        if squeezed and not any(source.tiled for source in (rows or {}).values()):
            return output[None]
        return output

    def install(self, values: Mapping[str, Tensor], rows: Mapping[str, RowValues]) -> None:
        """Put ``values`` and their hooks in for good. The network has to be a private shell."""
        _exchange(self._swaps(values, rows)[0])

    def _swaps(
        self, values: Mapping[str, Tensor], rows: Mapping[str, RowValues]
    ) -> tuple[Swaps, list[LayerHooks]]:
        """What puts ``values`` in the network, and the hooks among that."""
        weights = self._weights(values)
        factor_sites = self.factors_in(values)
        varying: dict[str, dict[str, str]] = {layer: {} for layer in factor_sites}
        for name in rows:
            for alias in self.site_map.aliases.get(name, (name,)):
                layer, _, kind = alias.rpartition(".")
                varying.setdefault(layer, {})[kind.removeprefix("_")] = name
        hooks = []
        swaps: list[tuple[Place, object]] = []
        for name, sites in varying.items():
            layer, table = self.modules[name], parameter_table(self.modules[name])
            factors = {kind: values[site] for kind, site in factor_sites.get(name, {}).items()}
            drawn = {k: weights.get((id(table), k), (None, table[k]))[1] for k in table}
            source = rows[next(iter(sites.values()))] if sites else None
            wanted = bool(sites) or (_is_large(drawn["weight"]) and not has_forward_hooks(layer))
            if wanted and takes_hooks(layer) and "left" not in factors:
                hooks.append(LayerHooks(layer, drawn, factors, sites, source))
                swaps += hooks[-1].swaps()
                parent = self.modules[name.rpartition(".")[0]]
                if source is not None and source.tiled and type(parent) is nn.MultiheadAttention:
                    swaps += hooks[-1].swaps_for_attention(parent)
                continue
            if factors:
                weights[id(table), "weight"] = (table, "weight"), compose(drawn["weight"], factors)
            for kind, site in sites.items():
                if kind not in factors:
                    rows[site].record(site, False)
        return [*weights.values(), *swaps], hooks

    def _weights(self, values: Mapping[str, Tensor]) -> dict[tuple[int, str], tuple[Place, Tensor]]:
        """Each place of the sites and statistics among ``values``, with its value."""
        cast = {name: self.cast(name, values[name]) for name in values if name in self.places}
        return {
            (id(table), key): ((table, key), value)
            for name, value in cast.items()
            for table, key in self.places[name]
        }

    def cast(self, name: str, value: Tensor) -> Tensor:
        """A site's value in the type of the weight that it replaces, which may be coarser."""
        table, key = self.places[name][0]
        return value if value.dtype == table[key].dtype else value.to(table[key].dtype)

    def factors_in(self, names: Iterable[str]) -> dict[str, dict[str, str]]:
        """The factors among ``names``, by layer and kind."""
        by_layer: dict[str, dict[str, str]] = {}
        for name in names:
            if name not in self.places and (parts := split_factor(name)):
                if not takes_factors(self.modules.get(parts[0])):
                    raise ValueError(
                        f"The layer {parts[0]!r} has changed since its site {name!r} was made. "
                        "Change the network first, and then lift it and build the guide."
                    )
                by_layer.setdefault(parts[0], {})[parts[1]] = name
        return by_layer

    def shapes(self, supplied: Mapping[str, Tensor]) -> dict[str, torch.Size]:
        """The shape of each site: the network's own, and the factors that are ``supplied``."""
        shapes = dict(self.site_map.shapes)
        mine = [n for n in supplied if (split_factor(n) or (None,))[0] in self.modules]
        for layer, sites in self.factors_in(mine).items():
            rank = supplied[sites["left"]].shape[-1] if "left" in sites else 0
            module = self.modules[layer]
            shapes |= {site: factor_shape(module, kind, rank) for kind, site in sites.items()}
        return shapes

    @torch.no_grad()
    def hold(self, values: Mapping[str, Tensor]) -> None:
        """Write ``values`` into the network's own weights and statistics."""
        for (table, key), value in self._weights(values).values():
            table[key].copy_(value)
        for layer, sites in self.factors_in(values).items():
            weight = parameter_table(self.modules[layer])["weight"]
            weight.copy_(compose(weight, {kind: values[site] for kind, site in sites.items()}))


def _is_large(weight: Tensor) -> bool:
    return not is_traced() and weight.numel() > _LARGE


def _is_stock(module: nn.Module) -> bool:
    known = type(module).__module__.startswith("torch.nn.modules.") or type(module) is InputGain
    return known and "forward" not in vars(module) and not has_hooks(module)


def _places(modules: Mapping[str, nn.Module], *, buffers: bool = False) -> dict[str, Place]:
    places = {}
    for layer, module in modules.items():
        table = buffer_table(module) if buffers else parameter_table(module)
        for key, tensor in table.items():
            if tensor is not None:
                places[f"{layer}.{key}" if layer else key] = table, key
    return places


def _changed(name: str, shape: torch.Size, now: Tensor | None) -> str:
    what = "is gone" if now is None else f"now has shape {tuple(now.shape)}"
    return (
        f"The layer {name.rpartition('.')[0]!r} has changed since lift: its site {name!r}, of "
        f"shape {tuple(shape)}, {what}. Change the network first, and then lift it."
    )
