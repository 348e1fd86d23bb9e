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
