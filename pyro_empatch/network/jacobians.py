"""What one pass shows of a network: its layers' inputs, and its outputs' Jacobians."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from .._core.foreign import forward_hooks, parameter_table
from .._core.processes import GLOBAL_STATE
from .._core.tensors import Data, map_tensors, tensors_in
from .._family.scales import Factors
from .layers import module_mode
from .runner import Runner

Blocks = Sequence[Sequence[str]]
"""The parameters of each block: a dense layer's weight and bias, or one vector alone."""
Hook = Callable[[str, Tensor, Tensor], Tensor | None]
NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm)


def layer_of(block: Sequence[str]) -> str:
    return block[0].rpartition(".")[0]


def is_dense(layer: nn.Module) -> bool:
    """Whether the layer is a matrix times each of its ``patches``, plus any bias."""
    if type(layer).forward in (nn.Conv1d.forward, nn.Conv2d.forward):
        return (layer.groups, layer.padding_mode) == (1, "zeros")
    return type(layer).forward is nn.Linear.forward


def tokens(layer: nn.Module, tensor: Tensor) -> Tensor:
    """A layer's input or output as [N, T, channels]."""
    if isinstance(layer, nn.Linear | nn.LayerNorm | nn.RMSNorm):
        return tensor[:, None] if tensor.dim() == 2 else tensor.flatten(1, -2)
    return tensor[:, None] if tensor.dim() == 2 else tensor.flatten(2).mT


def patches(layer: nn.Module, x: Tensor, bias: bool) -> Tensor:
    """What a dense layer's matrix multiplies, [N, T, I], with a last 1 for a ``bias``."""
    if isinstance(layer, nn.Conv1d | nn.Conv2d):
        x = functional.pad(x, _padding(layer))
        ones = (1,) * (4 - x.dim())
        size, dilation, stride = (
            ones + s for s in (layer.kernel_size, layer.dilation, layer.stride)
        )
        x = functional.unfold(x[:, :, None] if ones else x, size, dilation, 0, stride)
    x = precise(tokens(layer, x))
    return torch.cat([x, torch.ones_like(x[..., :1])], 2) if bias else x


def _padding(layer: nn.Conv1d | nn.Conv2d) -> list[int]:
    if isinstance(layer.padding, str):
        each = zip(layer.kernel_size, layer.dilation, strict=True)
        totals = [(size - 1) * step * (layer.padding == "same") for size, step in each]
    else:
        totals = [2 * side for side in layer.padding]
    return [side for total in reversed(totals) for side in (total // 2, total - total // 2)]


def _joined(calls: list[Tensor]) -> Tensor:
    return calls[0] if len(calls) == 1 else torch.cat(calls, 1)


def precise(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


@contextmanager
def watched(layers: Mapping[str, nn.Module], hook: Hook) -> Iterator[None]:
    """Call ``hook(name, input, output)`` after each of these layers, ahead of its own hooks."""

    def call(name: str, _: nn.Module, args: Data, output: Tensor) -> Tensor | None:
        return hook(name, args[0], output) if args else None

    with ExitStack() as stack:
        for name, layer in layers.items():
            stack.enter_context(forward_hooks(layer, partial(call, name)))
        yield


class Tape:
    """The calls of the ``blocks``' layers in one pass, which needs gradients if it ``probes``.

    A probe is a zero that is added to a layer's output, so that its gradient is that output's.
    """

    def __init__(self, modules: Mapping[str, nn.Module], blocks: Blocks, probes: bool) -> None:
        self.blocks, self._probes = blocks, probes
        self.layers = {layer_of(block): modules[layer_of(block)] for block in blocks}
        self.calls: dict[str, list[tuple[Tensor, Tensor, Tensor]]] = {n: [] for n in self.layers}

    def __call__(self, name: str, x: Tensor, output: Tensor) -> Tensor | None:
        probe = torch.zeros_like(output, requires_grad=True) if self._probes else output
        self.calls[name].append((x, output, probe))
        return output + probe if self._probes else None

    def inputs(self, block: Sequence[str]) -> Tensor:
        """A dense block's ``patches``, of all its calls."""
        layer, calls = self.layers[layer_of(block)], self.calls[layer_of(block)]
        return _joined([patches(layer, x, len(block) > 1) for x, _, _ in calls])

    def gradients(self, total: Tensor, differentiable: bool = False) -> dict[str, Tensor]:
        """The gradient of ``total`` at each layer's outputs, as [N, T, O]."""
        probes = [call[2] for calls in self.calls.values() for call in calls]
        found = torch.autograd.grad(
            total, probes, retain_graph=True, create_graph=differentiable, allow_unused=True
        )
        each = (torch.zeros_like(p) if g is None else g for p, g in zip(probes, found, strict=True))
        return {
            name: precise(_joined([tokens(self.layers[name], next(each)) for _ in calls]))
            for name, calls in self.calls.items()
        }

    def factors(self, outputs: Tensor, differentiable: bool = False) -> list[Factors]:
        """Each block's Jacobian of ``outputs`` [N, C], at one backward pass for each column."""
        each = [self.gradients(column.sum(), differentiable) for column in outputs.unbind(1)]
        found = []
        for block in self.blocks:
            name = layer_of(block)
            layer, parts = self.layers[name], [one[name] for one in each]
            is_weight = block[0].endswith("weight")
            if is_weight and is_dense(layer):
                found.append(Factors(self.inputs(block), torch.stack(parts)))
                continue
            if is_weight:  # A norm's gain multiplies what is left without it and the shift.
                made = _joined([tokens(layer, call[1]) for call in self.calls[name]])
                gain, shift = (parameter_table(layer).get(key) for key in ("weight", "bias"))
                assert gain is not None
                made = made if shift is None else made - shift
                made = made / gain.where(gain != 0, 1)
                parts = [part * made for part in parts]
            gradients = torch.stack([part.sum(1, keepdim=True) for part in parts])
            found.append(Factors(torch.ones_like(gradients[0, :, :, :1]), gradients))
        return found


def linearised(runner: Runner, values: Mapping[str, Tensor], x: Data, linear: bool = True) -> Data:
    """f(x; M) + J(x) (θ − M), for the sites' ``values`` θ and the network's own weights M.

    It runs in evaluation mode. The output layer alone need not be made ``linear``.
    """
    if not linear:
        with GLOBAL_STATE, module_mode(runner.net, training=False):
            return runner(values, x)
    own = {name: runner.weight(name).value.detach() for name in runner.site_map.shapes}
    moves = {name: values[name].to(centre.dtype) - centre for name, centre in own.items()}
    outputs = []

    def run(weights: Mapping[str, Tensor]) -> list[Tensor]:
        outputs.append(runner(weights, x))
        return [each for each in tensors_in(outputs[0]) if each.is_floating_point()]

    # Torch's fused attention and recurrent kernels have no forward derivatives.
    with ExitStack() as stack:
        for context in (GLOBAL_STATE, module_mode(runner.net, training=False)):
            stack.enter_context(context)  # type: ignore[arg-type]
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        for backend in (torch.backends.mkldnn, torch.backends.cudnn):
            stack.callback(setattr, backend, "enabled", backend.enabled)
            backend.enabled = False  # type: ignore[attr-defined]
        fast = torch.backends.mha.get_fastpath_enabled()
        stack.callback(torch.backends.mha.set_fastpath_enabled, fast)
        torch.backends.mha.set_fastpath_enabled(False)
        centres, slopes = torch.func.jvp(run, (own,), (moves,))[:2]
    each = map(torch.add, centres, slopes)
    return map_tensors(lambda t: next(each) if t.is_floating_point() else t, outputs[0])
