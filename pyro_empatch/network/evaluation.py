"""Run a network on many draws in evaluation mode, unseen by any other thread."""

import gc
import types
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

import torch
from pyro.nn import PyroModule
from torch import Tensor, nn

from .._core.foreign import has_hooks, is_compiled, is_traced, plain_attributes, shell_of
from .._core.processes import GLOBAL_STATE
from .._core.tensors import Nest
from .gains import DENSE_LAYERS
from .layers import module_mode
from .runner import Runner, SiteMap, swapped
from .stem import Stem

_NOTHING = nullcontext()
_SCALARS = frozenset({bool, int, float, str, type(None)})


class Evaluation:
    """A private shell of ``net`` and its ``head``, which shares their tensors.

    Code that reaches a layer other than through the module tree would find the original, and not
    the draw. Such a network is run in place instead, by one thread at a time.
    """

    def __init__(self, site_map: SiteMap, net: nn.Module, head: nn.Module) -> None:
        both: nn.Module = nn.ModuleList([net, head])
        tree = set(both.modules())
        with GLOBAL_STATE:  # No other thread has a draw in the network meanwhile.
            self.is_in_place = any(_defeats_a_shell(module, tree) for module in tree)
            self._root = both if self.is_in_place else shell_of(both, {})
            net, self.head = self._root.children()
            self.runner = Runner(site_map, net)
        self._known: tuple[Nest, nn.Module, tuple[Tensor, ...], torch.Size] | None = None
        self._stem: Stem | None = None

    def running(self) -> AbstractContextManager[None]:
        return self._alone() if self.is_in_place else nullcontext()

    @contextmanager
    def _alone(self) -> Iterator[None]:
        with GLOBAL_STATE, module_mode(self._root, training=False):
            yield

    def __call__(
        self,
        values: Mapping[str, Tensor],
        x: Nest,
        varying: Collection[str],
        read: Callable[[Nest], Nest] | None,
        around: AbstractContextManager[object] = _NOTHING,
    ) -> Nest:
        """``read(output)``. The backbone runs once for ``x``, if only the last layer varies.

        That the layer really is last is seen on the first draw: the network returns its output.
        The context ``around`` is entered for a whole pass.
        """
        runner, read = self.runner, read or (lambda output: output)
        if self._known is not None and self._known[0] is x:
            _, last, inputs, shape = self._known
            sites = [name for name in runner.site_map.shapes if runner.weight(name).module is last]
            swaps = [(runner.places[name][0], runner.cast(name, values[name])) for name in sites]
            with swapped(swaps):
                return last(*inputs).view(shape)
        layer = self._only_layer_of(varying)
        if layer is None or is_traced():
            with around, self._stem_remembered(varying) if varying else _NOTHING:
                return read(runner(values, x))
        calls = []
        with layer.register_forward_hook(lambda _, i, o: calls.append((i, o, o.clone()))), around:
            output = read(runner(values, x))
        if len(calls) == 1 and isinstance(output, Tensor) and calls[0][0]:
            inputs, made, untouched = calls[0]
            same = output.data_ptr() == made.data_ptr() and output.numel() == made.numel()
            in_order = output is made or (output.is_contiguous() and made.is_contiguous())
            if same and in_order and torch.equal(made, untouched):
                self._known = (x, layer, inputs, output.shape)
        return output

    def _stem_remembered(self, varying: Collection[str]) -> AbstractContextManager[None]:
        if self.is_in_place or torch.is_grad_enabled() or is_traced():
            return _NOTHING
        if self._stem is None:
            self._stem = Stem(self.runner.modules, varying)
        return self._stem.remembered()

    def _only_layer_of(self, names: Collection[str]) -> nn.Module | None:
        runner = self.runner
        if len(names) > 2 or not all(name in runner.site_map.shapes for name in names):
            return None
        layers = {runner.weight(name).module for name in names}
        if len(layers) != 1 or any(len(runner.places[name]) > 1 for name in names):
            return None
        layer = layers.pop()
        return layer if type(layer) in DENSE_LAYERS and not has_hooks(layer) else None


def reaches_into(net: nn.Module, other: nn.Module) -> bool:
    """Whether code of ``net`` holds a layer of ``other``, as a copy's closures do."""
    tree = set(other.modules())
    return any(_holds(plain_attributes(module), tree, 5) for module in net.modules())


def _defeats_a_shell(module: nn.Module, tree: set[nn.Module]) -> bool:
    """Whether it has its own way of being called, of changing mode, or of finding a layer."""
    if isinstance(module, torch.jit.ScriptModule | PyroModule) or "forward" in vars(module):
        return True
    if is_compiled(module):
        return True
    return type(module).train is not nn.Module.train or _holds(plain_attributes(module), tree, 5)


def _holds(value: object, tree: set[nn.Module], depth: int) -> bool:
    parts: Collection[object]
    if isinstance(value, nn.Module):
        return isinstance(value, weakref.ProxyTypes) or value in tree
    if isinstance(value, list | tuple | set | dict):
        parts = value.values() if isinstance(value, dict) else value
    elif isinstance(value, types.MethodType):
        parts = [value.__self__]
    elif isinstance(value, types.FunctionType):
        parts = [*gc.get_referents(*value.__closure__ or ()), value.__defaults__]
    elif isinstance(value, partial):
        parts = [value.func, *value.args, *value.keywords.values()]
    else:
        parts = [value()] if isinstance(value, weakref.ref) else [getattr(value, "__dict__", 0)]
    return depth > 0 and any(type(p) not in _SCALARS and _holds(p, tree, depth - 1) for p in parts)
