"""Which latents get the mixture, and which factors the guide adds to a lifted network."""

import math
from typing import TypeGuard

from .._family import Site
from .._model import WEIGHT_KEY, LiftedModel, Model, bind
from .._network import has_own_sites, select_sites
from .survey import Nodes

_OVERHEAD = 0.1
_SMALL_LAYER = 2048


def is_plainly_lifted(model: Model) -> TypeGuard[LiftedModel]:
    return isinstance(model, LiftedModel) and not has_own_sites(model.net)


def default_patch(model: Model, nodes: Nodes) -> tuple[list[str], bool]:
    """The sites, and whether they are the usual patch, which the user left to us."""
    weights = {name: node["infer"].get(WEIGHT_KEY) for name, node in nodes.items()}
    if not is_plainly_lifted(model) or None in weights.values():
        return list(nodes), False
    runner = bind(model)
    if runner.points or all(weight.role == "other" for weight in weights.values()):
        return list(nodes), runner.network.is_usual
    if not runner.network.output_layers and any(w.value.dim() > 1 for w in weights.values()):
        raise ValueError(
            "The network's output layer is ambiguous, so the patch is too. "
            "Pass output= to lift, or sites= to the guide."
        )
    return select_sites("patch", weights), True


def too_wide(model: LiftedModel, sizes: dict[str, int], copies: int) -> list[str]:
    """The output matrices that are tied, or whose ``copies`` would outgrow a tenth of the network.

    One that is most of the network is the point of patching it, and stays.
    """
    network, total = bind(model).network, sum(p.numel() for p in model.net.parameters())
    costly = copies * sum(sizes.values()) > _OVERHEAD * total
    return [
        name
        for name, shape in network.shapes.items()
        if name in sizes and network.roles[name] == "output" and len(shape) > 1 and len(sizes) > 1
        if len(network.aliases[name]) > 1 or (costly and _SMALL_LAYER < sizes[name] < 0.75 * total)
    ]


def size_of(site: Site) -> int:
    return math.prod(site.shape)
