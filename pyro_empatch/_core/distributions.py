"""Torch's distributions: at another temperature, on another device, and as classes."""

import copy
import math
import operator

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import (
    Bernoulli,
    Categorical,
    Distribution,
    Independent,
    StudentT,
    Transform,
)
from torch.distributions.constraints import Constraint
from torch.nn import functional

from .tensors import Data, Placement, default_device, require_memory

EPISTEMIC_VARIANCE = "epistemic_variance"
"""The attribute of a distribution that holds what ``epistemic_variance`` returns."""


def tempered(distribution: Distribution, factor: Tensor | float) -> Distribution:
    """The logits divided by ``factor``, or the scale multiplied by it, inside any ``to_event``."""
    if isinstance(distribution, Independent):
        twin = copy.copy(distribution)
        twin.base_dist = tempered(distribution.base_dist, factor)
        return twin
    if isinstance(distribution, Categorical | Bernoulli):
        kind = dist.Categorical if isinstance(distribution, Categorical) else dist.Bernoulli
        return kind(logits=distribution.logits / factor, validate_args=False)
    if "scale" not in vars(distribution):
        raise TypeError(
            f"A {type(distribution).__name__} has neither logits nor a scale of its own to temper."
        )
    scaled = copy.copy(distribution)
    vars(scaled)["scale"] = vars(distribution)["scale"] * factor
    return scaled


def cdf_of(distribution: Distribution, y: Tensor) -> Tensor:
    if not isinstance(distribution, StudentT):
        return distribution.cdf(y)
    from scipy.special import stdtr

    z = (y - distribution.loc) / distribution.scale
    return torch.as_tensor(stdtr(*(t.cpu().double().numpy() for t in (distribution.df, z)))).to(z)


def per_row(log_prob: Tensor, row_dim: int = 0) -> Tensor:
    """Sum over everything that lies right of the rows."""
    return log_prob.reshape(*log_prob.shape[: row_dim + 1], -1).sum(-1)


def moved(item: Data, place: Placement) -> Data:
    """A distribution with its tensors in that place, and without the checks that wait for it."""
    if isinstance(item, Tensor):
        return place(item)
    if isinstance(item, list):
        parts = [moved(part, place) for part in item]
        return item if all(map(operator.is_, parts, item)) else parts
    if not isinstance(item, Distribution | Transform) or isinstance(item, torch.nn.Module):
        return item
    held = vars(item)
    changed = {k: new for k, value in held.items() if (new := moved(value, place)) is not value}
    if changed or held.get("_validate_args"):
        vars(item := copy.copy(item)).update(changed, _validate_args=False)
    return item


def class_log_probs(distribution: Distribution) -> Tensor | None:
    """Normalised log probabilities with the classes last, or None if there are no classes."""
    if isinstance(distribution, Bernoulli):
        logits = distribution.logits
        return torch.stack([functional.logsigmoid(-logits), functional.logsigmoid(logits)], -1)
    if isinstance(distribution, Categorical):
        return distribution.logits
    return None


def entropy(log_probs: Tensor) -> Tensor:
    return -(log_probs.exp() * log_probs.clamp_min(torch.finfo(log_probs.dtype).min)).sum(-1)


def has_classes(distribution: Distribution) -> bool:
    return isinstance(distribution, Categorical | Bernoulli)


def epistemic_variance(distribution: Distribution) -> Tensor | None:
    """The part of a draw's variance that is not noise, if it has been marked as such."""
    return getattr(distribution, EPISTEMIC_VARIANCE, None)


def balanced_normals(count: int, size: int, generator: torch.Generator) -> Tensor:
    """Antithetic draws [count, size] whose covariance is exactly I, or else whose variances are."""
    half = torch.randn(count // 2, size, generator=generator, dtype=torch.float64)
    if len(half) < size:
        half = half / half.square().mean(0).sqrt()
    else:
        half = torch.linalg.qr(half).Q * math.sqrt(len(half))
    return torch.cat([half, -half])


def base_constraint(support: object) -> object:
    """The constraint on each scalar, inside any that only groups scalars."""
    while hasattr(support, "base_constraint"):
        support = support.base_constraint
    return support


def support_of(prior: Distribution) -> Constraint:
    """A prior's support; for a mixture, its components', for which torch has a bijection."""
    support = prior.support
    assert support is not None
    while type(support).__name__ == "MixtureSameFamilyConstraint":  # It came with torch 2.8.
        support = vars(support)["base_constraint"]
    return support


def paired_normals(count: int, size: int, seed: int) -> Tensor:
    """Standard normal vectors [count, size] in opposite pairs, with a last zero if count is odd."""
    require_memory(16 * count * size, f"{count:,} draws of the logits", "Lower num_samples.")
    generator, block = torch.Generator().manual_seed(seed), 1024
    with default_device(torch.device("cpu")):
        pairs = [
            balanced_normals(min(count - start, block), size, generator)
            for start in range(0, count - 1, block)
        ]
        return torch.cat([*pairs, torch.zeros(count % 2, size, dtype=torch.float64)])
