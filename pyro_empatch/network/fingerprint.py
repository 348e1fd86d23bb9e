"""The one check for stale state: which tensors of a network or its guide have changed since."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from .runner import Runner

_ENTRIES = 16
NETWORK, GUIDE, _BATCHES = "net.", "guide.", "net.#batches"


@dataclass(frozen=True)
class Fingerprint:
    """A few ``entries`` from across each named tensor, as JSON can hold them."""

    entries: Mapping[str, list[float]]

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor], leave_out: Collection[str] = ()) -> Self:
        kept = (name for name in tensors if name not in leave_out)
        return cls({name: _entries_of(tensors[name]).tolist() for name in kept})

    def changed(self, tensors: Mapping[str, Tensor]) -> set[str]:
        """The names of the tensors that differ now, or are gone. A move or a cast is no change."""
        return {
            name
            for name, entries in self.entries.items()
            if name not in tensors or not _agree(name, entries, _entries_of(tensors[name]))
        }


def fitted_tensors(runner: Runner, guide: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """What training changes: the network's weights and count of batches, and the ``guide``."""
    tensors = {NETWORK + name: weight for name, weight in runner.own_weights().items()}
    tensors[_BATCHES] = torch.tensor(runner.batches_seen(), device="cpu")
    return tensors | {GUIDE + name: tensor for name, tensor in guide.items()}


def site_copies(runner: Runner) -> set[str]:
    """The names there of the network's own copies of its sites, which every draw replaces."""
    return {NETWORK + name for name in runner.site_map.shapes}


def _entries_of(tensor: Tensor) -> Tensor:
    size = tensor.numel()
    entries = tensor.detach().take(
        torch.arange(0, size, size // _ENTRIES + 1, device=tensor.device)
    )
    return entries.real if entries.is_complex() else entries


def _agree(name: str, then: list[float], now: Tensor) -> bool:
    if name == _BATCHES:  # One batch may only have been a look at the loss.
        return abs(int(now) - then[0]) <= 1
    if then == now.tolist():
        return True
    cast = torch.tensor(then, dtype=torch.float64, device="cpu").to(now.dtype)
    return cast.shape == now.shape and torch.allclose(now.cpu(), cast, 1e-6, 0, equal_nan=True)
