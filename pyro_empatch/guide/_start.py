"""Where the components start. At small σ this is most of what keeps them apart."""

import difflib
import math
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from ..network._lifted import WEIGHT_KEY
from ._sites import Site, describe, unconstrain

_PRIOR_DRAWS = 25
_SPREAD = 0.3
_SHALLOW = 8


def default_spread(patch: Collection[Site], *, frozen_backbone: bool) -> float:
    """Each normalisation layer adds its own noise, so a deep network gets less in each.

    The square root keeps the variances' sum level. A frozen backbone cannot learn to bear the
    noise, and gets less still.
    """
    depth = len({site.layer for site in patch if site.role == "gain"})
    return _SPREAD * (_SHALLOW / max(depth, _SHALLOW)) ** (1 if frozen_backbone else 0.5)


def start_value(init_loc_fn: Callable[[Any], Tensor] | None, node: Any) -> Tensor:
    """One constrained starting value, never sharing memory with the caller's tensors."""
    weight = node["infer"].get(WEIGHT_KEY)
    if init_loc_fn is None:
        return _near_prior_centre(node) if weight is None else weight.value.detach().clone()
    prior, name = node["fn"], node["name"]
    like = prior.sample() if weight is None else weight.value
    value = torch.as_tensor(init_loc_fn(node)).detach().to(like, copy=True)
    if value.shape != like.shape:
        raise ValueError(
            f"init_loc_fn gave shape {tuple(value.shape)} for the site {name!r}, "
            f"which needs {tuple(like.shape)}."
        )
    if not prior.support.check(value).all():
        raise ValueError(f"init_loc_fn gave {name!r} a value outside its support, {prior.support}.")
    return value


def check_init_names(init_loc_fn: Any, names: Collection[str]) -> None:
    """``init_to_value`` falls back to uniform noise without a word if a name is mistyped."""
    for name in getattr(init_loc_fn, "keywords", {}).get("values", ()):
        near = difflib.get_close_matches(name, names, n=1)
        if name not in names and near:
            raise ValueError(f"init_loc_fn has a value for {name!r}. Did you mean {near[0]!r}?")


def _prior_extent(node: Any) -> tuple[Tensor, Tensor]:
    """The prior's centre and scale in unconstrained space. The scale is capped at 1."""
    prior, transform = node["fn"], describe(node).transform
    if transform is None:
        try:
            if prior.mean.isfinite().all() and prior.variance.isfinite().all():
                return prior.mean, prior.variance.sqrt().clamp_max(1)
        except NotImplementedError:
            pass
    try:
        draws = prior.sample((_PRIOR_DRAWS,))
    except NotImplementedError:  # An improper prior.
        zero = torch.zeros(describe(node).shape)
        return zero, zero + 1
    free = (draws if transform is None else transform.inv(draws)).nan_to_num(0, 10, -10)
    return free.median(0).values, free.std(0).nan_to_num(1).clamp_max(1)


def _near_prior_centre(node: Any) -> Tensor:
    """Not the centre itself, where a network's hidden units would all be alike."""
    centre, scale = _prior_extent(node)
    return describe(node).constrain(centre + 0.1 * scale * torch.randn_like(centre))


def start_means(
    site: Site,
    nodes: dict[str, Any],
    weights: Tensor,
    init_loc_fn: Callable[[Any], Tensor] | None,
    spread: float,
) -> Tensor:
    """The components [K, ...]. The offsets are centred, so the mixture's mean is the start."""
    node, count = nodes[site.name], len(weights)
    values = [node["value"].detach()] * count
    if init_loc_fn is not None:
        values[1:] = [start_value(init_loc_fn, node) for _ in range(count - 1)]
    means = torch.stack([unconstrain(site, value) for value in values]).contiguous()
    if count == 1 or spread == 0:
        return means
    offsets = torch.randn_like(means)
    offsets -= torch.tensordot(weights.to(offsets), offsets, 1)
    offsets *= spread * math.sqrt(count / (count - 1)) * _unit_of_spread(site, nodes)
    return means + offsets


def _unit_of_spread(site: Site, nodes: dict[str, Any]) -> Tensor | float:
    """A size natural to the site, so that one ``init_spread`` serves any network."""
    node = nodes[site.name]
    weight = node["infer"].get(WEIGHT_KEY)
    if weight is None:
        _, scale = _prior_extent(node)
        return scale.mean() if site.subsampled else scale
    value = weight.value.detach()
    sibling = getattr(weight.module, "weight", None)
    sibling = sibling.detach() if isinstance(sibling, Tensor) else value
    if site.role in ("gain", "input"):
        return value.abs()
    if site.role == "shift" and sibling.shape == value.shape:
        return sibling.abs()
    # A layer that starts at zero, such as a transformer's head, gets torch's usual scale.
    usual = (3 * math.prod(sibling.shape[1:])) ** -0.5
    return float(sibling.square().mean().sqrt()) or usual
