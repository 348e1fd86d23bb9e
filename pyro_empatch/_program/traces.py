"""Read a model's trace, and give its sites values."""

import difflib
import warnings
from collections.abc import Collection, Mapping
from itertools import zip_longest

import torch
from pyro import poutine
from pyro.distributions import Unit
from pyro.poutine import Trace
from pyro.poutine.condition_messenger import ConditionMessenger
from pyro.poutine.enum_messenger import EnumMessenger
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import Message
from pyro.poutine.util import site_is_subsample
from torch import Tensor, nn
from torch.distributions import Distribution

from .._core.foreign import is_deterministic, mask_of
from .._core.targets import filler_for, unwrap
from ..network.likelihood import OBSERVED
from ..network.particles import Scored

_GIVEN = "empatch_given"


def sample_nodes(trace: Trace) -> dict[str, Message]:
    """The sample sites, without those of plates."""
    nodes = trace.nodes.items()
    return {
        k: node for k, node in nodes if node["type"] == "sample" and not site_is_subsample(node)
    }


def is_data(node: Message) -> bool:
    """Whether a sample site observes data, unlike ``deterministic`` and ``factor`` sites."""
    return node["is_observed"] and not (is_deterministic(node) or node["infer"].get("is_auxiliary"))


def is_factor(node: Message) -> bool:
    return isinstance(getattr(node["fn"], "base_dist", node["fn"]), Unit)


def is_enumerated(node: Message) -> bool:
    return not node["is_observed"] and node["infer"].get("enumerate") is not None


def is_summable(node: Message) -> bool:
    """Whether a site is discrete with finitely many values."""
    return bool(node["fn"].has_enumerate_support)


def plate_depth(trace: Trace) -> int:
    frames = (f for node in sample_nodes(trace).values() for f in node["cond_indep_stack"])
    return max((-frame.dim for frame in frames if frame.vectorized), default=0)


def parameters_of(trace: Trace, *owners: object) -> list[Tensor]:
    """What a run could train: its ``param`` statements' tensors, and the ``owners``' own.

    The global store may hold another network's parameters under an owner's names.
    """
    values = [trace.nodes[name]["value"] for name in trace.param_nodes]
    parameters = [
        value.unconstrained() if hasattr(value, "unconstrained") else value for value in values
    ]
    parameters += [
        p for owner in owners if isinstance(owner, nn.Module) for p in owner.parameters()
    ]
    return [parameter for parameter in dict.fromkeys(parameters) if parameter.requires_grad]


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


class Enumerate(EnumMessenger):
    """``poutine.enum``, also under vmap."""

    def _pyro_post_sample(self, msg: Message) -> None:
        """Pyro reads a value's shape through ``.data``, which vmap forbids."""
        super()._pyro_post_sample(msg | {"value": torch.empty(msg["value"].shape, device="meta")})


class FillMasked(Messenger):
    """Replace masked NaN observations by possible values.

    Pyro applies the mask last, so a NaN under it would fail validation or reach a gradient.
    """

    def _pyro_sample(self, msg: Message) -> None:
        value, mask = msg["value"], mask_of(msg)
        if msg["is_observed"] and isinstance(mask, Tensor) and value.is_floating_point():
            mask = mask.view(mask.shape + (1,) * msg["fn"].event_dim)
            if (hidden := value.isnan() & ~mask).any():
                msg["value"] = torch.where(hidden, filler_for(msg["fn"], value), value)


class Given(ConditionMessenger):
    """``poutine.condition``, but for deterministic and observed sites, which the model decides."""

    def _pyro_sample(self, msg: Message) -> None:
        if msg["name"] in self.data and not msg["is_observed"]:
            msg["value"], msg["is_observed"] = self.data[msg["name"]], True
            msg["infer"] = msg["infer"] | {_GIVEN: True}


def warn_about_priors(free: Mapping[str, Message], site: str | None) -> None:
    """Warn about each global latent that the samples lack, and so is drawn from its prior."""
    names, site = list(free), site or OBSERVED
    if site not in free:
        return
    for name in names[: names.index(site)]:
        if not free[name]["cond_indep_stack"]:
            warnings.warn(
                f"The samples lack {name!r}, so it is drawn from its prior.", stacklevel=2
            )


def check_names(values: Mapping[str, Tensor], trace: poutine.Trace) -> None:
    nodes = sample_nodes(trace)
    for name in values:
        if name not in nodes:
            near = difflib.get_close_matches(name, list(nodes.keys() - values.keys()), n=1)
            if near or not values.keys() & nodes.keys():
                hint = f"Did you mean {near[0]!r}?" if near else f"It has {list(nodes)[:8]}."
                raise ValueError(f"The model has no site {name!r}. {hint}")
        elif nodes[name]["infer"].get(_GIVEN):
            shaped(
                name, nodes[name]["value"], (fn := nodes[name]["fn"]).batch_shape + fn.event_shape
            )


def shaped(name: str, value: Tensor, shape: torch.Size) -> Tensor:
    """``value`` in the site's shape, without the dimensions of size 1 that Pyro adds."""
    if [n for n in value.shape if n != 1] != [n for n in shape if n != 1]:
        raise ValueError(
            f"A sample of {name!r} has shape {tuple(value.shape)}, but the site has "
            f"{tuple(shape)}. Samples have the draws first, with any chains joined. Leave "
            "out a latent that has a value for each row of other data."
        )
    return value.reshape(shape)
