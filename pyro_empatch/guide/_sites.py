"""What the guide knows about a model's latents, found by running the model once."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import torch
from pyro import poutine
from pyro.infer.autoguide.initialization import InitMessenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor, nn
from torch.distributions import biject_to
from torch.distributions.transforms import IndependentTransform, identity_transform

from ..network._calling import Model, signature_of
from ..network._lifted import OBSERVED, WEIGHT_KEY
from ..network._modes import module_mode


@dataclass
class Site:
    """A latent. ``shape`` is unconstrained and has every plate at its full size."""

    name: str
    shape: tuple[int, ...]
    batch_dim: int = 0
    event_dim: int = 0
    transform: Any = None
    plates: tuple[str, ...] = ()
    subsampled: bool = False
    layer: str = ""
    role: str = "other"

    @property
    def free_event_dim(self) -> int:
        return len(self.shape) - self.batch_dim

    def constrain(self, free: Tensor) -> Tensor:
        return free if self.transform is None else self.transform(free)


@dataclass
class Survey:
    """One run of a model. ``nodes`` may hold data, so nothing keeps a survey."""

    nodes: dict[str, Any]
    param_names: list[str]
    frames: dict[str, Any] = field(default_factory=dict)
    loose_buffers: bool = False


def survey(
    model: Model,
    start: Callable[[Any], Tensor],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    known: Collection[str] | None,
) -> Survey:
    """Run the model once, unseen and in evaluation mode. ``known`` names the latents, if loaded."""

    def checked_start(node: Any) -> Tensor:
        return node["fn"].sample() if node["fn"].support.is_discrete else start(node)

    with poutine.block(), module_mode(model, training=False) as modules:
        trace = poutine.trace(InitMessenger(checked_start)(model)).get_trace(*args, **kwargs)
    samples = {
        name: node
        for name, node in trace.nodes.items()
        if node["type"] == "sample" and not site_is_subsample(node)
    }
    nodes = {name: node for name, node in samples.items() if not node["is_observed"]}
    if not any(map(is_data, samples.values())):
        nodes = _without_missing_data(nodes, known, _has_missing_argument(model, args, kwargs))
    found = Survey(nodes, list(trace.param_nodes))
    found.loose_buffers = not isinstance(model, nn.Module) and any(
        buffer is not None for module in modules for buffer in module._buffers.values()
    )
    for name, node in nodes.items():
        if node["fn"].support.is_discrete:
            raise ValueError(
                f"The latent {name!r} is discrete, and EnsemblePatchGuide needs continuous ones. "
                f"If it is data, pass it to the model; otherwise hide it from the guide with "
                f"poutine.block(model, hide=[{name!r}]) and enumerate it."
            )
        for frame in node["cond_indep_stack"]:
            if not frame.vectorized:
                raise NotImplementedError(
                    f"The latent {name!r} is in the sequential plate {frame.name!r}, which "
                    "autoguides do not support. Use `with pyro.plate(...)`."
                )
            found.frames[frame.name] = frame
    return found


def is_data(node: Any) -> bool:
    """Whether a sample site observes data, unlike ``deterministic`` and ``factor`` sites."""
    infer = node["infer"]
    return node["is_observed"] and not infer.get("_deterministic") and not infer.get("is_auxiliary")


def _has_missing_argument(model: Model, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    bound = signature_of(model).bind(*args, **kwargs)
    bound.apply_defaults()
    return any(value is None for value in (*bound.args, *bound.kwargs.values()))


def _without_missing_data(
    nodes: dict[str, Any], known: Collection[str] | None, missing: bool
) -> dict[str, Any]:
    """In a run with no observation, tell the latents from data that were left out."""
    if known is not None:
        return {name: node for name, node in nodes.items() if name in known}
    lifted = any(WEIGHT_KEY in node["infer"] for node in nodes.values())
    if OBSERVED in nodes or lifted:
        return {name: node for name, node in nodes.items() if name != OBSERVED}
    if missing and nodes:
        raise ValueError(
            "The guide's first call left an argument as None and observed nothing, so "
            f"{list(nodes)[-1]!r} could be a latent or missing data. Call the guide with the "
            f"observations first, or name the observed site {OBSERVED!r}."
        )
    return nodes


def describe(node: Any) -> Site:
    name, prior = node["name"], node["fn"]
    transform = biject_to(prior.support)
    shape = list(transform.inverse_shape(prior.batch_shape + prior.event_shape))
    batch_dim, subsampled = len(prior.batch_shape), False
    for frame in node["cond_indep_stack"]:
        shape[batch_dim + frame.dim] = frame.full_size or frame.size
        subsampled |= shape[batch_dim + frame.dim] != frame.size
    weight = node["infer"].get(WEIGHT_KEY)
    module, _, attribute = name.rpartition(".")
    in_module = weight is not None or attribute in ("weight", "bias")
    return Site(
        name,
        tuple(shape),
        batch_dim,
        len(prior.event_shape),
        None if _is_identity(transform) else transform,
        tuple(frame.name for frame in node["cond_indep_stack"]),
        subsampled,
        f"{module}." if in_module else name,
        "other" if weight is None else weight.role,
    )


def _is_identity(transform: Any) -> bool:
    while isinstance(transform, IndependentTransform):
        transform = transform.base_transform
    return transform is identity_transform


def unconstrain(site: Site, value: Tensor) -> Tensor:
    """A value seen in the survey, unconstrained and repeated to fill subsampled plates."""
    free = value if site.transform is None else site.transform.inv(value)
    for dim, size in enumerate(site.shape[: site.batch_dim]):
        if free.shape[dim] != size:
            free = free.index_select(dim, torch.arange(size, device=free.device) % free.shape[dim])
    return free
