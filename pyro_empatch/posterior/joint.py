"""A model's log joint density as a function of one unconstrained vector, for many at once."""

import copy
import math
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import NamedTuple, Self

import torch
from pyro.poutine.runtime import Message
from torch import Tensor

from .._core.precision import double_precision
from .._core.tensors import default_device
from .._core.vectorising import FreshForEachDraw, footprint
from .._program.site import Site, unflatten

_CHUNK_BYTES, _EDGE = 2**24, 0.3
_SMALL_RUN, _PLAIN_RUN, _BYTES_A_UNIT = 600, 0.4, 2**22
"""A unit of work is a vectorised run of so many of torch's functions, or so many bytes for its
backward pass. A run on one point takes this share of a vectorised one."""
_PRIOR_STARTS = 24
_ROUNDING, _ROUGH, _NEARBY = 0.02, 0.2, 0.01
"""Rounding may move a log density by so much, or its second differences along this share of the way
between two draws."""
_FAILURES = (RuntimeError, ValueError, ArithmeticError)

Values = Mapping[str, Tensor]


class ChangingLatentsError(ValueError):
    """A model that has other latents in one run than in another."""

    def __init__(self, names: Iterable[str]) -> None:
        super().__init__(
            f"The model has the latents {sorted(names)[:4]} in some runs and not in others. Sample "
            "them in every run, and choose between the branches with torch.where."
        )


class Evaluated(NamedTuple):
    """For each point: the log density (−∞ if it has none), its gradient, and its data term.

    ``param_grad`` is the gradient of the densities' sum in the model's point parameters.
    """

    log_prob: Tensor
    grad: Tensor
    data_term: Tensor
    param_grad: Tensor


Target = Callable[[Tensor], Evaluated]


class LogJoint:
    """A model's log joint density, with its gradient, at many unconstrained points.

    Points are [n, D], in double precision on the CPU. The model keeps its own type and device.

    :param density: from the constrained latents to the log joint and its data term.
    :param priors: from the same to the latents' sites, where their priors can depend on each other.
    :param angles: the sites whose density repeats with every turn. Each is kept to one turn round
        its ``centre``, by a smooth window whose shifted copies sum to 1.

    ``prior_weight`` is any scale that all the priors share, and ``weight`` multiplies the density.
    ``batch_scale`` is what the data count for beyond that, if they are a minibatch.
    The priors of the latents that are ``improper`` have no finite mass.
    It ``is_partial`` if a handler may have hidden the data. ``prior_draws`` gives so many starts
    from the prior. Calls use up an ``allowance`` of work, each about 1 if it is small, and after
    that they raise ``TimeoutError``.
    """

    def __init__(
        self,
        density: Callable[[Values], tuple[Tensor, Tensor]],
        priors: Callable[[Values], Mapping[str, Message]] | None,
        sites: Mapping[str, Site],
        like: Values,
        parameters: Sequence[Tensor],
        start: Tensor,
        angles: Sequence[str] = (),
    ) -> None:
        self.angles, self.centre = angles, start
        self.allowance, self._work_a_run = math.inf, 1.0
        self.weight, self.prior_weight, self.is_partial = 1.0, 1.0, False
        self.batch_scale, self._data_weight = 1.0, 1.0
        self.device = torch.get_default_device()
        self.density, self.priors, self.sites, self.start = density, priors, sites, start
        self.parameters = list(parameters)
        self.prior_draws: Callable[[int], Tensor] = lambda _: start.new_zeros(0, len(start))
        self._like, self.shapes = like, {name: site.shape for name, site in sites.items()}
        self.dtype, self.vectorised = next(iter(like.values())).dtype, True
        self.improper: Sequence[str] = ()
        self._in_double = False
        for self._fills_in_place in (False, True):
            with suppress(Exception):  # Whatever vmap cannot run, a plain loop still may.
                # What the backward pass keeps for one more point decides how many go at once.
                self.bytes_a_point = max(
                    self._saved_bytes(3) - self._saved_bytes(2), 8 * len(start)
                )
                return
        self.vectorised, self.bytes_a_point, self._fills_in_place = False, _CHUNK_BYTES, False

    @property
    def precision(self) -> torch.dtype:
        """Double where the density is computed in it, and otherwise single."""
        is_double = self._in_double or self.dtype == torch.float64
        return torch.float64 if is_double else torch.float32

    def centred_on(self, point: Tensor) -> Self:
        """The same, starting from ``point`` and with its angles kept to the turn round that."""
        twin = copy.copy(self)
        twin.centre = twin.start = point
        return twin

    def precise_at(self, points: Tensor) -> Self:
        """The same; but in double precision, if single would be off at these typical ``points``."""
        if self._in_double or self.dtype != torch.float32:
            return self
        twin = copy.copy(self)
        twin._in_double = True
        single, double = (joint(points, grad=False).log_prob for joint in (self, twin))
        if (comparable := single.isfinite() & double.isfinite()).any():
            return twin if (single - double)[comparable].abs().max() > _ROUNDING else self
        # The model cannot run in double. So close together, a smooth density would be linear.
        nearby = points[0].lerp(
            points[-1], torch.linspace(0, _NEARBY, 9, dtype=points.dtype)[:, None]
        )
        if self(nearby, grad=False).log_prob.diff(n=2).nan_to_num(0, 0, 0).abs().max() > _ROUGH:
            raise ValueError(
                "The model's density is too large for the precision of float32, and its code does "
                "not run in float64. Centre or rescale the data, or write it in double precision."
            )
        return self

    def with_parameters_held(self) -> Self:
        """The same, in which the model's point parameters are not to be fitted."""
        twin = copy.copy(self)
        twin.parameters = []
        return twin

    def without(self, term: Callable[[Values], Tensor]) -> Self:
        """The same, less one ``term`` of its log-likelihood."""

        def density(values: Values) -> tuple[Tensor, Tensor]:
            (total, data_term), left_out = self.density(values), term(values).double()
            return total - left_out, data_term - left_out

        twin = copy.copy(self)
        twin.density = density
        return twin

    def for_a_quick_start(self, allowance: float) -> Self:
        """The same within this work, at the priors' own scale, and with its parameters held.

        A minibatch counts only for itself. Scaled up, it would be sure of the wrong place.
        """
        twin = self.with_parameters_held()
        twin.weight, twin.allowance = 1 / self.prior_weight, allowance
        twin._data_weight = 1 / self.batch_scale
        with torch.no_grad():
            twin._work_a_run = max(footprint(lambda: self._one(self.start)).calls / _SMALL_RUN, 1)
        return twin

    def within(self, work: float) -> Self:
        """The same with an allowance of its own: this ``work``, or what is left if that is less."""
        twin = copy.copy(self)
        twin.allowance = min(self.allowance, work)
        return twin

    def other_starts(self) -> Tensor:
        """Draws from the prior [n, D], as many as a part of the allowance pays for."""
        count = int(min(_PRIOR_STARTS, max(self.allowance, 0) / self._work_a_run))
        self.allowance -= count * self._work_a_run * _PLAIN_RUN
        return self.prior_draws(count)

    def device_of(self, name: str) -> torch.device:
        """Where the model keeps this latent."""
        return self._like[name].device

    def constrain(self, z: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        """The latents at one point, and the log Jacobian."""
        values, total = {}, z.new_zeros(())
        for name, free in unflatten(z, self.shapes).items():
            site, free = (
                self.sites[name],
                free.to(
                    self.device_of(name),
                    torch.float64 if self._in_double else self._like[name].dtype,
                ),
            )
            values[name] = site.constrain(free)
            if isinstance(terms := site.log_jacobian(free, values[name]), Tensor):
                total = total + terms.sum().cpu()
        return values, total

    def __call__(self, points: Tensor, *, grad: bool = True) -> Evaluated:
        chunks = points.split(max(_CHUNK_BYTES // self.bytes_a_point, 1))
        with torch.set_grad_enabled(grad), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")
            parts = [part for chunk in chunks for part in self._chunk(chunk, grad)]
        log_prob, slope, data_term = (torch.cat([part[i] for part in parts]) for i in range(3))
        bad = ~(log_prob.isfinite() & slope.sum(1).isfinite())
        param_grad = sum((part.param_grad for part in parts[1:]), parts[0].param_grad)
        return Evaluated(
            log_prob.masked_fill(bad, -math.inf),
            slope.masked_fill(bad[:, None], 0),
            data_term,
            param_grad,
        )

    def traceable(self, points: Tensor) -> Tensor:
        """The log densities in one vectorised call that looks at no value, for a tracer."""
        return torch.func.vmap(self._one)(points)[:, 0]

    def get_params(self) -> Tensor:
        return _flat(self.parameters)

    def set_params(self, flat: Tensor) -> None:
        for parameter, part in zip(
            self.parameters, flat.split([p.numel() for p in self.parameters]), strict=True
        ):
            parameter.detach().copy_(part.view(parameter.shape))

    def _one(self, z: Tensor) -> Tensor:
        with default_device(self.device), ExitStack() as modes:
            if self._in_double:
                modes.enter_context(double_precision())
            if self._fills_in_place:
                modes.enter_context(FreshForEachDraw(z))
            values, jacobian = self.constrain(z)
            total, data_term = self.density(values)
        if self._data_weight != 1:
            total = total + (self._data_weight - 1) * data_term
        for name in self.angles:
            off = unflatten(z - self.centre, self.shapes)[name].abs()
            jacobian = jacobian + torch.special.log_ndtr((math.pi - off) / _EDGE).sum()
        return torch.stack([total.cpu() * self.weight + jacobian, data_term.cpu()])

    def _chunk(self, points: Tensor, grad: bool) -> list[Evaluated]:
        if self.allowance < 0:
            raise TimeoutError
        self.allowance -= self._work_a_run * (1 if self.vectorised else _PLAIN_RUN)
        self.allowance -= len(points) * self.bytes_a_point / _BYTES_A_UNIT if self.vectorised else 0
        z = points.detach().requires_grad_(grad)
        try:
            both = torch.func.vmap(self._one)(z) if len(z) > 1 else self._one(z[0])[None]
        except ChangingLatentsError:
            raise
        except _FAILURES:  # As when one point's covariance matrix is not positive definite.
            if len(z) > 1:
                return [part for half in points.chunk(2) for part in self._chunk(half, grad)]
            both = z.sum(1, keepdim=True).expand(1, 2) * math.nan
        if not grad:
            return [Evaluated(both[:, 0], z[:, :0], both[:, 1], z.new_zeros(0))]
        inputs, total = [z, *self.parameters], both[:, 0].sum() + 0 * z.sum()  # It may be flat.
        slope, *param_grads = torch.autograd.grad(total, inputs, materialize_grads=True)
        return [Evaluated(both[:, 0].detach(), slope, both[:, 1].detach(), _flat(param_grads))]

    def _saved_bytes(self, count: int) -> int:
        sizes: dict[int, int] = {}

        def note(tensor: Tensor) -> Tensor:
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        z = self.start.repeat(count, 1).requires_grad_()
        with (
            torch.autograd.graph.saved_tensors_hooks(note, lambda t: t),
            warnings.catch_warnings(action="ignore"),
        ):
            torch.func.vmap(self._one)(z)
        return sum(sizes.values())


def _flat(tensors: Sequence[Tensor]) -> Tensor:
    parts = [tensor.detach().flatten().to("cpu", torch.float64) for tensor in tensors]
    return torch.cat(parts) if parts else torch.zeros(0, dtype=torch.float64, device="cpu")
