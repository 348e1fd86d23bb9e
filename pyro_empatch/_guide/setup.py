"""From the guide's options and a survey of the model to its patch and first means."""

from dataclasses import dataclass

import torch
from pyro.poutine.runtime import Message

from .._data import check_option, is_count, require_memory
from .._family import Components, Site, Spread, factor_site
from .._model import WEIGHT_KEY, LiftedModel, Model, bind, network_of
from .._network import Gains, Sites, batch_norms, is_trained, list_factors, select_sites
from .patch import default_patch, is_plainly_lifted, size_of, too_wide
from .start import NARROWEST, first_spread, inherit_means, spreads, start_factor, start_means
from .survey import InitLoc, Nodes


@dataclass(frozen=True)
class Start:
    """The options that matter only until the guide has its means."""

    sites: Sites | None = None
    init_loc_fn: InitLoc | None = None
    spread: float | None = None
    gains: Gains = None
    rank: int = 0

    def __post_init__(self) -> None:
        check_option("gains", self.gains, Gains)
        if self.rank != 0 and not is_count(self.rank):
            raise ValueError(f"rank must be a whole number, not {self.rank!r}.")

    def fill(
        self, components: Components, model: Model, sites: dict[str, Site], nodes: Nodes
    ) -> None:
        count, like = components.mixture.num_components, next(iter(nodes.values()))["value"]
        if self.sites is None:
            patch, usual = default_patch(model, nodes)
        else:
            weights = {name: node["infer"].get(WEIGHT_KEY) for name, node in nodes.items()}
            patch, usual = select_sites(self.sites, weights), False
        open_ended = count > 1 and not components.pin_zero and self.spread is None
        # Components with starts or hidden matrices of their own are no variations on one network.
        open_ended &= self.init_loc_fn is None and all(sites[k].role != "other" for k in patch)
        open_ended &= not _is_frozen(model)
        factors = self._factors(model, usual and open_ended and components.coupling != "joint")
        sites, patch = sites | factors, [*patch, *factors]
        if usual and count > 1 and isinstance(model, LiftedModel):
            components.shared = too_wide(model, {k: size_of(sites[k]) for k in patch}, count - 1)
            patch = [name for name in patch if name not in components.shared]
        require_memory(
            4 * count * sum(size_of(sites[name]) for name in patch) * like.element_size(),
            f"{count:,} components, with gradients and Adam's state,",
            "Lower num_components, or patch less, as with sites='norm'.",
            like.device,
        )
        spread = first_spread(sites, patch) if self.spread is None else self.spread
        each, shares = spreads(sites, patch, spread), components.mixture.weights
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
        means |= {name: start_factor(sites[name], shares, spread, like) for name in factors}
        if isinstance(model, LiftedModel) and self.init_loc_fn is None:
            inherit_means(means, network_of(model).inherited)
        own = [nodes[name] for name in patch if name in nodes]
        components.per_example = _per_example(components, model, own)
        measured = open_ended and is_plainly_lifted(model)
        components.spread = Spread(spread, spread) if measured else None
        components.adopt(means, patch)
        if measured and _is_fine_tuned(model):  # It cannot bear much noise unless the data ask.
            components.describe(sites)
            components.rescale(NARROWEST, components.carriers())
            components.spread = Spread(spread * NARROWEST, spread)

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
    """Such a backbone cannot learn to bear noise, so its patch must be free to narrow."""
    if not isinstance(model, LiftedModel):
        return False
    runner = bind(model)
    return bool(runner.points) and not runner.trainable_points()


def _is_fine_tuned(model: Model) -> bool:
    if not isinstance(model, LiftedModel) or network_of(model).inherited:
        return False
    return is_trained(model.net)


def _per_example(components: Components, model: Model, patch: list[Message]) -> bool:
    """By default, exactly where BatchNorm needs it and it is cheap."""
    weights = [node["infer"].get(WEIGHT_KEY) for node in patch]
    if components.per_example and None in weights:
        raise ValueError("per_example=True needs the patch to be sites made by lift().")
    if components.per_example is not None or None in weights:
        return bool(components.per_example)
    roots = [model.net] if isinstance(model, LiftedModel) else [each.module for each in weights]
    cheap = all(weight.role != "other" for weight in weights)
    return any(map(batch_norms, roots)) and cheap and components.mixture.num_components > 1
