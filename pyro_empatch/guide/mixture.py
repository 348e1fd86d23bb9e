"""The mixture's weights and scale, and the choice of a component for each slot and row."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from .._core.tensors import is_count

Weights = Sequence[float] | Tensor | None
NEGLIGIBLE_SIGMA = 1e-5
"""At or below this scale, prediction treats the components as points."""
Coupling = Literal["joint", "layer", "unit", "element"]


class Mixture:
    def __init__(self, num_components: int, weights: Weights, sigma: float) -> None:
        if not is_count(num_components):
            raise ValueError(
                f"num_components must be a whole number, at least 1, not {num_components!r}."
            )
        if not 0 <= sigma < math.inf:
            raise ValueError(f"sigma must be finite and not negative, not {sigma!r}.")
        self.num_components = int(num_components)
        self.sigma = float(sigma)
        self.weights = _checked_weights(weights, self.num_components)
        self._edges: dict[torch.device, Tensor] = {}
        self._logs: dict[torch.device, Tensor] = {}

    def pick(self, uniform: Tensor) -> Tensor:
        """The components that Uniform(0, 1) draws stand for."""
        if uniform.device not in self._edges:
            edges = self.weights.cumsum(0)[:-1].float()
            # Rounding must not leave a sliver to trailing components of weight zero.
            edges[int(self.weights.nonzero()[-1]) :] = 2.0
            self._edges[uniform.device] = edges.to(uniform.device)
        return torch.bucketize(uniform, self._edges[uniform.device], right=True)

    def log_weights(self, like: Tensor) -> Tensor:
        """The weights' logarithms, on the device of ``like``."""
        if like.device not in self._logs:
            with torch.inference_mode(False):
                self._logs[like.device] = self.weights.log().to(like)
        return self._logs[like.device].to(like.dtype)

    def moments(self, means: Tensor) -> tuple[Tensor, Tensor]:
        """Mean and variance of each scalar."""
        weights = self.weights_for(means)
        mean = (weights * means).sum(0)
        return mean, (weights * (means - mean).square()).sum(0) + self.sigma**2

    def quantile(self, means: Tensor, level: float) -> Tensor:
        """Each scalar's smallest value at which the distribution function reaches ``level``."""
        exact = means.detach().cpu().double()
        weights = self.weights_for(exact)
        if self.sigma == 0:
            ordered, order = exact.sort(0)
            reached = weights.expand_as(exact).gather(0, order).cumsum(0)
            position = (reached < max(level - 1e-12, 1e-300)).sum(0, keepdim=True)
            return ordered.gather(0, position.clamp_max(len(exact) - 1))[0].to(means)
        low, high = exact.amin(0) - 9 * self.sigma, exact.amax(0) + 9 * self.sigma
        for _ in range(60):
            middle = (low + high) / 2
            below = (weights * torch.special.ndtr((middle - exact) / self.sigma)).sum(0) < level
            low, high = torch.where(below, middle, low), torch.where(below, high, middle)
        return high.to(means)

    def weights_for(self, means: Tensor) -> Tensor:
        """The weights, shaped to broadcast against ``means``."""
        return self.weights.to(means).view((-1,) + (1,) * (means.dim() - 1))


def select(means: Tensor, index: Tensor) -> Tensor:
    """The entries of ``means`` [K, *shape] that ``index`` [*batch, *shape or 1s] names."""
    if index.numel() == 1 and index.dim() < means.dim():
        return means.index_select(0, index.view(1)).view(means.shape[1:])
    extra = index.dim() - (means.dim() - 1)
    table = means.view(means.shape[:1] + (1,) * extra + means.shape[1:])
    shape = torch.broadcast_shapes(index.shape, table.shape[1:])
    return table.expand(len(means), *shape).gather(0, index.expand(1, *shape))[0]


def _checked_weights(weights: Weights, count: int) -> Tensor:
    if weights is None:
        return torch.tensor(1 / count, dtype=torch.float64, device="cpu").expand(count)
    given = torch.as_tensor(weights, dtype=torch.float64, device="cpu").detach()
    if given.shape != (count,):
        raise ValueError(
            f"weights has shape {tuple(given.shape)}, but num_components is {count}. "
            "Give one weight for each component."
        )
    if not (given >= 0).all() or not abs(float(given.sum()) - 1) < 1e-5:
        raise ValueError(
            f"weights must not be negative and must sum to 1, but {given.tolist()} "
            f"sum to {float(given.sum()):g}. Divide non-negative weights by their sum."
        )
    return given / given.sum()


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
        key, slot_shape = {
            "joint": (None, ones),
            "layer": (layers[name], ones),
            "unit": ((layers[name], math.prod(shape[:1])), shape[:1] + ones[1:]),
            "element": (name, shape),
        }[coupling]
        if key not in starts:
            starts[key] = total
            total += math.prod(slot_shape)
        slots[name] = Slots(starts[key], tuple(slot_shape))
    return slots, total


def stratified(count: int, columns: int, device: torch.device | None = None) -> Tensor:
    """Columns of uniforms, each with one in every ``count``-th of (0, 1), in random order."""
    uniform = torch.rand(count + 1, columns, device=device, dtype=torch.float32)
    return (uniform[1:].argsort(0) + uniform[0]) / count
