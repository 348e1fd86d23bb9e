"""What ``fit`` minimises: the direct objective where it can, and ``Trace_ELBO`` elsewhere."""

from contextlib import ExitStack
from typing import Any

import torch
from pyro import poutine
from pyro.infer import Trace_ELBO
from pyro.infer.autoguide import AutoGuide
from pyro.nn import PyroModule
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor, nn

from .._data.batches import Arguments
from .._data.tensors import count_rows, map_tensors
from ..guide import EnsemblePatchGuide
from ..guide._sites import is_data
from ..network import LiftedModel
from ..network._calling import Model, placement_of
from ..network._modes import module_mode
from ..network._param_store import unique_name
from ..network._prior import half_squared_norm
from ..prediction._running import row_distribution
from ._direct import DirectLoss
from ._randomise import Randomiser
from ._resampling import Resampling


class Objective(nn.Module):
    """``objective(args, rows)`` gives the loss per datum, and its data term without gradient.

    Only what trains is registered, as ``DistributedDataParallel`` requires. ``decayed`` are
    the parameters whose prior is left out of the loss, for the optimiser to apply as ``decay``.
    """

    decayed: list[Tensor]
    decay = 0.0

    def _own(self, parameters: list[Tensor]) -> None:
        self._parameters.update({str(i): p for i, p in enumerate(dict.fromkeys(parameters))})  # type: ignore[misc]

    def check(self, args: Arguments) -> None:
        """Raise if a batch's targets are impossible."""

    @torch.no_grad()
    def left_out(self) -> float:
        return float(half_squared_norm(self.decayed)) * self.decay if self.decayed else 0.0


class DirectObjective(Objective):
    def __init__(self, loss: DirectLoss, first: Arguments) -> None:
        super().__init__()
        model, guide = loss.model, loss.guide
        guide._prepare()
        self._terms, self._likelihood = loss._terms, (model.likelihood,)
        self.weights = model._weights
        self.decayed, self.decay = model._trainable_points(), loss._decay
        self._own([*guide.parameters(), *model._trainable().values()])
        x, y = model._placement()(map_tensors(lambda t: t[:2] if t.dim() else t, first))
        with torch.no_grad(), module_mode(model, training=False):
            self._probe = model.likelihood(model._run({}, x))
        self.check(first)
        model.likelihood.targets(y, self._probe)

    def check(self, args: Arguments) -> None:
        self._likelihood[0].check_targets(args[1], self._probe)

    def forward(self, args: Arguments, rows: Tensor | None) -> tuple[Tensor, Tensor]:
        return self._terms(args[0], args[1], rows)


class ElboObjective(Objective):
    def __init__(
        self,
        model: Model,
        guide: Any,
        first: Arguments,
        *,
        num_rows: int | None,
        batched: bool,
        resampling: Resampling | None,
    ) -> None:
        super().__init__()
        self._pair, self._resampling, self.decayed = (model, guide), resampling, []
        self._rescale = batched and not isinstance(model, LiftedModel)
        if self._rescale and num_rows is None:
            raise ValueError(
                "To scale a hand-written model's minibatches, fit has to know how many rows "
                "there are. Pass tensors, or a DataLoader over a data set with a length."
            )
        self._num_rows = model.num_data if isinstance(model, LiftedModel) else num_rows or 1
        self._elbo = _DataTermELBO()
        _isolate(guide)
        args = placement_of(model)(first)
        with ExitStack() as stack:
            stack.enter_context(module_mode(model, training=False))
            stack.enter_context(poutine.block())
            seen = stack.enter_context(poutine.trace(param_only=True))
            guide_trace = poutine.trace(guide).get_trace(*args)
            trace = poutine.trace(poutine.replay(model, trace=guide_trace)).get_trace(*args)
        observed = [n for n in trace.nodes.values() if n["type"] == "sample" and is_data(n)]
        for node in observed:
            row_distribution(node)
        if self._rescale:
            _refuse_local_latents(trace, observed, count_rows(args))
        found = [node["value"] for node in seen.trace.nodes.values()]
        found = [
            value.unconstrained() if hasattr(value, "unconstrained") else value for value in found
        ]
        # The global store may hold another network's parameters under this one's names.
        for part in (model, guide):
            if isinstance(part, nn.Module) and not isinstance(part, LiftedModel):
                found.extend(part.parameters())
        self._own([parameter for parameter in found if parameter.requires_grad])

    def forward(self, args: Arguments, rows: Tensor | None) -> tuple[Tensor, Tensor]:
        model, guide = self._pair

        def wrapped(*args: Any) -> Any:
            with ExitStack() as stack:
                if self._resampling is not None:
                    stack.enter_context(Randomiser(self._resampling, rows, args))
                if self._rescale:
                    stack.enter_context(_Rescale(count_rows(args), self._num_rows))
                return model(*args)

        loss = self._elbo.differentiable_loss(wrapped, guide, *args)
        return loss / self._num_rows, torch.as_tensor(self._elbo.data_term / self._num_rows)


class _DataTermELBO(Trace_ELBO):
    """Keeps the data term apart, since the ELBO's constant can drown it."""

    data_term: Any = 0.0

    def _differentiable_loss_particle(self, model_trace: Any, guide_trace: Any) -> Any:
        nodes = (n for n in model_trace.nodes.values() if n["type"] == "sample" and is_data(n))
        self.data_term = -sum(node["log_prob_sum"].detach() for node in nodes)
        return super()._differentiable_loss_particle(model_trace, guide_trace)


class _Rescale(Messenger):
    """Scale a minibatch up to the whole data, unless the model has done so."""

    def __init__(self, batch_rows: int, num_rows: int) -> None:
        super().__init__()
        self.batch_rows, self.factor = batch_rows, num_rows / batch_rows

    def _pyro_sample(self, msg: Any) -> None:
        if not msg["is_observed"] or isinstance(msg["scale"], Tensor) or msg["scale"] != 1:
            return
        sizes = [frame.size for frame in msg["cond_indep_stack"]]
        if self.batch_rows in (*sizes, *msg["value"].shape[:1]):
            msg["scale"] = self.factor


def _refuse_local_latents(trace: Any, observed: list[Any], batch_rows: int) -> None:
    frames = (frame for node in observed for frame in node["cond_indep_stack"])
    row_plates = {frame.name for frame in frames if frame.size == batch_rows}
    for name, node in trace.iter_stochastic_nodes():
        own = [f for f in node["cond_indep_stack"] if f.name in row_plates]
        if own and not site_is_subsample(node) and own[0].full_size in (None, own[0].size):
            raise ValueError(
                f"The latent {name!r} has a value for each row, which shuffled minibatches would "
                "mix up. Leave batch_size out, and subsample in the plate, with create_plates."
            )


def _isolate(guide: Any) -> None:
    """Give one of Pyro's autoguides its own names: two of a class would share parameters."""
    stock = isinstance(guide, AutoGuide) and not isinstance(guide, EnsemblePatchGuide)
    if stock and guide._pyro_name == type(guide).__name__:
        old, new = guide._pyro_name, unique_name(guide._pyro_name)
        for module in guide.modules():
            if isinstance(module, PyroModule) and module._pyro_name.startswith(old):
                module._pyro_name = new + module._pyro_name.removeprefix(old)
