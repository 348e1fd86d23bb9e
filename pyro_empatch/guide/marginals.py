"""A latent's quantiles and moments under the mixture, in its own space."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .._program.site import Site, innermost
from .mixture import Mixture, Slots, select

_NODES = 48
_MARGINAL_DRAWS = 4096


@dataclass
class Simulated:
    """A site's marginal that is known by its unconstrained draws, ``free`` [n, ...]."""

    free: Tensor
    site: Site

    def median(self) -> Tensor:
        return self.site.constrain(self.free.median(0).values)

    def quantiles(self, levels: list[float]) -> Tensor:
        count, ordered = len(self.free), self.site.constrain(self.free).sort(0).values
        return ordered[[min(int(level * count), count - 1) for level in levels]]

    def moments(self) -> tuple[Tensor, Tensor]:
        return torch.var_mean(self.site.constrain(self.free), 0, correction=0)[::-1]


@dataclass
class Marginal:
    """A site's marginal: exact if its transform acts on each scalar alone, else from draws."""

    mixture: Mixture
    means: Tensor
    site: Site
    slots: Slots | None

    def median(self) -> Tensor:
        return self.site.constrain(self.mixture.quantile(self.means, 0.5))

    def quantiles(self, levels: list[float]) -> Tensor:
        if self._is_elementwise():
            free = torch.stack([self.mixture.quantile(self.means, level) for level in levels])
            return self.site.constrain(free)
        return self._simulated().quantiles(levels)

    def moments(self) -> tuple[Tensor, Tensor]:
        if self.site.transform is None:
            return self.mixture.moments(self.means)
        if not self._is_elementwise():
            return self._simulated().moments()
        nodes, masses = map(self.means.new_tensor, np.polynomial.hermite_e.hermegauss(_NODES))
        shape = (-1,) + (1,) * self.means.dim()
        values = self.site.constrain(self.means + self.mixture.sigma * nodes.view(shape))
        weights = (masses / masses.sum()).view(shape) * self.mixture.weights_for(self.means)
        mean = (weights * values).sum((0, 1))
        return mean, (weights * (values - mean).square()).sum((0, 1))

    def _is_elementwise(self) -> bool:
        return self.site.transform is None or innermost(self.site.transform).domain.event_dim == 0

    def _simulated(self) -> Simulated:
        generator = torch.Generator().manual_seed(0)
        shape = self.slots.shape if self.slots else (1,) * (self.means.dim() - 1)
        uniform = (
            torch.rand(_MARGINAL_DRAWS, *shape, generator=generator, device="cpu").argsort(0) + 0.5
        ) / _MARGINAL_DRAWS
        centres = select(self.means, self.mixture.pick(uniform.to(self.means.device)))
        noise = torch.randn(centres.shape, generator=generator, device="cpu").to(centres)
        return Simulated(centres + self.mixture.sigma * noise, self.site)
