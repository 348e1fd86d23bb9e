"""Run a model under its guide once, to find what training will move."""

from typing import NamedTuple, TypeGuard

import torch
from pyro import poutine
from torch import Tensor, nn

from .._core.batches import Arguments
from .._core.processes import randomness_kept
from .._program.arguments import Model
from .._program.calling import placed
from .._program.direct import DirectProgram, program_of
from .._program.program import Program
from .._program.traces import FillMasked, parameters_of
from ..guide.guide import EnsemblePatchGuide
from ..guide.setting_up import prepare
from ..network.layers import module_mode
from ..network.lifted import LiftedModel, is_customised, trainable
from ..prediction.fit import Fit
from .policy import is_reducible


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
    trained = [
        parameter for parameter in parameters_of(seen.trace, model, guide) if parameter not in idle
    ]
    return Traced(trace, guide_trace, trained, list(modules))


def trained_parameters(fit: Fit, args: Arguments) -> list[Tensor]:
    """The tensors that training moves, in an order that is the same in every process."""
    parameters: list[Tensor] = []
    if fit.lifted is not None and is_reducible(fit):
        runner = fit.lifted.bind(follow=True)
        prepare(fit.guide, (), {})
        parameters = [*fit.guide.parameters(), *trainable(fit.lifted, runner).values()]
        if skips_pyro(program_of(fit.lifted), fit.guide):
            return parameters
    fit.isolate()
    with randomness_kept(None), torch.enable_grad():  # A run that only looks leaves no trace.
        parameters += trace_once(fit.model, fit.guide, placed(fit.model, args)).parameters
    return list(dict.fromkeys(parameters))


def skips_pyro(program: Program, guide: EnsemblePatchGuide) -> TypeGuard[DirectProgram]:
    """Whether a draw can go straight into the network: nothing of the user's would be left out."""
    plain = isinstance(program, DirectProgram) and not program.model.prior.is_constrained()
    return plain and not is_customised(guide, EnsemblePatchGuide)
