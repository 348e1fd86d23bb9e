"""What the guide knows about a model's latents, found by running the model once."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import torch
from pyro import poutine
from pyro.infer.autoguide.initialization import InitMessenger, init_to_feasible
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import Message
from pyro.poutine.util import site_is_subsample
from torch import Tensor, nn
from torch.distributions import biject_to, transform_to
from torch.distributions.transforms import identity_transform

from .._core.batches import Arguments
from .._core.distributions import support_of
from .._core.foreign import pyro_samples
from .._core.processes import seeded
from .._core.tensors import Keywords
from .._program.calling import Model, signature_of
from .._program.record import Provenance
from .._program.site import Site, innermost
from .._program.traces import is_data, is_enumerated, sample_nodes
from ..network.layers import module_mode
from ..network.lifted import ROWS_KEY, WEIGHT_KEY, LiftedModel
from ..network.likelihood import OBSERVED
from ..network.store import undisturbed

Nodes = dict[str, Message]
InitLoc = Callable[[Message], Tensor]


@dataclass(frozen=True)
class Inspection:
    """One run of a model. ``nodes`` may hold data, so nothing keeps one.

    ``names`` are all of its sample sites. It is ``complete`` unless observations were left out.
    ``in_modules`` says that some latent is a weight of a torch module.
    """

    nodes: Nodes
    names: list[str]
    param_names: list[str]
    loose_buffers: bool
    complete: bool
    given_plates: tuple[str, ...]
    in_modules: bool
    rows: Provenance


def inspect_model(
    model: Model,
    start: InitLoc,
    args: Arguments,
    kwargs: Keywords,
    known: Collection[str] | None,
) -> Inspection:
    """Run the model once, unseen and in evaluation mode. ``known`` names the latents, if loaded."""

    def checked_start(node: Message) -> Tensor:
        return node["fn"].sample() if node["fn"].support.is_discrete else start(node)

    with poutine.block(), module_mode(model, training=False) as modules, _Subsamples() as given:
        trace = poutine.trace(InitMessenger(checked_start)(model)).get_trace(*args, **kwargs)
    samples = sample_nodes(trace)
    nodes = {name: node for name, node in samples.items() if not node["is_observed"]}
    nodes = {name: node for name, node in nodes.items() if not is_enumerated(node)}
    free = len(nodes)
    if not any(map(is_data, samples.values())):
        nodes = _without_missing_data(nodes, known, _has_missing_argument(model, args, kwargs))
    for name, node in nodes.items():
        if node["fn"].support.is_discrete:
            raise ValueError(
                f"The latent {name!r} is discrete, and EnsemblePatchGuide needs continuous ones. "
                "If it is data, pass it to the model. Otherwise mark it with infer={'enumerate': "
                "'parallel'}, for fit or TraceEnum_ELBO to sum it out, or hide it from the guide "
                f"with poutine.block(model, hide=[{name!r}]): see "
                "https://pyro.ai/examples/enumeration.html."
            )
        for frame in node["cond_indep_stack"]:
            if not frame.vectorized:
                raise NotImplementedError(
                    f"The latent {name!r} is in the sequential plate {frame.name!r}, which "
                    "autoguides do not support. Use `with pyro.plate(...)`."
                )
    complete = len(nodes) == free and not (
        isinstance(model, LiftedModel) and not model.likelihood.heads().keys() & samples.keys()
    )
    plates = {frame.name for node in nodes.values() for frame in node["cond_indep_stack"]}
    buffers = any(True for module in modules for _ in module.buffers(recurse=False))
    attributes = {key for root in modules for m in root.modules() for key in pyro_samples(m)}
    in_modules = any(
        WEIGHT_KEY in node["infer"] or "$$$" in name or name.rpartition(".")[2] in attributes
        for name, node in nodes.items()
    )
    (rows := Provenance()).note_local_latents(trace, args)
    return Inspection(
        nodes,
        list(samples),
        list(trace.param_nodes),
        buffers and not isinstance(model, nn.Module),
        complete,
        tuple(plates & given.rows.keys()),
        in_modules,
        rows,
    )


class _Subsamples(Messenger):
    """Notes the rows that the model gives its plates."""

    def __init__(self) -> None:
        self.rows: dict[str, Tensor] = {}

    def _pyro_sample(self, msg: Message) -> None:
        if site_is_subsample(msg) and msg["value"] is not None:
            self.rows[msg["name"]] = msg["value"]


def given_subsamples(model: Model, args: Arguments, kwargs: Keywords) -> dict[str, Tensor]:
    """The rows that the model gives its plates for these arguments."""
    with torch.no_grad(), seeded(0), undisturbed(model), _Subsamples() as given:
        InitMessenger(_feasible)(model)(*args, **kwargs)
    return given.rows


def _feasible(node: Message) -> Tensor:
    return node["fn"].sample() if node["fn"].support.is_discrete else init_to_feasible(node)


def _has_missing_argument(model: Model, args: Arguments, kwargs: Keywords) -> bool:
    bound = signature_of(model).bind(*args, **kwargs)
    bound.apply_defaults()
    return any(value is None for value in (*bound.args, *bound.kwargs.values()))


def _without_missing_data(nodes: Nodes, known: Collection[str] | None, missing: bool) -> Nodes:
    """In a run with no observation, tell the latents from data that were left out."""
    if known is not None:
        return {name: node for name, node in nodes.items() if name in known}
    lifted = any(WEIGHT_KEY in node["infer"] for node in nodes.values())
    if OBSERVED in nodes or lifted:
        return {k: n for k, n in nodes.items() if k != OBSERVED and ROWS_KEY not in n["infer"]}
    if missing and nodes:
        raise ValueError(
            "The guide's first call left an argument as None and observed nothing, so "
            f"{list(nodes)[-1]!r} could be a latent or missing data. Call the guide with the "
            f"observations first, or name the observed site {OBSERVED!r}."
        )
    return nodes


def describe(node: Message, points: bool = False) -> Site:
    """The ``Site`` of a latent's node. ``points`` have no density, and so need no bijection."""
    name, prior = node["name"], node["fn"]
    try:
        transform = biject_to(support_of(prior))
    except NotImplementedError:
        if not points:
            raise ValueError(
                f"The latent {name!r} has the support {prior.support}, on which the guide has no "
                "density. For a sphere, use ProjectedNormal with poutine.reparam(model, "
                f"{{{name!r}: ProjectedNormalReparam()}}), or EnsemblePatchGuide.map."
            ) from None
        transform = transform_to(prior.support)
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
        None if innermost(transform) is identity_transform else transform,
        tuple(frame.name for frame in node["cond_indep_stack"]),
        subsampled,
        f"{module}." if in_module else name,
        "other" if weight is None else weight.role,
    )


def unconstrain(site: Site, value: Tensor) -> Tensor:
    """A value seen in the first run, unconstrained and repeated to fill subsampled plates."""
    free = site.unconstrain(value)
    for dim, size in enumerate(site.shape[: site.batch_dim]):
        if free.shape[dim] != size:
            free = free.index_select(dim, torch.arange(size, device=free.device) % free.shape[dim])
    return free
