"""Draws from a model's prior, which need no fit."""

from collections.abc import Collection

from pyro import poutine

from .._core.batches import Arguments
from .._core.tensors import Keywords
from .._program.arguments import Model
from .._program.calling import lifted_in
from .._program.direct import runs_directly
from .._program.program import Program, Sample
from .._program.record import StoredParams
from .._program.traces import is_enumerated, sample_nodes
from ..network.likelihood import OBSERVED
from ..prediction.fit import Fit


def latents_of(model: Model, args: Arguments, kwargs: Keywords) -> list[str]:
    """The sample sites that are not data. Without observations, only ``"obs"`` is known to be."""
    if runs_directly(model):
        return list(model.site_names)
    program = Program(model, None)
    trace = program.trace(Sample(program, {}, 1.0, 0, ()), *program.place((args, kwargs)))
    heads = () if (lifted := lifted_in(model)) is None else lifted.likelihood.heads()
    free = (k for k, n in sample_nodes(trace).items() if not (n["is_observed"] or is_enumerated(n)))
    return [name for name in free if name != OBSERVED and name not in heads]


def prior_fit(model: Model, latents: Collection[str], params: StoredParams) -> Fit:
    """The prior of the ``latents`` as a fit, with the model's point parameters at ``params``."""
    hidden = poutine.block(
        model, hide_fn=lambda site: site["type"] == "sample" and site["name"] not in latents
    )
    fit = Fit(model, (lambda *_: hidden(None)) if runs_directly(model) else hidden)
    fit.record.params = params
    return fit
