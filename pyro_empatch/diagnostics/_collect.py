"""Run a model on draws, and keep the arrays that ArviZ's groups are made of."""

from collections.abc import Collection
from dataclasses import dataclass, field

import torch
from pyro import poutine
from pyro.poutine.runtime import Message
from torch import Tensor

from .._data import Arguments, Data, open_batches
from .._fits import Sample
from .._foreign import is_deterministic
from .._model import OBSERVED, Model, data_nodes, row_distribution, runs_directly, sample_nodes
from .._predictive import per_row


@dataclass
class Outcome:
    """What one draw gives, by site."""

    latent: dict[str, Tensor] = field(default_factory=dict)
    simulated: dict[str, Tensor] = field(default_factory=dict)
    log_likelihood: dict[str, Tensor] = field(default_factory=dict)
    observed: dict[str, Tensor] = field(default_factory=dict)
    plates: dict[str, list[str | None]] = field(default_factory=dict)


def run_draw(sample: Sample, args: Arguments, kwargs: Data, batch_size: int) -> Outcome:
    predictor = sample.predictor
    if predictor.evaluation is not None:
        return _run_lifted(sample, args, batch_size)
    args, kwargs = predictor.place((args, kwargs))
    trace = predictor.trace(sample, args, kwargs)
    nodes, outcome = data_nodes(trace, sample.values), Outcome()
    for name, node in sample_nodes(trace).items():
        if name in sample.values or is_deterministic(node):
            outcome.latent[name] = node["value"]
        if name in nodes or name in outcome.latent:
            outcome.plates[name] = _plates(node)
    for name, node in nodes.items():
        if not node["is_observed"]:
            outcome.simulated[name] = node["value"]
            continue
        value, rows = node["value"], row_distribution(node)
        outcome.observed[name] = value
        outcome.simulated[name] = rows.sample().reshape(value.shape)
        # An event that spans the rows is split into them, since the likelihood is pointwise.
        log_prob = (node["fn"] if node["fn"].batch_shape else rows).log_prob(value)
        if node["mask"] is not None:
            log_prob = torch.where(torch.as_tensor(node["mask"]), log_prob, 0)
        outcome.log_likelihood[name] = log_prob
    if len(outcome.observed) > 1:  # A later site may depend on an earlier one's value.
        again = predictor.trace(sample, args, kwargs, observe=False).nodes
        for name, value in outcome.observed.items():
            if again[name]["value"].shape == value.shape:
                outcome.simulated[name] = again[name]["value"]
    return outcome


def _run_lifted(sample: Sample, args: Arguments, batch_size: int) -> Outcome:
    simulated, log_probs, observed = [], [], []
    for batch in open_batches(args, tuple, batch_size).epoch():
        distribution, y = sample.predictor(sample, batch.args)
        simulated.append(distribution.sample())
        if y is not None:
            log_probs.append(per_row(distribution.log_prob(y)))
            observed.append(y)
    outcome = Outcome(dict(sample.values), {OBSERVED: torch.cat(simulated)})
    outcome.plates[OBSERVED] = ["data"]
    if observed:
        outcome.log_likelihood[OBSERVED] = torch.cat(log_probs)
        outcome.observed[OBSERVED] = torch.cat(observed)
    return outcome


def _plates(node: Message) -> list[str | None]:
    """The name of the plate on each batch dimension of a site's value."""
    names: list[str | None] = [None] * max(node["value"].dim() - node["fn"].event_dim, 0)
    for frame in node["cond_indep_stack"]:
        if frame.vectorized and -frame.dim <= len(names):
            fits = node["value"].shape[len(names) + frame.dim] == frame.size
            names[frame.dim] = frame.name if fits else None
    return names


def prior_guide(model: Model, latents: Collection[str]) -> Model:
    """A guide that draws the latents from the prior, and hides the model's other sites."""
    hidden = poutine.block(
        model, hide_fn=lambda site: site["type"] == "sample" and site["name"] not in latents
    )
    return (lambda *_: hidden(None)) if runs_directly(model) else hidden
