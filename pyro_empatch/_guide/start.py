"""Where the components start. At small σ this is most of what keeps them apart."""

import difflib
import math
from collections.abc import Collection, Mapping

import torch
from pyro.poutine.runtime import Message
from torch import Tensor
from torch.distributions import biject_to

from .._family import Site
from .._model import WEIGHT_KEY
from .._network import gain_offset
from .survey import InitLoc, Nodes, describe, unconstrain

_PRIOR_DRAWS = 25
_SPREAD = 0.3
_NORM_SPREAD = 0.1
_OFFSET_SPREAD = 0.15
"""The standard deviation of a gain's offsets at first, before the fit's spread scales them."""


def spreads(
    sites: Mapping[str, Site], patch: Collection[str], spread: float | None
) -> dict[str, float]:
    """How far apart each site's components start, in units of the site's own size.

    Shifts start together where their gains are apart, which costs less accuracy. By default the
    norms' gains are closer than the rest, since their variances add over the layers.
    """
    with_gains = {sites[name].layer for name in patch if sites[name].role == "gain"}

    def of(site: Site) -> float:
        if site.role == "shift" and site.layer in with_gains:
            return 0.0
        usual = {"gain": _NORM_SPREAD, "factor": _OFFSET_SPREAD}.get(site.role, _SPREAD)
        return usual if spread is None else spread

    return {name: of(site) for name, site in sites.items()}


def start_value(init_loc_fn: InitLoc | None, node: Message) -> Tensor:
    """One constrained starting value, never sharing memory with the caller's tensors."""
    weight, prior, name = node["infer"].get(WEIGHT_KEY), node["fn"], node["name"]
    like = _near_prior_centre(node) if weight is None else weight.value.detach()
    like = like.to(torch.promote_types(like.dtype, torch.float32), copy=True)
    if init_loc_fn is None:
        return like
    value = torch.as_tensor(init_loc_fn(node)).detach().to(like, copy=True)
    if value.shape != like.shape:
        raise ValueError(
            f"init_loc_fn gave shape {tuple(value.shape)} for the site {name!r}, "
            f"which needs {tuple(like.shape)}."
        )
    if not prior.support.check(value).all():
        raise ValueError(f"init_loc_fn gave {name!r} a value outside its support, {prior.support}.")
    return value


def check_init_names(init_loc_fn: InitLoc | None, names: Collection[str]) -> None:
    """``init_to_value`` falls back to uniform noise without a word if a name is mistyped."""
    for name in getattr(init_loc_fn, "keywords", {}).get("values", ()):
        near = difflib.get_close_matches(name, names, n=1)
        if name not in names and near:
            raise ValueError(f"init_loc_fn has a value for {name!r}. Did you mean {near[0]!r}?")


def prior_scales(sites: Mapping[str, Site], nodes: Nodes) -> dict[str, float]:
    """The typical scale of each latent that is no lifted weight."""
    own = (name for name in sites if WEIGHT_KEY not in nodes[name]["infer"])
    return {name: float(_prior_extent(nodes[name])[1].mean()) for name in own}


def _prior_extent(node: Message) -> tuple[Tensor, Tensor]:
    """The prior's centre and scale in unconstrained space. The scale is capped at 1."""
    prior, transform = node["fn"], describe(node, points=True).transform
    if transform is None:
        try:
            if prior.mean.isfinite().all() and prior.variance.isfinite().all():
                return prior.mean, prior.variance.sqrt().clamp_max(1)
        except NotImplementedError:
            pass
    try:
        draws = prior.sample((_PRIOR_DRAWS,))
    except NotImplementedError:  # An improper prior.
        zero = torch.zeros(biject_to(prior.support).inverse_shape(prior.shape()))
        return zero, zero + 1
    free = (draws if transform is None else transform.inv(draws)).nan_to_num(0, 10, -10)
    centre, scale = free.median(0).values, free.std(0).nan_to_num(1)
    if transform is not None:  # A vague prior, such as Gamma(0.001, 0.001), has no useful centre.
        vague = (scale > 8) | (centre.abs() > 80)
        centre, scale = centre.masked_fill(vague, 0), scale.masked_fill(vague, 1)
    return centre, scale.clamp_max(1)


def _near_prior_centre(node: Message) -> Tensor:
    """Not the centre itself, where a network's hidden units would all be alike."""
    centre, scale = _prior_extent(node)
    return describe(node, points=True).constrain(centre + 0.1 * scale * torch.randn_like(centre))


def start_means(
    site: Site, node: Message, weights: Tensor, init_loc_fn: InitLoc | None, spread: float
) -> Tensor:
    """The components [K, ...]. The offsets are centred, so the mixture's mean is the start."""
    count = len(weights)
    values = [node["value"].detach()] * count
    if init_loc_fn is not None:
        values[1:] = [start_value(init_loc_fn, node) for _ in range(count - 1)]
    means = torch.stack([unconstrain(site, value) for value in values]).contiguous()
    if count == 1 or spread == 0:
        return means
    # Even offsets also leave the median at a start that the user chose.
    even = site.role == "gain" or (init_loc_fn is not None and WEIGHT_KEY not in node["infer"])
    offsets = _even_offsets(means) if even else _random_offsets(means)
    offsets -= torch.tensordot(weights.to(offsets), offsets, 1)
    return means + offsets * (spread * _unit_of_spread(site, node))


def start_factor(site: Site, weights: Tensor, spread: float, like: Tensor) -> Tensor:
    """Each kind changes a channel by about ``spread`` of a channel's size."""
    means = like.new_zeros(len(weights), *site.shape)
    if site.name.endswith("._right"):
        return torch.randn_like(means) / math.sqrt(math.prod(site.shape))
    if len(weights) == 1:
        return means
    offsets = _even_offsets(means)
    return (offsets - torch.tensordot(weights.to(offsets), offsets, 1)) * spread


def _random_offsets(means: Tensor) -> Tensor:
    """Their variance is 1 once they are centred."""
    return torch.randn_like(means) * math.sqrt(len(means) / (len(means) - 1))


def _even_offsets(means: Tensor) -> Tensor:
    """The normal's quantiles, shuffled for each scalar: no channel is left calm or made wild."""
    levels = torch.special.ndtri((torch.arange(len(means), device=means.device) + 0.5) / len(means))
    levels = (levels / levels.std(correction=0)).to(means)
    return levels[torch.rand(means.shape, device=means.device).argsort(0)]


def _unit_of_spread(site: Site, node: Message) -> Tensor | float:
    """A size natural to the site, so that one ``init_spread`` serves any network."""
    weight = node["infer"].get(WEIGHT_KEY)
    if weight is None:
        _, scale = _prior_extent(node)
        return scale.mean() if site.subsampled else scale
    value = weight.value.detach()
    sibling = getattr(weight.module, "weight", None)
    sibling = sibling.detach() if isinstance(sibling, Tensor) else value
    if site.role in ("gain", "input"):
        offset = gain_offset(weight.module, site.name.rpartition(".")[2]) * (site.role == "gain")
        gain = node["value"].detach() + offset
        return 1.0 if site.transform is not None or not gain.any() else gain.abs()
    if site.role == "shift" and sibling.shape == value.shape:
        return sibling.abs()
    # A layer that starts at zero, such as a transformer's head, gets torch's usual scale.
    usual = (3 * math.prod(sibling.shape[1:])) ** -0.5
    return float(sibling.square().mean().sqrt()) or usual
