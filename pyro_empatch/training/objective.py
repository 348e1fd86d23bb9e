"""What ``fit`` minimises: ``Trace_ELBO``'s loss per datum, directly or through Pyro."""

import warnings
from collections.abc import Mapping
from contextlib import nullcontext
from typing import cast

import torch
from pyro import poutine
from pyro.infer.autoguide import AutoGuide
from torch import Tensor, nn
from torch.distributions import Distribution

from .._core.batches import Arguments, Batches
from .._core.foreign import parameter_table
from .._core.processes import seeded
from .._core.targets import Weighted
from .._core.tensors import check_finite, count_rows, first_rows_of, naming_nans
from .._program.calling import placed, placement_of
from .._program.direct import program_of
from .._program.record import Provenance
from .._program.traces import (
    is_data,
    is_enumerated,
    plate_depth,
    row_distribution,
    sample_nodes,
)
from ..guide.setting_up import prepare
from ..network.inputs import common_rows
from ..network.layers import module_mode
from ..network.lifted import LiftedModel, declare_model
from ..network.store import claim_entries
from ..prediction.fit import Fit
from .checks import (
    Rescale,
    has_nan,
    refuse_dependent_supports,
    refuse_idle_layers,
    refuse_local_latents,
    require_rows_first,
    require_same_subsamples,
    sites_to_scale,
)
from .direct_loss import reduced_loss
from .policy import learns_its_scale
from .resampling import Randomiser, Resampling
from .tracing import skips_pyro, trace_once, trained_parameters


class Objective(nn.Module):
    """``objective(args, rows)`` gives the loss per datum, and its data term without gradient.

    Only what trains is registered, as ``DistributedDataParallel`` requires. ``decayed`` are
    the parameters whose normal prior is left out of the loss, for the optimiser to apply as
    ``decay``.
    """

    def __init__(self, parameters: list[Tensor], decayed: list[Tensor], decay: float) -> None:
        super().__init__()
        self.decayed, self.decay = decayed, decay
        self.param_names: list[str] = []
        self.provenance = Provenance()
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
        fit: Fit,
        first: Arguments,
        resampling: Resampling | None,
        shuffled: bool,
    ) -> None:
        model, guide = cast(LiftedModel, fit.lifted), fit.guide
        runner, components = model.bind(follow=True), prepare(guide, (), {})
        declare_model(model, runner)
        parameters = trained_parameters(fit, first)
        # The first pick on a device builds a table, which would break a compiled graph.
        components.mixture.pick(components.like.new_zeros(1, dtype=torch.float32))
        direct = skips_pyro(program := program_of(model), guide)
        prior, points = model.prior, runner.trainable_points()
        normal = {name: point for name, point in points.items() if name not in prior.custom}
        if direct:  # Sites with one value are as good as points.
            apart = {*components.patch, *components.noisy_sites("real"), *prior.custom}
            normal |= {k: entry for k, entry in components.learned().items() if k not in apart}
        decay = 1 / (model.prior_scale**2 * model.num_data)
        super().__init__(parameters, list(normal.values()), decay)
        self._program, self._prior, self._normal = program, prior, normal
        self._pair, self._runner, self._resampling = (model, guide), runner, resampling
        self._probes = self._probe(first, shuffled) if direct else {}
        self.check(first)

    @torch.no_grad()
    def _probe(self, first: Arguments, shuffled: bool) -> dict[str, Distribution]:
        """Each head's distribution for the first rows, once they have been seen to fit."""
        model, runner, heads = self._pair[0], self._runner, self._pair[0].likelihood.heads()
        if common_rows(first) is not None:
            first = first_rows_of(first, 32)
        (x, y), distributions = placed(model, first), {}
        with module_mode(model, training=False):
            # Autograd's record shows a final sigmoid.
            with torch.set_grad_enabled(any(h.name == "bernoulli" for h in heads.values())):
                output = model.likelihood.tensor_of(runner({}, model.likelihood.inputs(x, y)))
            for site, part in model.likelihood.parts(output, y).items():
                distributions[site] = part.head(part.output)
                part.head.check_targets(part.y, distributions[site])
                part.head.log_likelihood(
                    distributions[site], part.head.targets(part.y, distributions[site])
                )
            if shuffled and model.likelihood.inputs(x, y) is x:
                require_rows_first(runner, x)
        return distributions

    def check(self, args: Arguments) -> None:
        y = args[1].targets if isinstance(args[1], Weighted) else args[1]
        heads = self._pair[0].likelihood.heads()
        for site, probe in self._probes.items():  # Otherwise the model checks for itself.
            by_site = {str(key): part for key, part in y.items()} if isinstance(y, Mapping) else {}
            heads[site].check_targets(by_site.get(site, y), probe)

    def refresh(self) -> None:
        self._program, self._runner = program_of(self._pair[0]), self._pair[0].bind(follow=True)

    def centres(self) -> dict[Tensor, Tensor]:
        prior, runner = self._prior, self._runner
        prior.keep_centres(runner)
        centred = {name: weight for name, weight in self._normal.items() if name in prior.centred}
        return {weight: prior.centre_of(name, runner) for name, weight in centred.items()}

    @torch.no_grad()
    def left_out(self) -> float:
        return float(self._prior.penalty(self._normal, self._runner, self._pair[0].num_data))

    def forward(self, args: Arguments, rows: Tensor | None) -> tuple[Tensor, Tensor]:
        parts = self._program, self._pair[1], self._resampling
        return reduced_loss(*parts, args, rows, runner=self._runner, decayed=self._normal)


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
        self._place = placement_of(fit.model)
        first = self._place(first)
        with torch.enable_grad(), naming_nans(first):
            if learns_its_scale(fit) and batches.args is not None:  # It starts from all the rows.
                with poutine.block():
                    prepare(fit.guide, self._place(batches.args), {})
            traced = trace_once(fit.model, fit.guide, first)
            for node in filter(is_data, sample_nodes(traced.model).values()):
                row_distribution(node)
            if fit.module is None:
                refuse_idle_layers(traced.model, traced.modules, traced.parameters)
        trace, nodes = traced.model, sample_nodes(traced.model)
        for owner in (fit.module, fit.guide):
            if isinstance(owner, nn.Module):
                claim_entries(owner)
        require_same_subsamples(fit.model, first, traced.guide)
        if rescale:
            refuse_local_latents(trace, count_rows(first))
        super().__init__(traced.parameters, [], 0.0)
        self._fit, self._program, self._resampling = (
            fit,
            program_of(fit.model, fit.record),
            resampling,
        )
        self._num_rows = fit.lifted.num_data if fit.lifted else batches.num_rows or 1
        self._scaled = sites_to_scale(fit.model, trace, first, self._num_rows) if rescale else None
        self._depth = plate_depth(trace) if any(map(is_enumerated, nodes.values())) else None
        if self._depth is not None and resampling is not None:
            raise ValueError("bootstrap and anchor cannot be used with sites that are enumerated.")
        if isinstance(fit.guide, AutoGuide):
            refuse_dependent_supports(trace)
        self.param_names = list(trace.param_nodes) if fit.module is None else []
        if not batches.batched and fit.lifted is None:
            self.provenance.note_local_latents(trace, first)

    def check(self, args: Arguments) -> None:
        """Raise for a NaN, unless running the model shows that it masks it."""
        if self._fit.lifted is None and has_nan(args):
            evaluating = module_mode(self._fit.model, training=False)
            quiet = warnings.catch_warnings(action="ignore")
            with torch.no_grad(), seeded(0), quiet, evaluating, naming_nans(args):
                loss, _ = self._program.loss(
                    self._fit.guide, self._place(args), 1, depth=self._depth
                )
            if not loss.isfinite():
                check_finite(args)

    def forward(self, args: Arguments, rows: Tensor | None) -> tuple[Tensor, Tensor]:
        reweigh = None if self._resampling is None else Randomiser(self._resampling, rows, args)
        scaled = self._scaled and Rescale(self._scaled, self._num_rows / count_rows(args))
        with scaled or nullcontext():
            return self._program.loss(self._fit.guide, args, self._num_rows, reweigh, self._depth)
