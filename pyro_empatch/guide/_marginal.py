"""Quantiles and moments of one site, carried into its constrained space."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions.transforms import IndependentTransform

from .._family.coupling import Slots
from .._family.mixture import Mixture, select

_NODES = 48
_DRAWS = 4096


@dataclass
class Marginal:
    """Exact where the transform acts on each scalar alone; otherwise from seeded draws."""

    mixture: Mixture
    means: Tensor
    transform: Any
    slots: Slots | None

    def quantiles(self, levels: list[float]) -> Tensor:
        if self._is_elementwise():
            free = torch.stack([self.mixture.quantile(self.means, level) for level in levels])
            return free if self.transform is None else self.transform(free)
        draws = self._draws().sort(0).values
        return draws[[min(int(level * _DRAWS), _DRAWS - 1) for level in levels]]

    def moments(self) -> tuple[Tensor, Tensor]:
        if self.transform is None:
            return self.mixture.moments(self.means)
        if not self._is_elementwise():
            variance, mean = torch.var_mean(self._draws(), 0, correction=0)
            return mean, variance
        nodes, masses = map(self.means.new_tensor, np.polynomial.hermite_e.hermegauss(_NODES))
        shape = (-1,) + (1,) * self.means.dim()
        values = self.transform(self.means + self.mixture.sigma * nodes.view(shape))
        weights = (masses / masses.sum()).view(shape) * self.mixture.weights_for(self.means)
        mean = (weights * values).sum((0, 1))
        return mean, (weights * (values - mean).square()).sum((0, 1))

    def _is_elementwise(self) -> bool:
        transform = self.transform
        while isinstance(transform, IndependentTransform):
            transform = transform.base_transform
        return transform is None or transform.domain.event_dim == 0

    def _draws(self) -> Tensor:
        generator = torch.Generator().manual_seed(0)
        shape = self.slots.shape if self.slots else (1,) * (self.means.dim() - 1)
        uniform = (torch.rand(_DRAWS, *shape, generator=generator).argsort(0) + 0.5) / _DRAWS
        centres = select(self.means, self.mixture.pick(uniform.to(self.means.device)))
        noise = torch.randn(centres.shape, generator=generator).to(centres)
        return self.transform(centres + self.mixture.sigma * noise)
