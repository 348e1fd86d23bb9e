"""A posterior's separate modes, each as a Gaussian: telling them apart, and weighing them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .._core.distributions import balanced_normals
from .gaussian import GaussianFit
from .joint import LogJoint
from .relabelling import Relabelling
from .whitening import Affine

_VALLEY, _NEIGHBOURS = 0.5, 3
"""A dip of so many nats divides two modes. Each is compared with so many of the nearest."""
_MASS_DRAWS, _FEWEST_MASS_DRAWS, _ALL_MASS_DRAWS = 512, 16, 8192


@dataclass(frozen=True)
class Modes:
    """Gaussian ``fits``, best first, with their ``masses``.

    Unless the search ``is_complete``, there are more modes than could be weighed. If a
    ``relabelling`` is why, there is one fit. ``log_evidence`` is that of any tempered runs.
    """

    fits: Sequence[GaussianFit]
    masses: Tensor = field(default_factory=lambda: torch.ones(1, dtype=torch.float64, device="cpu"))
    is_complete: bool = True
    relabelling: Relabelling | None = None
    log_evidence: float = -math.inf

    @property
    def labellings_left_out(self) -> bool:
        return self.relabelling is not None and not self.is_complete and len(self.fits) == 1

    @property
    def caveat(self) -> str | None:
        """What a user has to know about these modes, if anything."""
        if self.is_complete:
            return None if self.relabelling is None else str(self.relabelling)
        if self.labellings_left_out:
            return f"{self.relabelling} They are too many to weigh, so only one is shown."
        advice = self.relabelling or "Remove the model's symmetries, or narrow its priors."
        return (
            f"The posterior has too many modes to weigh: the search found {len(self.fits)}, and "
            f"was still finding more. {advice}"
        )


def distinct(fits: Sequence[GaussianFit]) -> list[int]:
    """The positions, best first, of the fits that do not lie in the bulk of a better one."""
    order = sorted(range(len(fits)), key=lambda i: -fits[i].elbo)
    locs = torch.stack([fits[i].gaussian.loc for i in order])
    kept = torch.ones(len(order), dtype=torch.bool)
    for rank, i in enumerate(order[:-1]):
        if kept[rank] and math.isfinite(fits[i].elbo):
            distance = fits[i].gaussian.invert(locs[rank + 1 :]).square().sum(1)
            kept[rank + 1 :] &= distance > _bulk(locs.shape[1])
    return [i for i, keep in zip(order, kept, strict=True) if keep]


def _bulk(size: int) -> float:
    return 2 + size / 4


def same_mode(joint: LogJoint, gaussian: Affine, known: Sequence[GaussianFit]) -> int | None:
    """The position of a ``known`` fit that no valley divides from this Gaussian, if any."""
    if not known:
        return None
    locs = torch.stack([fit.gaussian.loc for fit in known])
    distances = gaussian.invert(locs).square().sum(1)
    nearest = distances.argsort()[:_NEIGHBOURS]
    if distances[nearest[0]] <= _bulk(locs.shape[1]):
        return int(nearest[0])
    along = torch.linspace(0, 1, 9, dtype=torch.float64)[:, None]
    points = gaussian.loc.lerp(locs[nearest, None], along).flatten(0, 1)
    paths = joint(points, grad=False).log_prob.view(len(nearest), -1)
    is_ridge = paths.amin(1) >= paths[:, [0, -1]].amin(1) - _VALLEY
    return int(nearest[is_ridge][0]) if is_ridge.any() else None


def separate(joint: LogJoint, fits: Sequence[GaussianFit]) -> list[GaussianFit]:
    """The best fit of each mode, best first."""
    kept: list[GaussianFit] = []
    for i in distinct(fits):
        if same_mode(joint, fits[i].gaussian, kept) is None:
            kept.append(fits[i])
    return kept


def masses(joint: LogJoint, fits: Sequence[GaussianFit], generator: torch.Generator) -> Tensor:
    """Each mode's share of the posterior, by importance sampling from all of them together."""
    if len(fits) == 1:
        return torch.ones(1, dtype=torch.float64)
    count = min(max(_ALL_MASS_DRAWS // len(fits), _FEWEST_MASS_DRAWS), _MASS_DRAWS)
    draws, modes = balanced_normals(count, len(joint.start), generator), [f.gaussian for f in fits]
    points = torch.cat([mode(draws) for mode in modes])
    log_q = torch.stack(
        [-mode.invert(points).square().sum(1) / 2 - mode.log_det() for mode in modes]
    )
    log_weights = joint(points, grad=False).log_prob - log_q.logsumexp(0)
    shares = log_q.softmax(0) @ log_weights.softmax(0)
    return shares / shares.sum()
