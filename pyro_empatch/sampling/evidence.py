"""The log evidence, by importance sampling from a guide or by bridging it with chains."""

import math
import warnings
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.distributions import Chi2
from torch.nn import functional

from .._core.processes import Seed, seed_from, seeded, shared_seed
from .._core.tensors import Data
from .._program.calling import Model
from ..guide.whitened import WhitenedComponents
from ..posterior.importance import affordable_draws, importance
from ..posterior.joint import LogJoint
from ..posterior.mixture import log_mixture
from ..prediction.batches import whole_data
from ..prediction.fit import Source
from ..prediction.kinds import resolve
from .proposal import Proposal
from .result import Chains
from .running import run_chains

_DRAWS, _FEWEST_EFFECTIVE = 16_000, 1000
_EVEN, _HEAVY_SHARE, _FREEDOM = 0.9, 0.1, 1.0
_CHAIN_ESS, _CHAIN_DRAWS = 1600, 100_000


class Evidence(NamedTuple):
    """``estimate`` of log p(data), its standard error ``se``, and the ``method`` that gave it."""

    estimate: float
    se: float
    method: Literal["importance", "bridge"]


def log_evidence(
    model: Model, guide: Source, data: Data = (), *, seed: Seed | None = None
) -> Evidence:
    """log p(data), for Bayes factors. Every prior must be proper, and every density normalised.

    It samples by importance where the weights have a finite variance, and otherwise runs chains
    and bridges between the two (Meng and Wong, 1996). Any ``pyro.param`` keeps its fitted value.

    :param guide: any continuous guide that was fitted to ``data``, the result of ``sample``, or
        ArviZ's export of that, also as a file. It only says where to look: unless it is a posterior
        guide, one is fitted from there.
    """
    is_own = isinstance(guide, Chains) and guide.guide.model is model
    fit = resolve(model, guide.guide if isinstance(guide, Chains) and is_own else guide)
    with seeded(shared_seed() if seed is None else seed_from(seed)):
        proposal = Proposal(fit, whole_data(fit, data, None))
        if proposal.is_ours and not proposal.components.is_whitened:
            raise TypeError(
                "log_evidence needs a guide that has been fitted, or chains from sample."
            )
        with proposal.log_joint() as joint:
            if joint.improper:
                raise ValueError(
                    f"The prior of {joint.improper[0]!r} is improper, so the model has no "
                    "evidence. Give it a proper one, or compare models with diagnostics.loo."
                )
            evidence, problem = evidence_of(proposal.whiten(joint, "full"), proposal.components)
    if problem is not None or evidence.se > 0.5:
        cause = problem or "The guide and the posterior hardly overlap."
        warnings.warn(f"The evidence and its error are not to be trusted. {cause}", stacklevel=2)
    return evidence


def evidence_of(joint: LogJoint, components: WhitenedComponents) -> tuple[Evidence, str | None]:
    """The log integral of ``joint``, and what is wrong with any chains that it took."""
    weighted = importance(joint, *_defensive_draws(components, affordable_draws(joint, _DRAWS)))
    ess, proposed, count = weighted.relative_ess, weighted.log_weights, len(weighted.points)
    if ess > _EVEN * (1 - _HEAVY_SHARE) or (
        weighted.pareto_k < 0.5 and ess * count > _FEWEST_EFFECTIVE
    ):
        estimate = float(proposed.logsumexp(0)) - math.log(count)
        return Evidence(estimate, _relative_error(proposed), "importance"), None
    run, problem = run_chains(joint, components, _CHAIN_ESS, None, _CHAIN_DRAWS, False)
    log_prob = run.stats["lp"]
    whitening, means = components.on_the_cpu()
    u = whitening.affine.invert(run.coordinates.flatten(0, 1))
    log_q = _log_defensive(u, means, components.mixture.weights) - whitening.affine.log_det()
    return bridge(proposed, log_prob - log_q.view_as(log_prob)), problem


def _defensive_draws(components: WhitenedComponents, count: int) -> tuple[Tensor, Tensor]:
    """Draws of the guide, but for a share from a Student t, with their log density.

    A Gaussian's weights have an infinite variance under heavier tails, which its own draws do not
    show. The mixture bounds them (Hesterberg, 1995).
    """
    (whitening, means), weights = components.on_the_cpu(), components.mixture.weights
    u = means[torch.multinomial(weights, count, replacement=True)]
    noise = torch.randn_like(u)
    heavy = torch.rand(count) < _HEAVY_SHARE
    u = (means.mean(0) + _heavy_tailed(means).sample((count,))).where(heavy[:, None], u + noise)
    points, log_det = whitening(u)
    return points, _log_defensive(u, means, weights) - log_det


def _log_defensive(u: Tensor, means: Tensor, weights: Tensor) -> Tensor:
    usual = log_mixture(u, means, weights) + math.log(1 - _HEAVY_SHARE)
    return usual.logaddexp(
        _heavy_tailed(means).log_prob(u - means.mean(0)) + math.log(_HEAVY_SHARE)
    )


def _heavy_tailed(means: Tensor) -> "_StudentT":
    return _StudentT((1 + means.var(0, correction=0)).sqrt())


class _StudentT(NamedTuple):
    """A multivariate t with ``_FREEDOM`` degrees, and a diagonal ``scale``."""

    scale: Tensor

    def sample(self, shape: tuple[int]) -> Tensor:
        radius = (Chi2(self.scale.new_tensor(_FREEDOM)).sample((*shape, 1)) / _FREEDOM).rsqrt()
        return self.scale * radius * torch.randn(*shape, len(self.scale), dtype=self.scale.dtype)

    def log_prob(self, x: Tensor) -> Tensor:
        size, distance = len(self.scale), (x / self.scale).square().sum(1)
        power = (_FREEDOM + size) / 2
        constant = (
            math.lgamma(power) - math.lgamma(_FREEDOM / 2) - size / 2 * math.log(_FREEDOM * math.pi)
        )
        return constant - self.scale.log().sum() - power * (distance / _FREEDOM).log1p()


def bridge(proposed: Tensor, exact: Tensor) -> Evidence:
    """From log p − log q at the guide's draws [n], and at the chains' [chains, draws]."""
    estimate = exact.median()
    for _ in range(200):
        above, below = (
            functional.logsigmoid(proposed - estimate),
            functional.logsigmoid(estimate - exact),
        )
        change = (
            above.logsumexp(0)
            - below.flatten().logsumexp(0)
            + math.log(exact.numel() / len(proposed))
        )
        estimate = estimate + change / 2
    # The chains are independent, so their own means carry their autocorrelation.
    by_chain = below.logsumexp(1) if len(below) > 1 else below[0]
    error = math.hypot(_relative_error(above), _relative_error(by_chain))
    return Evidence(float(estimate), error, "bridge")


def _relative_error(log_terms: Tensor) -> float:
    terms = log_terms.softmax(0)
    return float(terms.std() / terms.mean()) / math.sqrt(len(terms))
