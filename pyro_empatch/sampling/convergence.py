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
