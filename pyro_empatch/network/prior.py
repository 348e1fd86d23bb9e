"""The prior on a lifted network's weights."""

import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx
from torch.distributions import Distribution, constraints, transform_to

from .._core.distributions import base_constraint, moved, support_of
from .._core.foreign import differences, is_traced, norms
from .._core.tensors import Placement, check_option
from .layers import is_trained
from .runner import Runner
from .selection import Selector, Weight, select_sites

Centre = Literal["auto", "zero", "start"]
_FEW = 2**14
Priors = Distribution | Mapping[Selector, Distribution] | None


@dataclass(eq=False)
class Prior:
    """N(0, scale²), but for weights that are ``centred`` on their start, or ``custom``.

    A start is the network's own weight until it has been copied to ``starts``: a point estimate's
    when it is first trained, and a site's before the network is given its fitted mean. The sites
    of a retrofit have ``scales`` of their own.
    """

    scale: float
    centred: set[str]
    custom: dict[str, Distribution]
    starts: dict[str, Tensor] = field(default_factory=dict)
    scales: dict[str, float] = field(default_factory=dict)

    def of_site(self, name: str, shape: torch.Size, runner: Runner) -> dist.TorchDistribution:
        if name in self.custom:
            return _spanning(self.custom_of(name, runner), shape)
        place = runner.placement.precise
        if name in self.centred:
            centre = self.centre_of(name, runner)
            return dist.Normal(centre, self.scale, validate_args=False).to_event()
        return _standard(shape, place, self.scales.get(name, self.scale))

    def custom_of(self, name: str, runner: Runner) -> Distribution:
        """A user's prior, which follows the network's device and type as no distribution does."""
        self.custom[name] = moved(self.custom[name], runner.placement.precise)
        return self.custom[name]

    def fingerprints(self) -> dict[str, list[float]]:
        """Each of the user's priors by its log density at a few points."""
        densities = {}
        for name, prior in self.custom.items():
            prior = moved(prior, Placement(torch.device("cpu"), torch.float64))
            shape = prior.batch_shape + prior.event_shape
            free = torch.linspace(0.5, 1, shape.numel(), dtype=torch.float64, device="cpu").view(
                shape
            )
            points = (transform_to(support_of(prior))(free * size) for size in (-1.7, 0.1, 2.3))
            densities[name] = [float(prior.log_prob(point).mean().detach()) for point in points]
        return densities

    def start_of(self, name: str, point: Tensor) -> Tensor:
        if name not in self.starts:
            with torch.inference_mode(False):
                self.starts[name] = point.detach().clone()
        self.starts[name] = start = self.starts[name].to(point)
        return start

    def penalty(
        self, weights: Mapping[str, Tensor], runner: Runner, rows: int = 1
    ) -> Tensor | float:
        """−log p(weights) for each of so many ``rows``, less the Gaussian's constant."""
        gaussian = {name: value for name, value in weights.items() if name not in self.custom}
        gaps = [value for name, value in gaussian.items() if name not in self.centred]
        if shifted := {name: value for name, value in gaussian.items() if name in self.centred}:
            gaps += differences(
                list(shifted.values()), [self.centre_of(n, runner) for n in shifted]
            )
        total = squared_norm(gaps) * (0.5 / (self.scale**2 * rows)) if gaps else 0.0
        for name, weight in weights.items():
            if name in self.custom:
                total = total - self.custom_of(name, runner).log_prob(weight).sum() / rows
        return total

    def centre_of(self, name: str, runner: Runner) -> Tensor:
        if name in runner.points:
            return self.start_of(name, runner.points[name])
        value = runner.placement.precise(runner.weight(name).value.detach())
        return self.start_of(name, value) if name in self.starts else value

    def keep_centres(self, runner: Runner) -> None:
        """Copy the sites' centres, so that the network's own weights may change."""
        for name in self.centred & runner.site_map.shapes.keys():
            self.start_of(name, self.centre_of(name, runner))

    def is_constrained(self) -> bool:
        return not all(_is_real(prior) for prior in self.custom.values())


def make_prior(
    net: nn.Module,
    weights: Mapping[str, Weight],
    sites: Collection[str],
    scale: float,
    centre: Centre,
    priors: Priors,
) -> Prior:
    """The prior that ``lift``'s options describe.

    Under Adam even a weak pull towards zero wipes out whatever the data do not hold in place.

    So by default a trained network, and any embedding table, is pulled towards its start instead.
    """
    check_option("prior_centre", centre, Centre)
    everything = centre == "start" or (centre == "auto" and is_trained(net))
    tables = {m.weight for m in net.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)}
    centred = {
        name
        for name, weight in weights.items()
        if everything or (centre == "auto" and weight.value in tables)
    }
    given = {} if priors is None else priors if isinstance(priors, Mapping) else {"all": priors}
    custom: dict[str, Distribution] = {}
    for selector, prior in given.items():
        if not isinstance(prior, Distribution):
            raise TypeError(
                f"prior must be a distribution, or map sites to distributions, not {prior!r}. "
                "For a normal prior's standard deviation, use prior_scale."
            )
        custom |= dict.fromkeys(select_sites(selector, weights), prior)
    for name, prior in custom.items():
        _check(name, prior, weights[name].value, name in sites)
    return Prior(scale, centred - custom.keys(), custom)


def _check(name: str, prior: Distribution, value: Tensor, is_site: bool) -> None:
    shape = prior.batch_shape + prior.event_shape
    pairs = zip(reversed(shape), reversed(value.shape), strict=False)
    if len(shape) > value.dim() or any(size not in (1, wanted) for size, wanted in pairs):
        raise ValueError(
            f"The prior of {name!r} has shape {tuple(shape)}, which does not broadcast to the "
            f"weight's {tuple(value.shape)}. Give it a scalar prior, or one of its own."
        )
    if not is_site and not _is_real(prior):
        raise ValueError(
            f"{name!r} is a point estimate, which training could move out of its prior's "
            f"support, {prior.support}. Add it to sites, or give it a prior on all real numbers."
        )
    if prior.support is not None and not prior.support.check(value.detach()).all():
        raise ValueError(
            f"{name!r} starts outside its prior's support, {prior.support}. Initialise it inside."
        )


def _is_real(prior: Distribution) -> bool:
    return base_constraint(prior.support) is constraints.real


def _spanning(prior: Distribution, shape: torch.Size) -> dist.TorchDistribution:
    batch = shape[: len(shape) - len(prior.event_shape)]
    return dist.Independent(prior.expand(batch), len(batch))


@functools.lru_cache(maxsize=1024)
def _standard(shape: torch.Size, place: Placement, scale: float) -> dist.TorchDistribution:
    with torch.inference_mode(False):
        zero = torch.zeros((), dtype=place.dtype, device=place.device)
        return dist.Normal(zero, zero + scale, validate_args=False).expand(shape).to_event()


class _SquaredNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, *weights: Tensor) -> Tensor:
        ctx.save_for_backward(*weights)
        return torch.stack([size.to(_precise(size)) for size in norms(weights)]).square().sum()

    @staticmethod
    def backward(ctx: FunctionCtx, grad: Tensor) -> tuple[Tensor, ...]:
        grad = 2 * grad
        return tuple(weight * grad for weight in ctx.saved_tensors)  # type: ignore[attr-defined]


def _precise(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def squared_norm(weights: Sequence[Tensor]) -> Tensor:
    """Σ‖w‖². Small weights cost least joined, and large ones with one pass over them each way."""
    if is_traced():
        real = (torch.view_as_real(weight) if weight.is_complex() else weight for weight in weights)
        first, *rest = (weight.square().sum() for weight in real)
        return sum(rest, first)
    like = weights[0]
    alike = like.dtype in (torch.float32, torch.float64) and all(
        w.dtype == like.dtype for w in weights
    )
    if alike and sum(weight.numel() for weight in weights) <= _FEW:
        flat = torch.cat([weight.flatten() for weight in weights])
        return flat.dot(flat)
    return _SquaredNorm.apply(*weights)
