"""The Jacobians of a network's outputs in its weights, in factors, from hooks on its layers."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .._core.foreign import forward_hooks, is_traced, parameter_table
from .layers import Blocks, is_dense, layer_of, patches, precise, tokens

Hook = Callable[[str, Tensor, Tensor], Tensor | None]
_CHUNK_SCALARS = 2**23


class JacobianFactors(NamedTuple):
    """A block's Jacobian is Σ_t gradients_t inputs_tᵀ, for each of C outputs of N rows.

    ``inputs`` are [N, T, I], where T counts tokens or pixels, and ``gradients`` [C, N, T, O].
    """

    inputs: Tensor
    gradients: Tensor

    def jacobian(self) -> Tensor:
        """The Jacobian itself, [C, N, O · I]."""
        return (self.gradients.mT @ self.inputs).flatten(2)


Jacobians = Sequence[JacobianFactors]
"""One for each block of weights."""


def in_chunks(jacobians: Jacobians) -> list[Jacobians]:
    """The factors of so few rows at a time that their Jacobians take little memory."""
    if is_traced():
        return [jacobians]
    size = sum(len(g) * g.shape[3] * a.shape[2] for a, g in jacobians)
    step = max(_CHUNK_SCALARS // size, 1)
    return [
        [JacobianFactors(a[i : i + step], g[:, i : i + step]) for a, g in jacobians]
        for i in range(0, len(jacobians[0].inputs), step)
    ]


def _joined(calls: list[Tensor]) -> Tensor:
    return calls[0] if len(calls) == 1 else torch.cat(calls, 1)


@contextmanager
def watched(layers: Mapping[str, nn.Module], hook: Hook) -> Iterator[None]:
    """Call ``hook(name, input, output)`` after each of these layers, ahead of its own hooks."""

    def call(name: str, _: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor | None:
        return hook(name, args[0], output) if args else None

    with ExitStack() as stack:
        for name, layer in layers.items():
            stack.enter_context(forward_hooks(layer, partial(call, name)))
        yield


class _Call(NamedTuple):
    input: Tensor
    output: Tensor
    probe: Tensor


class Tape:
    """A hook that records the calls of the ``blocks``' layers in one pass.

    With ``probes``, a zero is added to each output, so that its gradient is that output's.
    """

    def __init__(self, modules: Mapping[str, nn.Module], blocks: Blocks, probes: bool) -> None:
        self.blocks, self._probes = blocks, probes
        self.layers = {layer_of(block): modules[layer_of(block)] for block in blocks}
        self.calls: dict[str, list[_Call]] = {name: [] for name in self.layers}

    def __call__(self, name: str, x: Tensor, output: Tensor) -> Tensor | None:
        probe = torch.zeros_like(output, requires_grad=True) if self._probes else output
        self.calls[name].append(_Call(x.clone(), output, probe))  # The network may overwrite x.
        return output + probe if self._probes else None

    def inputs(self, block: Sequence[str]) -> Tensor:
        """A dense block's ``patches``, of all its calls."""
        layer, calls = self.layers[layer_of(block)], self.calls[layer_of(block)]
        return _joined([patches(layer, call.input, bias=len(block) > 1) for call in calls])

    def gradients(self, total: Tensor, differentiable: bool = False) -> dict[str, Tensor]:
        """The gradient of ``total`` at each layer's outputs, as [N, T, O]."""
        probes = [call.probe for calls in self.calls.values() for call in calls]
        gradients = torch.autograd.grad(
            total, probes, retain_graph=True, create_graph=differentiable, allow_unused=True
        )
        pairs = zip(probes, gradients, strict=True)
        by_call = (torch.zeros_like(probe) if grad is None else grad for probe, grad in pairs)
        return {
            name: precise(_joined([tokens(self.layers[name], next(by_call)) for _ in calls]))
            for name, calls in self.calls.items()
        }

    def jacobians(self, outputs: Tensor, differentiable: bool = False) -> list[JacobianFactors]:
        """Each block's Jacobian of ``outputs`` [N, C], at one backward pass for each column."""
        by_column = [self.gradients(column.sum(), differentiable) for column in outputs.unbind(1)]
        return [
            self._factors(block, [gradients[layer_of(block)] for gradients in by_column])
            for block in self.blocks
        ]

    def _factors(self, block: Sequence[str], gradients: list[Tensor]) -> JacobianFactors:
        layer, is_weight = self.layers[layer_of(block)], block[0].endswith("weight")
        if is_weight and is_dense(layer):
            return JacobianFactors(self.inputs(block), torch.stack(gradients))
        if is_weight:  # A norm's gain multiplies what is left without it and the shift.
            output = _joined([tokens(layer, call.output) for call in self.calls[layer_of(block)]])
            gain, shift = (parameter_table(layer).get(key) for key in ("weight", "bias"))
            assert gain is not None
            normalised = (output if shift is None else output - shift) / gain.where(gain != 0, 1)
            gradients = [gradient * normalised for gradient in gradients]
        summed = torch.stack([gradient.sum(1, keepdim=True) for gradient in gradients])
        return JacobianFactors(torch.ones_like(summed[0, :, :, :1]), summed)
