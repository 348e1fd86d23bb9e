"""From the guide's options and the model's latents to its patch and its first means."""

import difflib
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import TypeGuard

import torch
from pyro.poutine.runtime import Message
from torch import Tensor
from torch.distributions import biject_to

from .._core.tensors import check_option, require_memory
from .._program.arguments import Model
from .._program.site import Site
from ..network.gains import Gains, list_gains
from ..network.hooks import takes_hooks
from ..network.layers import batch_norms, has_own_sites
from ..network.lifted import WEIGHT_KEY, LiftedModel
from ..network.selection import Selector, Sites, select_sites
from .components import Adaptive, Components, factor_site
from .inspection import InitLoc, Nodes, describe, unconstrain
from .mixture import Coupling

Sigma = float | Mapping[Selector, float] | None
RESTING_SPREAD = 0.125
"""The spread of a guide for which no held-out rows have set one. It costs a network little."""
INIT_SCALE = 0.1
"""The default ``init_scale``, which is also ``AutoNormal``'s."""
_OVERHEAD = 0.1
_SMALL_LAYER = 2048
_PRIOR_DRAWS = 25
_SPREAD = 0.3
_NORM_SPREAD = 0.1
_OFFSET_SPREAD = 0.15
"""The standard deviation of a gain's offsets at first, before the fit's spread scales them."""


@dataclass(frozen=True)
class Start:
    """The options that matter only until the guide has its means."""

    sites: Sites | None = None
    init_loc_fn: InitLoc | None = None
    spread: float | None = None
    gains: Gains = None
    sigma: Sigma = None
    coupling: Coupling | None = None
    scale: float = INIT_SCALE

    def __post_init__(self) -> None:
        if not 0 < self.scale < math.inf:
            raise ValueError(f"init_scale must be positive and finite, not {self.scale!r}.")
        check_option("gains", self.gains, Gains)
        for value in self.site_sigmas.values():
            if not 0 < value < math.inf:
                raise ValueError(f"A site's sigma must be positive and finite, not {value!r}.")

    @property
    def site_sigmas(self) -> Mapping[Selector, float]:
        return self.sigma if isinstance(self.sigma, Mapping) else {}

    def fill(
        self, components: Components, model: Model, sites: dict[str, Site], nodes: Nodes
    ) -> None:
        count, like = components.mixture.num_components, next(iter(nodes.values()))["value"]
        weights = {name: node["infer"].get(WEIGHT_KEY) for name, node in nodes.items()}
        if self.sites is None:
            patch, usual = default_patch(model, nodes)
        else:
            patch, usual = select_sites(self.sites, weights), False
        factors = self._factors(model, usual and not components.pin_zero and not _is_frozen(model))
        sites = sites | factors
        if usual and factors and self.init_loc_fn is None:
            components.shared = patch
        elif usual and count > 1 and isinstance(model, LiftedModel):
            sizes = {name: size_of(sites[name]) for name in (*patch, *factors)}
            components.shared = too_wide(model, sizes, count - 1)
        patch = [name for name in (*patch, *factors) if name not in components.shared]
        require_memory(
            4 * count * sum(size_of(sites[name]) for name in patch) * like.element_size(),
            f"{count:,} components, with gradients and Adam's state,",
            "Lower num_components, or patch less, as with sites='norm'.",
            like.device,
        )
        site_spreads, shares = spreads(sites, patch, self.spread), components.mixture.weights
        shares = shares[1:] if components.pin_zero else shares
        shares = shares / shares.sum()
        means = {
            name: start_means(
                sites[name],
                node,
                shares if name in patch else torch.ones(1),
                self.init_loc_fn,
                site_spreads[name],
            )
            for name, node in nodes.items()
        }
        means |= {
            name: start_factor(sites[name], shares, site_spreads[name], like) for name in factors
        }
        sigmas = {
            name: float(sigma)
            for selector, sigma in self.site_sigmas.items()
            for name in select_sites(selector, weights | dict.fromkeys(factors))
        }
        matrices = {
            sites[name].layer for name in patch if _is_sampled_matrix(sites[name], nodes.get(name))
        }
        if self.coupling is None and len(matrices) > 1:
            components.coupling = "joint"
        patched = [nodes[name] for name in patch if name in nodes]
        components.per_example = _per_example(components, model, patched, bool(factors))
        components.adopt(means, patch)
        components.sigmas, components.adaptive = (
            sigmas,
            Adaptive(
                sigma=self.sigma is None and bool(components.gains("in")),
                offsets=self.spread is None and bool(components.gains()) and len(shares) == count,
            ),
        )
        components.set_spread(RESTING_SPREAD)

    def _factors(self, model: Model, by_default: bool) -> dict[str, Site]:
        gains = ("inputs" if by_default else None) if self.gains == "auto" else self.gains
        if gains is None:
            return {}
        shapes = list_gains(model.net, gains) if is_plainly_lifted(model) else {}
        if not shapes and self.gains != "auto":
            raise ValueError(
                "gains need a model made by lift, with a linear or convolution layer "
                "after its first."
            )
        return {name: factor_site(name, shape) for name, shape in shapes.items()}


def _is_sampled_matrix(site: Site, node: Message | None) -> bool:
    """Whether it is a layer's matrix that the user has made a ``PyroSample``."""
    by_hand = node is not None and WEIGHT_KEY not in node["infer"]
    return by_hand and site.name.endswith(".weight") and len(site.shape) > 1


def _is_frozen(model: Model) -> bool:
    """Whether no point estimate trains. Such a backbone cannot learn to bear noisy gains."""
    if not isinstance(model, LiftedModel):
        return False
    runner = model.bind()
    return bool(runner.points) and not runner.trainable_points()


def _per_example(components: Components, model: Model, patch: list[Message], factors: bool) -> bool:
    """Whether each row gets a draw of its own.

    By default, where it is cheap, and BatchNorm needs it or layers draw their own factors.
    """
    weights = [node["infer"].get(WEIGHT_KEY) for node in patch]
    if components.per_example and None in weights:
        raise ValueError("per_example=True needs the patch to be sites made by lift().")
    if components.per_example is not None or None in weights:
        return bool(components.per_example)
    roots = [model.net] if isinstance(model, LiftedModel) else [weight.module for weight in weights]
    cheap = all(weight.role != "other" for weight in weights)
    if components.coupling == "joint":  # Every layer has to follow the rows' one component.
        cheap &= all(takes_hooks(weight.module) for weight in weights)
    needed = any(map(batch_norms, roots)) and (factors or components.mixture.num_components > 1)
    return cheap and (needed or (factors and components.coupling != "joint"))


def is_plainly_lifted(model: Model) -> TypeGuard[LiftedModel]:
    return isinstance(model, LiftedModel) and not has_own_sites(model.net)


def default_patch(model: Model, nodes: Nodes) -> tuple[list[str], bool]:
    """The sites, and whether they are the usual patch, which the user left to us."""
    weights = {name: node["infer"].get(WEIGHT_KEY) for name, node in nodes.items()}
    if not is_plainly_lifted(model) or None in weights.values():
        return list(nodes), False
    runner = model.bind()
    if runner.points or all(weight.role == "other" for weight in weights.values()):
        return list(nodes), runner.site_map.is_usual
    if not runner.site_map.output_layers and any(w.value.dim() > 1 for w in weights.values()):
        raise ValueError(
            "The network's output layer is ambiguous, so the patch is too. "
            "Pass output= to lift, or sites= to the guide."
        )
    return select_sites("patch", weights), True


def too_wide(model: LiftedModel, sizes: dict[str, int], copies: int) -> list[str]:
    """The output matrices that are tied, or whose ``copies`` would outgrow a tenth of the network.

    One that is most of the network is the point of patching it, and stays.
    """
    network, total = model.bind().site_map, sum(p.numel() for p in model.net.parameters())
    costly = copies * sum(sizes.values()) > _OVERHEAD * total
    return [
        name
        for name, shape in network.shapes.items()
        if name in sizes and network.roles[name] == "output" and len(shape) > 1 and len(sizes) > 1
        if len(network.aliases[name]) > 1 or (costly and _SMALL_LAYER < sizes[name] < 0.75 * total)
    ]


def size_of(site: Site) -> int:
    return math.prod(site.shape)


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
    """Raise if ``init_to_value`` has a mistyped name, which it would silently ignore."""
    for name in getattr(init_loc_fn, "keywords", {}).get("values", ()):
        near = difflib.get_close_matches(name, names, n=1)
        if name not in names and near:
            raise ValueError(f"init_loc_fn has a value for {name!r}. Did you mean {near[0]!r}?")


def prior_scales(sites: Mapping[str, Site], nodes: Nodes) -> dict[str, float]:
    """The typical scale of each latent that is no lifted weight."""
    hand_written = (name for name in sites if WEIGHT_KEY not in nodes[name]["infer"])
    return {name: float(_prior_extent(nodes[name])[1].mean()) for name in hand_written}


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
    if (
        transform is not None
    ):  # The centre of a vague or sparse prior, such as Gamma(0.1, 0.1), is near 0.
        vague = (scale > 3) | (centre.abs() > 80)
        centre, scale = centre.masked_fill(vague, 0), scale.masked_fill(vague, 1)
    return centre, scale.clamp_max(1)


def _near_prior_centre(node: Message) -> Tensor:
    """A value near the prior's centre. At the centre, a network's hidden units would be alike."""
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
    """A gain's offsets [K, C], which change each channel by about ``spread`` of its size."""
    means = like.new_zeros(len(weights), *site.shape)
    if len(weights) == 1:
        return means
    offsets = _even_offsets(means)
    return (offsets - torch.tensordot(weights.to(offsets), offsets, 1)) * spread


def _random_offsets(means: Tensor) -> Tensor:
    """Gaussian offsets whose variance is 1 once they are centred."""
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
        gain = node["value"].detach()
        return 1.0 if site.transform is not None or not gain.any() else gain.abs()
    if site.role == "shift" and sibling.shape == value.shape:
        return sibling.abs()
    # A layer that starts at zero, such as a transformer's head, gets torch's usual scale.
    usual = (3 * math.prod(sibling.shape[1:])) ** -0.5
    return float(sibling.square().mean().sqrt()) or usual
