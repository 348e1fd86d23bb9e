"""What ``fit`` minimises: the reduced objective where it can, and ``Trace_ELBO`` elsewhere."""

import torch
from pyro.poutine import Trace
from torch import Tensor, nn

from .._data import Arguments, Batches, count_rows, map_tensors, seeded
from .._fits import Fit
from .._foreign import parameter_table
from .._guide import EnsemblePatchGuide, state_of
from .._model import (
    LiftedModel,
    bind,
    claim_entries,
    declare_model,
    is_data,
    placement_of,
    prior_of,
    row_distribution,
    sample_nodes,
    trainable,
)
from .._network import module_mode
from ._direct import must_be_called, reduced_terms
from ._elbo import elbo_terms, trace_once
from ._resampling import Resampling


class Objective(nn.Module):
    """``objective(args, rows)`` gives the loss per datum, and its data term without gradient.

    Only what trains is registered, as ``DistributedDataParallel`` requires. ``decayed`` are
    the parameters whose normal prior is left out of the loss, for the optimiser to apply as
    ``decay``.
    """

    def __init__(self, parameters: list[Tensor], decayed: list[Tensor], decay: float) -> None:
        super().__init__()
        self.decayed, self.decay = decayed, decay
        parameter_table(self).update({str(i): p for i, p in enumerate(dict.fromkeys(parameters))})

    def check(self, args: Arguments) -> None:
        """Raise if a batch's targets are impossible."""

    def refresh(self) -> None:
        """Follow whatever a callback has done to the network."""

    def centres(self) -> dict[Tensor, Tensor]:
        """The prior's centre, for those of ``decayed`` where it is not zero."""
        return {}

    def left_out(self) -> float:
        return 0.0


class DirectObjective(Objective):
    @torch.enable_grad()
    def __init__(
        self,
        model: LiftedModel,
        guide: EnsemblePatchGuide,
        first: Arguments,
        resampling: Resampling | None,
    ) -> None:
        runner, components = bind(model, follow=True), state_of(guide).prepare(guide, (), {})
        declare_model(model, runner)
        parameters = [*guide.parameters(), *trainable(model, runner).values()]
        # The first pick on a device builds a table, which would break a compiled graph.
        components.mixture.pick(components.like.new_zeros(1, dtype=torch.float32))
        x, y = runner.placement(map_tensors(lambda t: t[:2] if t.dim() else t, first))
        probe = None
        if must_be_called(model, guide):
            with seeded(0):  # So that a hook which only watches leaves the run as it was.
                parameters += trace_once(model, guide, runner.placement(first))[1]
        else:
            with torch.no_grad(), module_mode(model, training=False):
                probe = model.likelihood(model.likelihood.tensor_of(runner({}, x)))
        prior, points = prior_of(model), runner.trainable_points()
        normal = {name: each for name, each in points.items() if name not in prior.own}
        decay = 1 / (model.prior_scale**2 * model.num_data)
        super().__init__(parameters, list(normal.values()), decay)
        self._prior, self._normal = prior, normal
        self._others = {name: each for name, each in points.items() if name in prior.own}
        self._pair, self._runner, self._resampling, self._probe = (
            (model, guide),
            runner,
            resampling,
            probe,
        )
        self.check(first)
        if probe is not None:
            model.likelihood.targets(y, probe)

    def check(self, args: Arguments) -> None:
        if self._probe is not None:  # Otherwise the model is called, and checks for itself.
            self._pair[0].likelihood.check_targets(args[1], self._probe)

    def refresh(self) -> None:
        self._runner = bind(self._pair[0])

    def centres(self) -> dict[Tensor, Tensor]:
        prior, points = self._prior, self._normal.items()
        return {each: prior.start_of(name, each) for name, each in points if name in prior.centred}

    @torch.no_grad()
    def left_out(self) -> float:
        return float(self._prior.penalty(self._normal, self._runner)) / self._pair[0].num_data

    def forward(self, args: Arguments, rows: Tensor | None) -> tuple[Tensor, Tensor]:
        loss, nll = reduced_terms(*self._pair, self._runner, self._resampling, *args, rows)  # type: ignore[call-arg]
        if self._others:
            loss = loss + self._prior.penalty(self._others, self._runner) / self._pair[0].num_data
        return loss, nll


class ElboObjective(Objective):
    def __init__(
        self, fit: Fit, batches: Batches, first: Arguments, resampling: Resampling | None
    ) -> None:
        rescale = batches.batched and fit.lifted is None
        if rescale and batches.num_rows is None:
            raise ValueError(
                "To scale a hand-written model's minibatches, fit has to know how many rows "
                "there are. Pass tensors, or a DataLoader over a data set with a length."
            )
        fit.isolate()
        with torch.enable_grad():
            trace, parameters = trace_once(fit.model, fit.guide, placement_of(fit.model)(first))
        for owner in (fit.module, fit.guide):
            if isinstance(owner, nn.Module):
                claim_entries(owner)
        for node in filter(is_data, sample_nodes(trace).values()):
            row_distribution(node)
        if rescale:
            _refuse_local_latents(trace, count_rows(first))
        super().__init__(parameters, [], 0.0)
        self._fit, self._resampling, self._rescale = fit, resampling, rescale
        self._num_rows = fit.lifted.num_data if fit.lifted else batches.num_rows or 1

    def forward(self, args: Arguments, rows: Tensor | None) -> tuple[Tensor, Tensor]:
        pair = self._fit.model, self._fit.guide
        return elbo_terms(*pair, args, self._num_rows, self._resampling, rows, self._rescale)


def _refuse_local_latents(trace: Trace, batch_rows: int) -> None:
    nodes = sample_nodes(trace)
    frames = (f for node in filter(is_data, nodes.values()) for f in node["cond_indep_stack"])
    row_plates = {frame.name for frame in frames if frame.size == batch_rows}
    for name, node in nodes.items():
        own = [f for f in node["cond_indep_stack"] if f.name in row_plates]
        if own and not node["is_observed"] and own[0].full_size in (None, own[0].size):
            raise ValueError(
                f"The latent {name!r} has a value for each row, which shuffled minibatches would "
                "mix up. Leave batch_size out, and subsample in the plate, with create_plates."
            )
