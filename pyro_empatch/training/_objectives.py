"""What ``fit`` minimises: the reduced objective where it can, and ``Trace_ELBO`` elsewhere."""

import warnings
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from .._data import Arguments, Batches, check_finite, count_rows, map_tensors, naming_nans, seeded
from .._fits import Fit, Provenance
from .._foreign import parameter_table
from .._guide import EnsemblePatchGuide, state_of
from .._model import (
    LiftedModel,
    bind,
    claim_entries,
    declare_model,
    is_data,
    is_enumerated,
    placement_of,
    plate_depth,
    prior_of,
    row_distribution,
    sample_nodes,
    trainable,
    warn_about_probabilities,
)
from .._network import common_rows, module_mode
from .._predictive import Weighted
from ._checks import (
    dependent_supports,
    has_nan,
    refuse_local_latents,
    require_rows_first,
    require_same_subsamples,
    warn_about_idle_layers,
)
from ._direct import must_be_called, reduced_terms
from ._elbo import elbo_terms, trace_once
from ._minibatches import sites_to_scale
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
        model: LiftedModel,
        guide: EnsemblePatchGuide,
        first: Arguments,
        resampling: Resampling | None,
        shuffled: bool,
    ) -> None:
        runner, components = bind(model, follow=True), state_of(guide).prepare(guide, (), {})
        declare_model(model, runner)
        parameters = [*guide.parameters(), *trainable(model, runner).values()]
        # The first pick on a device builds a table, which would break a compiled graph.
        components.mixture.pick(components.like.new_zeros(1, dtype=torch.float32))
        if must_be_called(model, guide):
            with seeded(0):  # So that a hook which only watches leaves the run as it was.
                parameters += trace_once(model, guide, runner.placement(first)).parameters
        prior, points = prior_of(model), runner.trainable_points()
        normal = {name: each for name, each in points.items() if name not in prior.own}
        if not must_be_called(model, guide):  # Sites with one value are as good as points.
            apart = {*components.patch, *components.noisy_sites("real"), *prior.own}
            normal |= {k: own for k, own in components.learned().items() if k not in apart}
        decay = 1 / (model.prior_scale**2 * model.num_data)
        super().__init__(parameters, list(normal.values()), decay)
        self._prior, self._normal = prior, normal
        self._sites = normal.keys() - points.keys()
        self._others = {name: each for name, each in points.items() if name in prior.own}
        self._pair, self._runner, self._resampling = (model, guide), runner, resampling
        self._probes = {} if must_be_called(model, guide) else self._probe(first, shuffled)
        self.check(first)

    @torch.no_grad()
    def _probe(self, first: Arguments, shuffled: bool) -> dict[str, Distribution]:
        """Each head's distribution for the first rows, once they have been seen to fit."""
        model, runner = self._pair[0], self._runner
        if common_rows(first) is not None:
            first = map_tensors(lambda t: t[:32] if t.dim() else t, first)
        x, y, found = runner.placement(first[0]), runner.placement.precise(first[1]), {}
        with module_mode(model, training=False):
            output = model.likelihood.tensor_of(runner({}, model.likelihood.inputs(x, y)))
            for site, part in model.likelihood.parts(output, y).items():
                found[site] = part.head(part.output)
                warn_about_probabilities(part)
                part.head.check_targets(part.y, found[site])
                part.head.targets(part.y, found[site])
            if shuffled and model.likelihood.inputs(x, y) is x:
                require_rows_first(runner, x)
        return found

    def check(self, args: Arguments) -> None:
        y = args[1].targets if isinstance(args[1], Weighted) else args[1]
        heads = self._pair[0].likelihood.heads()
        for site, probe in self._probes.items():  # Otherwise the model checks for itself.
            own = {str(key): part for key, part in y.items()} if isinstance(y, Mapping) else {}
            heads[site].check_targets(own.get(site, y), probe)

    def refresh(self) -> None:
        self._runner = bind(self._pair[0])

    def centres(self) -> dict[Tensor, Tensor]:
        prior, runner = self._prior, self._runner
        prior.keep_centres(runner)
        centred = {name: each for name, each in self._normal.items() if name in prior.centred}
        return {each: prior.centre_of(name, runner) for name, each in centred.items()}

    @torch.no_grad()
    def left_out(self) -> float:
        return float(self._prior.penalty(self._normal, self._runner, self._pair[0].num_data))

    def forward(self, args: Arguments, rows: Tensor | None) -> tuple[Tensor, Tensor]:
        x, y = args
        parts = *self._pair, self._runner, self._resampling
        loss, nll = reduced_terms(*parts, x, y, rows, decayed=self._sites)
        if self._others:
            loss = loss + self._prior.penalty(self._others, self._runner, self._pair[0].num_data)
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
        self._place = placement_of(fit.model)
        first = self._place(first)
        with torch.enable_grad(), naming_nans(first):
            traced = trace_once(fit.model, fit.guide, first)
            for node in filter(is_data, sample_nodes(traced.model).values()):
                row_distribution(node)
            if fit.module is None:
                warn_about_idle_layers(traced.model, traced.modules, traced.parameters)
        trace, nodes = traced.model, sample_nodes(traced.model)
        for owner in (fit.module, fit.guide):
            if isinstance(owner, nn.Module):
                claim_entries(owner)
        require_same_subsamples(fit.model, first, traced.guide)
        if rescale:
            refuse_local_latents(trace, count_rows(first))
        super().__init__(traced.parameters, [], 0.0)
        self._fit, self._resampling = fit, resampling
        self._num_rows = fit.lifted.num_data if fit.lifted else batches.num_rows or 1
        self._scaled = sites_to_scale(fit.model, trace, first, self._num_rows) if rescale else None
        self._depth = plate_depth(trace) if any(map(is_enumerated, nodes.values())) else None
        if self._depth is not None and resampling is not None:
            raise ValueError("bootstrap and anchor cannot be used with sites that are enumerated.")
        self._unstable = dependent_supports(trace)
        if self._unstable is not None:
            warnings.warn(self._unstable, stacklevel=6)
        self.param_names = list(trace.param_nodes) if fit.module is None else []
        if not batches.batched and fit.lifted is None:
            self.provenance.note_local_latents(trace, first)

    def check(self, args: Arguments) -> None:
        """NaN is allowed if the model masks it, which only running the model shows."""
        if self._fit.lifted is None and has_nan(args):
            pair = self._fit.model, self._fit.guide
            evaluating = module_mode(pair[0], training=False)
            quiet = warnings.catch_warnings(action="ignore")
            with torch.no_grad(), seeded(0), quiet, evaluating, naming_nans(args):
                loss, _ = elbo_terms(*pair, self._place(args), 1, None, None, None, self._depth)
            if not loss.isfinite():
                check_finite(args)

    def forward(self, args: Arguments, rows: Tensor | None) -> tuple[Tensor, Tensor]:
        pair, options = (self._fit.model, self._fit.guide), (self._scaled, self._depth)
        try:
            return elbo_terms(*pair, args, self._num_rows, self._resampling, rows, *options)
        except ValueError as error:
            if self._unstable is None:
                raise
            raise ValueError(self._unstable) from error
