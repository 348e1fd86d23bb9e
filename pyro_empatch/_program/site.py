"""One latent of a model, and all of them as one vector."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from pyro.distributions.util import sum_rightmost
from torch import Tensor
from torch.distributions.transforms import IndependentTransform, Transform

from ..network.selection import Role


@dataclass(frozen=True)
class Site:
    """A latent. ``shape`` is unconstrained and has every plate at its full size.

    ``plates`` has the dimension of each.
    ``unused`` marks the entries of its batch that the model masks, as ``obs_mask`` does. They have
    no density, so a posterior gives their unconstrained values a standard normal one.
    """

    name: str
    shape: tuple[int, ...]
    batch_dim: int = 0
    event_dim: int = 0
    transform: Transform | None = None
    plates: Mapping[str, int] = field(default_factory=dict)
    subsampled: bool = False
    layer: str = ""
    role: Role = "other"
    unused: Tensor | None = field(default=None, compare=False)

    @property
    def free_event_dim(self) -> int:
        return len(self.shape) - self.batch_dim

    def constrain(self, free: Tensor) -> Tensor:
        return free if self.transform is None else self.transform(free)

    def unconstrain(self, value: Tensor) -> Tensor:
        return value if self.transform is None else self.transform.inv(value)

    def log_jacobian(self, free: Tensor, value: Tensor) -> Tensor | float:
        """log |∂value/∂free|, summed over the site's event; or where ``unused``, their density."""
        terms: Tensor | float = 0.0
        if self.transform is not None:
            extra = self.event_dim - self.transform.codomain.event_dim
            terms = sum_rightmost(self.transform.log_abs_det_jacobian(free, value), extra)
        if self.unused is None:
            return terms
        normal = sum_rightmost(-(free.square() + math.log(2 * math.pi)) / 2, self.free_event_dim)
        return normal.where(self.unused.to(free.device), terms)


def innermost(transform: Transform) -> Transform:
    while isinstance(transform, IndependentTransform):
        transform = transform.base_transform
    return transform


def flatten(parts: Mapping[str, Tensor], count: int) -> Tensor:
    """Sites that each hold ``count`` draws, as [count, D]."""
    return torch.cat([part.reshape(count, -1) for part in parts.values()], 1)


def unflatten(flat: Tensor, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Tensor]:
    parts = flat.split([math.prod(shape) for shape in shapes.values()], -1)
    pairs = zip(shapes.items(), parts, strict=True)
    return {name: part.reshape((*flat.shape[:-1], *shape)) for (name, shape), part in pairs}
