"""The trajectories' length, by their expected squared jump distance (Pasarica and Gelman, 2010)."""

from collections.abc import Callable

import torch
from torch import Tensor

from .potential import Position

_CLAMP, _SLOWEST = 3.0, 3
"""Latents are followed to so many deviations, and so many of the slowest decide."""
_OVERHEAD_STEPS, _NEARLY_BEST = 4, 0.9
"""A transition itself costs so many steps. The longest with this share of the best gain wins."""


class JumpDistance:
    """Measures how far trajectories of each length move each latent, and its square."""

    def __init__(self, latents: Tensor, longest: int) -> None:
        self.centre, self.spread = latents.mean(0), latents.std(0).clamp_min(1e-300)
        self.variances = self._features(latents).var(0).clamp_min(1e-3)
        self.totals, self.count = latents.new_zeros(longest, len(self.variances)), 0

    def _features(self, latents: Tensor) -> Tensor:
        standard = ((latents - self.centre) / self.spread).nan_to_num().clamp(-_CLAMP, _CLAMP)
        return torch.cat([standard, standard.abs()], 1)

    def watcher(self, start: Position) -> Callable[[Position, Tensor], None]:
        """What to show one trajectory from ``start``."""
        first, rows = self._features(start.latents), iter(self.totals)
        self.count += len(first)

        def watch(end: Position, chance: Tensor) -> None:
            next(rows).add_(chance @ (self._features(end.latents) - first).square())

        return watch

    def best_length(self) -> int:
        """The longest trajectory at which the slowest latent gains most for each step.

        Lengths are drawn evenly up to it, so that no latent returns to its start each time.
        """
        lengths = torch.arange(1, len(self.totals) + 1)
        moved = self.totals.cumsum(0) / (2 * self.count * self.variances * lengths[:, None])
        slowest = (
            moved.topk(min(_SLOWEST, moved.shape[1]), largest=False).values.mean(1).clamp_max(1)
        )
        gains = slowest / (2 - slowest) / (lengths + _OVERHEAD_STEPS)
        return int((gains >= _NEARLY_BEST * gains.max()).nonzero().max()) + 1
