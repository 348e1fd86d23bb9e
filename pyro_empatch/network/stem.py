"""A network's first layers give every draw the same output, so they run once for a batch."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from .._core.foreign import parameter_table
from .gains import DENSE_LAYERS

_POOLS = (nn.MaxPool1d, nn.MaxPool2d, nn.MaxPool3d)


class _Remembered:
    """A layer's ``forward``, which is not run again on an equal input with equal weights."""

    def __init__(self, layer: nn.Module) -> None:
        self.layer, self._operands = layer, list[Tensor]()
        self._output: Tensor | None = None

    def __call__(self, input: Tensor) -> Tensor:
        x, weights = input, [p for p in parameter_table(self.layer).values() if p is not None]
        if self._output is not None and all(map(_is_equal, [x, *weights], self._operands)):
            return self._output.clone()  # Later layers may work in place.
        output = type(self.layer).forward(self.layer, x)
        # On an accelerator, comparing would wait for it.
        if type(x) is Tensor and x.is_cpu and x.layout == torch.strided and not x.is_nested:
            self._operands, self._output = [x.clone(), *weights], output.clone()
        return output


def _is_equal(first: Tensor, second: Tensor) -> bool:
    return first is second or (first.dtype == second.dtype and torch.equal(first, second))


class Stem:
    """The first dense layer of ``modules``, and any max-pooling that comes before the second.

    The modules must be private. A layer that holds one of the ``varying`` sites is left out.
    """

    def __init__(self, modules: Mapping[str, nn.Module], varying: Collection[str]) -> None:
        drawn, layers = {site.rpartition(".")[0] for site in varying}, list[nn.Module]()
        for name, layer in modules.items():
            if isinstance(layer, DENSE_LAYERS) and (layers or name in drawn):
                break
            if type(layer) in DENSE_LAYERS or (type(layer) in _POOLS and not layer.return_indices):
                layers.append(layer)
        self._forwards = [_Remembered(layer) for layer in layers]

    @contextmanager
    def remembered(self) -> Iterator[None]:
        for forward in self._forwards:
            vars(forward.layer)["forward"] = forward
        try:
            yield
        finally:
            for forward in self._forwards:
                del vars(forward.layer)["forward"]
