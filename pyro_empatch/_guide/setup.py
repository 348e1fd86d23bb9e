"""From the guide's options and a survey of the model to its patch and first means."""

import math
from dataclasses import dataclass

import torch
from pyro.poutine.runtime import Message

from .._data import require_memory
from .._family import Components, Site
from .._model import WEIGHT_KEY, LiftedModel, Model, bind
from .._network import Sites, batch_norms, has_own_sites, select_sites
from .start import default_spread, spreads, start_means
from .survey import InitLoc, Nodes


@dataclass(frozen=True)
class Start:
    """The options that matter only until the guide has its means."""

    sites: Sites | None = None
    init_loc_fn: InitLoc | None = None
    spread: float | None = None

    def fill(
        self, components: Components, model: Model, sites: dict[str, Site], nodes: Nodes
    ) -> None:
        patch, count = self._patch(model, nodes), components.mixture.num_components
        first = next(iter(nodes.values()))["value"]
        require_memory(
            4 * count * sum(math.prod(sites[name].shape) for name in patch) * first.element_size(),
            f"{count:,} components, with gradients and Adam's state,",
            "Lower num_components, or patch less, as with sites='norm'.",
            first.device,
        )
        spread = default_spread(model, sites, patch) if self.spread is None else self.spread
        each, weights = spreads(sites, patch, spread), components.mixture.weights
        weights = weights[int(components.pin_zero) :]
        shares = dict.fromkeys(sites, torch.ones(1)) | dict.fromkeys(patch, weights / weights.sum())
        means = {
            name: start_means(site, nodes[name], shares[name], self.init_loc_fn, each[name])
            for name, site in sites.items()
        }
        components.per_example = _per_example(components, model, [nodes[name] for name in patch])
        components.adopt(means, patch)

    def _patch(self, model: Model, nodes: Nodes) -> list[str]:
        weights = {name: node["infer"].get(WEIGHT_KEY) for name, node in nodes.items()}
        if self.sites is not None:
            return select_sites(self.sites, weights)
        if (
            not isinstance(model, LiftedModel)
            or has_own_sites(model.net)
            or None in weights.values()
        ):
            return list(nodes)
        runner = bind(model)
        if runner.points or all(weight.role == "other" for weight in weights.values()):
            return list(nodes)
        if not runner.network.output_layers and any(w.value.dim() > 1 for w in weights.values()):
            raise ValueError(
                "The network's output layer is ambiguous, so the patch is too. "
                "Pass output= to lift, or sites= to the guide."
            )
        return select_sites("patch", weights)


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
