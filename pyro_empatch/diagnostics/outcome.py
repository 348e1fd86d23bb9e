"""Run a model on draws, and keep the arrays that ArviZ's groups are made of."""

import warnings
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

import torch
from pyro import poutine
from pyro.distributions.util import scale_and_mask
from pyro.poutine.runtime import Message
from torch import Tensor
from torch.distributions import Distribution

from .._core.batches import Arguments, open_batches
from .._core.distributions import per_row
from .._core.foreign import is_deterministic, mask_of
from .._core.targets import Targets, leading, padded
from .._core.tensors import Keywords
from .._program.direct import DirectProgram
from .._program.program import Sample
from .._program.traces import (
    data_nodes,
    is_enumerated,
    is_factor,
    is_summable,
    plate_depth,
    row_distribution,
    sample_nodes,
)
from ..network.loss import Outputs
from ..network.particles import Scored


@dataclass
class Outcome:
    """What one draw gives, by site. ``counted`` marks the log-likelihood's terms that are data."""

    latent: dict[str, Tensor] = field(default_factory=dict)
    simulated: dict[str, Tensor] = field(default_factory=dict)
    log_likelihood: dict[str, Tensor] = field(default_factory=dict)
    log_prior: dict[str, Tensor] = field(default_factory=dict)
    observed: dict[str, Targets] = field(default_factory=dict)
    deterministic: dict[str, Tensor] = field(default_factory=dict)
    params: dict[str, Tensor] = field(default_factory=dict)
    counted: dict[str, Tensor] = field(default_factory=dict)
    plates: dict[str, list[str | None]] = field(default_factory=dict)


def run_draw(
    sample: Sample, args: Arguments, kwargs: Keywords, batch_size: int, *, scores: bool = True
) -> Outcome:
    """The model under one draw. Unless it ``scores`` them, its data's density is not taken."""
    program = sample.program
    if isinstance(program, DirectProgram):
        return _run_lifted(program, sample, args, batch_size)
    args, kwargs = program.place((args, kwargs))
    trace = program.trace(sample, args, kwargs)
    nodes, outcome = data_nodes(trace, sample.values), Outcome()
    for name, node in sample_nodes(trace).items():
        if is_deterministic(node):
            outcome.latent[name] = outcome.deterministic[name] = node["value"]
        elif name in sample.values:
            outcome.latent[name] = node["value"]
            outcome.log_prior[name] = node["fn"].log_prob(node["value"])
        if name in nodes or name in outcome.latent:
            outcome.plates[name] = _plates(node)
    for name, node in nodes.items():
        value = outcome.simulated[name] = node["value"]
        if isinstance(node["fn"], Scored) and node["is_observed"]:
            outcome.observed[name] = node["fn"].targets
            outcome.simulated[name] = row_distribution(node).sample()
        elif node["is_observed"]:
            outcome.observed[name] = Targets(value, _seen(node, _pointwise(node).batch_shape))
            outcome.simulated[name] = row_distribution(node).sample().reshape(value.shape)
    if scores:
        add_log_likelihood(outcome, sample, args, kwargs, trace)
    if len(outcome.observed) > 1:  # A later site may depend on an earlier one's value.
        again = program.trace(sample, args, kwargs, observe=False).nodes
        for name, y in outcome.observed.items():
            if again[name]["value"].shape == y.values.shape:
                outcome.simulated[name] = again[name]["value"]
    outcome.params = {name: trace.nodes[name]["value"] for name in trace.param_nodes}
    return outcome


def add_log_likelihood(
    outcome: Outcome,
    sample: Sample,
    args: Arguments,
    kwargs: Keywords,
    trace: poutine.Trace | None = None,
) -> None:
    """Give the ``outcome`` each row's log-likelihood under a draw, or its known ``trace``."""
    trace = sample.program.trace(sample, args, kwargs) if trace is None else trace
    for name, node in data_nodes(trace, sample.values).items():
        if node["is_observed"] and isinstance(node["fn"], Scored):
            y = node["fn"].targets
            terms, seen = _by_row(y.log_prob(row_distribution(node)), y)
        elif node["is_observed"]:
            log_prob = _pointwise(node).log_prob(node["value"])
            terms = log_prob.where(seen := _seen(node, log_prob.shape), 0)
        else:
            continue
        outcome.log_likelihood[name], outcome.counted[name] = terms, seen
    discrete = {
        k: n
        for k, n in sample_nodes(trace).items()
        if is_enumerated(n) or (k in sample.values and is_summable(n))
    }
    if outcome.log_likelihood and discrete:
        if _are_the_rows_own(discrete, trace, outcome.log_likelihood):
            continuous = {k: value for k, value in sample.values.items() if k not in discrete}
            rest = replace(sample, values=continuous) if sample.trace is None else sample
            summed = sample.program.trace(rest, args, kwargs, depth=plate_depth(trace))
            outcome.log_likelihood = _summed_out(
                sample_nodes(summed), outcome.log_likelihood, plate_depth(trace)
            )
        elif not discrete.keys() <= sample.values.keys():
            warnings.warn(
                "The log-likelihood is left out, since the discrete latents are not each row's "
                "own. Draws from sample have it.",
                stacklevel=2,
            )
            outcome.log_likelihood = {}
    _count_factors(outcome, sample_nodes(trace), sample.values)


def _pointwise(node: Message) -> Distribution:
    """A data site's distribution. An event that spans the rows is split into them."""
    fn, value = node["fn"], node["value"]
    if not fn.batch_shape:
        return row_distribution(node)
    shape = torch.broadcast_shapes(fn.batch_shape, value.shape[: value.dim() - fn.event_dim])
    return fn if shape == fn.batch_shape else fn.expand(shape)


def _seen(node: Message, shape: torch.Size) -> Tensor:
    """Which of a site's terms are neither masked nor wholly NaN."""
    value, mask = node["value"], mask_of(node)
    seen = torch.ones(shape, dtype=torch.bool, device=value.device) & (
        True if mask is None else mask
    )
    if value.is_floating_point() and value.shape[: seen.dim()] == seen.shape and value.numel():
        seen = seen & ~value.isnan().reshape(*seen.shape, -1).all(-1)
    return seen


def with_gaps(y: Targets) -> Tensor:
    """The targets with NaN where they are missing, as ArviZ expects."""
    if y.seen is None or y.seen.all():
        return y.values
    return (y.values * 1.0).where(leading(y.seen, y.values), torch.nan)


def _count_factors(
    outcome: Outcome, nodes: Mapping[str, Message], latents: Collection[str]
) -> None:
    """Add the factors that have a term for each row, such as censored ones, to the likelihood.

    They join the site on their plates, or else the only observed site, so LOO has one variable.
    """

    def plates(node: Message) -> frozenset[str]:
        return frozenset(frame.name for frame in node["cond_indep_stack"])

    terms, counted = outcome.log_likelihood, outcome.counted
    of_priors = {plates(nodes[name]) for name in latents if name in nodes}
    for name, node in nodes.items():
        if not is_factor(node) or not node["fn"].batch_shape:
            continue
        log_prob = node["fn"].log_prob(node["value"])
        seen = _seen(node, log_prob.shape) & (log_prob != 0)
        log_prob = log_prob.where(seen, 0)
        alike = (
            k for k in terms if plates(nodes[k]) == plates(node) and terms[k].shape == seen.shape
        )
        if (site := next(alike, None)) is not None:
            terms[site], counted[site] = terms[site] + log_prob, counted[site] | seen
        elif plates(node) in of_priors:
            continue
        elif len(terms) == 1:  # The second dimension says that these are no one plate's rows.
            for table, part in ((terms, log_prob), (counted, seen)):
                site = next(iter(terms))
                table[site] = torch.cat([table[site].flatten(), part.flatten()])[None]
        else:
            terms[name], counted[name], outcome.plates[name] = log_prob, seen, _plates(node)


def _are_the_rows_own(
    discrete: Mapping[str, Message], trace: poutine.Trace, observed: Collection[str]
) -> bool:
    """Whether there is one observed site, and the ``discrete`` latents are on its very plates."""
    nodes = [*discrete.values(), *(trace.nodes[name] for name in observed)]
    plates = {frozenset(frame.name for frame in node["cond_indep_stack"]) for node in nodes}
    is_parallel = all(node["infer"].get("enumerate") != "sequential" for node in discrete.values())
    return len(observed) == len(plates) == 1 and is_parallel


def _summed_out(
    nodes: Mapping[str, Message], drawn: dict[str, Tensor], depth: int
) -> dict[str, Tensor]:
    """The pointwise log-likelihood without the discrete latents, which must be each row's own."""
    discrete, (name,) = list(filter(is_enumerated, nodes.values())), drawn
    terms = [
        scale_and_mask(n["fn"].log_prob(n["value"]), mask=n["mask"])
        for n in (*discrete, nodes[name])
    ]
    joint = sum(terms[1:], terms[0])
    return {name: joint.flatten(0, joint.dim() - depth - 1).logsumexp(0).reshape(drawn[name].shape)}


def _run_lifted(
    program: DirectProgram, sample: Sample, args: Arguments, batch_size: int
) -> Outcome:
    outcome = Outcome(dict(sample.values))
    by_batch: defaultdict[tuple[str, str], list[Tensor]] = defaultdict(list)
    for batch in open_batches(args, tuple, batch_size).epoch():
        (forward,) = program.passes([sample], batch.args)
        for site in forward.parts:
            ((_, distribution, y, _),) = program.read(forward, site)
            by_batch["simulated", site].append(distribution.sample())
            if y is not None:
                by_batch["observed", site].append(with_gaps(y))
                if not isinstance(distribution, Outputs):
                    terms, seen = _by_row(y.log_prob(distribution), y)
                    by_batch["log_likelihood", site].append(terms)
                    by_batch["counted", site].append(seen)
    for (group, site), parts in by_batch.items():
        joined, outcome.plates[site] = padded(parts), ["data"]
        getattr(outcome, group)[site] = Targets(joined) if group == "observed" else joined
    for name, value in program.place.precise(dict(sample.values)).items():
        prior = program.model.prior.of_site(name, value.shape, program.evaluation.runner)
        outcome.log_prior[name] = prior.log_prob(value)
    return outcome


def _by_row(terms: Tensor, y: Targets) -> tuple[Tensor, Tensor]:
    """Each row's log-likelihood, and whether it has a target."""
    rows = per_row(y.counted(terms))
    seen = torch.ones_like(rows, dtype=torch.bool) if y.seen is None else y.seen
    return rows, seen.reshape(len(rows), -1).any(1)


def _plates(node: Message) -> list[str | None]:
    """The name of the plate on each batch dimension of a site's value."""
    names: list[str | None] = [None] * max(node["value"].dim() - node["fn"].event_dim, 0)
    for frame in node["cond_indep_stack"]:
        if frame.vectorized and -frame.dim <= len(names):
            fits = node["value"].shape[len(names) + frame.dim] == frame.size
            names[frame.dim] = frame.name if fits else None
    return names
