"""One latent, and its quantiles and moments in its own space."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution
from torch.distributions.constraints import Constraint
from torch.distributions.transforms import IndependentTransform, Transform

from .mixture import Mixture, Slots, select

Role = Literal["gain", "shift", "input", "output", "bias", "factor", "other"]


@dataclass(frozen=True)
class Site:
    """A latent. ``shape`` is unconstrained and has every plate at its full size."""

    name: str
    shape: tuple[int, ...]
    batch_dim: int = 0
    event_dim: int = 0
    transform: Transform | None = None
    plates: tuple[str, ...] = ()
    subsampled: bool = False
    layer: str = ""
    role: Role = "other"

    @property
    def free_event_dim(self) -> int:
        return len(self.shape) - self.batch_dim

    def constrain(self, free: Tensor) -> Tensor:
        return free if self.transform is None else self.transform(free)

    def unconstrain(self, value: Tensor) -> Tensor:
        return value if self.transform is None else self.transform.inv(value)

    def log_jacobian(self, free: Tensor, value: Tensor) -> Tensor | float:
        """log |∂value/∂free|, summed over the site's event."""
        if self.transform is None:
            return 0.0
        terms = self.transform.log_abs_det_jacobian(free, value)
        extra = self.event_dim - self.transform.codomain.event_dim
        return terms.sum(tuple(range(-extra, 0))) if extra else terms


def factor_site(name: str, shape: Sequence[int]) -> Site:
    """A factor of a network's layer. Those of one layer share a draw, apart from its weights'."""
    return Site(
        name, tuple(shape), 0, len(shape), layer=f"{name.rpartition('.')[0]}._", role="factor"
    )


def support_of(prior: Distribution) -> Constraint:
    """A prior's support; for a mixture, its components', for which torch has a bijection."""
    support = prior.support
    assert support is not None
    while type(support).__name__ == "MixtureSameFamilyConstraint":  # It came with torch 2.8.
        support = vars(support)["base_constraint"]
    return support


def innermost(transform: Transform) -> Transform:
    while isinstance(transform, IndependentTransform):
        transform = transform.base_transform
    return transform


_NODES = 48
_MARGINAL_DRAWS = 4096


@dataclass
class Simulated:
    """A marginal that is known by its draws [n, ...]."""

    draws: Tensor

    def quantiles(self, levels: list[float]) -> Tensor:
        count = len(self.draws)
        return self.draws.sort(0).values[[min(int(level * count), count - 1) for level in levels]]

    def moments(self) -> tuple[Tensor, Tensor]:
        return torch.var_mean(self.draws, 0, correction=0)[::-1]


@dataclass
class Marginal:
    """A site's marginal: exact if its transform acts on each scalar alone, else from draws."""

    mixture: Mixture
    means: Tensor
    site: Site
    slots: Slots | None

    def quantiles(self, levels: list[float]) -> Tensor:
        if self._is_elementwise():
            free = torch.stack([self.mixture.quantile(self.means, level) for level in levels])
            return self.site.constrain(free)
        return Simulated(self._draws()).quantiles(levels)

    def moments(self) -> tuple[Tensor, Tensor]:
        if self.site.transform is None:
            return self.mixture.moments(self.means)
        if not self._is_elementwise():
            return Simulated(self._draws()).moments()
        nodes, masses = map(self.means.new_tensor, np.polynomial.hermite_e.hermegauss(_NODES))
        shape = (-1,) + (1,) * self.means.dim()
        values = self.site.constrain(self.means + self.mixture.sigma * nodes.view(shape))
        weights = (masses / masses.sum()).view(shape) * self.mixture.weights_for(self.means)
        mean = (weights * values).sum((0, 1))
        return mean, (weights * (values - mean).square()).sum((0, 1))

    def _is_elementwise(self) -> bool:
        return self.site.transform is None or innermost(self.site.transform).domain.event_dim == 0

    def _draws(self) -> Tensor:
        generator = torch.Generator().manual_seed(0)
        shape = self.slots.shape if self.slots else (1,) * (self.means.dim() - 1)
        uniform = (
            torch.rand(_MARGINAL_DRAWS, *shape, generator=generator, device="cpu").argsort(0) + 0.5
        ) / _MARGINAL_DRAWS
        centres = select(self.means, self.mixture.pick(uniform.to(self.means.device)))
        noise = torch.randn(centres.shape, generator=generator, device="cpu").to(centres)
        return self.site.constrain(centres + self.mixture.sigma * noise)


def flatten(parts: Mapping[str, Tensor], count: int) -> Tensor:
    """Sites that each hold ``count`` draws, as [count, D]."""
    return torch.cat([part.reshape(count, -1) for part in parts.values()], 1)


def unflatten(flat: Tensor, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Tensor]:
    parts = flat.split([math.prod(shape) for shape in shapes.values()], -1)
    pairs = zip(shapes.items(), parts, strict=True)
    return {name: part.reshape((*flat.shape[:-1], *shape)) for (name, shape), part in pairs}
