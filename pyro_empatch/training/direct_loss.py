"""``DirectLoss``: what ``Trace_ELBO`` reduces to for a lifted network, loss + λΣ‖M_k‖²."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import cast

import torch
from pyro.poutine.util import is_validation_enabled
from torch import Tensor, nn

from .._core.batches import Arguments
from .._core.foreign import is_traced, leave_out_of_ddp
from .._core.tensors import Data
from .._program.calling import is_labelled, split_batch
from .._program.direct import program_of
from .._program.program import Program
from .._program.record import record_of
from ..guide.components import Noise
from ..guide.draw import Draw, RowDraws
from ..guide.guide import EnsemblePatchGuide
from ..guide.statements import GivenComponents
from ..network.lifted import LiftedModel, read_pair
from ..network.runner import Runner
from ..prediction.kinds import resolve
from .policy import is_reducible
from .resampling import Randomiser, Resampling, resampling_for
from .tracing import skips_pyro


def reduced_loss(
    program: Program,
    guide: EnsemblePatchGuide,
    resampling: Resampling | None,
    args: Arguments,
    rows: Data,
    *,
    check: bool = False,
    runner: Runner | None = None,
    decayed: Mapping[str, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """loss + λΣ‖M_k‖² per row of a lifted model, and its data term without gradient.

    It leaves out the prior of the ``decayed`` weights, which the optimiser applies. A ``runner``
    saves finding the network's layers again.
    """
    if resampling is not None and resampling.bootstrap and rows is None:
        raise ValueError("bootstrap=True needs the batch's row numbers: loss(x, y, rows).")
    model, components = cast(LiftedModel, program.model), guide.state.components
    decayed = decayed or {}
    # A negligible σ is within a few roundings of the weights, except in double precision.
    exact = program.place.dtype == torch.float64 or components.density == "mixture"
    noise: Noise = "all" if exact else "real"
    if not skips_pyro(program, guide):
        reweigh = None if resampling is None else Randomiser(resampling, rows, args)
        loss, nll = program.loss(
            GivenComponents(components, noise)(guide), args, model.num_data, reweigh
        )
        return loss - model.prior.penalty(decayed, model.bind(), model.num_data), nll
    draw, weigh = components.draw(components.pick(), noise=noise), None
    runner = runner or model.bind(follow=True)
    if resampling is not None and resampling.bootstrap:
        weigh = partial(resampling.weights, draw, rows=torch.as_tensor(rows))
    nll = _data_term(model, runner, draw, args, weigh, check)
    weights = {
        k: v for k, v in (runner.trainable_points() | dict(draw.values)).items() if k not in decayed
    }
    if resampling is not None and resampling.anchor:
        for name in draw.slots:
            prior = model.prior.of_site(name, weights[name].shape, runner)
            weights[name] = weights[name] - resampling.offset(draw, name, prior)
    loss = nll + model.prior.penalty(weights, runner, model.num_data)
    if components.density == "mixture":
        loss = loss + draw.log_overlap().sum() / model.num_data
    return loss, nll.detach()


def _data_term(
    model: LiftedModel,
    runner: Runner,
    draw: Draw,
    args: Arguments,
    weigh: Callable[[RowDraws | None], Tensor] | None,
    check: bool,
) -> Tensor:
    """The mean NLL under one draw, with each row's weight if ``weigh`` gives any."""
    (x, y), likelihood = args, model.likelihood
    by_row = draw.for_rows(runner, x, y)
    rows = None if by_row is None else dict.fromkeys(draw.slots, by_row)
    output = likelihood.tensor_of(runner(draw.values, likelihood.inputs(x, y), rows))
    if check:
        for part in likelihood.parts(output, y).values():
            part.head.check_targets(part.y, part.head(part.output))
    return likelihood.nll(output, y, None if weigh is None else weigh(by_row))


class DirectLoss(nn.Module):
    """``Trace_ELBO``'s loss per datum, less its constant, as an ordinary module.

    ``loss(x, y)`` or ``loss(batch)`` draws components, and returns a scalar to minimise over
    ``loss.parameters()``. The prior is in it, so give the optimiser no weight decay. With
    ``bootstrap``, pass the batch's row numbers as ``loss(x, y, rows)``. A model or guide with hooks
    or a ``forward`` of its own is called through Pyro, and then the prior's constant stays in.

    :param anchor: as for ``fit``, and so is ``bootstrap``.
    """

    def __init__(
        self,
        model: LiftedModel,
        guide: EnsemblePatchGuide,
        *,
        bootstrap: bool = False,
        anchor: bool = False,
    ) -> None:
        super().__init__()
        fit = resolve(model, guide, to_change=True)
        if not is_reducible(fit):
            raise TypeError(
                "DirectLoss needs a model made by lift, and an EnsemblePatchGuide over all of its "
                "sites. For any other pair, Trace_ELBO()(model, guide) is the module to use."
            )
        self.model, self.guide = model, guide
        # The first pick on a device builds a table, which would break a compiled graph.
        like, mixture = guide.state.components.like, guide.state.components.mixture
        mixture.pick(like.new_zeros(1, dtype=torch.float32))
        self._resampling = resampling_for(fit, bootstrap, anchor)
        if self._resampling is not None:
            self._resampling.commit()
        leave_out_of_ddp(self, idle_weights(self))

    def forward(self, x: Data, y: Data = None, rows: Data = None) -> Tensor:
        if rows is not None and not (self._resampling and self._resampling.bootstrap):
            raise ValueError(
                "The third argument is the batch's row numbers, for bootstrap=True. For a weight "
                "on each row, pass Weighted(y, weights) as the targets."
            )
        model, program = self.model, program_of(self.model)
        if not is_traced():
            record_of(self.guide).take_network(model)
        program.place.precise.adopt(self.guide, self.guide.state.components.like)
        check, labels = is_validation_enabled() and not is_traced(), y is None and is_labelled(x)
        x, y = split_batch(x) if y is None else (x, y)
        if y is None:
            raise ValueError("DirectLoss needs targets: loss(x, y), or a batch that holds them.")
        given, (x, y) = (x, y), read_pair(model, x, y, check=check, labels=labels)
        args = program.place(x), model.likelihood.placed(y, program.place)
        loss, _ = reduced_loss(program, self.guide, self._resampling, args, rows, check=check)
        if not is_traced():
            model.columns.learn(given)
        return loss


def idle_weights(loss: DirectLoss) -> list[str]:
    """The names of the network's own copies of its sites, which get no gradient to wait for."""
    aliases = loss.model.site_map.aliases.values()
    return [f"model.net.{alias}" for names in aliases for alias in names]
