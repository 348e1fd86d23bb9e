"""``Trace_ELBO``'s loss per datum, for any model and guide."""

from contextlib import nullcontext
from typing import NamedTuple

import torch
from pyro import poutine
from pyro.infer import Trace_ELBO, TraceEnum_ELBO
from torch import Tensor, nn

from .._data import Arguments, Data, count_rows
from .._foreign import loss_and_trace
from .._model import FillMasked, LiftedModel, Model, is_data, parameters_of, sample_nodes
from .._network import module_mode
from ._minibatches import Rescale
from ._randomise import Randomiser
from ._resampling import Resampling


def elbo_terms(
    model: Model,
    guide: Model,
    args: Arguments,
    num_rows: int,
    resampling: Resampling | None,
    rows: Data,
    scaled: set[str] | None = None,
    depth: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The loss, and apart from it the data term, which the ELBO's constant can drown.

    The ``scaled`` sites hold a minibatch. With the ``depth`` of the plates, marked sites are summed
    out, which leaves no data term apart.
    """
    if resampling is not None:
        model = Randomiser(resampling, rows, args)(model)
    # These stand outside the loss, since a messenger guide runs its own model.
    with FillMasked(), Rescale(scaled, num_rows / count_rows(args)) if scaled else nullcontext():
        if depth is not None:
            loss = TraceEnum_ELBO(max_plate_nesting=depth).differentiable_loss(model, guide, *args)
            return loss / num_rows, loss.detach() / num_rows
        loss, trace = loss_and_trace(Trace_ELBO(), model, guide, args)
    nodes = filter(is_data, sample_nodes(trace).values())
    return loss / num_rows, torch.as_tensor(
        -sum(n["log_prob_sum"].detach() for n in nodes) / num_rows
    )


class Traced(NamedTuple):
    """One run of a model under its guide: what the two can train, and the modules called."""

    model: poutine.Trace
    guide: poutine.Trace
    parameters: list[Tensor]
    modules: list[nn.Module]


def trace_once(model: Model, guide: Model, args: Arguments) -> Traced:
    with (
        module_mode(model, training=False) as modules,
        poutine.block(),
        FillMasked(),
        poutine.trace(param_only=True) as seen,
    ):
        guide_trace = poutine.trace(guide).get_trace(*args)
        trace = poutine.trace(poutine.replay(model, trace=guide_trace)).get_trace(*args)
    # A lifted network's own copies of its sites are not trained.
    lifted = model.net.parameters() if isinstance(model, LiftedModel) else ()
    idle = set(lifted) - set(parameters_of(seen.trace))
    trained = [each for each in parameters_of(seen.trace, model, guide) if each not in idle]
    return Traced(trace, guide_trace, trained, list(modules))
