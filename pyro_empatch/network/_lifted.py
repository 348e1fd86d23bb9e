"""A network and a likelihood as a Pyro model."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.nn import PyroModule
from pyro.poutine.runtime import am_i_wrapped
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.nn.modules.batchnorm import _NormBase

from .._data.tensors import Placement, as_tensors, check_finite, count_rows, tensors_in
from ._inputs import call_arguments, network_inputs
from ._layers import batch_norms, has_own_sites, lone_rows_allowed
from ._likelihoods import Likelihood
from ._param_store import declare, own_params_hidden, unique_name
from ._particles import Particles, split_particles
from ._per_example import ATTACHMENT, PerExample
from ._prior import half_squared_norm, weight_prior
from ._selection import Weight
from ._swap import call_with, place_of

OBSERVED = "obs"
POINT_PRIOR = "_point_prior"
WEIGHT_KEY = "empatch_weight"
"""The key of a site's ``infer`` dict under which guides find the network's own weight."""


class LiftedModel(nn.Module):
    """What ``lift`` returns. ``net`` is the user's own network, and ``site_names`` its sites."""

    def __init__(
        self,
        net: nn.Module,
        likelihood: Likelihood,
        weights: dict[str, Weight],
        site_names: list[str],
        output_layers: list[str],
        num_data: int,
        prior_scale: float,
    ) -> None:
        super().__init__()
        self.net = net
        self.likelihood = likelihood
        self.site_names = tuple(site_names)
        self.num_data = num_data
        self.prior_scale = prior_scale
        self.training = net.training
        self._weights = weights
        self._shapes = {name: weights[name].value.shape for name in site_names}
        self._points = [weights[name] for name in sorted(weights.keys() - set(site_names))]
        self._output_layers = output_layers
        self._batch_norms = batch_norms(net)
        self._tracking = [m for m in net.modules() if isinstance(m, _NormBase) and m._buffers]
        self._statistics = [
            name
            for layer, module in net.named_modules()
            if isinstance(module, _NormBase)
            for name, _ in module.named_buffers(layer, recurse=False)
        ]
        self._places = {name: [place_of(net, name)] for name in self._statistics} | {
            name: [place_of(net, alias) for alias in weights[name].aliases] for name in site_names
        }
        self._pyro_modules = [m for m in net.modules() if isinstance(m, PyroModule)]
        self._has_own_sites = has_own_sites(net)
        self._prefix = unique_name("LiftedModel")
        self._priors: dict[tuple[Any, ...], Distribution] = {}
        self._placement()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._prefix = unique_name("LiftedModel")

    def forward(self, x: Any, y: Any = None) -> Tensor | None:
        """Sample the sites, run the network, and observe or sample ``"obs"``."""
        declare(self._prefix, self._trainable().items())
        values = {
            name: pyro.sample(name, self._prior(name), infer={WEIGHT_KEY: self._weights[name]})
            for name in self.site_names
        }
        if x is None:  # Lets a guide set itself up without data.
            return None
        place = self._placement()
        x, y = place(network_inputs(self.net, x)), place(as_tensors(y))
        validate = pyro.poutine.util.is_validation_enabled() and not torch.jit.is_tracing()
        if validate:
            check_finite((x, y))
            if y is not None:
                count_rows((x, y))

        particles, draws = split_particles(values, self._shapes)
        each = [self.likelihood(self._run(draw, x)) for draw in draws]
        distribution = Particles(each, particles) if particles else each[0]
        num_rows, scale = distribution.batch_shape[-1], 1.0
        if y is not None:
            if validate:
                self.likelihood.check_targets(y, each[0])
            y, scale = self.likelihood.targets(y, each[0]), self.num_data / int(num_rows)
            points = self._trainable_points()
            if points and am_i_wrapped() and poutine.get_mask() is not False:
                pyro.factor(POINT_PRIOR, half_squared_norm(points) / -(self.prior_scale**2))
        with pyro.plate("data", int(num_rows), dim=-1), poutine.scale(scale=scale):
            return pyro.sample(OBSERVED, distribution, obs=y)

    def extra_repr(self) -> str:
        return f"{self.likelihood.name}, {len(self.site_names)} sites, num_data={self.num_data}"

    def _run(self, values: Mapping[str, Tensor], x: Any, *, track: bool | None = None) -> Any:
        """The network's output with ``values`` in place of its sites, or of any of its buffers.

        Running statistics are tracked only for weights that are being trained, so that set-up
        runs, ``evaluate_loss`` and ``Predictive`` leave them alone.
        """
        swaps = []
        if any(module.training for module in self._tracking):
            if track is None:
                learning = not values or any(value.requires_grad for value in values.values())
                track = learning and torch.is_grad_enabled()
            if not track:
                places = (self._places[name][0] for name in self._statistics if name not in values)
                swaps = [(place, place[0][place[1]].clone()) for place in places]
        num_rows = (x if isinstance(x, Tensor) else next(tensors_in(x))).shape[0]
        for name, value in values.items():
            draws = getattr(value, ATTACHMENT, None)
            if draws is not None and self.net.training:
                draws.num_rows = num_rows
                value = PerExample.wrap(name, value, draws)
            swaps += [(place, value) for place in self._places[name]]
        args, kwargs = call_arguments(self.net, x)
        if num_rows != 1 and not self._pyro_modules:
            return self.likelihood.tensor_of(call_with(self.net, swaps, args, kwargs))
        with ExitStack() as stack:
            if num_rows == 1:
                stack.enter_context(lone_rows_allowed(self._batch_norms))
            if self._pyro_modules:
                stack.enter_context(own_params_hidden(self._pyro_modules))
            return self.likelihood.tensor_of(call_with(self.net, swaps, args, kwargs))

    def _prior(self, name: str) -> Any:
        weight = self._weights[name].value
        key = (self._shapes[name], weight.dtype, weight.device, self.prior_scale)
        if key not in self._priors:
            self._priors[key] = weight_prior(weight, self.prior_scale)
        return self._priors[key]

    def _placement(self) -> Placement:
        for weight in self._weights.values():
            if weight.value.is_floating_point():
                place = Placement(weight.value.device, weight.value.dtype)
                held = self.likelihood.temperature
                if held.device != place.device or held.dtype != place.dtype:
                    with torch.inference_mode(False):
                        self.likelihood.to(device=place.device, dtype=place.dtype)
                return place
        return Placement(None, torch.get_default_dtype())

    def _trainable_points(self) -> list[Tensor]:
        return [weight.value for weight in self._points if weight.value.requires_grad]

    def _trainable(self) -> dict[str, Tensor]:
        """The point estimates and the likelihood's own parameters."""
        found = {f"net.{weight.name}": weight.value for weight in self._points}
        found.update(self.likelihood.named_parameters("likelihood"))
        return {name: value for name, value in found.items() if value.requires_grad}
