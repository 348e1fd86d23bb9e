"""From the guide's options and a survey of the model to its patch and first means."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from pyro.poutine.runtime import Message

from .._data import check_option, is_count, require_memory
from .._family import Adaptive, Components, Site, factor_site
from .._model import WEIGHT_KEY, LiftedModel, Model, bind
from .._network import Gains, Selector, Sites, batch_norms, list_factors, select_sites
from .patch import default_patch, is_plainly_lifted, size_of, too_wide
from .start import spreads, start_factor, start_means
from .survey import InitLoc, Nodes

Sigma = float | Mapping[Selector, float] | None
RESTING_SPREAD = 0.125
"""The spread of a guide for which no held-out rows have set one. It costs a network little."""


@dataclass(frozen=True)
class Start:
    """The options that matter only until the guide has its means."""

    sites: Sites | None = None
    init_loc_fn: InitLoc | None = None
    spread: float | None = None
    gains: Gains = None
    rank: int = 0
    sigma: Sigma = None

    def __post_init__(self) -> None:
        check_option("gains", self.gains, Gains)
        if self.rank != 0 and not is_count(self.rank):
            raise ValueError(f"rank must be a whole number, not {self.rank!r}.")
        for value in self.sigma.values() if isinstance(self.sigma, Mapping) else ():
            if not 0 < value < math.inf:
                raise ValueError(f"A site's sigma must be positive and finite, not {value!r}.")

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
        each, shares = spreads(sites, patch, self.spread), components.mixture.weights
        shares = shares[int(components.pin_zero) :] / shares[int(components.pin_zero) :].sum()
        means = {
            name: start_means(
                sites[name],
                node,
                shares if name in patch else torch.ones(1),
                self.init_loc_fn,
                each[name],
            )
            for name, node in nodes.items()
        }
        means |= {name: start_factor(sites[name], shares, each[name], like) for name in factors}
        sigmas = {
            name: float(sigma)
            for selector, sigma in (self.sigma.items() if isinstance(self.sigma, Mapping) else ())
            for name in select_sites(selector, weights | dict.fromkeys(factors))
        }
        own = [nodes[name] for name in patch if name in nodes]
        components.per_example = _per_example(components, model, own, bool(factors))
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
        if gains is None and not self.rank:
            return {}
        shapes = list_factors(model.net, gains, self.rank) if is_plainly_lifted(model) else {}
        if not shapes and (self.gains != "auto" or self.rank):
            raise ValueError(
                "gains and rank need a model made by lift, with a linear or convolution layer "
                "after its first."
            )
        return {name: factor_site(name, shape) for name, shape in shapes.items()}


def _is_frozen(model: Model) -> bool:
    """Whether no point estimate trains. Such a backbone cannot learn to bear noisy gains."""
    if not isinstance(model, LiftedModel):
        return False
    runner = bind(model)
    return bool(runner.points) and not runner.trainable_points()


def _per_example(components: Components, model: Model, patch: list[Message], factors: bool) -> bool:
    """By default, where it is cheap, and BatchNorm needs it or layers draw their own factors."""
    weights = [node["infer"].get(WEIGHT_KEY) for node in patch]
    if components.per_example and None in weights:
        raise ValueError("per_example=True needs the patch to be sites made by lift().")
    if components.per_example is not None or None in weights:
        return bool(components.per_example)
    roots = [model.net] if isinstance(model, LiftedModel) else [each.module for each in weights]
    cheap = all(weight.role != "other" for weight in weights)
    needed = any(map(batch_norms, roots)) and (factors or components.mixture.num_components > 1)
    return cheap and (needed or (factors and components.coupling != "joint"))
