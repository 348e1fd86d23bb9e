"""The reduced objective, loss + λΣ‖M_k‖², without Pyro's tracing."""

from typing import Any

import torch
from pyro.poutine.util import is_validation_enabled
from torch import Tensor, nn

from .._data.tensors import as_tensors, check_finite, count_rows
from ..guide import EnsemblePatchGuide
from ..network import LiftedModel
from ..network._inputs import network_inputs
from ..network._prior import half_squared_norm
from ..prediction._draws import runs_directly
from ._resampling import Resampling


def can_run_directly(model: Any, guide: Any) -> bool:
    return (
        runs_directly(model)
        and isinstance(guide, EnsemblePatchGuide)
        and tuple(guide._sites) == model.site_names
    )


class DirectLoss(nn.Module):
    """``Trace_ELBO``'s loss per datum, less its constant, as an ordinary module.

    ``loss(x, y)`` draws components and returns a scalar to minimise over ``loss.parameters()``.
    The prior is in it, so give the optimiser no weight decay. With ``bootstrap``, pass the
    batch's row numbers as ``loss(x, y, rows)``.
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
        if not can_run_directly(model, guide):
            raise TypeError(
                "DirectLoss needs a model made by lift, and an EnsemblePatchGuide over all of its "
                "sites. For any other pair, Trace_ELBO()(model, guide) is the module to use."
            )
        self.model, self.guide = model, guide
        # The first pick on a device builds a table, which would break a compiled graph.
        guide._mixture.pick(torch.zeros(1, dtype=torch.float32, device=model._placement().device))
        self._resampling = None
        if bootstrap or anchor:
            self._resampling = Resampling(guide, bootstrap=bootstrap, anchor=anchor)
        # The network's own copies of the patched weights get no gradient to wait for.
        self._ddp_params_and_buffers_to_ignore = [
            f"model.net.{alias}"
            for name in model.site_names
            for alias in model._weights[name].aliases
        ]

    def forward(self, x: Any, y: Any, rows: Any = None) -> Tensor:
        model = self.model
        self.guide._follow_network()
        x, y = model._placement()((network_inputs(model.net, x), as_tensors(y)))
        check = is_validation_enabled() and not torch.compiler.is_compiling()
        if check:
            count_rows((x, y))
            check_finite((x, y))
        loss, _ = self._terms(x, y, rows, check)
        points = model._trainable_points()
        return loss + half_squared_norm(points) * self._decay if points else loss

    @property
    def _decay(self) -> float:
        """The weight decay that the prior amounts to, for a loss per datum."""
        return 1 / (self.model.prior_scale**2 * self.model.num_data)

    def _terms(self, x: Any, y: Tensor, rows: Any, check: bool = False) -> tuple[Tensor, Tensor]:
        """The loss without the point estimates' prior, and its data term without gradient."""
        model, guide, resampling = self.model, self.guide, self._resampling
        uniform = torch.rand(guide._num_slots, dtype=torch.float32, device=y.device)
        # Negligible noise is within a few roundings of the weights, except in double precision.
        noisy = not guide._mixture.is_atomic or self._is_double() or guide._density == "mixture"
        draw = guide._draw(
            guide._mixture.pick(uniform), by_row=torch.is_grad_enabled(), noisy=noisy
        )
        values, weights = draw.values, None
        output = model._run(values, x)
        if check:
            model.likelihood.check_targets(y, model.likelihood(output))
        if resampling is not None and resampling.bootstrap:
            if rows is None:
                raise ValueError("bootstrap=True needs the batch's row numbers: loss(x, y, rows).")
            weights = resampling.weights(torch.as_tensor(rows))
        nll = model.likelihood.nll(output, y, weights)
        if resampling is not None and resampling.anchor:
            values = values | {
                name: values[name] - resampling.offset(name, model._prior(name))
                for name in guide._patch
            }
        flat = torch.cat([value.flatten() for value in values.values()])
        loss = nll.add(flat.square().sum(), alpha=self._decay / 2)
        if guide._density == "mixture":
            loss = loss + guide._log_overlap(draw).sum() / model.num_data
        return loss, nll.detach()

    def _is_double(self) -> bool:
        return next(iter(self.guide._locs.values())).dtype == torch.float64
