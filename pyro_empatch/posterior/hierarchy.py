"""Find which latents are pooled by others, and how strongly the data hold each of them."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from pyro.poutine.runtime import Message
from torch import Tensor
from torch.distributions import Laplace, LogNormal, Normal, StudentT

from .._core.distributions import balanced_normals
from .._core.targets import unwrap
from .._program.site import unflatten
from .joint import Evaluated, LogJoint, Target, Values
from .whitening import Affine, Pooling, Transport

_MOST_PARENTS, _LEAST_POWER = 64, 0.25
_FLAT = 20.0
"""The log scale that stands for a prior of no known form."""


class _Children(NamedTuple):
    """One site's part of a ``Pooling``."""

    children: Tensor
    prior: Tensor
    gain: Tensor
    evidence: Tensor


def find_pooling(joint: LogJoint, gaussian: Affine, generator: torch.Generator) -> Pooling | None:
    """None unless some latents' spread follows others', in a centred or a non-centred form."""
    if joint.priors is None:
        return None
    probe = _Probe(joint, joint.priors, gaussian, generator)
    z, centred, parents = gaussian.loc.clone().requires_grad_(), [], set[int]()
    for name, prior in (described := probe.priors_at(z)).items():
        of_loc, of_scale = (_depends_on(part, z) for part in prior)
        if of_scale and len(parents | of_loc | of_scale) <= _MOST_PARENTS:
            centred.append(name)
            parents |= of_loc | of_scale
    sites = {name: site for name, site in joint.sites.items() if name not in centred}
    scales = [i for k, site in sites.items() if site.transform for i in probe.index[k].tolist()]
    scales = scales if len(scales) <= _MOST_PARENTS else []
    # Where a prior is written as a factor, any scalar may be the logarithm of its scale.
    hidden = [name for name in sites if name not in described and len(probe.index[name]) > 2]
    lone = [int(probe.index[name]) for name in sites if len(probe.index[name]) == 1]
    scales = sorted({*scales, *lone[:_MOST_PARENTS]}) if hidden else scales
    index = torch.tensor(sorted(parents.union(scales)), dtype=torch.long)
    with torch.no_grad():
        priors = [probe.priors_at(z) for z in (gaussian.loc, *map(probe.moved, index.tolist()))]
    parts = []
    for name in hidden:
        flat = gaussian.loc.new_tensor([[0.0], [_FLAT]]).expand(2, len(probe.index[name]))
        priors = [by_site | {name: flat} for by_site in priors]
    for name in priors[0]:
        several = name in sites and not sites[name].transform and len(probe.index[name]) > 2
        if name in centred or (several and scales):
            of_site = [by_site[name] for by_site in priors]
            part = probe.measure(name, index, of_site, scales if several else [])
            if name in centred or part.gain.any():
                parts.append(part)
    if not parts:
        return None
    children, prior, gain, evidence = (
        torch.cat(of_sites, -1) for of_sites in zip(*parts, strict=True)
    )
    return Pooling(children, index, gaussian.loc[index], prior, gain, evidence)


class _Probe:
    """Measures a model a deviation away from a Gaussian's mean."""

    def __init__(
        self,
        joint: LogJoint,
        priors: Callable[[Values], Mapping[str, Message]],
        gaussian: Affine,
        generator: torch.Generator,
    ) -> None:
        self.joint, self.priors, self.seed = joint, priors, generator.initial_seed()
        self.loc, self.deviations = gaussian.loc, gaussian.deviations()
        positions = unflatten(torch.arange(len(self.loc)), joint.shapes)
        self.index = {name: places.flatten() for name, places in positions.items()}

    def priors_at(self, z: Tensor) -> dict[str, Tensor]:
        return _locations_and_log_scales(self.priors(self.joint.constrain(z)[0]))

    def moved(self, parent: int) -> Tensor:
        return self.loc + self.deviations * (torch.arange(len(self.loc)) == parent)

    def conditional(self, z: Tensor, children: Tensor) -> tuple[Tensor, Tensor]:
        """With the rest held at ``z``, each child's precision and mean gradient, by regression."""
        draws = balanced_normals(32, len(children), torch.Generator().manual_seed(self.seed))
        offsets = draws * self.deviations[children]
        grad = self.joint(z.repeat(len(draws), 1).index_add(1, children, offsets)).grad[:, children]
        return (grad * offsets).mean(0) / -offsets.square().mean(0), grad.mean(0)

    def measure(
        self, name: str, parents: Tensor, priors: list[Tensor], scales: list[int]
    ) -> _Children:
        """``priors`` are at the mean and then with each parent moved. ``scales`` may be gains."""
        children, here, steps = self.index[name], priors[0], self.deviations[parents]
        slopes = (torch.stack(priors[1:], 1) - here[:, None]) / steps[:, None]
        (total, pull), from_prior = self.conditional(self.loc, children), (-2 * here[1]).exp()
        precision, value = (total - from_prior).clamp_min(0), self.loc[children]
        weighted = (pull + (value - here[0]) * from_prior + precision * value) * (precision > 0)
        gain = torch.zeros_like(slopes[0])
        for row, parent in enumerate(parents.tolist()):
            if parent in scales:
                ratio = (self.conditional(self.moved(parent), children)[0] - from_prior) / precision
                power = (
                    (ratio.log() / (2 * steps[row]))
                    .nan_to_num(0)
                    .clamp(-1 if here[1, 0] == _FLAT else 0, 1)
                )
                gain[row] = power * (power.abs() > _LEAST_POWER) * (precision > 0)
        prior = torch.cat([here[:, None], slopes], 1)
        return _Children(children, prior, gain, torch.stack([precision, weighted]))


def pulled_back(joint: LogJoint, transport: Transport | None) -> Target:
    """The density in the coordinates that a ``transport`` starts from."""
    if transport is None:
        return joint

    def target(points: Tensor) -> Evaluated:
        y = points.detach().requires_grad_()
        z, log_det = transport(y)
        evaluated = joint(z.detach())
        (grad,) = torch.autograd.grad((z * evaluated.grad).sum() + log_det.sum(), y)
        log_prob = (evaluated.log_prob + log_det.detach()).nan_to_num(
            -math.inf, -math.inf, -math.inf
        )
        return Evaluated(
            log_prob, grad.nan_to_num(0, 0, 0), evaluated.data_term, evaluated.param_grad
        )

    return target


def _locations_and_log_scales(nodes: Mapping[str, Message]) -> dict[str, Tensor]:
    """[2, scalars] for each site whose prior has both, in unconstrained space."""
    priors = {}
    for name, node in nodes.items():
        prior = unwrap(node["fn"])
        if isinstance(prior, Normal | LogNormal | StudentT | Laplace):
            parts = (
                part.expand(node["value"].shape).flatten()
                for part in (prior.loc, prior.scale.log())
            )
            priors[name] = torch.stack([part.to("cpu", torch.float64) for part in parts])
    return priors


def _depends_on(part: Tensor, z: Tensor) -> set[int]:
    if not part.requires_grad:
        return set()
    weights = torch.linspace(1, 2, len(part), dtype=part.dtype)
    (grad,) = torch.autograd.grad(part @ weights, z, retain_graph=True, materialize_grads=True)
    return set(grad.nonzero()[:, 0].tolist())
