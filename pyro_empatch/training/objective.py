"""What ``fit`` and ``DirectLoss`` minimise: ``Trace_ELBO``'s loss per datum."""

import warnings
from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple, TypeGuard, cast

import torch
from pyro import poutine
from pyro.infer.autoguide import AutoGuide
from pyro.poutine.util import is_validation_enabled
from torch import Tensor, nn
from torch.distributions import Distribution

from .._core.batches import Arguments, Batches
from .._core.foreign import is_traced, leave_out_of_ddp, parameter_table
from .._core.processes import randomness_kept, seeded
from .._core.targets import Weighted
from .._core.tensors import Data, check_finite, count_rows, map_tensors, naming_nans
from .._family.components import Noise
from .._program.calling import Model, is_labelled, placed, placement_of, split_batch
from .._program.program import DirectProgram, Program, program_of
from .._program.record import Provenance, record_of
from .._program.traces import (
    FillMasked,
    is_data,
    is_enumerated,
    parameters_of,
    plate_depth,
    row_distribution,
    sample_nodes,
)
from ..guide.guide import EnsemblePatchGuide
from ..guide.statements import Planned
from ..network.inputs import common_rows
from ..network.layers import module_mode
from ..network.lifted import LiftedModel, declare_model, is_customised, read_pair, trainable
from ..network.runner import Runner
from ..network.store import claim_entries
from ..prediction.fit import Fit
from ..prediction.kinds import resolve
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
from .resampling import Randomiser, Resampling, resampling_for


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


def trained_parameters(fit: Fit, args: Arguments) -> list[Tensor]:
    """The tensors that training moves, in an order that is the same in every process."""
    parameters: list[Tensor] = []
    if fit.lifted is not None and fit.is_reducible:
        runner = fit.lifted.bind(follow=True)
        fit.guide.state.prepare(fit.guide, (), {})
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
        loss, nll = program.loss(Planned(components, noise)(guide), args, model.num_data, reweigh)
        return loss - model.prior.penalty(decayed, model.bind(), model.num_data), nll
    draw, weigh = components.draw(components.pick(), noise=noise), None
    runner = runner or model.bind(follow=True)
    if resampling is not None and resampling.bootstrap:
        weigh = partial(resampling.weights, draw, rows=torch.as_tensor(rows))
    nll = program.nll(runner, draw, args, weigh, check)
    weights = {
        k: v for k, v in (runner.trainable_points() | dict(draw.values)).items() if k not in decayed
    }
    for name in draw.slots if resampling is not None and resampling.anchor else ():
        prior = model.prior.of_site(name, weights[name].shape, runner)
        weights[name] = weights[name] - cast(Resampling, resampling).offset(draw, name, prior)
    loss = nll + model.prior.penalty(weights, runner, model.num_data)
    if components.density == "mixture":
        loss = loss + draw.log_overlap().sum() / model.num_data
    return loss, nll.detach()


class DirectLoss(nn.Module):
    """``Trace_ELBO``'s loss per datum, less its constant, as an ordinary module.

    ``loss(x, y)`` or ``loss(batch)`` draws components, and returns a scalar to minimise over
    ``loss.parameters()``. The prior is in it, so give the optimiser no weight decay. With
    ``bootstrap``, pass the batch's row numbers as ``loss(x, y, rows)``. A model or guide with hooks
    or a ``forward`` of its own is called through Pyro, and then the prior's constant stays in.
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
        if not (fit := resolve(model, guide, to_change=True)).is_reducible:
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
        args = program.place(x), program.place.precise(y)
        loss, _ = reduced_loss(program, self.guide, self._resampling, args, rows, check=check)
        if not is_traced():
            model.columns.learn(given)
        return loss


def idle_weights(loss: DirectLoss) -> list[str]:
    """The names of the network's own copies of its sites, which get no gradient to wait for."""
    aliases = loss.model.site_map.aliases.values()
    return [f"model.net.{alias}" for names in aliases for alias in names]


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
        runner, components = model.bind(follow=True), guide.state.prepare(guide, (), {})
        declare_model(model, runner)
        parameters = trained_parameters(fit, first)
        # The first pick on a device builds a table, which would break a compiled graph.
        components.mixture.pick(components.like.new_zeros(1, dtype=torch.float32))
        direct = skips_pyro(program := program_of(model), guide)
        prior, points = model.prior, runner.trainable_points()
        normal = {name: each for name, each in points.items() if name not in prior.custom}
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
            first = map_tensors(lambda t: t[:32] if t.dim() else t, first)
        x, y, found = runner.placement(first[0]), runner.placement.precise(first[1]), {}
        with module_mode(model, training=False):
            # Autograd's record shows a final sigmoid.
            with torch.set_grad_enabled(any(h.name == "bernoulli" for h in heads.values())):
                output = model.likelihood.tensor_of(runner({}, model.likelihood.inputs(x, y)))
            for site, part in model.likelihood.parts(output, y).items():
                found[site] = part.head(part.output)
                part.head.check_targets(part.y, found[site])
                part.head.log_likelihood(found[site], part.head.targets(part.y, found[site]))
            if shuffled and model.likelihood.inputs(x, y) is x:
                require_rows_first(runner, x)
        return found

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
        centred = {name: each for name, each in self._normal.items() if name in prior.centred}
        return {each: prior.centre_of(name, runner) for name, each in centred.items()}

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
            if (
                fit.posterior is not None and batches.args is not None
            ):  # It starts from all the rows.
                with poutine.block():
                    fit.guide.state.prepare(fit.guide, self._place(batches.args), {})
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
        self._fit, self._program, self._resampling = fit, fit.program(), resampling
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
