"""A distribution at another temperature, its distribution function and its quantiles."""

import copy

import torch
from torch import Tensor
from torch.distributions import Bernoulli, Categorical, Distribution, Normal, StudentT


def tempered(distribution: Distribution, factor: Tensor | float) -> Distribution:
    """The logits divided by ``factor``, or the scale multiplied by it."""
    if isinstance(distribution, Categorical | Bernoulli):
        kind = Categorical if isinstance(distribution, Categorical) else Bernoulli
        return kind(logits=distribution.logits / factor, validate_args=False)
    if "scale" not in vars(distribution):
        raise TypeError(
            f"A {type(distribution).__name__} has neither logits nor a scale of its own to temper."
        )
    twin = copy.copy(distribution)
    vars(twin)["scale"] = vars(distribution)["scale"] * factor
    return twin


def cdf_of(distribution: Distribution, y: Tensor) -> Tensor:
    if not isinstance(distribution, StudentT):
        return distribution.cdf(y)
    from scipy.special import stdtr

    z = (y - distribution.loc) / distribution.scale
    return torch.as_tensor(stdtr(*(t.cpu().double().numpy() for t in (distribution.df, z)))).to(z)


def quantile_of(distribution: Normal | StudentT, level: float) -> Tensor:
    from scipy.special import ndtri, stdtrit

    loc, scale = distribution.loc, distribution.scale
    if isinstance(distribution, Normal):
        return loc + float(ndtri(level)) * scale
    freedoms, places = distribution.df.cpu().double().unique(return_inverse=True)
    return loc + torch.as_tensor(stdtrit(freedoms.numpy(), level))[places].to(loc) * scale
