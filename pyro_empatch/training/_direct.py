"""The reduced objective, loss + λΣ‖M_k‖², without Pyro's tracing."""

from collections.abc import Collection

import torch
from pyro.poutine.util import is_validation_enabled
from torch import Tensor, nn

from .._data import Data, Placement
from .._family import Components, Draw, Noise
from .._fits import Fit, resolve
from .._foreign import is_traced, leave_out_of_ddp
from .._guide import EnsemblePatchGuide, Planned, state_of
from .._model import (
    LiftedModel,
    bind,
    columns_of,
    is_customised,
    is_labelled,
    network_of,
    prior_of,
    read_pair,
    split_batch,
)
from .._network import Runner, has_own_sites
from ._elbo import elbo_terms
from ._resampling import Resampling, resampling_for


def is_reducible(fit: Fit) -> bool:
    """Whether the fit is a lifted network with a mixture over all of its sites."""
    if fit.lifted is None or fit.components is None or has_own_sites(fit.lifted.net):
        return False
    own = tuple(name for name, site in fit.components.sites.items() if site.role != "factor")
    return fit.posterior is None and own == fit.lifted.site_names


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
        if not is_reducible(fit := resolve(model, guide)):
            raise TypeError(
                "DirectLoss needs a model made by lift, and an EnsemblePatchGuide over all of its "
                "sites. For any other pair, Trace_ELBO()(model, guide) is the module to use."
            )
        self.model, self.guide = model, guide
        # The first pick on a device builds a table, which would break a compiled graph.
        like, mixture = state_of(guide).components.like, state_of(guide).components.mixture
        mixture.pick(like.new_zeros(1, dtype=torch.float32))
        self._resampling = resampling_for(fit, bootstrap, anchor)
        if self._resampling is not None:
            self._resampling.commit()
        # The network's own copies of the patched weights get no gradient to wait for.
        aliases = network_of(model).aliases.values()
        leave_out_of_ddp(self, [f"model.net.{alias}" for own in aliases for alias in own])

    def forward(self, x: Data, y: Data = None, rows: Data = None) -> Tensor:
        if rows is not None and not (self._resampling and self._resampling.bootstrap):
            raise ValueError(
                "The third argument is the batch's row numbers, for bootstrap=True. For a weight "
                "on each row, pass Weighted(y, weights) as the targets."
            )
        model, runner = self.model, bind(self.model, follow=True)
        runner.placement.precise.adopt(self.guide, state_of(self.guide).components.like)
        check, labels = is_validation_enabled() and not is_traced(), y is None and is_labelled(x)
        x, y = split_batch(x) if y is None else (x, y)
        if y is None:
            raise ValueError("DirectLoss needs targets: loss(x, y), or a batch that holds them.")
        given, (x, y) = (x, y), read_pair(model, x, y, check=check, labels=labels)
        x, y = runner.placement(x), runner.placement.precise(y)
        loss, _ = reduced_terms(model, self.guide, runner, self._resampling, x, y, rows, check)
        if not is_traced():
            columns_of(model, None).learn(given)
        return loss + point_penalty(model, runner)


def point_penalty(model: LiftedModel, runner: Runner) -> Tensor | float:
    return prior_of(model).penalty(runner.trainable_points(), runner, model.num_data)


def must_be_called(model: LiftedModel, guide: EnsemblePatchGuide) -> bool:
    customised = is_customised(model, LiftedModel) or is_customised(guide, EnsemblePatchGuide)
    return customised or prior_of(model).is_constrained()


def reduced_terms(
    model: LiftedModel,
    guide: EnsemblePatchGuide,
    runner: Runner,
    resampling: Resampling | None,
    x: Data,
    y: Data,
    rows: Data,
    check: bool = False,
    decayed: Collection[str] = (),
) -> tuple[Tensor, Tensor]:
    """The loss, and its data term without gradient.

    It leaves out the prior of the point estimates, and of the sites that are ``decayed``.
    """
    if resampling is not None and resampling.bootstrap and rows is None:
        raise ValueError("bootstrap=True needs the batch's row numbers: loss(x, y, rows).")
    components = state_of(guide).components
    noise = noise_for(components, runner.placement)
    if must_be_called(model, guide):
        called = Planned(components, noise)(guide)
        loss, nll = elbo_terms(model, called, (x, y), model.num_data, resampling, rows)
        own = {name: components.learned()[name][0] for name in decayed}
        shared = prior_of(model).penalty(own, runner, model.num_data)
        return loss - point_penalty(model, runner) - shared, nll
    draw = components.draw(components.pick(), noise=noise)
    nll = nll_of(model, runner, draw, resampling, x, y, rows, check)
    prior, values = prior_of(model), {k: v for k, v in draw.values.items() if k not in decayed}
    if resampling is not None and resampling.anchor:
        for name in draw.means:
            own_prior = prior.of_site(name, values[name].shape, runner)
            values[name] = values[name] - resampling.offset(draw, name, own_prior)
    loss = nll + prior.penalty(values, runner, model.num_data)
    if components.density == "mixture":
        loss = loss + draw.log_overlap().sum() / model.num_data
    return loss, nll.detach()


def noise_for(components: Components, placement: Placement) -> Noise:
    """Which noise to draw. A negligible σ is within a few roundings, but in double precision."""
    exact = placement.dtype == torch.float64 or components.density == "mixture"
    return "all" if exact else "real"


def nll_of(
    model: LiftedModel,
    runner: Runner,
    draw: Draw,
    resampling: Resampling | None,
    x: Data,
    y: Data,
    rows: Data,
    check: bool = False,
) -> Tensor:
    likelihood, by_row, weights = model.likelihood, runner.rows_of(draw, x, y), None
    own = None if by_row is None else dict.fromkeys(draw.means, by_row)
    output = likelihood.tensor_of(runner(draw.values, likelihood.inputs(x, y), own))
    for part in likelihood.parts(output, y).values() if check else ():
        part.head.check_targets(part.y, part.head(part.output))
    if resampling is not None and resampling.bootstrap:
        weights = resampling.weights(draw, by_row, torch.as_tensor(rows))
    return likelihood.nll(output, y, weights)
