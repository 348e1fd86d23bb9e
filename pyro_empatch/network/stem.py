"""A network's first layers give every draw the same output, so they run once for a batch."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from .gains import DENSE_LAYERS

_POOLS = (nn.MaxPool1d, nn.MaxPool2d, nn.MaxPool3d)


class _Remembered:
    """A layer's ``forward``, which is not run again on an equal input."""

    def __init__(self, layer: nn.Module) -> None:
        self.layer = layer
        self._last: tuple[Tensor, Tensor] | None = None

    def __call__(self, input: Tensor) -> Tensor:
        x, last = input, self._last
        if last is not None and x.dtype == last[0].dtype and torch.equal(x, last[0]):
            return last[1].clone()  # Later layers may work in place.
        output = type(self.layer).forward(self.layer, x)
        if type(x) is Tensor and x.is_cpu and x.layout == torch.strided and not x.is_nested:
            self._last = x.clone(), output.clone()  # On an accelerator, comparing would wait.
        return output


class Stem:
    """The first dense layer of ``modules``, and any max-pooling that comes before the second.

    The modules must be private, and their own weights must not change. A layer that holds one of
    the ``sites`` is left out.
    """

    def __init__(self, modules: Mapping[str, nn.Module], sites: Collection[str]) -> None:
        drawn, layers = {site.rpartition(".")[0] for site in sites}, list[nn.Module]()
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
