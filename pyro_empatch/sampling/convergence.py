"""Whether chains have converged, by ArviZ's R-hat and effective sample sizes."""

import math
import warnings
from typing import NamedTuple

import torch
from torch import Tensor

_STRICT_R_HAT, _LOOSE_R_HAT, _STRICT_ESS = 1.01, 1.05, 1000
"""The limit of Vehtari and others (2021), and a looser one where few draws are wanted."""
_TAIL_SHARE = 0.5
"""The tails need this share of the effective size that is wanted of the bulk."""
_BATCHES, _QUANTILE_DRAWS, _CACHED_SCALARS = 8, 1000, 2**19
_WATCHED, _DOUBTFUL = 4, 0.65


class Convergence(NamedTuple):
    """Each scalar's rank-normalised split R-hat, its bulk-ESS and its tail-ESS."""

    r_hat: Tensor
    bulk: Tensor
    tail: Tensor

    @property
    def effective_size(self) -> Tensor:
        return self.bulk.minimum(self.tail / _TAIL_SHARE)

    def shortfalls(self, ess: int) -> Tensor:
        """About how many times as many draws each scalar needs. Up to 1, it has converged."""
        limit = _STRICT_R_HAT if ess >= _STRICT_ESS else _LOOSE_R_HAT
        return ((self.r_hat - 1) / (limit - 1)).maximum(ess / self.effective_size.clamp_min(1))

    def shortfall(self, ess: int) -> float:
        return float(self.shortfalls(ess).max())


def convergence(draws: Tensor) -> Convergence:
    """That of ``draws`` [chains, at least 4 draws, D]. A constant has an infinite R-hat."""
    with warnings.catch_warnings(action="ignore"):  # ArviZ's news, and its division by zero.
        import arviz
        import xarray

        dataset = xarray.Dataset({"z": (("chain", "draw", "scalar"), draws.cpu().double().numpy())})
        r_hat = arviz.rhat(dataset)
        bulk = arviz.ess(dataset, method="bulk")
        tail = arviz.ess(dataset, method="tail", prob=(0.05, 0.95))
    r_hat, bulk, tail = (torch.tensor(m["z"].values, device="cpu") for m in (r_hat, bulk, tail))
    return Convergence(r_hat.nan_to_num(math.inf, math.inf), bulk.nan_to_num(0), tail.nan_to_num(0))


def worst_convergence(draws: Tensor, ess: int) -> Convergence:
    """The same, for the scalars that decide whether all have converged. The rest count as perfect.

    ArviZ's measures are costly. They are taken of the few that look worst, and if those pass, of
    all that do not look far better.
    """
    shortfalls, order = rough_shortfalls(draws, ess).sort(descending=True)
    perfect = torch.tensor([1, math.inf, math.inf], dtype=torch.float64, device="cpu")
    measures = perfect[:, None].repeat(1, len(order))
    for scalars in (order[:_WATCHED], order[_WATCHED : int((shortfalls > _DOUBTFUL).sum())]):
        if len(scalars) and Convergence(*measures).shortfall(ess) <= 1:
            measures[:, scalars] = torch.stack(convergence(draws[..., scalars]))
    return Convergence(*measures)


def rough_shortfalls(draws: Tensor, ess: int) -> Tensor:
    """An estimate of ``Convergence.shortfalls`` from batch means, at a small part of its cost."""
    if draws.shape[1] < 4 * _BATCHES:
        return torch.full_like(draws[0, 0], math.inf)
    at_once = max(_CACHED_SCALARS // draws[..., 0].numel(), 16)
    return torch.cat(
        [_by_batch_means(part).shortfalls(ess) for part in draws.split(at_once, 2)]
    ).nan_to_num(math.inf)


def _by_batch_means(draws: Tensor) -> Convergence:
    length = draws.shape[1] // _BATCHES * _BATCHES
    few = draws[:, :: len(draws) * length // _QUANTILE_DRAWS + 1].flatten(0, 1)
    low, median, high = few.quantile(few.new_tensor([0.05, 0.5, 0.95]), 0)
    x = (draws[:, -length:] - median).div_(high - low).float().clamp_(-1, 1)
    lower = ((low - median) / (high - low)).float()
    sizes, excesses = [], []
    for feature in (x, x.abs(), (x < lower).float(), (x > lower + 1).float()):
        means = feature.unflatten(1, (_BATCHES, -1)).mean(2)
        variance = feature.square().mean((0, 1)) - means.mean((0, 1)).square()
        sizes.append(len(draws) * _BATCHES * variance / means.var((0, 1)))
        excesses.append(means.unflatten(1, (2, -1)).mean(2).var((0, 1)) / variance / 2)
    return Convergence(1 + excesses[0].maximum(excesses[1]), sizes[0], sizes[2].minimum(sizes[3]))
