"""Which scalars share a draw of the component.

Every independent draw has a slot in one vector of uniforms. A site owns a run of slots, which
it may share with other sites, and a shape in which that run broadcasts over its scalars.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

Coupling = Literal["joint", "layer", "unit", "element"]


@dataclass(frozen=True)
class Slots:
    start: int
    shape: tuple[int, ...]

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    def read(self, index: Tensor, batch_dim: int = 0) -> Tensor:
        """This site's part of ``index`` [*particles, slots], shaped to broadcast over the site.

        Particles lie left of the site's ``batch_dim`` plate dimensions, as Pyro lays them out.
        """
        particles = index.shape[: max(index.dim() - 1 - batch_dim, 0)]
        if index.shape[-1] != self.count:
            index = index.narrow(-1, self.start, self.count)
        return index.reshape(particles + self.shape)


def assign_slots(
    coupling: Coupling, shapes: Mapping[str, tuple[int, ...]], layers: Mapping[str, str]
) -> tuple[dict[str, Slots], int]:
    """Each site's slots, and the number of slots in all. ``layers`` names each site's module."""
    starts: dict[object, int] = {}
    slots, total = {}, 0
    for name, shape in shapes.items():
        ones = (1,) * len(shape)
        key, own = {
            "joint": (None, ones),
            "layer": (layers[name], ones),
            "unit": ((layers[name], math.prod(shape[:1])), shape[:1] + ones[1:]),
            "element": (name, shape),
        }[coupling]
        if key not in starts:
            starts[key] = total
            total += math.prod(own)
        slots[name] = Slots(starts[key], tuple(own))
    return slots, total


def stratified(count: int, columns: int, device: torch.device | None = None) -> Tensor:
    """Columns of uniforms, each with one in every ``count``-th of (0, 1), in random order."""
    uniform = torch.rand(count + 1, columns, device=device, dtype=torch.float32)
    return (uniform[1:].argsort(0) + uniform[0]) / count
