"""What the guide knows about a model's latents, found by running the model once."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial

import pyro
import torch
from pyro import poutine
from pyro.infer.autoguide.initialization import InitMessenger, init_to_feasible, init_to_uniform
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import Message
from pyro.poutine.util import site_is_subsample
from torch import Tensor, nn
from torch.distributions import biject_to, transform_to
from torch.distributions.transforms import identity_transform

from .._core.batches import Arguments
from .._core.distributions import support_of
from .._core.foreign import mask_of, pyro_samples, without_blocks
from .._core.processes import seeded
from .._core.tensors import Keywords
from .._program.arguments import Model, signature_of
from .._program.record import Provenance
from .._program.site import Site, innermost
from .._program.traces import is_data, is_enumerated, is_factor, is_summable, sample_nodes
from ..network.layers import module_mode
from ..network.lifted import ROWS_KEY, WEIGHT_KEY, LiftedModel
from ..network.likelihood import OBSERVED
from ..network.store import undisturbed

Nodes = dict[str, Message]
InitLoc = Callable[[Message], Tensor]
IMPUTED = "_unobserved"
"""The ending of the latent that ``obs_mask`` adds, which a run without observations lacks."""
_MASK_TRIALS = 8


class MissingDataError(ValueError):
    """A run without observations, in which latents cannot be told from data."""


@dataclass(frozen=True)
class Inspection:
    """One run of a model. ``nodes`` may hold data, so nothing keeps one.

    ``names`` are all of its sample sites. It is ``complete`` unless observations were left out.
    The latents ``in_modules`` are weights or attributes of torch modules.
    """

    nodes: Nodes
    names: list[str]
    param_names: list[str]
    loose_buffers: bool
    complete: bool
    given_plates: tuple[str, ...]
    in_modules: list[str]
    rows: Provenance


def inspect_model(
    model: Model,
    start: InitLoc,
    args: Arguments,
    kwargs: Keywords,
    known: Collection[str] | None,
) -> Inspection:
    """Run the model once, unseen and in evaluation mode. ``known`` names the latents, if loaded."""
    started = InitMessenger(partial(_start_or_draw, start))(model)
    with poutine.block(), module_mode(model, training=False) as modules, _Subsamples() as given:
        trace = poutine.trace(started).get_trace(*args, **kwargs)
    samples = sample_nodes(trace)
    nodes = {name: node for name, node in samples.items() if not node["is_observed"]}
    nodes = {name: node for name, node in nodes.items() if not is_enumerated(node)}
    free = len(nodes)
    if not any(map(is_data, samples.values())):
        lacks_data = _has_missing_argument(model, args, kwargs)
        lacks_data = lacks_data and not _has_likelihood(
            _sites_of(without_blocks(model), start, args, kwargs)
        )
        nodes = _without_missing_data(nodes, known, lacks_data)
    for name, node in nodes.items():
        if node["fn"].support.is_discrete:
            raise ValueError(
                f"The latent {name!r} is discrete, and EnsemblePatchGuide needs continuous ones. "
                f"If it is data, pass it to the model. Otherwise {_summing_advice(node)}, or hide "
                f"it from the guide with poutine.block(model, hide=[{name!r}]): see "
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
    in_modules = [
        name
        for name, node in nodes.items()
        if WEIGHT_KEY in node["infer"] or "$$$" in name or name.rpartition(".")[2] in attributes
    ]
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
        InitMessenger(partial(_start_or_draw, init_to_feasible))(model)(*args, **kwargs)
    return given.rows


def _sites_of(model: Model, start: InitLoc, args: Arguments, kwargs: Keywords) -> Nodes:
    with seeded(0), undisturbed(model):
        run = poutine.trace(InitMessenger(partial(_start_or_draw, start))(model))
        return sample_nodes(run.get_trace(*args, **kwargs))


def _start_or_draw(start: InitLoc, node: Message) -> Tensor:
    return node["fn"].sample() if node["fn"].support.is_discrete else start(node)


def _has_likelihood(nodes: Nodes) -> bool:
    return any(is_data(node) or is_factor(node) for node in nodes.values())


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
        raise MissingDataError(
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
        {frame.name: frame.dim for frame in node["cond_indep_stack"]},
        subsampled,
        f"{module}." if in_module else name,
        "other" if weight is None else weight.role,
    )


def with_its_data(
    model: Model, start: InitLoc, latents: Collection[str], args: Arguments, kwargs: Keywords
) -> Model | None:
    """The model out of any ``block`` round it; or None if that shows other free latents."""
    if (whole := without_blocks(model)) is model:
        return model
    nodes = _sites_of(whole, start, args, kwargs)
    free = {k for k, node in nodes.items() if not (node["is_observed"] or is_enumerated(node))}
    return whole if free == set(latents) else None


def unused_entries(
    model: Model, nodes: Nodes, args: Arguments, kwargs: Keywords
) -> dict[str, Tensor]:
    """For each latent that has any, the entries of its batch that are always masked."""
    unused = {
        name: ~mask.expand(node["fn"].batch_shape)
        for name, node in nodes.items()
        if isinstance(mask := mask_of(node), Tensor) and not describe(node).subsampled
    }
    for seed in range(_MASK_TRIALS if unused else 0):
        with seeded(seed), undisturbed(model), pyro.validation_enabled(False):
            others = poutine.trace(
                InitMessenger(partial(_start_or_draw, init_to_uniform))(model)
            ).get_trace(*args, **kwargs)
        unused = {
            name: mask & ~torch.as_tensor(mask_of(others.nodes[name]))
            for name, mask in unused.items()
        }
    return {name: mask for name, mask in unused.items() if mask.any()}


def with_fitted_plates(nodes: Nodes, means: Mapping[str, Tensor], points: bool) -> Nodes:
    """The nodes with each plate at the size that it has in the fitted ``means`` [K, ...]."""

    def resized(node: Message) -> Message:
        site, shape = describe(node, points), means[node["name"]].shape[1:]
        if len(shape) != len(site.shape) or site.subsampled or shape == site.shape:
            return node
        sizes = [shape[site.batch_dim + frame.dim] for frame in node["cond_indep_stack"]]
        pairs = zip(node["cond_indep_stack"], sizes, strict=True)
        return node | {"cond_indep_stack": tuple(f._replace(size=n, full_size=n) for f, n in pairs)}

    fitted = {name: resized(node) if name in means else node for name, node in nodes.items()}
    return nodes if all(fitted[name] is nodes[name] for name in nodes) else fitted


def unconstrain(site: Site, value: Tensor) -> Tensor:
    """A value seen in the first run, unconstrained and repeated to fill subsampled plates."""
    free = site.unconstrain(value)
    for dim, size in enumerate(site.shape[: site.batch_dim]):
        if free.shape[dim] != size:
            free = free.index_select(dim, torch.arange(size, device=free.device) % free.shape[dim])
    return free


def _summing_advice(node: Message) -> str:
    if is_summable(node):
        return (
            "mark it with infer={'enumerate': 'parallel'}, for fit or TraceEnum_ELBO to sum it out"
        )
    return "truncate it to a Categorical, which can be summed out"
