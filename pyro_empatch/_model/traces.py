"""Reading the sites of a model's trace."""

from collections.abc import Collection
from itertools import zip_longest

import torch
from pyro.poutine import Trace
from pyro.poutine.runtime import Message
from pyro.poutine.util import site_is_subsample
from torch import Tensor, nn
from torch.distributions import Distribution

from .._foreign import is_deterministic
from .._predictive import unwrap
from .likelihood import OBSERVED
from .scored import Scored


def sample_nodes(trace: Trace) -> dict[str, Message]:
    """The sample sites, without those of plates."""
    nodes = trace.nodes.items()
    return {
        k: node for k, node in nodes if node["type"] == "sample" and not site_is_subsample(node)
    }


def is_data(node: Message) -> bool:
    """Whether a sample site observes data, unlike ``deterministic`` and ``factor`` sites."""
    return node["is_observed"] and not (is_deterministic(node) or node["infer"].get("is_auxiliary"))


def is_enumerated(node: Message) -> bool:
    return not node["is_observed"] and node["infer"].get("enumerate") is not None


def plate_depth(trace: Trace) -> int:
    frames = (f for node in sample_nodes(trace).values() for f in node["cond_indep_stack"])
    return max((-frame.dim for frame in frames if frame.vectorized), default=0)


def parameters_of(trace: Trace, *owners: object) -> list[Tensor]:
    """What a run could train: its ``param`` statements' tensors, and the ``owners``' own.

    The global store may hold another network's parameters under an owner's names.
    """
    values = [trace.nodes[name]["value"] for name in trace.param_nodes]
    found = [each.unconstrained() if hasattr(each, "unconstrained") else each for each in values]
    found += [p for owner in owners if isinstance(owner, nn.Module) for p in owner.parameters()]
    return [parameter for parameter in dict.fromkeys(found) if parameter.requires_grad]


def data_nodes(trace: Trace, latents: Collection[str]) -> dict[str, Message]:
    """The sites that observe data, or would if they were given any.

    A latent that ``condition`` has fixed is observed too, but comes before such a site.
    """
    sites = {name: node for name, node in sample_nodes(trace).items() if name not in latents}
    observed = {name: node for name, node in sites.items() if is_data(node)}
    free = {
        k: node for k, node in sites.items() if not (node["is_observed"] or is_enumerated(node))
    }
    if not observed or (OBSERVED in free and len(free) == 1):
        return free
    names = [name for name in sites if name in observed or name in free]
    in_plates = any(node["cond_indep_stack"] for node in observed.values())
    return (
        free
        if names[-1] in free and free[names[-1]]["cond_indep_stack"] and not in_plates
        else observed
    )


def row_distribution(node: Message) -> Distribution:
    """A data site's distribution with one batch entry for each value, never broadcast to more."""
    if isinstance(node["fn"], Scored):
        return unwrap(node["fn"].predicted)
    base = unwrap(node["fn"])
    shape = node["value"].shape[: node["value"].dim() - len(base.event_shape)]
    pairs = zip_longest(reversed(shape), reversed(base.batch_shape), fillvalue=1)
    if any(predicted not in (1, given) for given, predicted in pairs):
        raise ValueError(
            f"The site {node['name']!r} observes shape {tuple(shape)} under a distribution of "
            f"shape {tuple(base.batch_shape)}, so the lengths differ or each target would count "
            "many times. Give both the same shape."
        )
    shape = torch.broadcast_shapes(shape, base.batch_shape, (1,))
    return base if base.batch_shape == shape else base.expand(shape)
